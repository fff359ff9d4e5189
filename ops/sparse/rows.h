/* The indices of a COO tensor, in private memory, where they are checked once and then trusted. */
#ifndef OPS_SPARSE_ROWS_H
#define OPS_SPARSE_ROWS_H

#include <shmbuf/ops.h>

struct rows {
	int64_t count;
	int columns;
	const int64_t *shape;
	struct shmbuf_tensor indices;	 /* int64, [count, columns] */
	struct shmbuf_tensor sort_space; /* for sorting */
	int64_t *order; /* the rows' numbers, ascending by index; NULL until sorted */
};

/* Checks the whole tensor. Release `rows` whether this fails or not. */
int rows_read(struct rows *rows, const struct shmbuf_coo *coo, shmbuf_stream stream);
void rows_release(struct rows *rows);

/* A stable sort, which sets `order`. */
int rows_sort(struct rows *rows);

static inline const int64_t *rows_at(const struct rows *rows, int64_t row)
{
	return (const int64_t *)rows->indices.data + row * rows->columns;
}

/* Whether the `rank`-th row in sorted order has another index than the one before it. */
bool rows_starts_run(const struct rows *rows, int64_t rank);

/* A raw, contiguous copy on the host, in `dtype`. */
int fetch_to_host(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		  enum shmbuf_dtype dtype, shmbuf_stream stream);

/* `dense[index] += scale * value` for each row in order. Both are raw, and do not overlap. */
int rows_add(struct shmbuf_tensor *dense, struct rows *rows, const struct shmbuf_tensor *values,
	     double scale, shmbuf_stream stream);

#endif
