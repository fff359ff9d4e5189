/* The Encoder type. */
#include "python/native/encoder.h"

#include <shmbuf/file.h>

static PyTypeObject *encoder_type;

struct py_encoder *py_as_encoder(PyObject *object)
{
	return Py_TYPE(object) == encoder_type ? (struct py_encoder *)object : NULL;
}

static int check_idle(const struct py_encoder *self)
{
	return self->busy ? py_fail(PyExc_RuntimeError, "another thread is using this Encoder") : 0;
}

int py_encoder_begin(struct py_encoder *self, struct py_call *call)
{
	int err = py_use_device(call, self->event_device);

	if (err || (err = check_idle(self)))
		return err;
	if (self->event &&
	    (err = shmbuf_cuda_stream_wait_event(call->device, call->stream, self->event)))
		return err;
	self->busy = true;
	return 0;
}

int py_encoder_end(struct py_encoder *self, const struct py_call *call, int err)
{
	struct shmbuf_cuda_event *event;

	self->busy = false;
	if (call->device == SHMBUF_CPU)
		return err;
	if (err)
		py_raise(err);

	int record_err = shmbuf_cuda_event_record(call->device, call->stream, &event);

	if (!record_err) {
		shmbuf_cuda_event_release(self->event);
		self->event = event;
		self->event_device = call->device;
	}
	return err ? err : record_err;
}

static PyObject *encoder_new(PyTypeObject *type, PyObject *tuple, PyObject *keywords)
{
	static struct py_signature signature = {
		"Encoder", 1, 1, { "spec", "residual", "clip", "clip_every", "limit" }
	};
	enum {
		SPEC,
		RESIDUAL,
		CLIP,
		CLIP_EVERY,
		LIMIT,
		COUNT
	};
	int64_t clip_every = 0, limit = 0;
	const char *spec = NULL;
	bool residual = true;
	PyObject *arg[COUNT];
	double clip = 0;

	if (py_parse_tuple(&signature, tuple, keywords, arg) ||
	    py_to_text(arg[SPEC], "spec", &spec) || py_to_bool(arg[RESIDUAL], &residual) ||
	    py_to_double(arg[CLIP], &clip) ||
	    py_to_int(arg[CLIP_EVERY], "clip_every", 1, UINT32_MAX, &clip_every) ||
	    py_to_int(arg[LIMIT], "limit", 1, INT64_MAX, &limit))
		return NULL;

	struct py_encoder *self = (struct py_encoder *)PyType_GenericAlloc(type, 0);

	if (!self)
		return NULL;
	self->spec = Py_NewRef(arg[SPEC]);
	self->options = (struct shmbuf_encoder_options){ !residual, clip, clip_every, limit };

	int err = shmbuf_encoder_create(spec, &self->options, &self->encoder);

	if (!err)
		return &self->ob_base;
	Py_DECREF(&self->ob_base);
	return py_raise(err);
}

static void encoder_dealloc(PyObject *object)
{
	struct py_encoder *self = (struct py_encoder *)object;

	shmbuf_encoder_destroy(self->encoder);
	shmbuf_cuda_event_release(self->event);
	Py_XDECREF(self->spec);
	py_free(self);
}

static PyObject *encode_one(struct py_encoder *self, struct py_call *call, PyObject *array,
			    PyObject *given_name, struct shmbuf_pool *pool)
{
	const char *name = SHMBUF_UNNAMED;
	struct shmbuf_tensor tensor, out;
	int64_t sent = -1;
	int err = py_input_name(call, given_name, &name);

	if (!err && !(err = py_input(call, array, &tensor)) && !(err = py_use_pool(call, pool)) &&
	    !(err = py_encoder_begin(self, call))) {
		PY_RUN(call, err = shmbuf_encoder_encode(self->encoder, &out, name, &tensor, pool,
							 call->stream));
		if (!err)
			sent = shmbuf_encoder_state(self->encoder, name)->sent;
		if ((err = py_encoder_end(self, call, err)) && sent >= 0)
			shmbuf_tensor_release(&out);
	}

	PyObject *result = py_finish(call, err, NULL, &out);

	if (result)
		py_as_tensor(result)->sent = sent;
	return result;
}

static PyObject *encode_mapping(struct py_encoder *self, struct py_call *call, PyObject *tensors,
				struct shmbuf_pool *pool)
{
	struct shmbuf_message encoded = { 0 };
	struct py_outgoing outgoing;
	int err = py_input_message(call, tensors, NULL, &outgoing);

	if (!err && !(err = py_use_pool(call, pool)) && !(err = py_encoder_begin(self, call))) {
		PY_RUN(call,
		       err = shmbuf_encoder_encode_message(self->encoder, &encoded,
							   &outgoing.message, pool, call->stream));
		err = py_encoder_end(self, call, err);
	}
	/* What passed through is copied, as py_result() does with a tensor that has no buffer. */
	for (size_t i = 0; !err && i < encoded.count; i++) {
		struct shmbuf_tensor *tensor = &encoded.entries[i].tensor;

		if (tensor->buffer == outgoing.message.entries[i].tensor.buffer) {
			shmbuf_buffer_unref(tensor->buffer);
			tensor->buffer = NULL;
		}
	}
	if (err)
		shmbuf_message_release(&encoded);
	return py_finish_message(call, err, &encoded);
}

static PyObject *encoder_encode(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"encode", 1, 2, { "tensors", "name", "pool", "stream" }
	};
	enum {
		TENSORS,
		NAME,
		POOL,
		STREAM,
		COUNT
	};
	struct py_encoder *self = (struct py_encoder *)object;
	struct shmbuf_pool *pool = NULL;
	struct py_call call;
	PyObject *arg[COUNT];
	int is_mapping;

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_pool(arg[POOL], NULL, &pool) ||
	    (is_mapping = py_is_mapping(arg[TENSORS])) < 0)
		return NULL;
	if (is_mapping && arg[NAME])
		return PyErr_Format(PyExc_TypeError,
				    "a mapping has its own names; leave out `name`");

	int err = py_begin(&call, arg[STREAM]);

	if (err)
		return py_finish(&call, err, NULL, NULL);
	return is_mapping ? encode_mapping(self, &call, arg[TENSORS], pool)
			  : encode_one(self, &call, arg[TENSORS], arg[NAME], pool);
}

static PyObject *encoder_residual(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "residual", 0, 1, { "name" } };
	struct py_encoder *self = (struct py_encoder *)object;
	const char *name = SHMBUF_UNNAMED;
	struct shmbuf_tensor shared;
	struct py_call call;
	PyObject *arg[1];

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return NULL;

	int err = py_begin(&call, NULL);

	if (err || (err = py_input_name(&call, arg[0], &name)) ||
	    (err = py_encoder_begin(self, &call)))
		return py_finish(&call, err, NULL, NULL);
	self->busy = false;

	const struct shmbuf_tensor *residual = shmbuf_encoder_residual(self->encoder, name);

	if (!residual)
		return py_finish(&call, 0, Py_None, NULL);
	shmbuf_tensor_share(&shared, residual);
	return py_finish_alias(&call, 0, &shared);
}

static PyObject *encoder_state(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "state", 0, 1, { "name" } };
	struct py_encoder *self = (struct py_encoder *)object;
	const char *name = SHMBUF_UNNAMED;
	struct py_call call;
	PyObject *arg[1];

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return NULL;

	int err = py_begin(&call, NULL);

	if (err || (err = py_input_name(&call, arg[0], &name)) || (err = check_idle(self)))
		return py_finish(&call, err, NULL, NULL);

	const struct shmbuf_codec_state *state = shmbuf_encoder_state(self->encoder, name);

	py_end(&call, 0);
	if (!state)
		Py_RETURN_NONE;
	return py_record("EncoderState", "(dkk)", state->threshold, state->steps, state->sent);
}

static PyObject *encoder_reset(PyObject *object, PY_UNUSED)
{
	struct py_encoder *self = (struct py_encoder *)object;

	if (check_idle(self))
		return NULL;
	shmbuf_encoder_reset(self->encoder);
	Py_RETURN_NONE;
}

static PyObject *encoder_state_dict(PyObject *object, PY_UNUSED)
{
	struct py_encoder *self = (struct py_encoder *)object;
	struct shmbuf_message saved;
	struct py_call call;
	int err = py_begin(&call, NULL);

	if (!err && !(err = py_encoder_begin(self, &call))) {
		PY_UNLOCKED(err = shmbuf_encoder_save(self->encoder, &saved, call.stream));
		self->busy = false;
	}

	PyObject *message = py_finish_message(&call, err, &saved);

	return message ? PyObject_CallFunction((PyObject *)&PyDict_Type, "N", message) : NULL;
}

static PyObject *encoder_load_state_dict(PyObject *object, PyObject *state)
{
	struct py_encoder *self = (struct py_encoder *)object;
	struct py_outgoing saved;
	struct py_call call;
	int err = py_begin(&call, NULL);

	if (!err && !(err = py_input_message(&call, state, NULL, &saved)) &&
	    !(err = py_encoder_begin(self, &call))) {
		PY_RUN(&call,
		       err = shmbuf_encoder_load(self->encoder, &saved.message, call.stream));
		err = py_encoder_end(self, &call, err);
	}
	return py_finish(&call, err, Py_None, NULL);
}

static PyObject *number_or_none(uint64_t number)
{
	return number ? PyLong_FromUnsignedLongLong(number) : Py_NewRef(Py_None);
}

static PyObject *encoder_arguments(PyObject *object, PY_UNUSED)
{
	const struct py_encoder *self = (struct py_encoder *)object;
	const struct shmbuf_encoder_options *options = &self->options;

	return Py_BuildValue("(O){sNsdsNsN}", self->spec, "residual",
			     PyBool_FromLong(!options->no_residual), "clip", options->clip,
			     "clip_every", number_or_none(options->clip_every), "limit",
			     number_or_none(options->limit));
}

static PyObject *encoder_repr(PyObject *object)
{
	return PyUnicode_FromFormat("<shmbuf.Encoder %R>", ((struct py_encoder *)object)->spec);
}

static PyMethodDef methods[] = {
	PY_METHOD("encode", encoder_encode,
		  "encode($self, /, tensors, name=None, *, pool=None, stream=None)\n--\n\n"
		  "Encode an array into a Tensor, or a mapping of arrays into a Message."),
	PY_METHOD(
		"residual", encoder_residual,
		"residual($self, /, name=None)\n--\n\n"
		"What has not been sent of that tensor, to read or change; None if none is kept."),
	PY_METHOD("state", encoder_state,
		  "state($self, /, name=None)\n--\n\n"
		  "The threshold and counts of that tensor; None if it has not met it."),
	{ "reset", encoder_reset, METH_NOARGS, "reset($self, /)\n--\n\nForget every tensor." },
	{ "state_dict", encoder_state_dict, METH_NOARGS,
	  "state_dict($self, /)\n--\n\nA snapshot on the host, which save() can store." },
	{ "load_state_dict", encoder_load_state_dict, METH_O,
	  "load_state_dict($self, state, /)\n--\n\nReplace all that it keeps by a snapshot." },
	{ "__getnewargs_ex__", encoder_arguments, METH_NOARGS },
	{ "__getstate__", encoder_state_dict, METH_NOARGS },
	{ "__setstate__", encoder_load_state_dict, METH_O },
	{ NULL },
};

static PyMemberDef members[] = {
	{ "spec", T_OBJECT, offsetof(struct py_encoder, spec), READONLY, "Its codec." },
	{ NULL },
};

static PyType_Slot slots[] = {
	{ Py_tp_doc,
	  "Encoder(spec, *, residual=True, clip=None, clip_every=None, limit=None)\n--\n\n"
	  "A codec that keeps a residual and a state for each tensor name. Also a `codec=` for "
	  "send()." },
	{ Py_tp_new, encoder_new },
	{ Py_tp_dealloc, encoder_dealloc },
	{ Py_tp_repr, encoder_repr },
	{ Py_tp_methods, methods },
	{ Py_tp_members, members },
	{ 0 },
};

int py_init_encoder(PyObject *module)
{
	static PyType_Spec spec = { "shmbuf.Encoder", sizeof(struct py_encoder), 0,
				    Py_TPFLAGS_IMMUTABLETYPE, slots };

	encoder_type = py_add_type(module, &spec);
	return encoder_type ? 0 : PY_RAISED;
}
