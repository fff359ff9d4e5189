/* Taking runs of elements out of tensors, and the rule for casting a message. */
#include "codecs/files/run.h"

#include "codecs/codec.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/structure.h"

#include <shmbuf/file.h>

#include <string.h>

#define INTERRUPT_PERIOD_NS (100 * NS_PER_MS)

int cast_in_place(struct shmbuf_tensor *tensor, enum shmbuf_dtype dtype, shmbuf_stream stream)
{
	struct shmbuf_tensor cast = { 0 };
	int err = shmbuf_cast(&cast, tensor, dtype, NULL, stream);

	if (err)
		return err;
	shmbuf_tensor_release(tensor);
	*tensor = cast;
	return 0;
}

/* A run of a strided tensor is the end of one row, some whole rows, and the start of another. */
static int gather(char *to, const struct shmbuf_tensor *from, int64_t first, int64_t count,
		  shmbuf_stream stream)
{
	int64_t element_size = (int64_t)shmbuf_dtype_size(from->dtype);
	int64_t row_size = shmbuf_tensor_count(from) / from->shape[0];
	int err = 0;

	for (int64_t length; count && !err;
	     first += length, count -= length, to += length * element_size) {
		struct shmbuf_tensor rows = *from, target;
		int64_t offset = first % row_size;

		rows.data = (char *)from->data + first / row_size * from->strides[0] * element_size;
		if (!offset && count >= row_size) {
			rows.shape[0] = count / row_size;
			length = rows.shape[0] * row_size;
			err = shmbuf_tensor_wrap(&target, to, rows.dtype, rows.rank, rows.shape);
			err = err ? err : shmbuf_tensor_copy(&target, &rows, stream);
		} else {
			rows.rank--;
			memcpy(rows.shape, from->shape + 1, rows.rank * sizeof(int64_t));
			memcpy(rows.strides, from->strides + 1, rows.rank * sizeof(int64_t));
			length = MIN(count, row_size - offset);
			err = gather(to, &rows, offset, length, stream);
		}
	}
	return err;
}

static int extract_raw(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int64_t first,
		       int64_t count, shmbuf_stream stream)
{
	struct shmbuf_tensor source = *tensor;

	if (shmbuf_tensor_is_contiguous(tensor)) {
		flatten(&source);
		if (tensor->device == SHMBUF_CPU) {
			shmbuf_tensor_share(out, &source);
			out->data = (char *)out->data + first * shmbuf_dtype_size(out->dtype);
			out->shape[0] = count;
			return 0;
		}
	}

	int err = shmbuf_tensor_alloc(out, NULL, tensor->dtype, 1, &count);

	return err ? err : gather(out->data, &source, first, count, stream);
}

int run_extract(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int64_t first,
		int64_t count, enum shmbuf_dtype dtype, shmbuf_stream stream)
{
	int err;

	*out = (struct shmbuf_tensor){ 0 };
	if (!count)
		return shmbuf_tensor_wrap(out, NULL, dtype, 1, &count);
	if (tensor->codec != SHMBUF_RAW) {
		err = shmbuf_tensor_alloc(out, NULL, dtype, 1, &count);
		err = err ? err : codec_decode_range(out, tensor, first, stream);
	} else {
		err = extract_raw(out, tensor, first, count, stream);
		err = err || dtype == out->dtype ? err : cast_in_place(out, dtype, stream);
	}
	if (err)
		shmbuf_tensor_release(out);
	return err;
}

static bool is_float(enum shmbuf_dtype dtype)
{
	return shmbuf_dtype_kind(dtype) == SHMBUF_KIND_FLOAT;
}

int check_cast_dtype(enum shmbuf_dtype dtype)
{
	return !dtype || shmbuf_dtype_size(dtype) ? 0 : fail(EINVAL, "%d is not a dtype", dtype);
}

int cast_rule_make_part(struct cast_rule *out, enum shmbuf_dtype dtype,
			const struct shmbuf_message *table, bool has_floats)
{
	bool casts_uint8 = false;

	*out = (struct cast_rule){ dtype, has_floats && is_float(dtype) };
	for (size_t i = 0; i < table->count && is_float(dtype); i++)
		out->floats_only |= is_float(table->entries[i].tensor.dtype);
	for (size_t i = 0; i < table->count && dtype; i++) {
		enum shmbuf_dtype from = table->entries[i].tensor.dtype;

		if (cast_rule_apply(*out, from) != from &&
		    (!shmbuf_dtype_is_computable(from) || !shmbuf_dtype_is_computable(dtype)))
			return fail(EINVAL, "tensor '%.256s' cannot be cast from %s to %s",
				    table->entries[i].name, shmbuf_dtype_name(from),
				    shmbuf_dtype_name(dtype));
		casts_uint8 |= from == SHMBUF_UINT8 && cast_rule_apply(*out, from) != from;
	}
	if (casts_uint8 && message_holds_bytes(table))
		return fail(EINVAL, "the tree has bytes, which a cast to %s would change",
			    shmbuf_dtype_name(dtype));
	return 0;
}

int cast_rule_make(struct cast_rule *out, enum shmbuf_dtype dtype,
		   const struct shmbuf_message *table)
{
	return cast_rule_make_part(out, dtype, table, false);
}

int shmbuf_file_cast_dtypes(const struct shmbuf_message *table, enum shmbuf_dtype dtype,
			    enum shmbuf_dtype *out)
{
	struct cast_rule rule;
	int err = check_cast_dtype(dtype);

	if (!err)
		err = cast_rule_make(&rule, dtype, table);
	for (size_t i = 0; i < table->count && !err; i++)
		out[i] = cast_rule_apply(rule, table->entries[i].tensor.dtype);
	return err;
}

enum shmbuf_dtype cast_rule_apply(struct cast_rule rule, enum shmbuf_dtype dtype)
{
	return !rule.dtype || (rule.floats_only && !is_float(dtype)) ? dtype : rule.dtype;
}

int check_interrupt_when_due(int64_t *due_ns)
{
	int64_t now = coarse_now_ns();
	bool due = *due_ns && now >= *due_ns;

	if (due || !*due_ns)
		*due_ns = now + INTERRUPT_PERIOD_NS;
	return due ? check_interrupt() : 0;
}
