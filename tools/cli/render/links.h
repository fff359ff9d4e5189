/* A survey's channels and links, as rows of a report. */
#ifndef TOOLS_CLI_RENDER_LINKS_H
#define TOOLS_CLI_RENDER_LINKS_H

#include "tools/cli/proc/survey.h"

/* Zeroed, it lets every channel through. */
struct channel_filter {
	const char *name;
	const struct process *process;
};

/* A row for each process's end of each channel. */
json_t *describe_channels(const struct survey *survey, struct channel_filter filter);

/* A row for each direction of a link that is in use, with an "id" that lasts as long as it does. */
json_t *describe_flows(const struct survey *survey, struct channel_filter filter);

/* Sentences on what holds a pipeline up. */
json_t *describe_stalls(const struct survey *survey, struct channel_filter filter);

void print_channels(const json_t *rows);
void print_flows(const json_t *rows);

#endif
