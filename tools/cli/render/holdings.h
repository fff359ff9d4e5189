/* A survey's memory, as rows of a report. A NULL process stands for all of them. */
#ifndef TOOLS_CLI_RENDER_HOLDINGS_H
#define TOOLS_CLI_RENDER_HOLDINGS_H

#include "tools/cli/proc/survey.h"

json_t *describe_processes(const struct survey *survey, const struct process *only);
json_t *describe_pools(const struct survey *survey, const struct process *only);

/* The segments that no pool to be seen has any more. */
json_t *describe_orphans(const struct survey *survey);

json_t *describe_segment(const struct survey *survey, const struct memory *memory);
json_t *describe_queue(const struct memory *memory);
json_t *describe_queues(const struct survey *survey, const struct process *only);

/* Each process that keeps it alive, once. */
json_t *describe_keepers(const struct memory *memory);

bool is_kept_by(const struct memory *memory, const struct process *process);

void print_processes(const json_t *rows);
void print_pools(const json_t *rows);
void print_orphans(const json_t *rows);
void print_queues(FILE *out, const json_t *rows, size_t width);

#endif
