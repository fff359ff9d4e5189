/* The vector loops, on contiguous elements of one work type, at any alignment. */
#ifndef OPS_CPU_KERNELS_H
#define OPS_CPU_KERNELS_H

#include "ops/step.h"
#include "shmbuf/base/util.h"
#include "shmbuf/simd/isa.h"

/* Elements in one turn of a loop that the compiler makes vectors of. */
#define STRIP 32

/* The most rows that a column loop gathers in the work type, before that goes to the cells. */
#define COLUMN_ROWS 16

/* Element i is at `i & mask`, counted in whole strips: a mask of 0 repeats the first strip. */
struct feed {
	const char *data;
	size_t mask;
};

#define FEED_RUN (~(size_t)0)

/* `count` is a multiple of STRIP. `out` may be an input. */
typedef void map_loop(void *out, const struct feed *in, size_t count);

struct map_loops {
	map_loop *formulas[FORMULA_END];

	/* Fill a strip with one element. */
	void (*spread)(void *strip, const void *element);
};

/* A row loop folds each row into its cell. A column loop folds each column. */
struct fold_block {
	union cell *cells;
	int64_t *places; /* of the extremes so far, if the fold is an index */
	int64_t first_place;
	int64_t width, height;
	const char *x, *y;
	int64_t x_row_stride, y_row_stride;
	bool y_repeats; /* for a row loop: y has one element for each row */
	bool one_cell;	/* for a row loop that is no index: every row goes to the first cell */
};

typedef void fold_loop(const struct fold_block *block);

/* Sums that are worth a loop of their own, so that their terms are never stored. */
enum {
	FOLD_SQUARES = FOLD_END,
	FOLD_DOT, /* from here on they take y */
	FOLD_SQUARED_DIFFERENCES,
	FOLD_DIFFERENCES,
	FOLD_LOOP_END
};

/* Each output is the sum, minimum or maximum of the elements at `taps` bytes from its own. */
struct tap_block {
	char *out;
	const char *x;
	int64_t out_row_stride, x_row_stride;
	int64_t width, height;
	const int64_t *taps;
	int tap_count;
	double divisor;
};

#define PAIR_ROWS 6

/* Adds to `sums`, a line for each row. A line, here and in the panel, is two vectors long. */
struct pair_block {
	void *sums;
	const char *panel, *rows;
	int64_t length, row_count; /* past the count, the last row is taken again */
	int64_t step, row_stride;
};

struct fold_loops {
	int64_t narrowest; /* width for columns and taps; for an index it is STRIP */
	fold_loop *rows[FOLD_LOOP_END];
	fold_loop *columns[FOLD_LOOP_END];

	/* Only for floats. */
	void (*taps)(int fold, const struct tap_block *block);
	void (*pairs)(int fold, const struct pair_block *block);

	/*
	 * The sum, or that of the squares, of every other element of the work type. For float32,
	 * also of rows of float16 or bfloat16.
	 */
	void (*unstaged_rows)(int fold, enum shmbuf_dtype dtype, const struct fold_block *block);
};

/* By work type. */
typedef const struct map_loops *const map_loop_table[SHMBUF_DTYPE_END];
typedef const struct fold_loops *const fold_loop_table[SHMBUF_DTYPE_END];

/* Arithmetic on runs of float16, and then of bfloat16, that gives the same dtype. Most are NULL. */
typedef map_loop *const half_loop_table[2][FORMULA_END];

ISA_DECLARE(half_loop_table, half_loops);
ISA_DECLARE(map_loop_table, map_loops);
ISA_DECLARE(fold_loop_table, fold_loops);

extern const struct map_loops map_loops_u64_portable;
extern const struct fold_loops fold_loops_u64_portable;

/* For the files that define the tables. */
#define LOOPS_OF(name, suffix) ISA(PASTE(name##_, suffix))
#define LOOP_TABLE(name)                                                                           \
	{                                                                                          \
		[SHMBUF_UINT8] = &LOOPS_OF(name, u8),	 [SHMBUF_INT32] = &LOOPS_OF(name, i32),    \
		[SHMBUF_INT64] = &LOOPS_OF(name, i64),	 [SHMBUF_UINT64] = &name##_u64_portable,   \
		[SHMBUF_FLOAT32] = &LOOPS_OF(name, f32), [SHMBUF_FLOAT64] = &LOOPS_OF(name, f64),  \
	}

/* The compiler makes vectors of a loop whose count is fixed, and needs no second one for the rest.
 */
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define EACH_LANE(lane) _Pragma("GCC ivdep") for (int lane = 0; (lane) < STRIP; (lane)++)

#endif
