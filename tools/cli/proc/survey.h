/* Every process that the caller may see, and how they are joined by memory and by links. */
#ifndef TOOLS_CLI_PROC_SURVEY_H
#define TOOLS_CLI_PROC_SURVEY_H

#include "tools/cli/proc/process.h"

/* One segment, queue or entry, however many processes hold it. */
struct memory {
	enum memory_kind_seen kind;
	uint64_t id, size;
	const struct hold *owner;	      /* of a segment, if that is to be seen */
	const struct status_segment *segment; /* anyone's record of it, or NULL */
	struct {
		const struct hold *items;
		size_t count;
	} holds; /* by pid; a process may stand several times */
};

struct link_end {
	const struct process *process;
	const struct status_channel *channel;
	const struct status_link *link;
	const struct link_end *other; /* NULL if that is not to be seen */
};

struct survey {
	LIST(struct process) processes; /* by pid; all are PROCESS_SEEN */
	LIST(struct hold) holds;
	LIST(struct memory) memories; /* by kind and id */
	LIST(struct link_end) ends;   /* by process */
	size_t denied, other_versions;
	int64_t time_ns;
	enum detail detail;
};

int survey_take(struct survey *out, enum detail detail);
void survey_release(struct survey *survey);

/* NULL if there is none. */
const struct process *survey_find_process(const struct survey *survey, int pid);
const struct memory *survey_find_memory(const struct survey *survey, enum memory_kind_seen kind,
					uint64_t id);

static inline double survey_seconds_since(const struct survey *survey, int64_t time_ns)
{
	return MAX((double)survey->time_ns - (double)time_ns, 0) * 1e-9;
}

/* What would let the caller look into a process that is PROCESS_DENIED. */
const char *remedy_for_denial(void);

/* Sentences on what the survey could not see. */
json_t *describe_blind_spots(const struct survey *survey);

#endif
