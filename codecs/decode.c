/* Decoding and casts, which are sums of one input unless a copy or the codec itself will do. */
#include "codecs/accumulate/sum.h"
#include "codecs/match.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>

/* `out` may be zeroed, and will then have `dtype`. */
static int check_cast(const struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		      enum shmbuf_dtype dtype)
{
	int err = sum_check_input(tensor);

	if (err)
		return err;
	if (dtype != tensor->dtype &&
	    (!shmbuf_dtype_is_computable(dtype) || !shmbuf_dtype_is_computable(tensor->dtype)))
		return fail(EINVAL, "cannot cast %s to %s", shmbuf_dtype_name(tensor->dtype),
			    shmbuf_dtype_name(dtype));
	return tensor_is_unset(out) ? 0 : sum_check_out(out);
}

/* An exact codec. The payload moves to the device that decodes it, and the elements on to `out`. */
static int expand(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		  shmbuf_stream stream)
{
	const struct codec *codec = codec_of(tensor);
	int device = codec->on_gpu ? out->device : SHMBUF_CPU;
	bool moves =
		tensor->device != device || (device != SHMBUF_CPU && (uintptr_t)tensor->data % 16);
	bool direct = out->device == device && shmbuf_tensor_is_contiguous(out) &&
		      !tensors_may_overlap(out, tensor);
	struct shmbuf_tensor moved = { 0 }, packed = { 0 };
	struct payload payload;
	int err = moves ? tensor_clone_to(&moved, tensor, device, stream) : 0;

	if (err)
		return err;
	err = payload_open(&payload, moves ? &moved : tensor, 0, shmbuf_tensor_count(tensor));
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
		.rule = { 1, 1, cast_work_type(out->dtype, tensor->dtype), .is_cast = true },
		.stream = stream,
	};

	return sum_run(&sum);
}

/* The whole tiles of a host payload that hold `count` elements from `first` on. */
static int decode_tiles(struct shmbuf_tensor *tiles, const struct shmbuf_tensor *tensor,
			int64_t first, int64_t count)
{
	struct payload payload;
	int err = payload_open(&payload, tensor, first, first + count);

	if (err)
		return err;
	count = (int64_t)round_up(count, CODEC_TILE);
	err = shmbuf_tensor_alloc(tiles, NULL, tensor->dtype, 1, &count);
	for (int64_t done = 0; done < count && !err; done += CODEC_TILE)
		if (!payload.codec->read_tile(&payload, first + done,
					      (char *)tiles->data +
						      done * shmbuf_dtype_size(tensor->dtype)))
			err = sum_fail(NULL, SUM_MALFORMED(tensor->codec));
	return err;
}

/* A sum cannot take complex and opaque elements, so a range of them is a copy from a view. */
static int copy_range(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int64_t first,
		      shmbuf_stream stream)
{
	bool by_tiles = codec_of(tensor)->read_tile && tensor->device == SHMBUF_CPU;
	struct shmbuf_tensor source = { 0 }, view;
	int err = tensor_describe(&view, out->dtype, out->rank, out->shape);

	if (err)
		return err;
	if (by_tiles)
		err = decode_tiles(&source, tensor, first, shmbuf_tensor_count(out));
	else if (tensor->codec == SHMBUF_RAW && shmbuf_tensor_is_contiguous(tensor))
		shmbuf_tensor_share(&source, tensor);
	else
		err = shmbuf_decode(&source, tensor, NULL, stream);
	if (!err) {
		view.data = (char *)source.data +
			    (by_tiles ? 0 : first) * shmbuf_dtype_size(out->dtype);
		view.buffer = source.buffer;
		view.device = source.device;
		err = shmbuf_tensor_copy(out, &view, stream);
	}
	shmbuf_tensor_release(&source);
	return err;
}

int codec_decode_range(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int64_t first,
		       shmbuf_stream stream)
{
	int err = check_cast(out, tensor, out->dtype);

	if (err)
		return err;
	err = sum_check_range(tensor, first, shmbuf_tensor_count(out));
	if (err || !shmbuf_tensor_count(out))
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
	if (out->dtype == tensor->dtype && codec_of(tensor)->decode)
		return expand(out, tensor, stream);
	return cast_range(out, tensor, 0, stream);
}

int shmbuf_cast(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		enum shmbuf_dtype dtype, struct shmbuf_pool *pool, shmbuf_stream stream)
{
	bool is_new = tensor_is_unset(out);
	int err = check_cast(out, tensor, is_new ? dtype : out->dtype);

	if (err)
		return err;
	if (is_new)
		err = sum_allocate_out(out, dtype, tensor->rank, tensor->shape, pool,
				       tensor->device);
	else
		err = sum_check_shape(out, tensor);
	if (err)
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

int decode_check(const struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor)
{
	int err = check_cast(out, tensor, out->dtype);

	if (!err)
		err = sum_check_shape(out, tensor);
	return err ? err : tensor_check_distinct(out);
}

static int decode_entry(struct shmbuf_entry *entry, const struct shmbuf_tensor *base, int device,
			shmbuf_stream stream)
{
	bool moves = device != SHMBUF_SAME_DEVICE && entry->tensor.device != device;
	struct shmbuf_tensor decoded = { 0 };
	struct shmbuf_pool *pool = NULL;

	if (entry->tensor.codec == SHMBUF_RAW && !moves)
		return 0;

	int err = moves ? shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device },
					      &pool)
			: 0;

	if (err)
		return err;
	err = shmbuf_decode_delta(&decoded, &entry->tensor, base, pool, stream);
	if (err)
		return fail_within(err, "tensor '%.256s'", entry->name);
	shmbuf_tensor_release(&entry->tensor);
	entry->tensor = decoded;
	return 0;
}

int shmbuf_message_decode_delta(struct shmbuf_message *message, const struct shmbuf_message *base,
				int device, shmbuf_stream stream)
{
	struct shmbuf_entry *entries = message->entries;
	const struct shmbuf_tensor **bases;
	uint32_t *ties = NULL;
	int err = message_find_bases(message, base, &bases);

	if (!err)
		err = message_find_ties(message, &ties);
	/* Ties follow after a failure too, so that a second try still finds them. */
	for (size_t i = 0; i < message->count; i++) {
		if (ties && ties[i] != i) {
			shmbuf_tensor_release(&entries[i].tensor);
			shmbuf_tensor_share(&entries[i].tensor, &entries[ties[i]].tensor);
		} else if (!err) {
			err = decode_entry(&entries[i], bases ? bases[i] : NULL, device, stream);
		}
	}
	free(ties);
	free(bases);
	return err;
}

int shmbuf_message_decode(struct shmbuf_message *message, int device, shmbuf_stream stream)
{
	return shmbuf_message_decode_delta(message, NULL, device, stream);
}
