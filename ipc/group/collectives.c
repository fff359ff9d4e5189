/*
 * The collectives on one tensor of one shape on every rank. Each describes itself as a request,
 * which is checked, agreed with the peers, and given to a route in host.c or whole.c.
 */
#include "codecs/accumulate/sum.h"
#include "ipc/group/group_private.h"
#include "shmbuf/tensor/layout.h"

#include <shmbuf/cuda.h>

const struct collective_info collectives[COLLECTIVE_END] = {
	[COLLECTIVE_BARRIER] = { "barrier" },
	[COLLECTIVE_ALL_REDUCE] = { "all_reduce", .reduces = true },
	[COLLECTIVE_REDUCE] = { "reduce", .reduces = true, .has_root = true },
	[COLLECTIVE_BROADCAST] = { "broadcast", .has_root = true },
	[COLLECTIVE_ALL_GATHER] = { "all_gather", .stacks = true },
	[COLLECTIVE_ALL_GATHER_PARTS] = { "all_gather", .has_parts = true },
	[COLLECTIVE_GATHER] = { "gather", .has_root = true, .has_parts = true },
	[COLLECTIVE_SCATTER] = { "scatter", .has_root = true, .scatters = true, .has_parts = true },
	[COLLECTIVE_ALL_TO_ALL] = { "all_to_all", .scatters = true, .has_parts = true },
	[COLLECTIVE_REDUCE_SCATTER] = { "reduce_scatter", .reduces = true, .scatters = true,
					.has_parts = true },
};

/* Contiguous tensors that are used in place of the caller's, where those will not do. */
struct temporaries {
	struct shmbuf_tensor source, target;
};

int check_raw(const struct shmbuf_tensor *tensor)
{
	int err = shmbuf_tensor_check(tensor);

	if (err || tensor->codec == SHMBUF_RAW)
		return err;
	return fail(EINVAL, "a group takes raw tensors, but this one is encoded with %s",
		    shmbuf_codec_name(tensor->codec));
}

int check_raw_output(const struct shmbuf_tensor *out)
{
	int err = tensor_check_writable(out);

	if (err)
		return err;
	if (out->codec != SHMBUF_RAW)
		return fail(EINVAL, "the output is encoded");
	return shmbuf_tensor_is_contiguous(out) ? 0 : tensor_check_distinct(out);
}

int copy_from_host(struct shmbuf_tensor *out, const void *data, shmbuf_stream stream)
{
	struct shmbuf_tensor view;
	int err = shmbuf_tensor_wrap(&view, (void *)data, out->dtype, out->rank, out->shape);

	if (!err)
		err = shmbuf_tensor_copy(out, &view, stream);
	/* The caller may reuse `data` at once. */
	if (!err && out->device != SHMBUF_CPU)
		err = shmbuf_cuda_stream_synchronize(out->device, stream);
	return err;
}

int copy_to_host(void *data, const struct shmbuf_tensor *tensor, shmbuf_stream stream)
{
	struct shmbuf_tensor view;
	int err = shmbuf_tensor_wrap(&view, data, tensor->dtype, tensor->rank, tensor->shape);

	return err ? err : shmbuf_tensor_copy(&view, tensor, stream);
}

int call_describe_root(struct call *call, int root)
{
	if (root < 0 || root >= call->group->size)
		return fail(EINVAL, "the root is %d, but the group has ranks 0 to %d", root,
			    call->group->size - 1);
	call->signature.root = root;
	return 0;
}

static int describe_tensor(struct call *call, const struct request *request)
{
	const struct shmbuf_tensor *tensor = request->tensor;
	int err = check_raw(tensor);

	if (!err)
		err = call_describe_root(call, request->root);
	if (err)
		return err;
	call->signature.dtype = tensor->dtype;
	call->signature.rank = tensor->rank;
	/* GCC makes `rep movs` of a memcpy() here, which is slow to start. */
	memmove(call->signature.shape, tensor->shape, tensor->rank * sizeof(tensor->shape[0]));
	call->bytes = shmbuf_tensor_nbytes(tensor);
	call->senders = request->only_root_sends ? RANK_BIT(request->root) : all_ranks(call->group);
	call->stream = request->stream;
	err = request->options ? call_describe_reduction(call, request->options) : 0;
	call->device = call->needs_host ? SHMBUF_CPU : tensor->device;
	call->flags = call->flags_of_any = call->device == SHMBUF_CPU ? 0 : FLAG_ON_GPU;
	return err;
}

/* Check the residual, or with a key find it, and point `encoding` at it. */
static int use_residual(struct call *call, const struct request *request, const struct codec *codec,
			struct shmbuf_encode_options *encoding)
{
	const struct shmbuf_reduce_options *options = request->options;
	struct shmbuf_tensor *given = options->residual;
	struct residual *kept;

	if (given && options->key)
		return fail(EINVAL, "give a `key` or a `residual`, and not both");
	if (options->key) {
		int err = residuals_get(&call->group->residuals, options->key, request->tensor,
					call->stream, &kept);

		if (err)
			return fail_within(err, "key '%.256s'", options->key);
		encoding->residual = &kept->tensor;
		encoding->state = &kept->state;
		return 0;
	}
	/* The codecs that can clip a residual are those that send only what passes a threshold. */
	if (!given && codec->takes_clip)
		return fail(EINVAL,
			    "the codec %s leaves most of a tensor for later calls, so it needs a "
			    "`key` or a `residual` to keep that in",
			    codec->info.name);
	encoding->residual = given;
	if (!given || tensor_is_unset(given))
		return 0;

	int err = residual_check(given, request->tensor);

	if (err)
		return err;
	if (call->target && !tensor_is_unset(request->out) &&
	    tensors_may_overlap(given, request->out))
		return fail(EINVAL, "the residual overlaps the output");
	return tensor_check_distinct(given);
}

static int describe_codec(struct call *call, const struct request *request,
			  struct shmbuf_encode_options *encoding)
{
	struct shmbuf_codec_spec spec;
	int err = shmbuf_codec_parse(request->options->codec, &spec);

	if (err)
		return err;
	if (spec.codec == SHMBUF_CODEC_RAW || !shmbuf_codec_applies(&spec, call->signature.dtype))
		return 0;

	const struct codec *codec = codec_find(spec.codec);

	/* An exact codec changes no result, so one that cannot be used is left out. */
	if (call->needs_host && !codec->info.lossy)
		return 0;
	if (call->needs_host)
		return fail(EINVAL, "the codec %s is for a sum or a mean, and not for %s",
			    codec->info.name, reduction_name(call->signature.op));
	call->signature.codec = spec.codec;
	call->signature.codec_parameter = spec.parameter;
	*encoding = (struct shmbuf_encode_options){ .stream = call->stream };
	err = codec->check_count ? codec->check_count(shmbuf_tensor_count(request->tensor)) : 0;
	if (err || !codec->info.lossy)
		return err;
	return use_residual(call, request, codec, encoding);
}

static int copy_source(struct call *call, struct shmbuf_tensor *temporary)
{
	int err = tensor_clone_to(temporary, call->source, call->device, call->stream);

	if (err)
		return err;
	call->source = temporary;
	call_hold(call, temporary);
	return 0;
}

/* `like` has the dtype and shape of the result. */
static int check_out(const struct shmbuf_tensor *out, const struct shmbuf_tensor *like, int device)
{
	int err = check_raw_output(out);

	if (err)
		return err;
	if (out != like && (out->dtype != like->dtype || !tensor_same_shape(out, like)))
		return fail(EINVAL, "the output is %s %s, but must be %s %s",
			    shmbuf_dtype_name(out->dtype), format_shape(out).text,
			    shmbuf_dtype_name(like->dtype), format_shape(like).text);
	if (out->device != device)
		return fail(EINVAL, "the output is not on the input's device");
	return 0;
}

static bool is_usable(const struct call *call, const struct shmbuf_tensor *tensor)
{
	return tensor->device == call->device && shmbuf_tensor_is_contiguous(tensor);
}

/* A result that may overflow goes to a temporary, so that a failure leaves `out` as it was. */
static int use_target(struct call *call, const struct request *request,
		      const struct shmbuf_tensor *like, struct temporaries *temporaries)
{
	struct shmbuf_tensor *out = request->out;
	bool is_new = tensor_is_unset(out);
	int err = is_new ? 0 : check_out(out, like, request->tensor->device);

	if (err)
		return err;
	if (!is_new && !call->may_overflow && is_usable(call, out)) {
		call->target = out;
		return 0;
	}
	if (out == request->tensor && call->source == &temporaries->source && !call->may_overflow) {
		call->target = &temporaries->source;
		return 0;
	}
	err = sum_allocate_out(&temporaries->target, like->dtype, like->rank, like->shape, NULL,
			       call->device);
	if (err)
		return err;
	call->target = &temporaries->target;
	call_hold(call, call->target);
	return 0;
}

/* Whether `out` holds the ranks' tensors joined along their first axis, or flat. */
static bool is_joined(const struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int size)
{
	if (tensor_is_unset(out) || tensor_check_fields(out) || out->dtype != tensor->dtype ||
	    shmbuf_tensor_count(out) != size * shmbuf_tensor_count(tensor))
		return false;
	return out->rank == 1 ||
	       (out->rank && out->rank == tensor->rank &&
		!memcmp(out->shape + 1, tensor->shape + 1, (out->rank - 1) * sizeof(*out->shape)));
}

static int use_stacked_target(struct call *call, const struct request *request,
			      struct temporaries *temporaries)
{
	if (is_joined(request->out, request->tensor, call->group->size))
		return use_target(call, request, request->out, temporaries);

	int64_t shape[SHMBUF_MAX_RANK + 1] = { call->group->size };
	struct shmbuf_tensor stack;

	memcpy(shape + 1, call->signature.shape, sizeof(call->signature.shape));

	int err = tensor_describe(&stack, call->signature.dtype, call->signature.rank + 1, shape);

	return err ? err : use_target(call, request, &stack, temporaries);
}

static int use_operands(struct call *call, const struct request *request,
			struct temporaries *temporaries)
{
	int rank = call->group->rank, err = 0;

	if (call->senders & RANK_BIT(rank))
		call->source = request->tensor;
	if (call->source && !is_usable(call, call->source))
		err = copy_source(call, &temporaries->source);
	if (err || request->gets_no_result)
		return err;
	if (!request->out)
		return fail(EINVAL, "the output is NULL; a zeroed tensor has it allocated");
	if (collectives[request->collective].stacks)
		err = use_stacked_target(call, request, temporaries);
	else
		err = use_target(call, request, request->tensor, temporaries);
	if (err || !call->source)
		return err;
	/* The source may lie exactly where its own part of the result goes, or apart from it. */
	if (call->source->data != call_destination(call, rank) &&
	    tensors_may_overlap(call->source, call->target))
		return copy_source(call, &temporaries->source);
	return 0;
}

/* Whatever can fail on one rank alone belongs here, where the group outlives the failure. */
static int prepare(struct call *call, const struct request *request,
		   struct temporaries *temporaries, struct shmbuf_encode_options *encoding)
{
	int err = describe_tensor(call, request);

	if (!err)
		err = use_operands(call, request, temporaries);
	if (!err && request->options && request->options->codec)
		err = describe_codec(call, request, encoding);
	if (err)
		return err;
	if (call_is_inline(call))
		inline_stage(call);
	else if (call->source && !tensor_is_shareable(call->source))
		call->flags |= FLAG_PRIVATE;
	return 0;
}

/* Encoding comes after agreeing, so that a call that is refused leaves the residual alone. */
static int reduce_encoded(struct call *call, const struct shmbuf_encode_options *encoding)
{
	struct shmbuf_codec_spec spec = { call->signature.codec, call->signature.codec_parameter };
	struct shmbuf_tensor encoded;
	int err = codec_encode(&encoded, call->source, &spec, encoding);

	if (err)
		return err;
	call_hold(call, &encoded);
	return whole_reduce(call, &encoded);
}

static int run_route(struct call *call, const struct shmbuf_encode_options *encoding)
{
	bool reduces = collectives[call->signature.collective].reduces;
	bool whole =
		call->flags_of_any & FLAG_ON_GPU || (call->group->size == 1 && !call->needs_host);

	if (call_is_inline(call))
		return reduces ? inline_reduce(call) : inline_copy(call);
	if (call->signature.codec != SHMBUF_CODEC_RAW)
		return reduce_encoded(call, encoding);
	if (reduces)
		return whole ? whole_reduce(call, NULL) : host_reduce(call);
	return whole || !(call->flags_of_any & FLAG_PRIVATE) ? whole_copy(call) : host_copy(call);
}

static int deliver(const struct call *call, const struct request *request)
{
	struct shmbuf_tensor *out = request->out;

	if (!call->target || call->target == out)
		return 0;
	if (!tensor_is_unset(out))
		return shmbuf_tensor_copy(out, call->target, call->stream);
	if (call->device != request->tensor->device)
		return tensor_clone_to(out, call->target, request->tensor->device, call->stream);
	shmbuf_tensor_share(out, call->target);
	return 0;
}

int call_run(struct call *call, const struct request *request)
{
	struct shmbuf_encode_options encoding; /* set if there is a codec */
	struct temporaries temporaries;
	int err = call_agree(call, prepare(call, request, &temporaries, &encoding));

	if (!err)
		err = run_route(call, &encoding);
	if (!err && call->may_overflow)
		err = call_check_overflow(call);
	return err ? err : deliver(call, request);
}

static int run(struct shmbuf_group *group, const struct request *request, double timeout)
{
	struct call call;
	int err = call_begin(&call, group, request->collective, timeout);

	return err ? err : call_end(&call, call_run(&call, request));
}

static int run_reduction(struct shmbuf_group *group, struct request *request,
			 const struct shmbuf_reduce_options *options, double timeout)
{
	request->options = options ? options : &default_reduction;
	request->stream = request->options->stream;
	return run(group, request, timeout);
}

int shmbuf_group_all_reduce(struct shmbuf_group *group, struct shmbuf_tensor *tensor,
			    const struct shmbuf_reduce_options *options, double timeout)
{
	struct request request = { COLLECTIVE_ALL_REDUCE, tensor, .out = tensor };

	return run_reduction(group, &request, options, timeout);
}

int shmbuf_group_reduce(struct shmbuf_group *group, struct shmbuf_tensor *out,
			const struct shmbuf_tensor *tensor, int root,
			const struct shmbuf_reduce_options *options, double timeout)
{
	struct request request = { COLLECTIVE_REDUCE, tensor, .out = out, .root = root,
				   .gets_no_result = root != group->rank };

	return run_reduction(group, &request, options, timeout);
}

int shmbuf_group_broadcast(struct shmbuf_group *group, struct shmbuf_tensor *tensor, int root,
			   shmbuf_stream stream, double timeout)
{
	struct request request = { COLLECTIVE_BROADCAST,
				   tensor,
				   .out = tensor,
				   .root = root,
				   .gets_no_result = root == group->rank,
				   .only_root_sends = true,
				   .stream = stream };

	return run(group, &request, timeout);
}

int shmbuf_group_all_gather(struct shmbuf_group *group, struct shmbuf_tensor *out,
			    const struct shmbuf_tensor *tensor, shmbuf_stream stream,
			    double timeout)
{
	struct request request = { COLLECTIVE_ALL_GATHER, tensor, .out = out, .stream = stream };

	return run(group, &request, timeout);
}

int shmbuf_group_barrier(struct shmbuf_group *group, double timeout)
{
	struct call call;
	int err = call_begin(&call, group, COLLECTIVE_BARRIER, timeout);

	return err ? err : call_end(&call, call_agree(&call, 0));
}
