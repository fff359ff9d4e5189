/*
 * The public collectives. Each describes itself as a request, which is checked, agreed with the
 * peers, and given to a route in host.c or whole.c. A new collective needs a number in layout.h, a
 * row in the table below, its public function, and a route unless one fits already.
 */
#include "codecs/accumulate/sum.h"
#include "ipc/group/group_private.h"
#include "shmbuf/tensor/layout.h"

const struct collective_info collectives[COLLECTIVE_END] = {
	[COLLECTIVE_BARRIER] = { "barrier" },
	[COLLECTIVE_ALL_REDUCE] = { "all_reduce", .reduces = true },
	[COLLECTIVE_REDUCE] = { "reduce", .reduces = true, .has_root = true },
	[COLLECTIVE_BROADCAST] = { "broadcast", .has_root = true },
	[COLLECTIVE_ALL_GATHER] = { "all_gather", .stacks = true },
};

/* The arguments of a public call. */
struct request {
	enum collective collective;
	const struct shmbuf_tensor *tensor;
	struct shmbuf_tensor *out;
	int root;
	bool gets_no_result, only_root_sends;
	const struct shmbuf_reduce_options *options; /* of a reduction, where it is never NULL */
	shmbuf_stream stream;
};

/* Contiguous tensors that are used in place of the caller's, where those will not do. */
struct temporaries {
	struct shmbuf_tensor source, target;
};

static int describe_tensor(struct call *call, const struct request *request)
{
	const struct shmbuf_tensor *tensor = request->tensor;
	int err = shmbuf_tensor_check(tensor);

	if (err)
		return err;
	if (tensor->codec != SHMBUF_RAW)
		return fail(EINVAL, "a group takes raw tensors, but this one is encoded with %s",
			    shmbuf_codec_name(tensor->codec));
	if (request->root < 0 || request->root >= call->group->size)
		return fail(EINVAL, "the root is %d, but the group has ranks 0 to %d",
			    request->root, call->group->size - 1);
	call->signature.root = request->root;
	call->signature.dtype = tensor->dtype;
	call->signature.rank = tensor->rank;
	/* GCC makes `rep movs` of a memcpy() here, which is slow to start. */
	memmove(call->signature.shape, tensor->shape, tensor->rank * sizeof(tensor->shape[0]));
	call->bytes = shmbuf_tensor_nbytes(tensor);
	call->senders = request->only_root_sends ? RANK_BIT(request->root) : all_ranks(call->group);
	call->device = tensor->device;
	call->stream = request->stream;
	call->flags = call->flags_of_any = tensor->device == SHMBUF_CPU ? 0 : FLAG_ON_GPU;
	return 0;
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
	call->signature.codec = spec.codec;
	call->signature.codec_parameter = spec.parameter;
	*encoding = (struct shmbuf_encode_options){ .stream = call->stream };

	const struct codec *codec = codec_find(spec.codec);

	err = codec->check_count ? codec->check_count(shmbuf_tensor_count(request->tensor)) : 0;
	if (err || !codec->info.lossy)
		return err;
	return use_residual(call, request, codec, encoding);
}

static int describe_reduction(struct call *call, const struct shmbuf_reduce_options *options)
{
	struct signature *signature = &call->signature;
	enum shmbuf_dtype_kind kind = shmbuf_dtype_kind(signature->dtype);

	if (options->op != SHMBUF_SUM && options->op != SHMBUF_MEAN)
		return fail(EINVAL, "unknown reduction %d", options->op);
	if (!shmbuf_dtype_is_computable(signature->dtype))
		return fail(EINVAL, "cannot reduce %s", shmbuf_dtype_name(signature->dtype));
	signature->op = options->op;
	signature->scale = options->has_scale ? options->scale : 1;
	if (signature->scale != 1 && kind != SHMBUF_KIND_FLOAT)
		return fail(EINVAL, "a scale needs a float tensor, not %s",
			    shmbuf_dtype_name(signature->dtype));
	call->may_overflow =
		options->op == SHMBUF_SUM && (kind == SHMBUF_KIND_INT || kind == SHMBUF_KIND_UINT);
	return check_reserved(options);
}

static int copy_source(struct call *call, struct shmbuf_tensor *temporary)
{
	int err = shmbuf_tensor_clone(temporary, call->source, NULL, call->stream);

	if (err)
		return err;
	call->source = temporary;
	call_hold(call, temporary);
	return 0;
}

/* `like` has the dtype and shape of the result. */
static int check_out(const struct call *call, const struct shmbuf_tensor *out,
		     const struct shmbuf_tensor *like)
{
	int err = tensor_check_writable(out);

	if (err)
		return err;
	if (out->codec != SHMBUF_RAW)
		return fail(EINVAL, "the output is encoded");
	if (out != like && (out->dtype != like->dtype || !tensor_same_shape(out, like)))
		return fail(EINVAL, "the output is %s %s, but must be %s %s",
			    shmbuf_dtype_name(out->dtype), format_shape(out).text,
			    shmbuf_dtype_name(like->dtype), format_shape(like).text);
	if (out->device != call->device)
		return fail(EINVAL, "the output is not on the input's device");
	return 0;
}

/* A sum that may overflow goes to a temporary, so that a failure leaves `out` as it was. */
static int use_target(struct call *call, struct shmbuf_tensor *out,
		      const struct shmbuf_tensor *like, struct temporaries *temporaries)
{
	bool is_new = tensor_is_unset(out);
	int err = is_new ? 0 : check_out(call, out, like);

	if (err)
		return err;
	if (!is_new && !call->may_overflow && shmbuf_tensor_is_contiguous(out)) {
		call->target = out;
		return 0;
	}
	err = is_new ? 0 : tensor_check_distinct(out);
	if (err)
		return err;
	if (out == like && call->source == &temporaries->source && !call->may_overflow) {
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

static int use_stacked_target(struct call *call, struct shmbuf_tensor *out,
			      struct temporaries *temporaries)
{
	int64_t shape[SHMBUF_MAX_RANK + 1] = { call->group->size };
	struct shmbuf_tensor stack;

	memcpy(shape + 1, call->signature.shape, sizeof(call->signature.shape));

	int err = tensor_describe(&stack, call->signature.dtype, call->signature.rank + 1, shape);

	return err ? err : use_target(call, out, &stack, temporaries);
}

static int use_operands(struct call *call, const struct request *request,
			struct temporaries *temporaries)
{
	int rank = call->group->rank, err = 0;

	if (call->senders & RANK_BIT(rank))
		call->source = request->tensor;
	if (call->source && !shmbuf_tensor_is_contiguous(call->source))
		err = copy_source(call, &temporaries->source);
	if (err || request->gets_no_result)
		return err;
	if (!request->out)
		return fail(EINVAL, "the output is NULL; a zeroed tensor has it allocated");
	if (collectives[request->collective].stacks)
		err = use_stacked_target(call, request->out, temporaries);
	else
		err = use_target(call, request->out, request->tensor, temporaries);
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

	if (!err && request->options)
		err = describe_reduction(call, request->options);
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
	bool whole = call->flags_of_any & FLAG_ON_GPU || call->group->size == 1;

	if (call_is_inline(call))
		return reduces ? inline_reduce(call) : inline_copy(call);
	if (call->signature.codec != SHMBUF_CODEC_RAW)
		return reduce_encoded(call, encoding);
	if (reduces)
		return whole ? whole_reduce(call, NULL) : host_reduce(call);
	return whole || !(call->flags_of_any & FLAG_PRIVATE) ? whole_copy(call) : host_copy(call);
}

/* An overflow fails the call on every rank, and the group goes on. */
static int check_overflow(struct call *call)
{
	bool overflowed = call->overflowed;
	bool all_have_the_sum =
		call_is_inline(call) && call->signature.collective == COLLECTIVE_ALL_REDUCE;
	int err = all_have_the_sum ? 0 : call_vote(call, FLAG_OVERFLOWED, &overflowed);

	if (err || !overflowed)
		return err;
	call->in_progress = false;
	return fail(ERANGE, "the sum over the group '%s' does not fit %s; give it a wider dtype",
		    call->group->name, shmbuf_dtype_name(call->signature.dtype));
}

static int deliver(const struct call *call, struct shmbuf_tensor *out)
{
	if (!call->target || call->target == out)
		return 0;
	if (!tensor_is_unset(out))
		return shmbuf_tensor_copy(out, call->target, call->stream);
	shmbuf_tensor_share(out, call->target);
	return 0;
}

static int run(struct shmbuf_group *group, const struct request *request, double timeout)
{
	struct shmbuf_encode_options encoding; /* set if there is a codec */
	struct temporaries temporaries;
	struct call call;
	int err = call_begin(&call, group, request->collective, timeout);

	if (err)
		return err;
	err = call_agree(&call, prepare(&call, request, &temporaries, &encoding));
	if (!err)
		err = run_route(&call, &encoding);
	if (!err && call.may_overflow)
		err = check_overflow(&call);
	if (!err)
		err = deliver(&call, request->out);
	return call_end(&call, err);
}

static int run_reduction(struct shmbuf_group *group, struct request *request,
			 const struct shmbuf_reduce_options *options, double timeout)
{
	static const struct shmbuf_reduce_options defaults;

	request->options = options ? options : &defaults;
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
