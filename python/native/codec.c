/* Encoding, decoding, casts and accumulate. */
#include "python/native/native.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/accumulate.h>
#include <shmbuf/codec.h>

static PyObject *encode(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = { "encode",
						 2,
						 2,
						 { "x", "spec", "residual", "clip", "limit",
						   "device", "pool", "stream" } };
	enum {
		X,
		SPEC,
		RESIDUAL,
		CLIP,
		LIMIT,
		DEVICE,
		POOL,
		STREAM,
		COUNT
	};
	struct shmbuf_codec_state state = { 0 };
	struct shmbuf_encode_options options = { .state = &state };
	struct shmbuf_tensor tensor, residual, out;
	const char *spec = NULL;
	struct py_call call;
	PyObject *arg[COUNT];
	int64_t limit = 0;
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = py_to_text(arg[SPEC], "spec", &spec)) ||
	    (err = py_to_double(arg[CLIP], &options.clip)) ||
	    (err = py_to_int(arg[LIMIT], "limit", 1, INT64_MAX, &limit)) ||
	    (err = py_to_pool(arg[POOL], arg[DEVICE], &options.pool)))
		return py_raise(err);
	options.limit = limit;
	options.residual = arg[RESIDUAL] ? &residual : NULL;
	if (!(err = py_begin(&call, arg[STREAM])) && !(err = py_input(&call, arg[X], &tensor)) &&
	    !(err = py_output(&call, arg[RESIDUAL], &residual)) &&
	    !(err = py_use_pool(&call, options.pool))) {
		options.stream = call.stream;
		PY_RUN(&call, err = shmbuf_encode(&out, &tensor, spec, &options));
	}

	PyObject *result = py_finish(&call, err, NULL, &out);

	if (result)
		py_as_tensor(result)->sent = state.sent;
	return result;
}

/* Arguments that describe a new result must not contradict a given one. */
static int check_out(const struct shmbuf_tensor *out, enum shmbuf_dtype dtype,
		     const struct shmbuf_pool *pool)
{
	if (tensor_is_unset(out))
		return 0;
	if (dtype && dtype != out->dtype)
		return fail(EINVAL, "dtype is %s, but that of out is %s", shmbuf_dtype_name(dtype),
			    shmbuf_dtype_name(out->dtype));
	if (pool && shmbuf_pool_device(pool) != out->device)
		return fail(EINVAL, "out is not on the device that was asked for");
	return 0;
}

PyObject *py_cast(const struct py_cast *cast)
{
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;
	struct shmbuf_pool *pool = NULL;
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	int err = py_begin(&call, cast->stream);

	if (!err && !(err = py_to_dtype(cast->dtype, &dtype)) &&
	    !(err = py_to_pool(cast->pool, cast->device, &pool)) &&
	    !(err = py_use_pool(&call, pool)) && !(err = py_output(&call, cast->out, &out)) &&
	    !(err = check_out(&out, dtype, pool)) && !(err = py_input(&call, cast->x, &tensor)))
		PY_RUN(&call, err = shmbuf_cast(&out, &tensor, dtype ? dtype : tensor.dtype, pool,
						call.stream));
	return py_finish(&call, err, cast->out, &out);
}

static PyObject *decode(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"decode", 1, 2, { "x", "out", "dtype", "device", "pool", "stream" }
	};
	PyObject *arg[6];

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return NULL;
	return py_cast(&(struct py_cast){ arg[0], arg[2], arg[1], arg[3], arg[4], arg[5] });
}

static PyObject *cast(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"cast", 2, 2, { "x", "dtype", "out", "device", "pool", "stream" }
	};
	PyObject *arg[6];

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return NULL;
	return py_cast(&(struct py_cast){ arg[0], arg[1], arg[2], arg[3], arg[4], arg[5] });
}

#define INLINE_INPUTS 8

struct inputs {
	struct shmbuf_tensor *tensors;
	size_t count;
	struct shmbuf_tensor few[INLINE_INPUTS];
};

static int gather_inputs(struct py_call *call, PyObject *given, bool written, struct inputs *out)
{
	PyObject *arrays = PySequence_Tuple(given);
	int err = py_hold(call, arrays);

	if (err)
		return err;
	out->count = Py_SIZE(arrays);
	out->tensors = out->count <= INLINE_INPUTS
			       ? out->few
			       : py_scratch(call, out->count * sizeof(*out->tensors));
	if (!out->tensors)
		return PY_RAISED;
	for (size_t i = 0; !err && i < out->count; i++)
		err = (written ? py_output : py_input)(call, PyTuple_GetItem(arrays, i),
						       &out->tensors[i]);
	return err;
}

static PyObject *accumulate(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = { "accumulate",
						 1,
						 3,
						 { "inputs", "out", "op", "scale", "add", "mean_of",
						   "write_back", "dtype", "device", "pool",
						   "stream" } };
	enum {
		INPUTS,
		OUT,
		OP,
		SCALE,
		ADD,
		MEAN_OF,
		WRITE_BACK,
		DTYPE,
		DEVICE,
		POOL,
		STREAM,
		COUNT
	};
	struct shmbuf_accumulate_options options = { 0 };
	struct shmbuf_tensor out;
	struct inputs inputs;
	struct py_call call;
	PyObject *arg[COUNT];
	int64_t mean_of = 0;
	int op = SHMBUF_SUM, err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = py_to_choice(arg[OP], "op", PY_CHOICES("sum", "mean"), &op)) ||
	    (err = py_to_double(arg[SCALE], &options.scale)) ||
	    (err = py_to_bool(arg[ADD], &options.add)) ||
	    (err = py_to_int(arg[MEAN_OF], "mean_of", 1, INT64_MAX, &mean_of)) ||
	    (err = py_to_bool(arg[WRITE_BACK], &options.write_back)) ||
	    (err = py_to_dtype(arg[DTYPE], &options.dtype)) ||
	    (err = py_to_pool(arg[POOL], arg[DEVICE], &options.pool)))
		return py_raise(err);
	options.op = op;
	options.has_scale = arg[SCALE];
	options.mean_of = mean_of;
	if (!(err = py_begin(&call, arg[STREAM])) && !(err = py_use_pool(&call, options.pool)) &&
	    !(err = py_output(&call, arg[OUT], &out)) &&
	    !(err = check_out(&out, options.dtype, options.pool)) &&
	    !(err = gather_inputs(&call, arg[INPUTS], options.write_back, &inputs))) {
		options.stream = call.stream;
		PY_RUN(&call,
		       err = shmbuf_accumulate(&out, inputs.tensors, inputs.count, &options));
	}
	return py_finish(&call, err, arg[OUT], &out);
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
	int err = py_input(call, object, out);

	if (!err && (out->codec != SHMBUF_RAW || !shmbuf_tensor_is_contiguous(out)))
		return fail(EINVAL, "the bytes must be one plain, contiguous run");
	return err;
}

static int find_codec(const char *name, uint8_t *out)
{
	for (int codec = 0; codec < SHMBUF_CODEC_END; codec++)
		if (!strcmp(name, shmbuf_codec_name(codec))) {
			*out = codec;
			return 0;
		}
	return fail(EINVAL, "'%.100s' is not the name of a codec", name);
}

/* Copy `bytes` into the described tensor `out`. They need no alignment. */
static int fill_from_bytes(struct shmbuf_tensor *out, const struct shmbuf_tensor *bytes,
			   shmbuf_stream stream)
{
	int64_t size = shmbuf_tensor_nbytes(bytes);
	struct shmbuf_tensor view, copy;

	if (out->codec != SHMBUF_RAW)
		out->encoded_size = size;
	if (shmbuf_tensor_nbytes(out) != (uint64_t)size)
		return fail(EINVAL, "%s of shape %s has %lu bytes, not %ld",
			    shmbuf_dtype_name(out->dtype), format_shape(out).text,
			    shmbuf_tensor_nbytes(out), size);

	int err = shmbuf_tensor_wrap(&view, bytes->data, SHMBUF_UINT8, 1, &size);

	view.device = bytes->device;
	if (err || (err = shmbuf_tensor_clone(&copy, &view, NULL, stream)))
		return err;
	out->data = copy.data;
	out->buffer = copy.buffer;
	out->device = copy.device;
	return 0;
}

static PyObject *from_payload(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"from_payload", 4, 4, { "payload", "codec", "dtype", "shape" }
	};
	enum {
		PAYLOAD,
		CODEC,
		DTYPE,
		SHAPE,
		COUNT
	};
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;
	struct shmbuf_tensor bytes, out;
	int64_t shape[SHMBUF_MAX_RANK];
	const char *codec = "";
	struct py_call call;
	PyObject *arg[COUNT];
	int rank, err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = py_to_text(arg[CODEC], "codec", &codec)) ||
	    (err = py_to_dtype(arg[DTYPE], &dtype)) ||
	    (err = py_to_shape(arg[SHAPE], &rank, shape)) ||
	    (err = tensor_describe(&out, dtype, rank, shape)) ||
	    (err = find_codec(codec, &out.codec)))
		return py_raise(err);
	if (!(err = py_begin(&call, NULL)) && !(err = input_bytes(&call, arg[PAYLOAD], &bytes)))
		PY_RUN(&call, err = fill_from_bytes(&out, &bytes, call.stream));
	return py_finish(&call, err, NULL, &out);
}

static int give_shape(struct shmbuf_tensor *tensor, PyObject *given)
{
	int64_t shape[SHMBUF_MAX_RANK];
	struct shmbuf_tensor shaped;
	int rank, err = py_to_shape(given, &rank, shape);

	if (err || (err = tensor_describe(&shaped, tensor->dtype, rank, shape)))
		return err;
	if (shmbuf_tensor_count(&shaped) != shmbuf_tensor_count(tensor))
		return fail(EINVAL, "the message has %ld elements, which the shape %s has not",
			    shmbuf_tensor_count(tensor), format_shape(&shaped).text);
	tensor->rank = rank;
	memcpy(tensor->shape, shaped.shape, rank * sizeof(*shape));
	memcpy(tensor->strides, shaped.strides, rank * sizeof(*shape));
	return 0;
}

static PyObject *nd4j_import(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"nd4j_import", 1, 3, { "words", "dtype", "shape" }
	};
	enum shmbuf_dtype dtype = SHMBUF_FLOAT32;
	struct shmbuf_tensor words, out;
	struct py_call call;
	PyObject *arg[3];
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = py_to_dtype(arg[1], &dtype)))
		return py_raise(err);
	if (!(err = py_begin(&call, NULL)) && !(err = input_bytes(&call, arg[0], &words)) &&
	    words.device != SHMBUF_CPU)
		err = fail(EINVAL, "an ND4J message must be on the host");
	if (!err)
		PY_RUN(&call, err = shmbuf_nd4j_import(&out, words.data,
						       shmbuf_tensor_nbytes(&words), dtype, NULL));
	if (!err && arg[2] && (err = give_shape(&out, arg[2])))
		shmbuf_tensor_release(&out);
	return py_finish(&call, err, NULL, &out);
}

static PyObject *nd4j_export(PY_UNUSED, PyObject *object)
{
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	int err = py_begin(&call, NULL);

	if (!err && !(err = py_input(&call, object, &tensor)))
		PY_RUN(&call, err = shmbuf_nd4j_export(&out, &tensor, call.stream));
	return py_finish(&call, err, NULL, &out);
}

static PyMethodDef functions[] = {
	PY_METHOD(
		"encode", encode,
		"encode(x, spec, *, residual=None, clip=None, limit=None, device=None, pool=None, "
		"stream=None)\n--\n\n"
		"Encode an array with a codec such as 'bf16' or 'threshold:1e-3'; see codecs().\n\n"
		"With `residual`, encodes x + residual, and leaves there what was not sent."),
	PY_METHOD(
		"decode", decode,
		"decode(x, out=None, *, dtype=None, device=None, pool=None, stream=None)\n--\n\n"
		"The values of an encoded tensor, in `out` or a new Tensor. A raw one is copied."),
	PY_METHOD("cast", cast,
		  "cast(x, dtype, *, out=None, device=None, pool=None, stream=None)\n--\n\n"
		  "Convert to another dtype, rounding to nearest even. Integers saturate."),
	PY_METHOD(
		"accumulate", accumulate,
		"accumulate(inputs, out=None, op='sum', *, scale=None, add=False, mean_of=None, "
		"write_back=False, dtype=None, device=None, pool=None, stream=None)\n--\n\n"
		"scale * (x1 + ... + xk) in one pass, over raw or encoded inputs on any devices."
		"\n\nop='mean' divides by `mean_of`, else by k. `add` adds the result to `out`, and"
		"\n`write_back` also stores it in every input."),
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
