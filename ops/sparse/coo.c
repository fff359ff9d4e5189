/* COO tensors: checking, sorting, coalescing, accumulating, and carrying them in messages. */
#include "ops/job.h"
#include "ops/run.h"
#include "ops/sparse/rows.h"

#include <shmbuf/codec.h>

#include <stdio.h>

void shmbuf_coo_release(struct shmbuf_coo *coo)
{
	if (!coo)
		return;
	shmbuf_tensor_release(&coo->indices);
	shmbuf_tensor_release(&coo->values);
	coo->rank = 0;
}

/* Only for its shape, which may be far larger than any memory. */
static struct shmbuf_tensor dense_shape(const struct shmbuf_coo *coo)
{
	struct shmbuf_tensor dense = { .rank = coo->rank };

	memcpy(dense.shape, coo->shape, coo->rank * sizeof(coo->shape[0]));
	return dense;
}

int shmbuf_coo_check(const struct shmbuf_coo *coo)
{
	const struct shmbuf_tensor *indices = &coo->indices, *values = &coo->values;
	int err = shmbuf_tensor_check(indices);

	if (!err)
		err = shmbuf_tensor_check(values);
	if (err)
		return err;
	if (coo->rank < 1 || coo->rank > SHMBUF_MAX_RANK)
		return fail(EINVAL, "a sparse tensor has 1 to %d axes, not %d", SHMBUF_MAX_RANK,
			    coo->rank);

	struct shmbuf_tensor dense = dense_shape(coo);

	for (int axis = 0; axis < coo->rank; axis++)
		if (coo->shape[axis] < 0)
			return fail(EINVAL, "the shape %s has a negative size",
				    format_shape(&dense).text);
	if ((indices->dtype != SHMBUF_INT32 && indices->dtype != SHMBUF_INT64) ||
	    indices->rank != 2 || indices->shape[1] < 1 || indices->shape[1] > coo->rank)
		return fail(EINVAL,
			    "the indices must be int32 or int64, with a row of 1 to %d for each "
			    "value, not %s %s",
			    coo->rank, shmbuf_dtype_name(indices->dtype),
			    format_shape(indices).text);

	int columns = (int)indices->shape[1], further = coo->rank - columns;

	if (values->rank != 1 + further || values->shape[0] != indices->shape[0] ||
	    memcmp(values->shape + 1, coo->shape + columns, further * sizeof(coo->shape[0])) != 0)
		return fail(EINVAL,
			    "values of shape %s do not suit indices of shape %s in a tensor of "
			    "shape %s",
			    format_shape(values).text, format_shape(indices).text,
			    format_shape(&dense).text);
	return 0;
}

static inline __attribute__((always_inline)) void
gather_sized(char *to, const char *from, const int64_t *order, int64_t count, size_t size)
{
#pragma GCC unroll 4
	for (int64_t i = 0; i < count; i++)
		memcpy(to + i * size, from + order[i] * size, size);
}

/* `out[i] = from[order[i]]`, where `from` is contiguous and on the host. */
static int gather(struct shmbuf_tensor *out, const struct shmbuf_tensor *from, const int64_t *order,
		  int64_t count)
{
	struct shmbuf_tensor like = *from;

	like.shape[0] = count;

	int err = shmbuf_tensor_alloc(out, NULL, like.dtype, like.rank, like.shape);
	size_t size = err || !count ? 0 : shmbuf_tensor_nbytes(out) / count;

	if (size == 4)
		gather_sized(out->data, from->data, order, count, 4);
	else if (size == 8)
		gather_sized(out->data, from->data, order, count, 8);
	else if (size == 16)
		gather_sized(out->data, from->data, order, count, 16);
	else if (size)
		gather_sized(out->data, from->data, order, count, size);
	return err;
}

static int check_sortable(const struct shmbuf_tensor *tensor)
{
	if (tensor->codec != SHMBUF_RAW)
		return fail(EINVAL, "an encoded tensor cannot be sorted in place");
	return check_output(tensor, tensor);
}

int shmbuf_coo_sort(struct shmbuf_coo *coo, shmbuf_stream stream)
{
	struct shmbuf_tensor values = { 0 }, sorted_indices = { 0 }, sorted_values = { 0 };
	struct rows rows;
	int err = rows_read(&rows, coo, stream);

	if (!err)
		err = check_sortable(&coo->indices);
	if (!err)
		err = check_sortable(&coo->values);
	if (!err)
		err = rows_sort(&rows);
	if (!err)
		err = fetch_to_host(&values, &coo->values, coo->values.dtype, stream);
	if (!err)
		err = gather(&sorted_indices, &rows.indices, rows.order, rows.count);
	if (!err)
		err = gather(&sorted_values, &values, rows.order, rows.count);
	if (!err)
		err = shmbuf_decode(&coo->indices, &sorted_indices, NULL, stream);
	if (!err)
		err = shmbuf_tensor_copy(&coo->values, &sorted_values, stream);
	shmbuf_tensor_release(&sorted_values);
	shmbuf_tensor_release(&sorted_indices);
	shmbuf_tensor_release(&values);
	rows_release(&rows);
	return err;
}

static int check_addable(enum shmbuf_dtype to, enum shmbuf_dtype from, double scale)
{
	if (to == SHMBUF_BOOL || !shmbuf_dtype_is_computable(to) ||
	    !shmbuf_dtype_is_computable(from) || dtype_class(to) < dtype_class(from))
		return fail(EINVAL, "%s values cannot be added up in %s", shmbuf_dtype_name(from),
			    shmbuf_dtype_name(to));
	if (is_integer(to) && (scale != rint(scale) || fabs(scale) >= 0x1p63))
		return fail(EINVAL, "integers take only a whole scale, not %g", scale);
	return 0;
}

static int allocate_zeros(struct shmbuf_tensor *out, struct shmbuf_pool *pool,
			  const struct shmbuf_tensor *values, int rank, const int64_t *shape)
{
	int err = pool ? 0
		       : shmbuf_pool_default(
				 &(struct shmbuf_pool_options){ .device = values->device }, &pool);

	return err ? err : shmbuf_tensor_zeros(out, pool, values->dtype, rank, shape);
}

static int add_values(struct shmbuf_tensor *dense, struct rows *rows,
		      const struct shmbuf_tensor *values, double scale, shmbuf_stream stream)
{
	struct shmbuf_tensor copy;

	if (values->codec == SHMBUF_RAW && values->device == dense->device &&
	    !tensors_may_overlap(dense, values))
		return rows_add(dense, rows, values, scale, stream);

	int err = decode_on(dense->device, &copy, values, stream);

	if (!err)
		err = rows_add(dense, rows, &copy, scale, stream);
	shmbuf_tensor_release(&copy);
	return err;
}

int shmbuf_coo_accumulate(struct shmbuf_tensor *dense, const struct shmbuf_coo *coo, double scale,
			  shmbuf_stream stream)
{
	bool is_new = tensor_is_unset(dense);
	struct shmbuf_tensor expected;
	struct rows rows;
	int err = rows_read(&rows, coo, stream);

	if (!err) {
		expected = dense_shape(coo);
		err = is_new ? allocate_zeros(dense, NULL, &coo->values, coo->rank, coo->shape)
			     : check_output(dense, &expected);
	}
	if (!err)
		err = check_addable(dense->dtype, coo->values.dtype, scale);
	if (!err)
		err = add_values(dense, &rows, &coo->values, scale, stream);
	if (err && is_new)
		shmbuf_tensor_release(dense);
	rows_release(&rows);
	return err;
}

/* Number the runs of duplicates, and leave one row of each at the start of `rows->order`. */
static int number_runs(struct rows *runs, struct rows *rows, int64_t *count)
{
	int err = shmbuf_tensor_alloc(&runs->indices, NULL, SHMBUF_INT64, 1, &rows->count);
	int64_t *run_of_row = runs->indices.data;

	for (int64_t rank = 0; !err && rank < rows->count; rank++) {
		if (rows_starts_run(rows, rank))
			rows->order[(*count)++] = rows->order[rank];
		run_of_row[rows->order[rank]] = *count - 1;
	}
	return err;
}

/* The values are accumulated into a dense tensor that has a row for each run. */
static int coalesce(struct shmbuf_coo *out, const struct shmbuf_coo *coo, struct rows *rows,
		    struct shmbuf_pool *pool, shmbuf_stream stream)
{
	struct shmbuf_tensor like = coo->values, indices = { 0 };
	struct rows runs = { .count = rows->count, .columns = 1, .shape = like.shape };

	like.shape[0] = 0;

	int err = number_runs(&runs, rows, &like.shape[0]);

	if (!err)
		err = allocate_zeros(&out->values, pool, &like, like.rank, like.shape);
	if (!err)
		err = gather(&indices, &rows->indices, rows->order, like.shape[0]);
	if (!err)
		err = shmbuf_cast(&out->indices, &indices, coo->indices.dtype,
				  shmbuf_buffer_pool(out->values.buffer), stream);
	if (!err)
		err = add_values(&out->values, &runs, &coo->values, 1, stream);
	shmbuf_tensor_release(&indices);
	rows_release(&runs);
	return err;
}

int shmbuf_coo_coalesce(struct shmbuf_coo *out, const struct shmbuf_coo *coo,
			struct shmbuf_pool *pool, shmbuf_stream stream)
{
	struct shmbuf_coo merged = { .rank = coo->rank };
	struct rows rows;
	int err = rows_read(&rows, coo, stream);

	memcpy(merged.shape, coo->shape, sizeof(merged.shape));
	if (!err)
		err = check_addable(coo->values.dtype, coo->values.dtype, 1);
	if (!err)
		err = rows_sort(&rows);
	if (!err)
		err = coalesce(&merged, coo, &rows, pool, stream);
	rows_release(&rows);
	if (err)
		shmbuf_coo_release(&merged);
	else
		*out = merged;
	return err;
}

enum part {
	INDICES,
	VALUES,
	SHAPE,
	PARTS
};

struct part_name {
	char text[SHMBUF_MAX_NAME + 16]; /* room for a name past the limit, which is then refused */
};

static struct part_name part_name(const char *name, enum part part)
{
	static const char *const suffixes[PARTS] = { "indices", "values", "shape" };
	struct part_name out;

	snprintf(out.text, sizeof(out.text), "%s.%s", name, suffixes[part]);
	return out;
}

int shmbuf_message_add_coo(struct shmbuf_message *message, const char *name, struct shmbuf_coo *coo)
{
	struct shmbuf_tensor parts[PARTS];
	size_t before = message->count;
	int err = shmbuf_coo_check(coo);

	if (!err)
		err = shmbuf_tensor_alloc(&parts[SHAPE], NULL, SHMBUF_INT64, 1,
					  &(int64_t){ coo->rank });
	if (err)
		return err;
	memcpy(parts[SHAPE].data, coo->shape, coo->rank * sizeof(coo->shape[0]));
	shmbuf_tensor_share(&parts[INDICES], &coo->indices);
	shmbuf_tensor_share(&parts[VALUES], &coo->values);
	for (enum part part = 0; part < PARTS; part++) {
		if (!err)
			err = shmbuf_message_add(message, part_name(name, part).text, &parts[part]);
		if (err)
			shmbuf_tensor_release(&parts[part]);
	}
	while (err && message->count > before)
		shmbuf_tensor_release(&message->entries[--message->count].tensor);
	if (!err)
		shmbuf_coo_release(coo);
	return err;
}

int shmbuf_message_find_coo(struct shmbuf_coo *out, const struct shmbuf_message *message,
			    const char *name)
{
	const struct shmbuf_tensor *parts[PARTS];
	struct shmbuf_tensor shape;
	struct shmbuf_coo coo = { 0 };

	for (enum part part = 0; part < PARTS; part++) {
		parts[part] = shmbuf_message_find(message, part_name(name, part).text);
		if (!parts[part])
			return fail(ENOENT, "the message has no tensor '%.256s'",
				    part_name(name, part).text);
	}
	if (parts[SHAPE]->dtype != SHMBUF_INT64 || parts[SHAPE]->rank != 1 ||
	    parts[SHAPE]->shape[0] > SHMBUF_MAX_RANK)
		return fail(EINVAL, "'%.256s' is not a shape", part_name(name, SHAPE).text);
	coo.indices = *parts[INDICES];
	coo.values = *parts[VALUES];
	coo.rank = (int)parts[SHAPE]->shape[0];

	int err = shmbuf_tensor_wrap(&shape, coo.shape, SHMBUF_INT64, 1, parts[SHAPE]->shape);

	if (!err)
		err = shmbuf_decode(&shape, parts[SHAPE], NULL, NULL);
	if (!err)
		err = shmbuf_coo_check(&coo);
	if (err)
		return err;
	shmbuf_buffer_ref(coo.indices.buffer);
	shmbuf_buffer_ref(coo.values.buffer);
	*out = coo;
	return 0;
}
