/*
 * A bar on standard error, if that is a terminal and the work has lasted long enough to need one.
 */
#ifndef TOOLS_CLI_RENDER_PROGRESS_H
#define TOOLS_CLI_RENDER_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>

enum progress_unit {
	PROGRESS_BYTES,
	PROGRESS_MESSAGES,
};

/*
 * Whether standard error is a terminal, and this no background job, which would spoil the prompt.
 */
bool owns_terminal(void);

/* Starts the clock. */
void progress_begin(const char *label, enum progress_unit unit);

/* A `total` of 0 is an unknown one. */
void progress_show(uint64_t done, uint64_t total);

/* Erases the bar, until the next progress_show(). */
void progress_clear(void);

#endif
