/* Decoding against a base, into tensors of which none is written until all have been checked. */
#include "codecs/delta/delta.h"

#include "codecs/accumulate/sum.h"
#include "codecs/match.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>
#include <string.h>

/* Past this many bytes, a tensor that was decoded to check it is dropped, and decoded again. */
#define MAX_KEPT (256 * MIB)

static bool is_plain_host(const struct shmbuf_tensor *tensor)
{
	return tensor->device == SHMBUF_CPU && shmbuf_tensor_is_contiguous(tensor);
}

static int check_base(const struct shmbuf_tensor *tensor, const struct shmbuf_tensor *base)
{
	if (!base || tensor_is_unset(base))
		return fail(EINVAL, "a delta needs its base to be decoded, and there is none");
	return delta_check_base(tensor, base);
}

/* Into a new tensor in a host `pool`. */
static int apply_to_copy(struct shmbuf_tensor *out, const struct payload *payload,
			 const struct shmbuf_tensor *base, struct shmbuf_pool *pool,
			 shmbuf_stream stream)
{
	bool direct = is_plain_host(base);
	int err = direct ? shmbuf_tensor_alloc(out, pool, base->dtype, base->rank, base->shape)
			 : shmbuf_tensor_clone(out, base, pool, stream);

	return err ? err : delta_apply(payload, direct ? base->data : out->data, out->data, false);
}

/* Decode a delta into the zeroed `out`, in a host `pool`. Release `out` after a failure too. */
static int decode_on_host(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			  const struct shmbuf_tensor *base, struct shmbuf_pool *pool,
			  shmbuf_stream stream)
{
	struct shmbuf_tensor moved = { 0 };
	struct payload payload;
	int err = pool ? 0 : shmbuf_pool_default(NULL, &pool);

	if (!err && tensor->device != SHMBUF_CPU) {
		err = tensor_clone_to(&moved, tensor, SHMBUF_CPU, stream);
		tensor = &moved;
	}
	if (!err)
		err = payload_open(&payload, tensor, 0, shmbuf_tensor_count(tensor));
	if (!err && !delta_needs_base(&payload)) {
		err = shmbuf_decode(out, tensor, pool, stream);
	} else if (!err) {
		err = check_base(tensor, base);
		if (!err)
			err = apply_to_copy(out, &payload, base, pool, stream);
	}
	shmbuf_tensor_release(&moved);
	return err;
}

static int decode_new(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		      const struct shmbuf_tensor *base, struct shmbuf_pool *pool,
		      shmbuf_stream stream)
{
	int device = pool ? shmbuf_pool_device(pool) : tensor->device;
	struct shmbuf_tensor host = { 0 };
	int err = decode_on_host(&host, tensor, base, device == SHMBUF_CPU ? pool : NULL, stream);

	if (!err && device == SHMBUF_CPU) {
		*out = host;
		return 0;
	}
	if (!err)
		err = pool ? shmbuf_tensor_clone(out, &host, pool, stream)
			   : tensor_clone_to(out, &host, device, stream);
	shmbuf_tensor_release(&host);
	return err;
}

/* The writing of one tensor. */
struct update {
	const char *name;
	const struct shmbuf_tensor *out, *tensor, *base;
	bool staged; /* it shares memory with another update, so it is decoded before any is made */
	bool direct; /* a delta that is applied straight to `out` */
	struct payload payload;
	struct shmbuf_tensor decoded;
};

static int decode_aside(struct update *u, shmbuf_stream stream)
{
	if (u->tensor->codec == SHMBUF_CODEC_DELTA)
		return decode_on_host(&u->decoded, u->tensor, u->base, NULL, stream);
	return shmbuf_cast(&u->decoded, u->tensor, u->out->dtype, NULL, stream);
}

static bool can_apply_directly(const struct update *u)
{
	const struct shmbuf_tensor *out = u->out;

	return !u->staged && is_plain_host(out) && is_plain_host(u->base) &&
	       out->dtype == u->base->dtype && !tensors_may_overlap(out, u->tensor) &&
	       (out->data == u->base->data || !tensors_may_overlap(out, u->base));
}

/* Everything that can refuse the update. */
static int prepare(struct update *u, shmbuf_stream stream)
{
	const struct shmbuf_tensor *tensor = u->tensor;
	int err = decode_check(u->out, tensor);

	if (err)
		return err;
	if (tensor->codec == SHMBUF_CODEC_DELTA && tensor->device == SHMBUF_CPU) {
		payload_describe(&u->payload, codec_of(tensor), tensor);
		if (delta_needs_base(&u->payload)) {
			err = check_base(tensor, u->base);
			u->direct = !err && can_apply_directly(u);
		}
	}
	if (err || u->direct)
		return err ? err : delta_check(&u->payload, u->base->data);

	/* Any bytes are a valid payload of a codec whose size is fixed. */
	bool may_be_malformed = tensor->codec != SHMBUF_RAW && !codec_of(tensor)->size;

	return u->staged || may_be_malformed ? decode_aside(u, stream) : 0;
}

static int commit(struct update *u, shmbuf_stream stream)
{
	struct shmbuf_tensor out = *u->out;
	int err = 0;

	if (u->direct)
		return delta_apply(&u->payload, u->base->data, out.data, true);
	if (tensor_is_unset(&u->decoded) && u->tensor->codec == SHMBUF_CODEC_DELTA)
		err = decode_aside(u, stream);
	if (!err)
		err = shmbuf_decode(&out, tensor_is_unset(&u->decoded) ? u->tensor : &u->decoded,
				    NULL, stream);
	shmbuf_tensor_release(&u->decoded);
	return err;
}

int shmbuf_decode_delta(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			const struct shmbuf_tensor *base, struct shmbuf_pool *pool,
			shmbuf_stream stream)
{
	if (tensor->codec != SHMBUF_CODEC_DELTA)
		return shmbuf_decode(out, tensor, pool, stream);
	if (tensor_is_unset(out))
		return decode_new(out, tensor, base, pool, stream);

	struct update update = { .out = out, .tensor = tensor, .base = base };
	int err = prepare(&update, stream);

	if (!err)
		err = commit(&update, stream);
	shmbuf_tensor_release(&update.decoded);
	return err;
}

/* Updates that share memory */

struct span {
	int device;
	uintptr_t start, end;
	struct update *update;
	bool is_written;
};

static int compare_spans(const void *first, const void *second)
{
	const struct span *a = first, *b = second;

	if (a->device != b->device)
		return a->device < b->device ? -1 : 1;
	return (a->start > b->start) - (a->start < b->start);
}

static size_t list_spans(struct span *spans, struct update *updates, size_t count)
{
	size_t listed = 0;

	for (struct update *u = updates; u < updates + count; u++) {
		const struct shmbuf_tensor *tensors[] = { u->out, u->tensor, u->base };

		for (size_t i = 0; i < ARRAY_SIZE(tensors) && tensors[i]; i++) {
			struct byte_span bytes = tensor_span(tensors[i]);
			uintptr_t data = (uintptr_t)tensors[i]->data;

			if (bytes.high)
				spans[listed++] =
					(struct span){ tensors[i]->device, data + bytes.low,
						       data + bytes.high, u, i == 0 };
		}
	}
	qsort(spans, listed, sizeof(*spans), compare_spans);
	return listed;
}

/* Spans that overlap, directly or through others. */
struct chain {
	const struct span *first, *end;
	uint64_t size; /* from the start of the first */
	size_t written;
	bool shared; /* among several updates */
};

static struct chain chain_from(const struct span *first, const struct span *end)
{
	struct chain chain = { first, first, first->end - first->start };

	for (; chain.end < end && chain.end->device == first->device &&
	       chain.end->start - first->start < chain.size;
	     chain.end++) {
		chain.size = MAX(chain.size, chain.end->end - first->start);
		chain.written += chain.end->is_written;
		chain.shared |= chain.end->update != first->update;
	}
	return chain;
}

static void mark_staged(const struct span *spans, const struct span *end)
{
	while (spans < end) {
		struct chain chain = chain_from(spans, end);

		for (; spans < chain.end; spans++)
			spans->update->staged |= chain.written && chain.shared;
	}
}

/* The span's output, as it would lie in a copy of the chain's memory on the host. */
static struct shmbuf_tensor view_in(char *copy, struct chain chain, const struct span *span)
{
	struct shmbuf_tensor view = *span->update->out;

	view.data = copy + ((uintptr_t)view.data - chain.first->start);
	view.device = SHMBUF_CPU;
	view.buffer = NULL;
	return view;
}

static int check_holds(const struct shmbuf_tensor *view, const struct update *u,
		       shmbuf_stream stream)
{
	struct shmbuf_tensor got = { 0 }, want = { 0 };
	struct shmbuf_pool *host;
	int err = shmbuf_pool_default(NULL, &host);

	if (!err)
		err = shmbuf_decode(&got, view, host, stream);
	if (!err)
		err = shmbuf_cast(&want, &u->decoded, view->dtype, host, stream);
	if (!err && memcmp(got.data, want.data, shmbuf_tensor_nbytes(&got)) != 0)
		err = fail(EINVAL,
			   "tensor '%.256s' shares memory with another in the output, but their "
			   "values differ",
			   u->name);
	shmbuf_tensor_release(&got);
	shmbuf_tensor_release(&want);
	return err;
}

/* Outputs that share memory must agree on it, so they are first written to a copy, and read back.
 */
static int check_agree(struct chain chain, shmbuf_stream stream)
{
	char *copy = malloc(chain.size);
	int err = 0;

	if (!copy)
		return fail_alloc();
	for (int pass = 0; pass < 2; pass++) {
		for (const struct span *s = chain.first; s < chain.end && !err; s++) {
			if (!s->is_written)
				continue;

			struct shmbuf_tensor view = view_in(copy, chain, s);

			err = pass ? check_holds(&view, s->update, stream)
				   : shmbuf_decode(&view, &s->update->decoded, NULL, stream);
		}
	}
	free(copy);
	return err;
}

static int run_updates(struct update *updates, size_t count, struct span *spans,
		       shmbuf_stream stream)
{
	const struct span *end = spans + list_spans(spans, updates, count);
	uint64_t kept = 0;
	int err = 0;

	mark_staged(spans, end);
	for (struct update *u = updates; u < updates + count; u++) {
		err = prepare(u, stream);
		if (err)
			return fail_within(err, "tensor '%.256s'", u->name);
		if (!u->staged && !tensor_is_unset(&u->decoded))
			kept += shmbuf_tensor_nbytes(&u->decoded);
		if (!u->staged && kept > MAX_KEPT && u + 1 < updates + count)
			shmbuf_tensor_release(&u->decoded);
	}
	for (struct chain chain = { .end = spans }; chain.end < end && !err;) {
		chain = chain_from(chain.end, end);
		if (chain.written > 1)
			err = check_agree(chain, stream);
	}
	for (struct update *u = updates; u < updates + count && !err; u++) {
		err = commit(u, stream);
		if (err)
			error_prefix("tensor '%.256s'", u->name);
	}
	return err;
}

/* Returns how many updates there are, or a negative errno. `outs` has room for one each. */
static int list_updates(struct update *updates, const struct shmbuf_tensor **outs,
			const struct shmbuf_message *out, const struct shmbuf_message *message,
			const struct shmbuf_message *base)
{
	const struct shmbuf_tensor **bases;
	uint32_t *ties = NULL;
	bool *is_bytes = NULL;
	int count = 0, err = message_find_bases(message, base, &bases);

	if (!err)
		err = message_match(message, out, outs);
	if (!err)
		err = message_find_ties(message, &ties);
	if (!err)
		err = message_find_bytes(message, &is_bytes);
	for (size_t i = 0; i < message->count && !err; i++) {
		const struct shmbuf_entry *entry = &message->entries[i];
		size_t first = ties ? ties[i] : i;

		/* Like a tree's numbers and strings, its bytes stay in the message. */
		if (is_bytes && is_bytes[i])
			outs[i] = NULL;
		else if (!outs[i])
			err = fail(EINVAL, "the output has no tensor '%.256s'", entry->name);
		else if (first == i || !outs[first] || !tensors_are_same_view(outs[i], outs[first]))
			updates[count++] = (struct update){ entry->name, outs[i], &entry->tensor,
							    bases ? bases[first] : NULL };
	}
	free(is_bytes);
	free(ties);
	free(bases);
	return err ? err : count;
}

int shmbuf_message_decode_into(const struct shmbuf_message *out,
			       const struct shmbuf_message *message,
			       const struct shmbuf_message *base, shmbuf_stream stream)
{
	int err = shmbuf_message_check(message);

	if (!err)
		err = shmbuf_message_check(out);
	if (!err && base)
		err = shmbuf_message_check(base);
	if (err || !message->count)
		return err;

	const struct shmbuf_tensor **found = calloc(message->count, sizeof(*found));
	struct update *updates = calloc(message->count, sizeof(*updates));
	struct span *spans = calloc(3 * message->count, sizeof(*spans));
	int count = found && updates && spans ? list_updates(updates, found, out, message, base)
					      : fail_alloc();

	err = count < 0 ? count : run_updates(updates, count, spans, stream);
	for (int i = 0; i < count; i++)
		shmbuf_tensor_release(&updates[i].decoded);
	free(spans);
	free(updates);
	free(found);
	return err;
}
