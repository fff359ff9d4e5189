/* Decoding against a base, into tensors of which none is written until all have been checked. */
#include "codecs/delta/delta.h"

#include "codecs/accumulate/sum.h"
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
	if (a->start != b->start)
		return a->start < b->start ? -1 : 1;
	if (a->is_written != b->is_written)
		return a->is_written ? -1 : 1;
	return (a->end > b->end) - (a->end < b->end);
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

/* Stage every update in a chain of overlapping spans, if one is written and they are not all its.
 */
static void mark_staged(const struct span *spans, size_t count)
{
	for (size_t first = 0, next; first < count; first = next) {
		uintptr_t end = spans[first].end;
		bool written = false, shared = false;

		for (next = first; next < count && spans[next].device == spans[first].device &&
				   spans[next].start < end;
		     next++) {
			end = MAX(end, spans[next].end);
			written |= spans[next].is_written;
			shared |= spans[next].update != spans[first].update;
		}
		for (size_t i = first; written && shared && i < next; i++)
			spans[i].update->staged = true;
	}
}

/* Two staged updates of the same memory must bring the same values. */
static int check_agree(const struct update *a, const struct update *b, shmbuf_stream stream)
{
	struct shmbuf_tensor first = { 0 }, second = { 0 };
	struct shmbuf_pool *host;
	int err = shmbuf_pool_default(NULL, &host);

	if (!err)
		err = shmbuf_cast(&first, &a->decoded, a->out->dtype, host, stream);
	if (!err)
		err = shmbuf_cast(&second, &b->decoded, b->out->dtype, host, stream);
	if (!err && memcmp(first.data, second.data, shmbuf_tensor_nbytes(&first)) != 0)
		err = fail(EINVAL,
			   "tensors '%.256s' and '%.256s' are one memory in the output, but their "
			   "values differ",
			   a->name, b->name);
	shmbuf_tensor_release(&first);
	shmbuf_tensor_release(&second);
	return err;
}

static int run_updates(struct update *updates, size_t count, struct span *spans,
		       shmbuf_stream stream)
{
	size_t span_count = list_spans(spans, updates, count);
	uint64_t kept = 0;
	int err = 0;

	mark_staged(spans, span_count);
	for (struct update *u = updates; u < updates + count; u++) {
		err = prepare(u, stream);
		if (err)
			return fail_within(err, "tensor '%.256s'", u->name);
		if (!u->staged && !tensor_is_unset(&u->decoded))
			kept += shmbuf_tensor_nbytes(&u->decoded);
		if (!u->staged && kept > MAX_KEPT && u + 1 < updates + count)
			shmbuf_tensor_release(&u->decoded);
	}
	for (const struct span *s = spans; s + 1 < spans + span_count && !err; s++)
		if (s[0].is_written && s[1].is_written &&
		    tensors_coincide(s[0].update->out, s[1].update->out))
			err = check_agree(s[0].update, s[1].update, stream);
	for (struct update *u = updates; u < updates + count && !err; u++) {
		err = commit(u, stream);
		if (err)
			error_prefix("tensor '%.256s'", u->name);
	}
	return err;
}

/* Returns how many updates there are, or a negative errno. `found` has room for two lists. */
static int list_updates(struct update *updates, const struct shmbuf_tensor **found,
			const struct shmbuf_message *out, const struct shmbuf_message *message,
			const struct shmbuf_message *base)
{
	const struct shmbuf_tensor **outs = found, **bases = found + message->count;
	uint32_t *ties = NULL;
	int count = 0, err = message_match(message, out, outs);

	if (!err && base)
		err = message_match(message, base, bases);
	if (!err)
		err = message_find_ties(message, &ties);
	for (size_t i = 0; i < message->count && !err; i++) {
		const struct shmbuf_entry *entry = &message->entries[i];
		size_t first = ties ? ties[i] : i;

		if (!outs[i])
			err = fail(EINVAL, "the output has no tensor '%.256s'", entry->name);
		else if (first == i || outs[i]->dtype != outs[first]->dtype ||
			 !tensors_coincide(outs[i], outs[first]))
			updates[count++] = (struct update){ entry->name, outs[i], &entry->tensor,
							    bases[first] };
	}
	free(ties);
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

	const struct shmbuf_tensor **found = calloc(2 * message->count, sizeof(*found));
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
