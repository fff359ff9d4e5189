/* Decoding and casts, which are sums of one input unless a copy or the codec itself will do. */
#include "codecs/accumulate/sum.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

static int check_castable(enum shmbuf_dtype to, enum shmbuf_dtype from)
{
	if (to != from && (!shmbuf_dtype_is_computable(to) || !shmbuf_dtype_is_computable(from)))
		return fail(EINVAL, "cannot cast %s to %s", shmbuf_dtype_name(from),
			    shmbuf_dtype_name(to));
	return 0;
}

/* The payload goes to where it is decoded, and the elements on to `out` if they cannot go there. */
static int expand(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		  shmbuf_stream stream)
{
	const struct codec *codec = codec_find(tensor->codec);
	int device = codec->on_gpu ? out->device : SHMBUF_CPU, err = 0;
	bool moves =
		tensor->device != device || (device != SHMBUF_CPU && (uintptr_t)tensor->data % 16);
	bool direct = out->device == device && shmbuf_tensor_is_contiguous(out) &&
		      !tensors_overlap(out, tensor);
	struct shmbuf_tensor moved = { 0 }, packed = { 0 };
	struct payload payload;

	/* A payload is checked on the host: before it leaves, or after it arrives. */
	if (moves && !(err = payload_open(&payload, tensor, 0, shmbuf_tensor_count(tensor))))
		err = tensor_clone_to(&moved, tensor, device, stream);
	if (!err)
		err = payload_open(&payload, moves ? &moved : tensor, 0,
				   shmbuf_tensor_count(tensor));
	if (!err && !direct)
		err = sum_allocate_out(&packed, out->dtype, out->rank, out->shape, NULL, device);
	if (!err)
		err = codec->decode(&payload, direct ? out->data : packed.data, stream);
	if (!err && !direct)
		err = shmbuf_tensor_copy(out, &packed, stream);
	shmbuf_tensor_release(&packed);
	shmbuf_tensor_release(&moved);
	return err;
}

static int cast_range(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int64_t first,
		      shmbuf_stream stream)
{
	struct sum sum = {
		.out = out,
		.inputs = tensor,
		.input_count = 1,
		.first = first,
		.count = shmbuf_tensor_count(out),
		.rule = { .divisor = 1,
			  .scale = 1,
			  .work = cast_work_type(out->dtype, tensor->dtype),
			  .is_cast = true },
		.stream = stream,
	};

	return sum_run(&sum);
}

/* Complex elements are never computed on, so a range of them is a copy from a view. */
static int copy_range(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int64_t first,
		      shmbuf_stream stream)
{
	struct shmbuf_tensor whole = { 0 }, view;
	int err = 0;

	if (tensor->codec == SHMBUF_RAW && shmbuf_tensor_is_contiguous(tensor))
		shmbuf_tensor_share(&whole, tensor);
	else
		err = shmbuf_decode(&whole, tensor, NULL, stream);
	if (!err && !(err = tensor_describe(&view, out->dtype, out->rank, out->shape))) {
		view.data = (char *)whole.data + first * shmbuf_dtype_size(out->dtype);
		view.buffer = whole.buffer;
		view.device = whole.device;
		err = shmbuf_tensor_copy(out, &view, stream);
	}
	shmbuf_tensor_release(&whole);
	return err;
}

int codec_decode_range(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int64_t first,
		       shmbuf_stream stream)
{
	int err = sum_check_input(tensor);

	if (err || (err = sum_check_out(out)) ||
	    (err = check_castable(out->dtype, tensor->dtype)) ||
	    (err = sum_check_range(tensor, first, shmbuf_tensor_count(out))) ||
	    !shmbuf_tensor_count(out))
		return err;
	if (!shmbuf_dtype_is_computable(out->dtype))
		return copy_range(out, tensor, first, stream);
	return cast_range(out, tensor, first, stream);
}

static int cast_whole(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		      shmbuf_stream stream)
{
	if (out->dtype == tensor->dtype && tensor->codec == SHMBUF_RAW)
		return shmbuf_tensor_copy(out, tensor, stream);
	if (out->dtype == tensor->dtype && codec_find(tensor->codec)->decode)
		return expand(out, tensor, stream);
	return cast_range(out, tensor, 0, stream);
}

int shmbuf_cast(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		enum shmbuf_dtype dtype, struct shmbuf_pool *pool, shmbuf_stream stream)
{
	bool is_new = tensor_is_unset(out);
	int err = sum_check_input(tensor);

	if (err || (!is_new && (err = sum_check_out(out))) ||
	    (err = check_castable(is_new ? dtype : out->dtype, tensor->dtype)))
		return err;
	if (!is_new && !tensor_same_shape(out, tensor))
		return fail(EINVAL, "the output's shape is %s, but the input's is %s",
			    format_shape(out).text, format_shape(tensor).text);
	if (is_new &&
	    (err = sum_allocate_out(out, dtype, tensor->rank, tensor->shape, pool, tensor->device)))
		return err;
	err = cast_whole(out, tensor, stream);
	if (err && is_new)
		shmbuf_tensor_release(out);
	return err;
}

int shmbuf_decode(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		  struct shmbuf_pool *pool, shmbuf_stream stream)
{
	return shmbuf_cast(out, tensor, tensor->dtype, pool, stream);
}

int shmbuf_message_decode(struct shmbuf_message *message, int device, shmbuf_stream stream)
{
	struct shmbuf_pool *pool = NULL;
	int err = 0;

	for (size_t i = 0; i < message->count; i++) {
		struct shmbuf_entry *entry = &message->entries[i];
		struct shmbuf_tensor decoded = { 0 };
		bool moves = device != SHMBUF_SAME_DEVICE && entry->tensor.device != device;

		if (entry->tensor.codec == SHMBUF_RAW && !moves)
			continue;
		if (moves && !pool &&
		    (err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device },
					       &pool)))
			return err;
		if ((err = shmbuf_decode(&decoded, &entry->tensor, moves ? pool : NULL, stream)))
			return fail_within(err, "tensor '%.256s'", entry->name);
		shmbuf_tensor_release(&entry->tensor);
		entry->tensor = decoded;
	}
	return 0;
}
