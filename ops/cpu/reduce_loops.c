/* The vector loops of the reductions, compiled for each instruction set. */
#include "ops/cpu/loops.h"

#include "codecs/cast/vec_put.h"
#include "ops/cpu/vec_float.h"

#include <stdlib.h>

/*
 * To bound the rounding error, at most this many values are added in a row, at each of two levels.
 */
#define SHORT_SUM 8

/* Independent vector accumulators, which hide the latency of an addition. */
#define CHAINS 4

/* One core reads memory faster in several places at once, so a row this long has one per chain. */
#define SHORTEST_SPLIT_ROW ((int64_t)(32 * KIB))

#define SCANS_AT_ONCE 8

#define UNROLLED _Pragma("GCC unroll 16")

#define FOUR_LANES(first, bit)                                                                     \
	(first) ^ (bit), ((first) + 1) ^ (bit), ((first) + 2) ^ (bit), ((first) + 3) ^ (bit)

#define DEFINE_REDUCE(name, reduce, rows, columns)                                                 \
	static void TYPED(rows_##name)(const struct reduce_block *block)                           \
	{                                                                                          \
		TYPED(rows)(reduce, block);                                                        \
	}                                                                                          \
	static void TYPED(columns_##name)(const struct reduce_block *block)                        \
	{                                                                                          \
		TYPED(columns)(reduce, block);                                                     \
	}

#define LIST_REDUCE(name, reduce)                                                                  \
	.rows[reduce] = TYPED(rows_##name), .columns[reduce] = TYPED(columns_##name)

/* Sets `left` to each strip's first column, and `taken` to its lanes that an earlier one had. */
#define EACH_STRIP(left, taken, width)                                                             \
	for (int64_t next = 0, left, taken;                                                        \
	     (left) = MIN(next, (width) - STRIP), (taken) = next - (left), next < (width);         \
	     next += STRIP)

#define TYPED_CODE "ops/cpu/reduce_typed.h"
#include "ops/kernel/each_type.h"

reduce_loop_table ISA(reduce_loops) = LOOP_TABLE(reduce_loops);
