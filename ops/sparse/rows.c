/* Fetching, checking and sorting the indices of a COO tensor. */
#include "ops/sparse/rows.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <shmbuf/codec.h>

#include <inttypes.h>
#include <string.h>

/* The counters of a digit this wide, and the lines that they fill, stay in the cache. */
#define DIGIT_BITS 11

#define CHECKED_AT_ONCE 128

int fetch_to_host(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		  enum shmbuf_dtype dtype, shmbuf_stream stream)
{
	int err = shmbuf_tensor_alloc(out, NULL, dtype, tensor->rank, tensor->shape);

	return err ? err : shmbuf_decode(out, tensor, NULL, stream);
}

/* The top bit of the result is set if any index is negative or past its `lasts`. */
static uint64_t signs_of(const uint64_t *indices, const uint64_t *lasts, int64_t count)
{
	uint64_t signs = 0;

#pragma GCC unroll 4
	for (int64_t i = 0; i < count; i++)
		signs |= indices[i] | (lasts[i] - indices[i]);
	return signs;
}

/* The bounds are repeated for many rows, so that the check is one vectorised loop. */
static bool are_in_bounds(const struct rows *rows)
{
	const uint64_t *indices = rows->indices.data;
	uint64_t lasts[CHECKED_AT_ONCE], signs = 0;
	int64_t count = rows->count * rows->columns, some = 0;

	while (some + rows->columns <= MIN(count, CHECKED_AT_ONCE))
		for (int axis = 0; axis < rows->columns; axis++)
			lasts[some++] = (uint64_t)rows->shape[axis] - 1;
	for (int64_t done = 0; done < count; done += some)
		signs |= signs_of(indices + done, lasts, MIN(some, count - done));
	return (int64_t)signs >= 0;
}

static int check_bounds(const struct rows *rows)
{
	bool in_bounds = are_in_bounds(rows);

	for (int64_t row = 0; !in_bounds && row < rows->count; row++) {
		const int64_t *index = rows_at(rows, row);

		for (int axis = 0; axis < rows->columns; axis++)
			if ((uint64_t)index[axis] >= (uint64_t)rows->shape[axis])
				return fail(ERANGE,
					    "row %" PRId64 " has the index %" PRId64
					    " on axis %d, whose size is %" PRId64,
					    row, index[axis], axis, rows->shape[axis]);
	}
	return 0;
}

int rows_read(struct rows *rows, const struct shmbuf_coo *coo, shmbuf_stream stream)
{
	int err = shmbuf_coo_check(coo);

	*rows = (struct rows){ .shape = coo->shape };
	if (!err)
		err = fetch_to_host(&rows->indices, &coo->indices, SHMBUF_INT64, stream);
	if (err)
		return err;
	rows->count = coo->indices.shape[0];
	rows->columns = (int)coo->indices.shape[1];
	return check_bounds(rows);
}

void rows_release(struct rows *rows)
{
	shmbuf_tensor_release(&rows->indices);
	shmbuf_tensor_release(&rows->sort_space);
}

static int bits_below(int64_t size)
{
	return size > 1 ? 64 - __builtin_clzll(size - 1) : 0;
}

struct field {
	int column, down, up;
};

/*
 * load_keys() for rows in their original order whose key fits a word. The compiler vectorises it.
 */
static inline __attribute__((always_inline)) void join_columns(uint64_t *restrict words,
							       const struct rows *rows,
							       const struct field *fields,
							       int columns)
{
	const uint64_t *indices = rows->indices.data;

	for (int64_t i = 0, count = rows->count; i < count; i++)
		for (int k = 0; k < columns; k++)
			words[i] |= indices[i * columns + k] << fields[columns - 1 - k].up;
}

/*
 * A row's key is its indices' bits strung together. Put the key's bits from `lowest` on above each
 * row's number, as many as fit.
 */
static void load_keys(uint64_t *words, const struct rows *rows, int row_bits, int lowest)
{
	const uint64_t row_mask = ((uint64_t)1 << row_bits) - 1;
	struct field fields[SHMBUF_MAX_RANK];
	int count = 0;

	for (int column = rows->columns - 1, start = -lowest; column >= 0 && start < 64 - row_bits;
	     column--) {
		int bits = bits_below(rows->shape[column]);

		if (start + bits > 0)
			fields[count++] =
				(struct field){ column, MAX(-start, 0), MAX(start, 0) + row_bits };
		start += bits;
	}
	if (!lowest && count == rows->columns && count <= 2) {
		if (count == 1)
			join_columns(words, rows, fields, 1);
		else
			join_columns(words, rows, fields, 2);
		return;
	}
	for (int64_t i = 0; i < rows->count; i++) {
		uint64_t word = words[i] & row_mask;
		const int64_t *index = rows_at(rows, (int64_t)word);

		for (const struct field *field = fields; field < fields + count; field++)
			word |= (uint64_t)index[field->column] >> field->down << field->up;
		words[i] = word;
	}
}

static void sort_by_digit(uint64_t *restrict to, const uint64_t *from, int64_t count, int shift,
			  int bits)
{
	const uint64_t mask = ((uint64_t)1 << bits) - 1;
	int64_t starts[1 << DIGIT_BITS];

	memset(starts, 0, sizeof(starts[0]) << bits);
#pragma GCC unroll 4
	for (int64_t i = 0; i < count; i++)
		starts[from[i] >> shift & mask]++;
	for (int64_t digit = 0, start = 0; digit <= (int64_t)mask; digit++) {
		int64_t size = starts[digit];

		starts[digit] = start;
		start += size;
	}
#pragma GCC unroll 4
	for (int64_t i = 0; i < count; i++)
		to[starts[from[i] >> shift & mask]++] = from[i];
}

/* A radix sort, from the lowest digit up. */
int rows_sort(struct rows *rows)
{
	int64_t count = rows->count;
	int row_bits = bits_below(count), key_bits = 0;
	int widest_digit = MIN(MAX(row_bits, 4), DIGIT_BITS);
	int err = shmbuf_tensor_alloc(&rows->sort_space, NULL, SHMBUF_UINT64, 2,
				      (int64_t[]){ 2, count });

	if (err)
		return err;

	uint64_t *words = rows->sort_space.data, *spare = words + count;

	for (int column = 0; column < rows->columns; column++)
		key_bits += bits_below(rows->shape[column]);
	for (int64_t i = 0; i < count; i++)
		words[i] = i;
	for (int lowest = 0; lowest < key_bits; lowest += 64 - row_bits) {
		int bits = MIN(key_bits - lowest, 64 - row_bits);
		int digit = (int)div_round_up(bits, div_round_up(bits, widest_digit));

		load_keys(words, rows, row_bits, lowest);
		for (int done = 0; done < bits; done += digit) {
			uint64_t *sorted = spare;

			sort_by_digit(sorted, words, count, row_bits + done, digit);
			spare = words;
			words = sorted;
		}
	}
	for (int64_t i = 0; i < count; i++)
		words[i] &= ((uint64_t)1 << row_bits) - 1;
	rows->order = (int64_t *)words;
	return 0;
}

bool rows_starts_run(const struct rows *rows, int64_t rank)
{
	const int64_t *index = rows_at(rows, rows->order[rank]),
		      *before = rows_at(rows, rows->order[rank - (rank > 0)]);
	bool differs = !rank;

	for (int axis = 0; axis < rows->columns; axis++)
		differs |= index[axis] != before[axis];
	return differs;
}
