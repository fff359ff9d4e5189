/* Threshold and bitmap messages as ND4J passes them: bare words, whose entries have any order. */
#include "codecs/accumulate/sum.h"
#include "codecs/sparse/sparse.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <inttypes.h>
#include <stdlib.h>

static int by_position(const void *a, const void *b)
{
	uint32_t left = entry_position(*(const int32_t *)a),
		 right = entry_position(*(const int32_t *)b);

	return (left > right) - (left < right);
}

static int check_header(const struct sparse_header *header, uint64_t size)
{
	if (header->format != ND4J_THRESHOLD && header->format != ND4J_BITMAP)
		return fail(EBADMSG, "not an ND4J threshold or bitmap message: its format is %d",
			    header->format);
	if (header->count < 0 || header->entries < 0)
		return fail(EBADMSG, "the ND4J message has a negative count");

	uint64_t wanted = message_size(*header);

	if (size != wanted)
		return fail(EBADMSG,
			    "the ND4J message has %" PRIu64
			    " bytes, but its header calls for %" PRIu64,
			    size, wanted);
	return 0;
}

static int sort_and_check(struct shmbuf_tensor *tensor, const struct sparse_header *header)
{
	uint32_t *body = (uint32_t *)((struct sparse_header *)tensor->data + 1);
	uint32_t unused =
		(0xffffU << header->count % MARKS_PER_WORD & 0xffff) * (MARK_HIT | MARK_SIGN);
	struct payload payload;

	if (header->format == ND4J_BITMAP && body[header->count / MARKS_PER_WORD] & unused)
		return fail(EBADMSG, "the ND4J bitmap marks elements past its %d", header->count);
	if (header->format == ND4J_THRESHOLD &&
	    !ISA_SELECT(sparse_kernels)->in_order(body, header->entries, 0, header->count))
		qsort(body, header->entries, sizeof(*body), by_position);
	return payload_open(&payload, tensor, 0, header->count);
}

int shmbuf_nd4j_import(struct shmbuf_tensor *out, const void *words, uint64_t size,
		       enum shmbuf_dtype dtype, struct shmbuf_pool *pool)
{
	struct shmbuf_tensor tensor;
	struct sparse_header header;

	if (!codec_takes(&threshold_codec, dtype))
		return fail(EINVAL, "an ND4J message cannot decode to %s",
			    shmbuf_dtype_name(dtype));
	if (pool && shmbuf_pool_device(pool) != SHMBUF_CPU)
		return fail(EINVAL, "an ND4J message is imported into a host pool");
	if (size < sizeof(header))
		return fail(EBADMSG, "%" PRIu64 " bytes are too few for an ND4J message", size);
	memcpy(&header, words, sizeof(header));

	int err = check_header(&header, size);

	if (err)
		return err;
	err = tensor_describe(&tensor, dtype, 1, &(int64_t){ header.count });
	if (err)
		return err;
	tensor.codec = header.format == ND4J_BITMAP ? SHMBUF_CODEC_BITMAP : SHMBUF_CODEC_THRESHOLD;
	tensor.encoded_size = size;
	err = tensor_attach(&tensor, pool, SHMBUF_CPU, size);
	if (err)
		return err;
	memcpy(tensor.data, words, size);
	err = sort_and_check(&tensor, &header);
	if (err)
		shmbuf_tensor_release(&tensor);
	else
		*out = tensor;
	return err;
}

int shmbuf_nd4j_export(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		       shmbuf_stream stream)
{
	struct shmbuf_tensor copy;
	struct payload payload;
	int err = shmbuf_tensor_check(tensor);

	if (err)
		return err;
	if (!is_sparse_codec(tensor->codec))
		return fail(EINVAL,
			    "only threshold and bitmap tensors have an ND4J message, and this one "
			    "is %s",
			    shmbuf_codec_name(tensor->codec));
	err = tensor_clone_to(&copy, tensor, SHMBUF_CPU, stream);
	if (err)
		return err;
	err = payload_open(&payload, &copy, 0, shmbuf_tensor_count(&copy));
	if (!err && payload.has_side_map)
		err = fail(EINVAL,
			   "the tensor holds a NaN or an infinity, which an ND4J message cannot");
	if (!err)
		err = shmbuf_tensor_wrap(out, copy.data, SHMBUF_INT32, 1,
					 &(int64_t){ (int64_t)copy.encoded_size / 4 });
	if (err)
		shmbuf_tensor_release(&copy);
	else
		out->buffer = copy.buffer;
	return err;
}
