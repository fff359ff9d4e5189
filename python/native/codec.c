/* Encoding, decoding and casts. */
#include "python/native/tree.h"

#include "codecs/accumulate/sum.h"
#include "codecs/encode.h"
#include "codecs/files/run.h"
#include "codecs/match.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/codec.h>

/* Give the tensors that `made` only shares with `given` memory of their own. Ties stay ties. */
static int copy_shared(struct shmbuf_message *made, const struct shmbuf_message *given,
		       struct shmbuf_pool *pool, shmbuf_stream stream)
{
	uint32_t *ties;
	int err = message_find_ties(made, &ties);

	for (size_t i = 0; i < made->count && !err; i++) {
		struct shmbuf_tensor *tensor = &made->entries[i].tensor;
		const struct shmbuf_tensor *input = &given->entries[i].tensor;

		if (tensor->data != input->data || tensor->codec != input->codec)
			continue;
		shmbuf_tensor_release(tensor);
		if (is_tied(ties, i))
			shmbuf_tensor_share(tensor, &made->entries[ties[i]].tensor);
		else
			err = shmbuf_tensor_clone(tensor, input, pool, stream);
	}
	free(ties);
	return err;
}

/* `base` may be NULL. Release `out` after a failure too. */
static int encode_message(struct shmbuf_message *out, const struct shmbuf_message *message,
			  const struct shmbuf_message *base, const char *spec,
			  const struct shmbuf_encode_options *options)
{
	struct shmbuf_encoder_options settings = { true, options->clip, .limit = options->limit };
	struct shmbuf_encoder *encoder = NULL;
	struct shmbuf_codec_spec parsed;
	int err = shmbuf_codec_parse(spec, &parsed);

	if (!err)
		err = encode_check_options(codec_find(parsed.codec), options->clip, options->limit);
	if (!err)
		err = encode_check_has_base(&parsed, base);
	if (!err && !base)
		err = shmbuf_encoder_create(spec, &settings, &encoder);
	if (err)
		return err;
	err = base ? shmbuf_message_encode_delta(out, message, base, options->pool, options->stream)
		   : shmbuf_encoder_encode_message(encoder, out, message, options->pool,
						   options->stream);
	shmbuf_encoder_destroy(encoder);
	return err ? err : copy_shared(out, message, options->pool, options->stream);
}

static PyObject *encode_tree(struct py_call *call, PyObject *tree, PyObject *given_base,
			     const char *spec, struct shmbuf_encode_options *options)
{
	struct shmbuf_message encoded = { 0 };
	struct py_outgoing input, base;
	int err;

	if (py_input_message(call, tree, NULL, &input) ||
	    py_input_message(call, given_base, NULL, &base) || py_use_pool(call, options->pool))
		return py_abort(call);
	options->stream = call->stream;
	PY_RUN(call, err = encode_message(&encoded, &input.message,
					  given_base ? &base.message : NULL, spec, options));
	if (err)
		shmbuf_message_release(&encoded);
	return py_finish_message(call, err, &encoded);
}

static PyObject *encode(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("encode", 2, 2, x, spec, base, residual, clip, limit, device, pool, stream);
	struct shmbuf_codec_state state = { 0 };
	struct shmbuf_encode_options options = { .state = &state };
	struct shmbuf_tensor tensor, base, residual, out;
	const char *spec = NULL;
	struct py_call call;
	int64_t limit = 0;
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_text(arg.spec, "spec", &spec) ||
	    py_to_double(arg.clip, &options.clip) ||
	    py_to_int(arg.limit, "limit", 1, INT64_MAX, &limit) ||
	    py_to_pool(arg.pool, arg.device, &options.pool))
		return NULL;
	options.limit = limit;

	int is_tree = py_is_tree(arg.x);

	if (is_tree < 0)
		return NULL;
	if (is_tree && arg.residual)
		return PyErr_Format(
			PyExc_TypeError,
			"`residual` is for one array; an Encoder keeps those of a tree");
	if (py_begin(&call, arg.stream))
		return py_abort(&call);
	if (is_tree)
		return encode_tree(&call, arg.x, arg.base, spec, &options);
	if (py_input(&call, arg.x, &tensor) || (arg.base && py_input(&call, arg.base, &base)) ||
	    py_output(&call, arg.residual, &residual) || py_use_pool(&call, options.pool))
		return py_abort(&call);
	options.base = arg.base ? &base : NULL;
	options.residual = arg.residual ? &residual : NULL;
	options.stream = call.stream;
	PY_RUN(&call, err = shmbuf_encode(&out, &tensor, spec, &options));
	return py_finish_encoded(&call, err, &out, state.sent);
}

int py_check_out(const struct shmbuf_tensor *out, enum shmbuf_dtype dtype,
		 const struct shmbuf_pool *pool)
{
	if (tensor_is_unset(out))
		return 0;
	if (dtype && dtype != out->dtype)
		return py_fail(PyExc_ValueError, "dtype is %s, but that of out is %s",
			       shmbuf_dtype_name(dtype), shmbuf_dtype_name(out->dtype));
	if (pool && shmbuf_pool_device(pool) != out->device)
		return py_fail(PyExc_ValueError, "out is not on the device that was asked for");
	return 0;
}

/* shmbuf_cast() with a `base`, which may be NULL. */
static int cast_against(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			const struct shmbuf_tensor *base, enum shmbuf_dtype dtype,
			struct shmbuf_pool *pool, shmbuf_stream stream)
{
	if (tensor->codec != SHMBUF_CODEC_DELTA)
		return cast_keeping_layout(out, tensor, dtype, pool, stream);
	if (!tensor_is_unset(out) || dtype == tensor->dtype)
		return shmbuf_decode_delta(out, tensor, base, pool, stream);

	struct shmbuf_tensor decoded = { 0 };
	int err = shmbuf_decode_delta(&decoded, tensor, base, NULL, stream);

	if (!err)
		err = shmbuf_cast(out, &decoded, dtype, pool, stream);
	shmbuf_tensor_release(&decoded);
	return err;
}

static PyObject *decode_array(const struct py_cast *cast, PyObject *given_base)
{
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;
	struct shmbuf_pool *pool = NULL;
	struct shmbuf_tensor tensor, base, out;
	struct py_call call;
	int err;

	if (py_to_dtype(cast->dtype, &dtype) || py_to_pool(cast->pool, cast->device, &pool))
		return NULL;
	if (py_begin(&call, cast->stream) || py_use_pool(&call, pool) ||
	    py_output(&call, cast->out, &out) || py_check_out(&out, dtype, pool) ||
	    py_input(&call, cast->x, &tensor) || (given_base && py_input(&call, given_base, &base)))
		return py_abort(&call);
	PY_RUN(&call, err = cast_against(&out, &tensor, given_base ? &base : NULL,
					 dtype ? dtype : tensor.dtype, pool, call.stream));
	return py_finish(&call, err, cast->out, &out);
}

PyObject *py_cast(const struct py_cast *cast)
{
	return decode_array(cast, NULL);
}

/* Into the zeroed `out`. Release that after a failure too. `dtype` applies as it does to a file. */
static int decode_message(struct shmbuf_message *out, const struct shmbuf_message *message,
			  const struct shmbuf_message *base, enum shmbuf_dtype dtype,
			  struct shmbuf_pool *pool, shmbuf_stream stream)
{
	const struct shmbuf_tensor **bases = NULL;
	uint32_t *ties = NULL;
	struct cast_rule rule;
	int err = cast_rule_make(&rule, dtype, message);

	if (!err)
		err = shmbuf_message_set_meta(out, message->meta, message->meta_size);
	if (!err)
		err = shmbuf_message_set_structure(out, message->structure);
	if (!err)
		err = message_find_bases(message, base, &bases);
	if (!err)
		err = message_find_ties(message, &ties);
	for (size_t i = 0; i < message->count && !err; i++) {
		const struct shmbuf_entry *entry = &message->entries[i];
		struct shmbuf_tensor decoded = { 0 };

		if (is_tied(ties, i))
			shmbuf_tensor_share(&decoded, &out->entries[ties[i]].tensor);
		else
			err = cast_against(&decoded, &entry->tensor, bases ? bases[i] : NULL,
					   cast_rule_apply(rule, entry->tensor.dtype), pool,
					   stream);
		if (err)
			error_prefix("tensor '%.256s'", entry->name);
		else
			err = shmbuf_message_add(out, entry->name, &decoded);
		shmbuf_tensor_release(&decoded);
	}
	free(ties);
	free(bases);
	return err;
}

/* A tree's bytes cannot be written, and the library leaves them out. */
static int output_arrays(struct py_call *call, PyObject *tree, struct py_outgoing *out)
{
	PyObject *leaves, *structure, *name, *leaf;
	int is_tree = py_is_message(tree) ? 0 : py_is_tree(tree);

	if (is_tree <= 0)
		return is_tree ? PY_RAISED : py_output_message(call, tree, out);

	PyObject *arrays = PyDict_New();

	if (py_hold(call, arrays) || tree_flatten(tree, &leaves, &structure))
		return PY_RAISED;

	int err = 0;

	for (Py_ssize_t at = 0; !err && PyDict_Next(leaves, &at, &name, &leaf);)
		err = !PyBytes_CheckExact(leaf) && PyDict_SetItem(arrays, name, leaf);
	Py_DECREF(leaves);
	Py_XDECREF(structure);
	return err ? PY_RAISED : py_output_message(call, arrays, out);
}

static PyObject *decode_tree(const struct py_cast *cast, PyObject *given_base)
{
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;
	struct shmbuf_message decoded = { 0 };
	struct py_outgoing input, base, out;
	struct shmbuf_pool *pool = NULL;
	bool in_place = given_base && given_base == cast->out;
	struct py_call call;
	int err;

	if (cast->out && (cast->dtype || cast->device || cast->pool))
		return PyErr_Format(PyExc_TypeError, "a tree as `out` has its own dtypes and "
						     "devices; leave out dtype, device and pool");
	if (py_to_dtype(cast->dtype, &dtype) || py_to_pool(cast->pool, cast->device, &pool))
		return NULL;
	if (py_begin(&call, cast->stream) || py_use_pool(&call, pool) ||
	    (cast->out && output_arrays(&call, cast->out, &out)) ||
	    py_input_message(&call, cast->x, NULL, &input) ||
	    py_input_message(&call, in_place ? NULL : given_base, NULL, &base))
		return py_abort(&call);

	const struct shmbuf_message *bases = in_place ? &out.message : &base.message;

	if (cast->out) {
		PY_RUN(&call, err = shmbuf_message_decode_into(&out.message, &input.message, bases,
							       call.stream));
		return py_finish(&call, err, cast->out, NULL);
	}
	PY_RUN(&call,
	       err = decode_message(&decoded, &input.message, bases, dtype, pool, call.stream));
	if (err)
		shmbuf_message_release(&decoded);
	return py_is_message(cast->x) ? py_finish_message(&call, err, &decoded)
				      : py_finish_tree(&call, err, &decoded);
}

static PyObject *decode(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("decode", 1, 2, x, out, base, dtype, device, pool, stream);

	if (py_parse(&signature, PY_ARGUMENTS, arg.all))
		return NULL;

	struct py_cast cast = { arg.x, arg.dtype, arg.out, arg.device, arg.pool, arg.stream };
	int is_tree = py_is_tree(arg.x);

	if (is_tree < 0)
		return NULL;
	return is_tree ? decode_tree(&cast, arg.base) : decode_array(&cast, arg.base);
}

static PyObject *cast(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("cast", 2, 2, x, dtype, out, device, pool, stream);

	if (py_parse(&signature, PY_ARGUMENTS, arg.all))
		return NULL;
	return py_cast(
		&(struct py_cast){ arg.x, arg.dtype, arg.out, arg.device, arg.pool, arg.stream });
}

static PyObject *list_codecs(PY_UNUSED, PyObject *Py_UNUSED(none))
{
	PyObject *list = PyList_New(0);

	for (int codec = 0; list && codec < SHMBUF_CODEC_END; codec++) {
		const struct shmbuf_codec_info *info = shmbuf_codec_info(codec);

		if (info)
			py_append(&list, py_record("CodecInfo", "(sssN)", info->name, info->usage,
						   info->summary, PyBool_FromLong(info->lossy)));
	}
	return list;
}

static int input_bytes(struct py_call *call, PyObject *object, struct shmbuf_tensor *out)
{
	if (py_input(call, object, out))
		return PY_RAISED;
	if (out->codec != SHMBUF_RAW || !shmbuf_tensor_is_contiguous(out))
		return py_fail(PyExc_ValueError, "the bytes must be one plain, contiguous run");
	return 0;
}

static int find_codec(const char *name, uint8_t *out)
{
	for (int codec = 0; codec < SHMBUF_CODEC_END; codec++)
		if (!strcmp(name, shmbuf_codec_name(codec))) {
			*out = codec;
			return 0;
		}
	return py_fail(PyExc_ValueError, "'%.100s' is not the name of a codec", name);
}

/* Copy `bytes` into the described tensor `out`. They need no alignment. */
static int fill_from_bytes(struct shmbuf_tensor *out, const struct shmbuf_tensor *bytes,
			   shmbuf_stream stream)
{
	int64_t size = shmbuf_tensor_nbytes(bytes);
	struct shmbuf_tensor view = { bytes->data, .device = bytes->device, .dtype = SHMBUF_UINT8,
				      .rank = 1,   .shape = { size },	    .strides = { 1 } },
			     copy;

	if (out->codec != SHMBUF_RAW)
		out->encoded_size = size;
	if (shmbuf_tensor_nbytes(out) != (uint64_t)size)
		return fail(EINVAL, "%s of shape %s has %lu bytes, not %ld",
			    shmbuf_dtype_name(out->dtype), format_shape(out).text,
			    shmbuf_tensor_nbytes(out), size);

	int err = shmbuf_tensor_clone(&copy, &view, NULL, stream);

	if (err)
		return err;
	out->data = copy.data;
	out->buffer = copy.buffer;
	out->device = copy.device;
	return 0;
}

static PyObject *from_payload(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("from_payload", 4, 4, payload, codec, dtype, shape);
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;
	struct shmbuf_tensor bytes, out;
	int64_t shape[SHMBUF_MAX_RANK];
	const char *codec = "";
	struct py_call call;
	int rank, err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_text(arg.codec, "codec", &codec) ||
	    py_to_dtype(arg.dtype, &dtype) || py_to_shape(arg.shape, &rank, shape) ||
	    py_check(tensor_describe(&out, dtype, rank, shape)) || find_codec(codec, &out.codec))
		return NULL;
	if (py_begin(&call, NULL) || input_bytes(&call, arg.payload, &bytes))
		return py_abort(&call);
	PY_RUN(&call, err = fill_from_bytes(&out, &bytes, call.stream));
	return py_finish(&call, err, NULL, &out);
}

static int give_shape(struct shmbuf_tensor *tensor, PyObject *given)
{
	int64_t shape[SHMBUF_MAX_RANK];
	struct shmbuf_tensor shaped;
	int rank;

	if (py_to_shape(given, &rank, shape) ||
	    py_check(tensor_describe(&shaped, tensor->dtype, rank, shape)))
		return PY_RAISED;
	if (shmbuf_tensor_count(&shaped) != shmbuf_tensor_count(tensor))
		return py_fail(PyExc_ValueError,
			       "the message has %ld elements, which the shape %s has not",
			       shmbuf_tensor_count(tensor), format_shape(&shaped).text);
	tensor->rank = rank;
	memcpy(tensor->shape, shaped.shape, rank * sizeof(*shape));
	memcpy(tensor->strides, shaped.strides, rank * sizeof(*shape));
	return 0;
}

static PyObject *nd4j_import(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("nd4j_import", 1, 3, words, dtype, shape);
	enum shmbuf_dtype dtype = SHMBUF_FLOAT32;
	struct shmbuf_tensor words, out;
	struct py_call call;
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_dtype(arg.dtype, &dtype))
		return NULL;
	if (py_begin(&call, NULL) || input_bytes(&call, arg.words, &words))
		return py_abort(&call);
	if (words.device != SHMBUF_CPU)
		return py_return(&call, PyErr_Format(PyExc_ValueError,
						     "an ND4J message must be on the host"));
	PY_RUN(&call, err = shmbuf_nd4j_import(&out, words.data, shmbuf_tensor_nbytes(&words),
					       dtype, NULL));

	PyObject *result = py_finish(&call, err, NULL, &out);

	if (result && arg.shape && give_shape(&py_as_tensor(result)->tensor, arg.shape))
		Py_CLEAR(result);
	return result;
}

static PyObject *nd4j_export(PY_UNUSED, PyObject *object)
{
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	int err;

	if (py_begin(&call, NULL) || py_input(&call, object, &tensor))
		return py_abort(&call);
	PY_RUN(&call, err = shmbuf_nd4j_export(&out, &tensor, call.stream));
	return py_finish(&call, err, NULL, &out);
}

static PyMethodDef functions[] = {
	PY_METHOD(
		"encode", encode,
		"encode(x, spec, *, base=None, residual=None, clip=None, limit=None, device=None, "
		"pool=None, stream=None)\n--\n\n"
		"Encode an array with a codec such as 'bf16' or 'threshold:1e-3'; see codecs().\n\n"
		"A tree or Message gives a Message. 'delta' encodes what differs from `base`. "
		"With `residual`, encodes x + residual, and leaves there what was not sent.\n\n"
		"`residual` has the dtype of x, or float32 for a 16-bit x, which loses\n"
		"less. A NaN or an infinity is sent at once, and zeroes its element of\n"
		"the residual, possibly even if the call fails. With a residual, fp16 and\n"
		"bf16 send their largest value and keep the rest; without one they\n"
		"overflow to infinity, fp16 from 65520.\n\n"
		"For threshold, bitmap, flexible and adaptive, `clip` drops what exceeds\n"
		"that many thresholds from the residual, which is first copied in case\n"
		"the call fails. For threshold and flexible, `limit` sends only the first\n"
		"so many matches, and the rest stay in the residual."),
	PY_METHOD(
		"decode", decode,
		"decode(x, out=None, *, base=None, dtype=None, device=None, pool=None, stream=None)"
		"\n--\n\n"
		"The values of an encoded tensor, tree or Message, in `out` or a new one of its "
		"kind. "
		"Raw tensors are copied.\n\n"
		"A delta needs its `base`, which `out=base` updates in place. A wrong base is "
		"refused "
		"before anything is written."),
	PY_METHOD("cast", cast,
		  "cast(x, dtype, *, out=None, device=None, pool=None, stream=None)\n--\n\n"
		  "Convert to another dtype, rounding to nearest even. Integers saturate."),
	{ "codecs", list_codecs, METH_NOARGS, "codecs()\n--\n\nDescribe every codec." },
	PY_METHOD("from_payload", from_payload,
		  "from_payload(payload, codec, dtype, shape)\n--\n\n"
		  "Rebuild a Tensor from a copy of those four attributes. Decoding checks it."),
	PY_METHOD("nd4j_import", nd4j_import,
		  "nd4j_import(words, dtype='float32', shape=None)\n--\n\n"
		  "An encoded Tensor from the int32 words of an ND4J threshold or bitmap message."),
	{ "nd4j_export", nd4j_export, METH_O,
	  "nd4j_export(x, /)\n--\n\n"
	  "The ND4J message of a threshold or bitmap tensor, as int32 words." },
	{ NULL },
};

int py_init_codec(PyObject *module)
{
	return PyModule_AddFunctions(module, functions);
}
