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
	if (py_use_device(call, self->event_device) || check_idle(self))
		return PY_RAISED;
	if (self->event &&
	    py_check(shmbuf_cuda_stream_wait_event(call->device, call->stream, self->event)))
		return PY_RAISED;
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
	PY_SIGNATURE("Encoder", 1, 1, spec, residual, clip, clip_every, limit);
	int64_t clip_every = 0, limit = 0;
	const char *spec = NULL;
	bool residual = true;
	double clip = 0;

	if (py_parse_tuple(&signature, tuple, keywords, arg.all) ||
	    py_to_text(arg.spec, "spec", &spec) || py_to_bool(arg.residual, &residual) ||
	    py_to_double(arg.clip, &clip) ||
	    py_to_int(arg.clip_every, "clip_every", 1, UINT32_MAX, &clip_every) ||
	    py_to_int(arg.limit, "limit", 1, INT64_MAX, &limit))
		return NULL;

	struct py_encoder *self = (struct py_encoder *)PyType_GenericAlloc(type, 0);

	if (!self)
		return NULL;
	self->spec = Py_NewRef(arg.spec);
	self->options = (struct shmbuf_encoder_options){ !residual, clip, clip_every, limit };
	if (py_check(shmbuf_encoder_create(spec, &self->options, &self->encoder)))
		Py_CLEAR(self);
	return (PyObject *)self;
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
	int err;

	if (py_input_name(call, given_name, &name) || py_input(call, array, &tensor) ||
	    py_use_pool(call, pool) || py_encoder_begin(self, call))
		return py_abort(call);
	PY_RUN(call,
	       err = shmbuf_encoder_encode(self->encoder, &out, name, &tensor, pool, call->stream));

	int64_t sent = err ? -1 : (int64_t)shmbuf_encoder_state(self->encoder, name)->sent;
	int end_err = py_encoder_end(self, call, err);

	if (end_err && !err)
		shmbuf_tensor_release(&out);
	return py_finish_encoded(call, end_err, &out, sent);
}

static PyObject *encode_tree(struct py_encoder *self, struct py_call *call, PyObject *tensors,
			     struct shmbuf_pool *pool)
{
	struct shmbuf_message encoded = { 0 };
	struct py_outgoing outgoing;
	int err;

	if (py_input_message(call, tensors, NULL, &outgoing) || py_use_pool(call, pool) ||
	    py_encoder_begin(self, call))
		return py_abort(call);
	PY_RUN(call, err = shmbuf_encoder_encode_message(self->encoder, &encoded, &outgoing.message,
							 pool, call->stream));
	err = py_encoder_end(self, call, err);

	/* Drop the buffer of each tensor that was not encoded, so that py_result() copies it. */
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
	PY_SIGNATURE("encode", 1, 2, tensors, name, pool, stream);
	struct py_encoder *self = (struct py_encoder *)object;
	struct shmbuf_pool *pool = NULL;
	struct py_call call;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_pool(arg.pool, NULL, &pool))
		return NULL;

	int is_tree = py_is_tree(arg.tensors);

	if (is_tree < 0)
		return NULL;
	if (is_tree && arg.name)
		return PyErr_Format(PyExc_TypeError, "a tree has its own names; leave out `name`");
	if (py_begin(&call, arg.stream))
		return py_abort(&call);
	return is_tree ? encode_tree(self, &call, arg.tensors, pool)
		       : encode_one(self, &call, arg.tensors, arg.name, pool);
}

static PyObject *encoder_residual(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("residual", 0, 1, name);
	struct py_encoder *self = (struct py_encoder *)object;
	const char *name = SHMBUF_UNNAMED;
	struct shmbuf_tensor shared;
	struct py_call call;

	if (py_begin(&call, NULL) || py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    py_input_name(&call, arg.name, &name) || py_encoder_begin(self, &call))
		return py_abort(&call);
	self->busy = false;

	const struct shmbuf_tensor *residual = shmbuf_encoder_residual(self->encoder, name);

	if (!residual)
		return py_return(&call, Py_NewRef(Py_None));
	shmbuf_tensor_share(&shared, residual);
	return py_finish_alias(&call, 0, &shared);
}

static PyObject *encoder_state(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("state", 0, 1, name);
	struct py_encoder *self = (struct py_encoder *)object;
	const char *name = SHMBUF_UNNAMED;
	struct py_call call;

	if (py_begin(&call, NULL) || py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    py_input_name(&call, arg.name, &name) || check_idle(self))
		return py_abort(&call);

	const struct shmbuf_codec_state *state = shmbuf_encoder_state(self->encoder, name);

	if (!state)
		return py_return(&call, Py_NewRef(Py_None));
	return py_return(&call, py_record("EncoderState", "(dkk)", state->threshold, state->steps,
					  state->sent));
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
	int err;

	if (py_begin(&call, NULL) || py_encoder_begin(self, &call))
		return py_abort(&call);
	PY_UNLOCKED(err = shmbuf_encoder_save(self->encoder, &saved, call.stream));
	self->busy = false;

	PyObject *message = py_finish_message(&call, err, &saved);

	return message ? PyObject_CallFunction((PyObject *)&PyDict_Type, "N", message) : NULL;
}

static PyObject *encoder_load_state_dict(PyObject *object, PyObject *state)
{
	struct py_encoder *self = (struct py_encoder *)object;
	struct py_outgoing saved;
	struct py_call call;
	int err;

	if (py_begin(&call, NULL) || py_input_message(&call, state, NULL, &saved) ||
	    py_encoder_begin(self, &call))
		return py_abort(&call);
	PY_RUN(&call, err = shmbuf_encoder_load(self->encoder, &saved.message, call.stream));
	return py_finish(&call, py_encoder_end(self, &call, err), Py_None, NULL);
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
		  "Encode an array into a Tensor, or a tree of arrays into a Message."),
	PY_METHOD(
		"residual", encoder_residual,
		"residual($self, /, name=None)\n--\n\n"
		"What has not been sent of that tensor, to read or change; None if none is kept."),
	PY_METHOD("state", encoder_state,
		  "state($self, /, name=None)\n--\n\n"
		  "The threshold and counts of that tensor; None before its first encode."),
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
	  "send().\n\n"
	  "`clip` and `limit` are as in encode(). With `clip_every`, only every so\n"
	  "many calls clip; DL4J uses 5 and 5.\n\n"
	  "It can be pickled, and serves one thread at a time. In a forked child,\n"
	  "one that has residuals raises ValueError until reset()." },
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
