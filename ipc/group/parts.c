/*
 * The collectives in which each rank has its own amount for each other. With its signature, a rank
 * posts a table in its inline buffer: the bytes that it sends each rank, and then those that it
 * expects of each. Every rank checks all the tables, so a mismatch fails on all. Short parts follow
 * the table, and long ones go through the slots.
 */
#include "codecs/accumulate/sum.h"
#include "ipc/group/group_private.h"

#include <inttypes.h>

/* The arguments of a public call. */
struct exchange {
	enum collective collective;
	const struct shmbuf_tensor *inputs; /* for each rank if it scatters, else one for all */
	struct shmbuf_tensor *outs;	    /* for each rank, or with `has_one_out` one */
	bool has_one_out;
	uint64_t to, from; /* a bit for each rank that this one sends to, and receives from */
	int root;
	const struct shmbuf_reduce_options *options;
	shmbuf_stream stream;
};

struct spans {
	struct span parts[SHMBUF_MAX_GROUP_SIZE], outs[SHMBUF_MAX_GROUP_SIZE];
	uint64_t indirect;  /* a bit for each output whose span is a temporary */
	uint64_t allocated; /* and for each that was zeroed */
};

static bool scatters(const struct call *call)
{
	return collectives[call->signature.collective].scatters;
}

static int count_outs(const struct call *call, const struct exchange *exchange)
{
	return !exchange->from ? 0 : exchange->has_one_out ? 1 : call->group->size;
}

static int check_dtype(struct call *call, const struct shmbuf_tensor *tensor)
{
	if (call->signature.dtype && tensor->dtype != call->signature.dtype)
		return fail(EINVAL, "the tensors of this call must have one dtype, not %s and %s",
			    shmbuf_dtype_name(call->signature.dtype),
			    shmbuf_dtype_name(tensor->dtype));
	call->signature.dtype = tensor->dtype;
	return 0;
}

static int check_inputs(struct call *call, const struct exchange *exchange)
{
	int count = !exchange->to ? 0 : scatters(call) ? call->group->size : 1;

	if (count && !exchange->inputs)
		return fail(EINVAL, "the input is NULL");
	for (int i = 0; i < count; i++) {
		int err = check_raw(&exchange->inputs[i]);

		if (!err)
			err = check_dtype(call, &exchange->inputs[i]);
		if (err)
			return count == 1 ? err : fail_within(err, "part %d", i);
	}
	return 0;
}

static int allocate_out(struct call *call, const struct exchange *exchange, int index)
{
	int rank = exchange->has_one_out ? call->group->rank : index;

	if (!exchange->to)
		return fail(EINVAL,
			    "a rank that is not the root needs an output of the right size");

	const struct shmbuf_tensor *like = &exchange->inputs[scatters(call) ? rank : 0];

	return sum_allocate_out(&exchange->outs[index], like->dtype, like->rank, like->shape, NULL,
				like->device);
}

static int check_outs(struct call *call, const struct exchange *exchange, struct spans *spans)
{
	int count = count_outs(call, exchange);

	if (count && !exchange->outs)
		return fail(EINVAL, "the output is NULL; a zeroed tensor has it allocated");
	for (int i = 0; i < count; i++) {
		struct shmbuf_tensor *out = &exchange->outs[i];
		bool is_new = tensor_is_unset(out);
		int err = is_new ? allocate_out(call, exchange, i) : check_raw_output(out);

		if (!err && is_new)
			spans->allocated |= RANK_BIT(i);
		if (!err)
			err = check_dtype(call, out);
		if (err)
			return count == 1 ? err : fail_within(err, "output %d", i);
	}
	return 0;
}

static bool is_one_span(const struct shmbuf_tensor *tensor)
{
	return tensor->device == SHMBUF_CPU && shmbuf_tensor_is_contiguous(tensor);
}

static int use_temporary(struct call *call, struct span *span)
{
	struct shmbuf_tensor temporary;
	int err = shmbuf_tensor_alloc(&temporary, NULL, SHMBUF_UINT8, 1,
				      &(int64_t){ (int64_t)span->bytes });

	if (err)
		return err;
	call_hold(call, &temporary);
	span->data = temporary.data;
	return 0;
}

/* A result that may overflow goes to a temporary, so that a failure leaves `out` as it was. */
static int use_outs(struct call *call, const struct exchange *exchange, struct spans *spans)
{
	struct span span = { 0 };

	for (int rank = 0; rank < call->group->size; rank++) {
		if (rank < count_outs(call, exchange)) {
			const struct shmbuf_tensor *out = &exchange->outs[rank];
			bool indirect = call->may_overflow || !is_one_span(out);

			span = (struct span){ out->data, shmbuf_tensor_nbytes(out) };

			int err = indirect ? use_temporary(call, &span) : 0;

			if (err)
				return err;
			spans->indirect |= indirect ? RANK_BIT(rank) : 0;
		}
		spans->outs[rank] = exchange->from & RANK_BIT(rank) ? span : (struct span){ 0 };
	}
	return 0;
}

/* Both routes read a part's bytes before they write those of an output with the same start. */
static bool is_overwritten(const struct call *call, const struct spans *spans, struct span part)
{
	for (int rank = 0; rank < call->group->size; rank++) {
		uintptr_t out = (uintptr_t)spans->outs[rank].data, start = (uintptr_t)part.data;

		if (out != start && out < start + part.bytes &&
		    start < out + spans->outs[rank].bytes)
			return true;
	}
	return false;
}

static int use_inputs(struct call *call, const struct exchange *exchange, struct spans *spans)
{
	struct span span = { 0 };

	for (int rank = 0; rank < call->group->size; rank++) {
		if (exchange->to && (!rank || scatters(call))) {
			const struct shmbuf_tensor *input = &exchange->inputs[rank];

			span = (struct span){ input->data, shmbuf_tensor_nbytes(input) };

			bool copies = !is_one_span(input) || is_overwritten(call, spans, span);
			int err = copies ? use_temporary(call, &span) : 0;

			if (!err && copies)
				err = copy_to_host(span.data, input, call->stream);
			if (err)
				return err;
		}
		spans->parts[rank] = exchange->to & RANK_BIT(rank) ? span : (struct span){ 0 };
	}
	return 0;
}

static uint64_t table_bytes(const struct shmbuf_group *group)
{
	return round_up(2 * sizeof(uint64_t) * group->size, CACHE_LINE);
}

/* The longest part that travels inline. */
static uint64_t inline_room(const struct shmbuf_group *group)
{
	uint32_t bytes = INLINE_BYTES - table_bytes(group);

	return bytes / MAX(group->size - 1, 1) / CACHE_LINE * CACHE_LINE;
}

static char *inline_part(const struct call *call, int from, int to, uint32_t phase)
{
	const struct shmbuf_group *group = call->group;

	return inline_buffer(group, from, phase) + table_bytes(group) +
	       (scatters(call) ? peer_index(from, to) * inline_room(group) : 0);
}

static void stage(struct call *call, const struct spans *spans, uint64_t from)
{
	const struct shmbuf_group *group = call->group;
	uint64_t *table = (uint64_t *)inline_buffer(group, group->rank, group->phase + 1);
	uint64_t longest = 0;

	for (int rank = 0; rank < group->size; rank++) {
		table[rank] = spans->parts[rank].bytes;
		table[group->size + rank] = spans->outs[rank].bytes;
		longest = MAX(longest, spans->parts[rank].bytes);
	}
	if (longest > inline_room(group))
		return;
	/* Until the tables are compared, these only say what is worth prefetching. */
	call->bytes = table_bytes(group) + longest;
	call->senders = group->size == 2 || !scatters(call) ? from : 0;
	FOR_EACH_PEER(rank, group) {
		struct span part = spans->parts[rank];

		if (!part.bytes)
			continue;
		memcpy(inline_part(call, group->rank, rank, group->phase + 1), part.data,
		       part.bytes);
		if (!scatters(call))
			return;
	}
}

static int prepare(struct call *call, const struct exchange *exchange, struct spans *spans)
{
	int err = call_describe_root(call, exchange->root);

	call->stream = exchange->stream;
	if (!err)
		err = check_inputs(call, exchange);
	if (!err)
		err = check_outs(call, exchange, spans);
	if (!err && exchange->options)
		err = exchange->options->codec ? fail(EINVAL, "reduce_scatter takes no codec")
					       : call_describe_reduction(call, exchange->options);
	if (!err)
		err = use_outs(call, exchange, spans);
	if (!err)
		err = use_inputs(call, exchange, spans);
	if (!err)
		stage(call, spans, exchange->from);
	return err;
}

static uint64_t read_table(const struct shmbuf_group *group, int rank, int index)
{
	return ((const volatile uint64_t *)inline_buffer(group, rank, group->phase))[index];
}

/* Sets `bytes`. That covers this rank's own spans, whatever a broken peer writes meanwhile. */
static int compare_tables(struct call *call, const struct spans *spans)
{
	const struct shmbuf_group *group = call->group;

	call->bytes = 0;
	for (int from = 0; from < group->size; from++) {
		call->bytes = MAX(call->bytes, spans->outs[from].bytes);
		for (int to = 0; to < group->size; to++) {
			uint64_t sent = read_table(group, from, to);
			uint64_t expected = read_table(group, to, group->size + from);

			call->bytes = MAX(call->bytes, sent);
			if (likely(sent == expected))
				continue;
			call->in_progress = false;
			return fail(EINVAL,
				    "the ranks of the group '%s' disagree: in %s, rank %d sends "
				    "%" PRIu64 " elements to rank %d, which expects %" PRIu64,
				    group->name, collectives[call->signature.collective].name, from,
				    sent / shmbuf_dtype_size(call->signature.dtype), to,
				    expected / shmbuf_dtype_size(call->signature.dtype));
		}
	}
	return 0;
}

static int exchange_inline(struct call *call, const struct spans *spans)
{
	const struct shmbuf_group *group = call->group;
	const struct span *own = &spans->outs[group->rank];
	const char *inputs[SHMBUF_MAX_GROUP_SIZE];

	FOR_EACH_PEER(rank, group)
		inputs[rank] = inline_part(call, rank, group->rank, group->phase);
	inputs[group->rank] = spans->parts[group->rank].data;
	if (collectives[call->signature.collective].reduces)
		return call_reduce_small(call, own->data, inputs, own->bytes);
	if (own->bytes)
		memmove(own->data, inputs[group->rank], own->bytes);
	FOR_EACH_PEER(rank, group)
		if (spans->outs[rank].bytes)
			memcpy(spans->outs[rank].data, inputs[rank], spans->outs[rank].bytes);
	return 0;
}

static int deliver(const struct call *call, const struct exchange *exchange,
		   const struct spans *spans)
{
	int err = 0;

	for (uint64_t left = spans->indirect; left && !err; left &= left - 1) {
		int index = __builtin_ctzll(left);
		int rank = exchange->has_one_out ? __builtin_ctzll(exchange->from) : index;

		err = copy_from_host(&exchange->outs[index], spans->outs[rank].data, call->stream);
	}
	return err;
}

static int run(struct shmbuf_group *group, const struct exchange *exchange, double timeout)
{
	struct spans spans;
	struct call call;
	int err = call_begin(&call, group, exchange->collective, timeout);

	if (err)
		return err;
	spans.indirect = spans.allocated = 0;
	err = call_agree(&call, prepare(&call, exchange, &spans));
	if (!err)
		err = compare_tables(&call, &spans);
	if (!err)
		err = call.bytes <= inline_room(group)
			      ? exchange_inline(&call, &spans)
			      : host_exchange(&call, spans.parts, spans.outs);
	if (!err && call.may_overflow)
		err = call_check_overflow(&call);
	if (!err)
		err = deliver(&call, exchange, &spans);
	for (uint64_t left = err ? spans.allocated : 0; left; left &= left - 1)
		shmbuf_tensor_release(&exchange->outs[__builtin_ctzll(left)]);
	return call_end(&call, err);
}

/* A root out of range is refused before the result of this is used. */
static uint64_t root_bit(int root)
{
	return RANK_BIT((unsigned)root % SHMBUF_MAX_GROUP_SIZE);
}

int shmbuf_group_all_gather_parts(struct shmbuf_group *group, struct shmbuf_tensor *outs,
				  const struct shmbuf_tensor *tensor, shmbuf_stream stream,
				  double timeout)
{
	struct exchange exchange = { .collective = COLLECTIVE_ALL_GATHER_PARTS,
				     .inputs = tensor,
				     .outs = outs,
				     .to = all_ranks(group),
				     .from = all_ranks(group),
				     .stream = stream };

	return run(group, &exchange, timeout);
}

int shmbuf_group_gather(struct shmbuf_group *group, struct shmbuf_tensor *outs,
			const struct shmbuf_tensor *tensor, int root, shmbuf_stream stream,
			double timeout)
{
	struct exchange exchange = { .collective = COLLECTIVE_GATHER,
				     .inputs = tensor,
				     .outs = outs,
				     .to = root_bit(root),
				     .from = root == group->rank ? all_ranks(group) : 0,
				     .root = root,
				     .stream = stream };

	return run(group, &exchange, timeout);
}

int shmbuf_group_scatter(struct shmbuf_group *group, struct shmbuf_tensor *out,
			 const struct shmbuf_tensor *parts, int root, shmbuf_stream stream,
			 double timeout)
{
	struct exchange exchange = { .collective = COLLECTIVE_SCATTER,
				     .inputs = parts,
				     .outs = out,
				     .has_one_out = true,
				     .to = root == group->rank ? all_ranks(group) : 0,
				     .from = root_bit(root),
				     .root = root,
				     .stream = stream };

	return run(group, &exchange, timeout);
}

int shmbuf_group_all_to_all(struct shmbuf_group *group, struct shmbuf_tensor *outs,
			    const struct shmbuf_tensor *parts, shmbuf_stream stream, double timeout)
{
	struct exchange exchange = { .collective = COLLECTIVE_ALL_TO_ALL,
				     .inputs = parts,
				     .outs = outs,
				     .to = all_ranks(group),
				     .from = all_ranks(group),
				     .stream = stream };

	return run(group, &exchange, timeout);
}

int shmbuf_group_reduce_scatter(struct shmbuf_group *group, struct shmbuf_tensor *out,
				const struct shmbuf_tensor *parts,
				const struct shmbuf_reduce_options *options, double timeout)
{
	struct exchange exchange = { .collective = COLLECTIVE_REDUCE_SCATTER,
				     .inputs = parts,
				     .outs = out,
				     .has_one_out = true,
				     .to = all_ranks(group),
				     .from = all_ranks(group),
				     .options = options ? options : &default_reduction };

	exchange.stream = exchange.options->stream;
	return run(group, &exchange, timeout);
}
