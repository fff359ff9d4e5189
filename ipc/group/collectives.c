/* The collective calls: each checks its arguments, agrees with the peers, and chooses a route. */
#include "codecs/accumulate/sum.h"
#include "codecs/codec.h"
#include "ipc/group/group_private.h"
#include "ipc/group/guarded_copy.h"
#include "shmbuf/tensor/layout.h"
#include "shmbuf/tensor/tensor.h"

/* The caller's tensors, and the contiguous ones that stand in where those will not do. */
struct operands {
	struct shmbuf_tensor *out;
	bool out_is_new;
	struct shmbuf_tensor packed_source, packed_target;
};

static int describe(struct call *call, const struct shmbuf_tensor *tensor, shmbuf_stream stream)
{
	int err = shmbuf_tensor_check(tensor);

	if (err)
		return err;
	if (tensor->codec != SHMBUF_RAW)
		return fail(EINVAL, "a group takes raw tensors, but this one is encoded with %s",
			    shmbuf_codec_name(tensor->codec));
	call->terms.dtype = tensor->dtype;
	call->terms.rank = tensor->rank;
	memcpy(call->terms.shape, tensor->shape, tensor->rank * sizeof(tensor->shape[0]));
	call->bytes = shmbuf_tensor_nbytes(tensor);
	call->device = tensor->device;
	call->stream = stream;
	call->traits = call->traits_of_any = tensor->device == SHMBUF_CPU ? 0 : TRAIT_ON_GPU;
	return 0;
}

static int describe_root(struct call *call, int root)
{
	if (root < 0 || root >= call->group->size)
		return fail(EINVAL, "the root is %d, but the group has ranks 0 to %d", root,
			    call->group->size - 1);
	call->terms.root = root;
	return 0;
}

static int describe_reduction(struct call *call, const struct shmbuf_reduce_options *options)
{
	struct terms *terms = &call->terms;
	enum shmbuf_dtype_kind kind = shmbuf_dtype_kind(terms->dtype);
	struct shmbuf_codec_spec spec = { SHMBUF_CODEC_RAW };
	int err = options->codec ? shmbuf_codec_parse(options->codec, &spec) : 0;

	if (err)
		return err;
	if (options->op != SHMBUF_SUM && options->op != SHMBUF_MEAN)
		return fail(EINVAL, "unknown reduction %d", options->op);
	if (!shmbuf_dtype_is_computable(terms->dtype))
		return fail(EINVAL, "cannot reduce %s", shmbuf_dtype_name(terms->dtype));
	terms->op = options->op;
	terms->scale = options->has_scale ? options->scale : 1;
	if (terms->scale != 1 && kind != SHMBUF_KIND_FLOAT)
		return fail(EINVAL, "a scale needs a float tensor, not %s",
			    shmbuf_dtype_name(terms->dtype));
	if (spec.codec == SHMBUF_CODEC_RAW || !shmbuf_codec_applies(&spec, terms->dtype))
		return 0;
	terms->codec = spec.codec;
	terms->codec_parameter = spec.parameter;

	const struct codec *codec = codec_find(spec.codec);
	int64_t count = call->bytes / shmbuf_dtype_size(terms->dtype);

	return codec->check_count ? codec->check_count(count) : 0;
}

static int pack_source(struct call *call, struct operands *operands)
{
	int err = shmbuf_tensor_clone(&operands->packed_source, call->source, NULL, call->stream);

	if (!err) {
		call->source = &operands->packed_source;
		call_hold(call, call->source);
	}
	return err;
}

static int use_source(struct call *call, struct operands *operands,
		      const struct shmbuf_tensor *tensor)
{
	call->source = tensor;
	return shmbuf_tensor_is_contiguous(tensor) ? 0 : pack_source(call, operands);
}

static int check_target(const struct call *call, const struct shmbuf_tensor *out,
			const struct shmbuf_tensor *like)
{
	int err = tensor_check_writable(out);

	if (err || out == like)
		return err;
	if (out->codec != SHMBUF_RAW)
		return fail(EINVAL, "the output is encoded");
	if (out->dtype != like->dtype || !tensor_same_shape(out, like))
		return fail(EINVAL, "the output is %s %s, but must be %s %s",
			    shmbuf_dtype_name(out->dtype), format_shape(out).text,
			    shmbuf_dtype_name(like->dtype), format_shape(like).text);
	return out->device == call->device
		       ? 0
		       : fail(EINVAL, "the output is not on the input's device");
}

/* Give the call a target with the dtype and shape of `like`. */
static int use_target(struct call *call, struct operands *operands, struct shmbuf_tensor *out,
		      const struct shmbuf_tensor *like)
{
	bool is_new = tensor_is_unset(out);
	struct shmbuf_tensor *made = is_new ? out : &operands->packed_target;
	int err = is_new ? 0 : check_target(call, out, like);

	call->target = out;
	if (err || (!is_new && shmbuf_tensor_is_contiguous(out)))
		return err;
	if (!is_new && (err = tensor_check_distinct(out)))
		return err;
	operands->out = out;
	/* A call in place stays one. */
	if (out == like && call->source) {
		call->target = &operands->packed_source;
		return 0;
	}
	if ((err = sum_allocate_out(made, like->dtype, like->rank, like->shape, NULL,
				    call->device)))
		return err;
	operands->out_is_new = is_new;
	call->target = made;
	if (!is_new)
		call_hold(call, made);
	return 0;
}

/* The source may lie exactly where its own part of the result goes, and otherwise gets copied. */
static int separate(struct call *call, struct operands *operands, const void *own_place)
{
	if (call->source->data == own_place || !tensors_overlap(call->source, call->target))
		return 0;
	return pack_source(call, operands);
}

static bool may_stay_in_place(const struct call *call)
{
	return tensor_is_lendable(call->source) &&
	       (call->terms.collective != COLLECTIVE_ALL_REDUCE || guarded_copy_works());
}

static int agree(struct call *call, int err)
{
	if (!err && call_is_small(call))
		stage_small(call);
	else if (!err && call->source && !may_stay_in_place(call))
		call->traits |= TRAIT_PRIVATE;
	return call_agree(call, err);
}

static int finish(struct call *call, struct operands *operands, int err)
{
	if (!err && operands->out && !operands->out_is_new)
		err = shmbuf_tensor_copy(operands->out, call->target, call->stream);
	if (err && operands->out_is_new)
		shmbuf_tensor_release(operands->out);
	return call_end(call, err);
}

/* Encoding comes after agreeing, so that a call that is refused leaves the residual alone. */
static int reduce_encoded(struct call *call, struct shmbuf_encode_options *encoding)
{
	struct shmbuf_codec_spec spec = { call->terms.codec, call->terms.codec_parameter };
	struct shmbuf_tensor encoded;
	int err = codec_encode(&encoded, call->source, &spec, encoding);

	if (err)
		return err;
	call_hold(call, &encoded);
	return reduce_whole(call, &encoded);
}

static int run_reduction(struct call *call, struct shmbuf_encode_options *encoding)
{
	if (call_is_small(call))
		return reduce_small(call);
	if (call->terms.codec != SHMBUF_CODEC_RAW)
		return reduce_encoded(call, encoding);
	if (call->traits_of_any & TRAIT_ON_GPU || call->group->size == 1)
		return reduce_whole(call, NULL);
	if (call->traits_of_any & TRAIT_PRIVATE || call->terms.collective != COLLECTIVE_ALL_REDUCE)
		return reduce_in_pieces(call);
	return reduce_in_place(call);
}

static int reduce(struct shmbuf_group *group, enum collective collective, struct shmbuf_tensor *out,
		  const struct shmbuf_tensor *tensor, int root,
		  const struct shmbuf_reduce_options *options, double timeout)
{
	static const struct shmbuf_reduce_options defaults;
	struct operands operands;
	struct call call;
	int err = call_begin(&call, group, collective, timeout);

	if (err)
		return err;
	options = options ? options : &defaults;
	operands.out = NULL;
	operands.out_is_new = false;

	struct shmbuf_encode_options encoding = { .stream = options->stream };
	bool gets_result = collective == COLLECTIVE_ALL_REDUCE || root == group->rank;

	if (!(err = describe(&call, tensor, options->stream)) &&
	    !(err = describe_root(&call, root)) && !(err = describe_reduction(&call, options)))
		err = use_source(&call, &operands, tensor);
	if (!err && gets_result && !(err = use_target(&call, &operands, out, tensor)))
		err = separate(&call, &operands, call.target->data);
	if (!err && call.terms.codec && shmbuf_codec_info(call.terms.codec)->lossy)
		err = call_find_residual(&call, options, &encoding);
	if (!(err = agree(&call, err)))
		err = run_reduction(&call, &encoding);
	return finish(&call, &operands, err);
}

int shmbuf_group_all_reduce(struct shmbuf_group *group, struct shmbuf_tensor *tensor,
			    const struct shmbuf_reduce_options *options, double timeout)
{
	return reduce(group, COLLECTIVE_ALL_REDUCE, tensor, tensor, 0, options, timeout);
}

int shmbuf_group_reduce(struct shmbuf_group *group, struct shmbuf_tensor *out,
			const struct shmbuf_tensor *tensor, int root,
			const struct shmbuf_reduce_options *options, double timeout)
{
	return reduce(group, COLLECTIVE_REDUCE, out, tensor, root, options, timeout);
}

static int run_spread(struct call *call, uint64_t senders)
{
	if (call_is_small(call)) {
		spread_small(call, senders);
		return 0;
	}
	if (call->traits_of_any & TRAIT_ON_GPU || !(call->traits_of_any & TRAIT_PRIVATE) ||
	    call->group->size == 1)
		return spread_whole(call, senders);
	return spread_in_pieces(call, senders);
}

int shmbuf_group_broadcast(struct shmbuf_group *group, struct shmbuf_tensor *tensor, int root,
			   shmbuf_stream stream, double timeout)
{
	struct operands operands = { 0 };
	struct call call;
	int err = call_begin(&call, group, COLLECTIVE_BROADCAST, timeout);

	if (err)
		return err;
	if (!(err = describe(&call, tensor, stream)) && !(err = describe_root(&call, root)))
		err = root == group->rank ? use_source(&call, &operands, tensor)
					  : use_target(&call, &operands, tensor, tensor);
	if (!(err = agree(&call, err)))
		err = run_spread(&call, RANK_BIT(root));
	return finish(&call, &operands, err);
}

static int describe_stack(const struct call *call, struct shmbuf_tensor *stack)
{
	int64_t shape[SHMBUF_MAX_RANK + 1] = { call->group->size };

	memcpy(shape + 1, call->terms.shape, sizeof(call->terms.shape));
	return tensor_describe(stack, call->terms.dtype, call->terms.rank + 1, shape);
}

int shmbuf_group_all_gather(struct shmbuf_group *group, struct shmbuf_tensor *out,
			    const struct shmbuf_tensor *tensor, shmbuf_stream stream,
			    double timeout)
{
	struct operands operands = { 0 };
	struct shmbuf_tensor stack;
	struct call call;
	int err = call_begin(&call, group, COLLECTIVE_ALL_GATHER, timeout);

	if (err)
		return err;
	if (!(err = describe(&call, tensor, stream)) && !(err = describe_stack(&call, &stack)) &&
	    !(err = use_source(&call, &operands, tensor)) &&
	    !(err = use_target(&call, &operands, out, &stack)))
		err = separate(&call, &operands, spread_destination(&call, group->rank));
	if (!(err = agree(&call, err)))
		err = run_spread(&call, all_ranks(group));
	return finish(&call, &operands, err);
}

int shmbuf_group_barrier(struct shmbuf_group *group, double timeout)
{
	struct call call;
	int err = call_begin(&call, group, COLLECTIVE_BARRIER, timeout);

	return err ? err : call_end(&call, call_agree(&call, 0));
}
