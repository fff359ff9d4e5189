/* Reading and writing a codec's bytes with no arithmetic, as the limit on its speed. */
#include "tools/bench/codecs/bare_move.h"

#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"
#include "tools/bench/bench.h"

#include <math.h>

#ifdef __x86_64__
#include <emmintrin.h>
#define WIDEST_LOADS __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST_LOADS
#endif

#define TASK_TURNS 1024
#define PREFETCH_DISTANCE 2048
#define TRIALS 2

typedef uint64_t half_line __attribute__((vector_size(CACHE_LINE / 2), may_alias));

static uint64_t turns_of(const struct bare_move *move)
{
	return div_round_up(MAX(move->input_size, move->out_size), move->turn_size);
}

static inline void store_line(char *to, const half_line *value, bool streams)
{
#ifdef __x86_64__
	if (streams) {
		for (int i = 0; i < 4; i++)
			_mm_stream_si128((__m128i *)to + i, (__m128i){ (*value)[0], (*value)[1] });
		return;
	}
#endif
	(void)streams;
	((half_line *)to)[0] = ((half_line *)to)[1] = *value;
}

WIDEST_LOADS static void move_task(void *context, size_t index)
{
	const struct bare_move move = *(struct bare_move *)context;
	uint64_t turns = turns_of(&move), turn = index * TASK_TURNS;
	/* Lines a turn, with 32 bits of fraction. */
	uint64_t in_pace = (move.input_size / CACHE_LINE << 32) / turns;
	uint64_t out_pace = (move.out_size / CACHE_LINE << 32) / turns;
	uint64_t in = turn * in_pace >> 32, out = turn * out_pace >> 32;
	half_line seen = { 0 };

	for (uint64_t end = MIN(turn + TASK_TURNS, turns); turn++ < end;) {
		uint64_t in_end = turn * in_pace >> 32, out_end = turn * out_pace >> 32;

		for (int k = 0; k < move.input_count; k++) {
			for (uint64_t line = in; line < in_end; line++) {
				const half_line *from =
					(const half_line *)move.inputs[k] + 2 * line;

				if (move.prefetches)
					__builtin_prefetch((const char *)from + PREFETCH_DISTANCE);
				seen |= from[0] | from[1];
			}
		}
		for (uint64_t half = 2 * in; move.updated && half < 2 * in_end; half++) {
			if (move.prefetches)
				__builtin_prefetch(move.updated + half * sizeof(seen) +
						   PREFETCH_DISTANCE);
			((half_line *)move.updated)[half] &= seen;
		}
		for (; out < out_end; out++)
			store_line(move.out + out * CACHE_LINE, &seen, move.streams);
		in = in_end;
	}

	half_line kept = seen;

	__asm__ volatile("" : : "m"(kept));
	__atomic_thread_fence(__ATOMIC_SEQ_CST);
}

void bare_move_run(struct bare_move *move)
{
	parallel_for(div_round_up(turns_of(move), TASK_TURNS), move_task, move);
}

void bare_move_tune(struct bare_move *move)
{
	struct bare_move trial = *move;
	double best = INFINITY;

	for (int i = 0; i < 12 * TRIALS; i++) {
		double start = bench_now();

		trial.streams = i / TRIALS & 1;
		trial.prefetches = i / TRIALS & 2;
		trial.turn_size = 128 << i / TRIALS / 4;
		bare_move_run(&trial);

		double taken = bench_now() - start;

		if (taken < best) {
			best = taken;
			*move = trial;
		}
	}
}
