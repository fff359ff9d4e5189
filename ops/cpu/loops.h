/* The vector loops, on contiguous elements of one work type, at any alignment. */
#ifndef OPS_CPU_LOOPS_H
#define OPS_CPU_LOOPS_H

#include "ops/kernel/kernel.h"
#include "shmbuf/base/util.h"
#include "shmbuf/simd/isa.h"

/* Elements in one iteration of a loop that the compiler vectorises. */
#define STRIP 32

/* The most rows that a column loop reduces in the work type before it updates the accumulators. */
#define COLUMN_ROWS 16

/* The strip that starts at element i is at `i & mask`, so a mask of 0 repeats the first strip. */
struct loop_input {
	const char *data;
	size_t mask;
};

#define INPUT_IS_RUN (~(size_t)0)

static inline const void *strip_at(struct loop_input input, size_t i, size_t size)
{
	return input.data + (i & input.mask) * size;
}

/* `count` is a multiple of STRIP. `out` may be an input. */
typedef void map_loop(void *out, const struct loop_input *in, size_t count);

struct map_loops {
	map_loop *formulas[FORMULA_END];

	/* Fill a strip with one element. It has room for STRIP of the widest type. */
	void (*splat)(void *strip, const void *element);
};

/* A row loop reduces each row into its accumulator. A column loop reduces each column. */
struct reduce_block {
	union scalar *accs;
	int64_t *indices; /* of the extremes so far, for argmin and argmax */
	int64_t first_index;
	int64_t width, height;
	const char *x, *y;
	int64_t x_row_stride, y_row_stride;
	bool y_repeats; /* for a row loop: y has one element for each row */
	bool one_acc;	/* for a row loop without indices: all rows share an accumulator */
	bool of_bools;	/* an extreme of them is often known from a row's first elements */
};

typedef void reduce_loop(const struct reduce_block *block);

/* Sums that are worth a loop of their own, so that their terms are never stored. */
enum {
	REDUCE_SQUARES = REDUCE_END,
	REDUCE_NONZEROS, /* only for integers */
	REDUCE_DOT,	 /* from here on they take y */
	REDUCE_SQUARED_DIFFERENCES,
	REDUCE_DIFFERENCES,
	REDUCE_LOOP_END
};

/* Each output is the sum, minimum or maximum of a window: the elements at `offsets`, in bytes. */
struct window_block {
	char *out;
	const char *x;
	int64_t out_row_stride, x_row_stride;
	int64_t width, height;
	const int64_t *offsets;
	int offset_count;
	double divisor;
	bool of_bools; /* any byte but 0 counts as 1 */
};

#define PAIR_ROWS 6

/*
 * Adds to `sums`, which has two vectors for each row. The panel has two for each element of a row.
 */
struct pair_block {
	void *sums;
	const char *panel, *rows;
	int64_t length, row_count; /* past the count, the last row is taken again */
	int64_t stride, row_stride;
};

struct reduce_loops {
	int64_t narrowest; /* least width for columns and windows; STRIP with indices */
	reduce_loop *rows[REDUCE_LOOP_END];
	reduce_loop *columns[REDUCE_LOOP_END];

	/* For integers, only the extremes. */
	void (*windows)(int reduce, const struct window_block *block);

	/* Only for floats. */
	void (*pairs)(int reduce, const struct pair_block *block);

	/*
	 * The sum, that of the squares, or an extreme: of rows that are every other element of the
	 * work type; for float32, also of rows or columns of float16 or bfloat16.
	 */
	void (*unstaged)(int reduce, enum shmbuf_dtype dtype, bool by_columns,
			 const struct reduce_block *block);
};

/* By work type. */
typedef const struct map_loops *const map_loop_table[SHMBUF_DTYPE_END];
typedef const struct reduce_loops *const reduce_loop_table[SHMBUF_DTYPE_END];

/*
 * The cheap formulas from and to float16, and then bfloat16; the others are NULL. An input that
 * repeats is a strip of float32.
 */
typedef map_loop *const half_loop_table[2][FORMULA_END];

ISA_DECLARE(half_loop_table, half_loops);
ISA_DECLARE(map_loop_table, map_loops);
ISA_DECLARE(reduce_loop_table, reduce_loops);

extern const struct map_loops map_loops_u64_portable;
extern const struct reduce_loops reduce_loops_u64_portable;

/* For the files that define the tables. */
#define LOOPS_OF(name, suffix) ISA(PASTE(name##_, suffix))
#define LOOP_TABLE(name)                                                                           \
	{                                                                                          \
		[SHMBUF_INT8] = &LOOPS_OF(name, i8),	 [SHMBUF_INT16] = &LOOPS_OF(name, i16),    \
		[SHMBUF_UINT8] = &LOOPS_OF(name, u8),	 [SHMBUF_INT32] = &LOOPS_OF(name, i32),    \
		[SHMBUF_INT64] = &LOOPS_OF(name, i64),	 [SHMBUF_UINT64] = &name##_u64_portable,   \
		[SHMBUF_FLOAT32] = &LOOPS_OF(name, f32), [SHMBUF_FLOAT64] = &LOOPS_OF(name, f64),  \
	}

/* An output may be an input, which a compiler would otherwise test for and then go scalar. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wpass-failed" /* some formulas have no vector instruction */
#define LANES_ARE_INDEPENDENT _Pragma("clang loop vectorize(assume_safety) unroll(disable)")
#else
#define LANES_ARE_INDEPENDENT _Pragma("GCC ivdep")
#endif

/* With a fixed count, the compiler vectorises the loop and adds no scalar remainder loop. */
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define EACH_LANE(lane) LANES_ARE_INDEPENDENT for (int lane = 0; (lane) < STRIP; (lane)++)

#endif
