/* The limit of a pass over memory: reading and writing as many bytes, and computing nothing. */
#ifndef TOOLS_BENCH_CODECS_BARE_MOVE_H
#define TOOLS_BENCH_CODECS_BARE_MOVE_H

#include <shmbuf/shmbuf.h>

#define MOST_MOVED_INPUTS 8

struct bare_move {
	const char *inputs[MOST_MOVED_INPUTS];
	int input_count;
	uint64_t input_size; /* of each */
	char *out;
	uint64_t out_size;
	char *updated; /* read and written in place: a residual, of `input_size` bytes */

	unsigned turn_size; /* of the largest operand; a turn takes the same share of each other one
			     */
	bool streams, prefetches;
};

/* Try each way of storing, prefetching and taking turns, and keep the fastest. */
void bare_move_tune(struct bare_move *move);

/* On as many threads as the library uses. Overwrites `out`. */
void bare_move_run(struct bare_move *move);

#endif
