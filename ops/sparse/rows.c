#include "ops/sparse/rows.h"

#include "shmbuf/error.h"
#include "shmbuf/util.h"

#include <shmbuf/codec.h>

#include <inttypes.h>
#include <string.h>

/* The counters of a digit this wide, and the lines that they fill, stay in the cache. */
#define DIGIT_BITS 11

int fetch_to_host(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		  enum shmbuf_dtype dtype, shmbuf_stream stream)
{
	int err = shmbuf_tensor_alloc(out, NULL, dtype, tensor->rank, tensor->shape);

	return err ? err : shmbuf_decode(out, tensor, NULL, stream);
}

/* The top bit is set in a negative index, and in the distance from one too large to the last. */
static bool are_in_bounds(const int64_t *indices, int64_t count, int64_t step, int64_t size)
{
	uint64_t signs = 0;

	for (int64_t i = 0; i < count; i++)
		signs |= (uint64_t)indices[i * step] |
			 ((uint64_t)size - 1 - (uint64_t)indices[i * step]);
	return (int64_t)signs >= 0;
}

static int check_bounds(const struct rows *rows)
{
	bool in_bounds = true;

	for (int axis = 0; rows->count && axis < rows->columns; axis++)
		in_bounds &= are_in_bounds(rows_at(rows, 0) + axis, rows->count, rows->columns,
					   rows->shape[axis]);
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
	if (err || (err = fetch_to_host(&rows->indices, &coo->indices, SHMBUF_INT64, stream)))
		return err;
	rows->count = coo->indices.shape[0];
	rows->columns = (int)coo->indices.shape[1];
	return check_bounds(rows);
}

void rows_release(struct rows *rows)
{
	shmbuf_tensor_release(&rows->indices);
	shmbuf_tensor_release(&rows->room);
}

static int bits_below(int64_t size)
{
	return size > 1 ? 64 - __builtin_clzll(size - 1) : 0;
}

/*
 * A row's key is its indices' bits strung together. Put the key's bits from `lowest` on above each
 * row's number, as many as fit.
 */
static void load_keys(uint64_t *words, const struct rows *rows, int row_bits, int lowest)
{
	const uint64_t row_mask = ((uint64_t)1 << row_bits) - 1;
	struct field {
		int column, down, up;
	} fields[SHMBUF_MAX_RANK];
	int count = 0;

	for (int column = rows->columns - 1, start = -lowest; column >= 0 && start < 64 - row_bits;
	     column--) {
		int bits = bits_below(rows->shape[column]);

		if (start + bits > 0)
			fields[count++] =
				(struct field){ column, MAX(-start, 0), MAX(start, 0) + row_bits };
		start += bits;
	}
	for (int64_t i = 0; i < rows->count; i++) {
		uint64_t word = words[i] & row_mask;
		const int64_t *index = rows_at(rows, (int64_t)word);

		for (const struct field *field = fields; field < fields + count; field++)
			word |= (uint64_t)index[field->column] >> field->down << field->up;
		words[i] = word;
	}
}

static void sort_by_digit(uint64_t *to, const uint64_t *from, int64_t count, int shift, int bits)
{
	const uint64_t mask = ((uint64_t)1 << bits) - 1;
	int64_t starts[1 << DIGIT_BITS];

	memset(starts, 0, sizeof(starts[0]) << bits);
	for (int64_t i = 0; i < count; i++)
		starts[from[i] >> shift & mask]++;
	for (int64_t digit = 0, start = 0; digit <= (int64_t)mask; digit++) {
		int64_t size = starts[digit];

		starts[digit] = start;
		start += size;
	}
	for (int64_t i = 0; i < count; i++)
		to[starts[from[i] >> shift & mask]++] = from[i];
}

/* A radix sort, from the lowest digit up. */
int rows_sort(struct rows *rows)
{
	int row_bits = bits_below(rows->count), key_bits = 0;
	int widest_digit = MIN(MAX(row_bits, 4), DIGIT_BITS);
	int err = shmbuf_tensor_alloc(&rows->room, NULL, SHMBUF_UINT64, 2,
				      (int64_t[]){ 2, rows->count });

	if (err)
		return err;

	uint64_t *words = rows->room.data, *spare = words + rows->count;

	for (int column = 0; column < rows->columns; column++)
		key_bits += bits_below(rows->shape[column]);
	for (int64_t i = 0; i < rows->count; i++)
		words[i] = i;
	for (int lowest = 0; lowest < key_bits; lowest += 64 - row_bits) {
		int bits = MIN(key_bits - lowest, 64 - row_bits);
		int digit = (int)div_round_up(bits, div_round_up(bits, widest_digit));

		load_keys(words, rows, row_bits, lowest);
		for (int done = 0; done < bits; done += digit) {
			uint64_t *sorted = spare;

			sort_by_digit(sorted, words, rows->count, row_bits + done, digit);
			spare = words;
			words = sorted;
		}
	}
	for (int64_t i = 0; i < rows->count; i++)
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
