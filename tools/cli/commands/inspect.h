/* What `inspect` does for each kind of target: each adds its part to `report`. */
#ifndef TOOLS_CLI_COMMANDS_INSPECT_H
#define TOOLS_CLI_COMMANDS_INSPECT_H

#include "tools/cli/command.h"
#include "tools/cli/proc/survey.h"

struct inspection {
	const struct request *request;
	struct survey survey;
	const char *name; /* the operand, less any "kind:" before it */
	uint64_t number;  /* the same, if it is one; else 0 */
	json_t *report;
};

int inspect_process(struct inspection *inspection);
int inspect_segment(struct inspection *inspection);
int inspect_queue(struct inspection *inspection);
int inspect_channel(struct inspection *inspection);
int inspect_entry(struct inspection *inspection);
int inspect_file(struct inspection *inspection);

#endif
