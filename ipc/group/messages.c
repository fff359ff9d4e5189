/*
 * Collectives on all the tensors of a message. The ranks first agree on the whole message. Small
 * tensors are then packed into a bucket for each dtype, and each bucket and each large tensor is a
 * call of its own. Nothing is written until every call that can be refused has succeeded.
 */
#include "codecs/accumulate/sum.h"
#include "ipc/group/group_private.h"

#include <stdio.h>
#include <stdlib.h>

/* From here on, packing costs more than a call. */
#define UNPACKED_BYTES (256 * KIB)

#define FNV_OFFSET 0xcbf29ce484222325
#define FNV_PRIME 0x100000001b3

struct item {
	struct shmbuf_tensor *tensor;
	struct shmbuf_tensor *copy; /* is used in its place, or NULL */
	bool is_packed;
	int64_t first; /* in its bucket */
};

struct packing {
	struct call *call;
	const struct shmbuf_message *message;
	struct request request; /* all but its tensors */
	bool reads, writes;	/* this rank's tensors */
	struct item *items;
	struct bucket {
		struct shmbuf_tensor tensor; /* zeroed if no tensor is packed into it */
		int64_t count;
	} buckets[SHMBUF_DTYPE_END];
};

static uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t size)
{
	for (size_t i = 0; i < size; i++)
		hash = (hash ^ ((const uint8_t *)bytes)[i]) * FNV_PRIME;
	return hash;
}

static void add_to_signature(struct signature *signature, const struct shmbuf_entry *entry)
{
	const struct shmbuf_tensor *tensor = &entry->tensor;
	uint64_t hash = signature->shape[MESSAGE_DIGEST];

	hash = hash_bytes(hash, entry->name, strlen(entry->name) + 1);
	hash = hash_bytes(hash, (uint8_t[]){ tensor->dtype, tensor->rank }, 2);
	hash = hash_bytes(hash, tensor->shape, tensor->rank * sizeof(*tensor->shape));
	signature->shape[MESSAGE_DIGEST] = (int64_t)hash;
	signature->shape[MESSAGE_BYTES] += (int64_t)shmbuf_tensor_nbytes(tensor);
	signature->shape[MESSAGE_TENSORS]++;
}

/* Whether a tensor before it, which is also changed where it lies, shares memory with it. */
static bool shares_memory(const struct packing *packing, const struct item *item)
{
	for (const struct item *other = packing->items; other < item; other++)
		if (!other->is_packed && !other->copy &&
		    tensors_may_overlap(other->tensor, item->tensor))
			return true;
	return false;
}

static int copy_item(struct item *item, int device, shmbuf_stream stream)
{
	item->copy = calloc(1, sizeof(*item->copy));
	return item->copy ? tensor_clone_to(item->copy, item->tensor, device, stream)
			  : fail_alloc();
}

/* What is packed depends only on what the ranks agree on. What is copied may differ among them. */
static int plan_item(struct packing *packing, struct item *item)
{
	const struct shmbuf_reduce_options *options = packing->request.options;
	const struct shmbuf_tensor *tensor = item->tensor;
	struct call *call = packing->call;
	bool has_codec = call->signature.codec != SHMBUF_CODEC_RAW;
	int err = check_raw(tensor);

	if (!err && packing->writes)
		err = check_raw_output(tensor);
	if (err)
		return err;
	call->signature.dtype = tensor->dtype;
	err = options ? call_describe_reduction(call, options) : 0;
	if (err)
		return err;
	/* A tensor with no axes, such as a step counter, stays exact under any codec. */
	item->is_packed = call->may_overflow || !tensor->rank ||
			  (!has_codec && shmbuf_tensor_nbytes(tensor) < UNPACKED_BYTES);
	if (item->is_packed) {
		struct bucket *bucket = &packing->buckets[tensor->dtype];

		if (!bucket->count)
			bucket->tensor.device = tensor->device;
		item->first = bucket->count;
		bucket->count += shmbuf_tensor_count(tensor);
		return 0;
	}

	int device = call->needs_host ? SHMBUF_CPU : tensor->device;

	if (has_codec || device != tensor->device || !shmbuf_tensor_is_contiguous(tensor) ||
	    (packing->writes && shares_memory(packing, item)))
		return copy_item(item, device, call->stream);
	return 0;
}

/* Copy the packed tensors into their buckets, or all results back. */
static int copy_items(const struct packing *packing, bool back)
{
	int err = 0;

	for (size_t i = 0; i < packing->message->count && !err; i++) {
		const struct item *item = &packing->items[i];
		struct shmbuf_tensor *tensor = item->tensor, place;
		const struct shmbuf_tensor *bucket = &packing->buckets[tensor->dtype].tensor;
		shmbuf_stream stream = packing->request.stream;

		if (item->copy && back)
			err = shmbuf_tensor_copy(tensor, item->copy, stream);
		if (!item->is_packed || !shmbuf_tensor_count(tensor))
			continue;
		tensor_describe(&place, tensor->dtype, tensor->rank, tensor->shape);
		place.data = (char *)bucket->data + item->first * shmbuf_dtype_size(tensor->dtype);
		place.buffer = bucket->buffer;
		place.device = bucket->device;
		err = back ? shmbuf_tensor_copy(tensor, &place, stream)
			   : shmbuf_tensor_copy(&place, tensor, stream);
	}
	return err;
}

static int describe_options(struct call *call, const struct shmbuf_reduce_options *options)
{
	struct shmbuf_codec_spec spec = { SHMBUF_CODEC_RAW };
	int err = options->codec ? shmbuf_codec_parse(options->codec, &spec) : 0;

	if (err)
		return err;
	if (options->residual)
		return fail(EINVAL, "a `residual` is for one tensor; give several a `key`");
	call->signature.codec = spec.codec;
	call->signature.codec_parameter = spec.parameter;
	/* A dtype that the operation takes, to check what does not depend on the tensors. */
	call->signature.dtype = options->op <= SHMBUF_MEAN ? SHMBUF_FLOAT32 : SHMBUF_BOOL;
	return call_describe_reduction(call, options);
}

static int prepare(struct packing *packing)
{
	const struct shmbuf_reduce_options *options = packing->request.options;
	const struct shmbuf_message *message = packing->message;
	struct call *call = packing->call;
	bool wraps = false;
	int err = message_check_table(message);
	const char *structure = err || message_is_flat(message) ? "" : message->structure;

	call->stream = packing->request.stream;
	call->signature.is_message = true;
	call->signature.rank = MESSAGE_AXES;
	call->signature.shape[MESSAGE_DIGEST] =
		(int64_t)hash_bytes(FNV_OFFSET, structure, strlen(structure));
	if (!err)
		err = call_describe_root(call, packing->request.root);
	if (!err && options)
		err = shmbuf_message_check_addable(message, message);
	if (!err && options)
		err = describe_options(call, options);
	if (err)
		return err;
	packing->items = calloc(message->count + 1, sizeof(*packing->items));
	if (!packing->items)
		return fail_alloc();
	for (size_t i = 0; i < message->count; i++) {
		packing->items[i].tensor = &message->entries[i].tensor;
		err = plan_item(packing, &packing->items[i]);
		if (err)
			return fail_within(err, "tensor '%.200s'", message->entries[i].name);
		add_to_signature(&call->signature, &message->entries[i]);
		wraps |= call->signature.wraps;
	}
	call->signature.wraps = wraps;
	for (int dtype = 0; dtype < SHMBUF_DTYPE_END && !err; dtype++) {
		struct bucket *bucket = &packing->buckets[dtype];

		if (bucket->count)
			err = sum_allocate_out(&bucket->tensor, dtype, 1, &bucket->count, NULL,
					       bucket->tensor.device);
	}
	return err || !packing->reads ? err : copy_items(packing, false);
}

static int run_on(struct packing *packing, struct shmbuf_tensor *tensor, const char *name)
{
	struct request request = packing->request;
	struct shmbuf_reduce_options options;
	char *key = NULL;

	if (!name && request.options) {
		options = *request.options;
		options.codec = options.key = NULL;
		request.options = &options;
	} else if (request.options && request.options->codec && request.options->key) {
		if (asprintf(&key, "%s/%s", request.options->key, name) < 0) {
			packing->call->in_progress = true;
			return fail_alloc();
		}
		options = *request.options;
		options.key = key;
		request.options = &options;
	}
	request.tensor = request.out = tensor;
	call_restart(packing->call, request.collective);

	int err = call_run(packing->call, &request);

	free(key);
	return err && name ? fail_within(err, "tensor '%.200s'", name) : err;
}

static int run_calls(struct packing *packing)
{
	int err = 0;

	for (int dtype = 0; dtype < SHMBUF_DTYPE_END && !err; dtype++)
		if (packing->buckets[dtype].count)
			err = run_on(packing, &packing->buckets[dtype].tensor, NULL);
	for (size_t i = 0; i < packing->message->count && !err; i++) {
		struct item *item = &packing->items[i];

		if (!item->is_packed)
			err = run_on(packing, item->copy ? item->copy : item->tensor,
				     packing->message->entries[i].name);
	}
	return err || !packing->writes ? err : copy_items(packing, true);
}

static void release(struct packing *packing)
{
	for (size_t i = 0; packing->items && i < packing->message->count; i++) {
		if (packing->items[i].copy)
			shmbuf_tensor_release(packing->items[i].copy);
		free(packing->items[i].copy);
	}
	free(packing->items);
	for (int dtype = 0; dtype < SHMBUF_DTYPE_END; dtype++)
		shmbuf_buffer_unref(packing->buckets[dtype].tensor.buffer);
}

static int run(struct shmbuf_group *group, const struct shmbuf_message *message,
	       const struct request *request, double timeout)
{
	struct call call;
	struct packing packing = { &call, message, *request,
				   .reads = !request->only_root_sends || request->gets_no_result,
				   .writes = !request->gets_no_result };
	int err = call_begin(&call, group, request->collective, timeout);

	if (err)
		return err;
	err = call_agree(&call, prepare(&packing));
	if (!err)
		err = run_calls(&packing);
	err = call_end(&call, err);
	release(&packing);
	return err;
}

int shmbuf_group_all_reduce_message(struct shmbuf_group *group, struct shmbuf_message *message,
				    const struct shmbuf_reduce_options *options, double timeout)
{
	struct request request = { COLLECTIVE_ALL_REDUCE,
				   .options = options ? options : &default_reduction };

	request.stream = request.options->stream;
	return run(group, message, &request, timeout);
}

int shmbuf_group_broadcast_message(struct shmbuf_group *group, struct shmbuf_message *message,
				   int root, shmbuf_stream stream, double timeout)
{
	struct request request = { COLLECTIVE_BROADCAST, .root = root,
				   .gets_no_result = root == group->rank, .only_root_sends = true,
				   .stream = stream };

	return run(group, message, &request, timeout);
}
