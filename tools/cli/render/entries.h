/* Stored entries, and who maps them. */
#ifndef TOOLS_CLI_RENDER_ENTRIES_H
#define TOOLS_CLI_RENDER_ENTRIES_H

#include "tools/cli/proc/survey.h"

/*
 * The caller's store, other users' default ones where it may read them, and whatever else is still
 * mapped. Adds to `notes` what it could not see.
 */
json_t *describe_entries(const struct survey *survey, json_t *notes);

/* Those that one process maps. */
json_t *describe_mapped_entries(const struct survey *survey, const struct process *process);

/* NULL if there is no such file. */
json_t *describe_entry_file(const struct survey *survey, const char *path);

void print_entries(const json_t *rows);

#endif
