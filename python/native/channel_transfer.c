/* Channel.send() and Channel.recv(). */
#include "ipc/channel/memory_wait.h"
#include "python/native/channel.h"
#include "python/native/encoder.h"
#include "shmbuf/tensor/tensor.h"

/* Without its buffer a tensor counts as foreign memory, which a send copies. */
static void choose_copies(struct py_outgoing *outgoing, bool all)
{
	for (size_t i = 0; i < outgoing->message.count; i++)
		if (outgoing->sources[i] && (all || outgoing->sources[i]->sent_as_copy)) {
			outgoing->message.entries[i].tensor.buffer = NULL;
			outgoing->message.entries[i].tensor.flags &= ~SHMBUF_READ_ONLY;
		}
}

static void spend_pool_tensors(const struct py_outgoing *outgoing)
{
	for (size_t i = 0; i < outgoing->message.count; i++)
		if (shmbuf_buffer_pool(outgoing->message.entries[i].tensor.buffer))
			py_tensor_spend(outgoing->sources[i]);
}

/* What is not delivered goes back into the residuals, so the send can be repeated. */
static int send_encoded(struct shmbuf_channel *channel, struct shmbuf_encoder *encoder,
			const struct shmbuf_message *message, bool on_host,
			const struct shmbuf_send_options *options, double timeout)
{
	struct shmbuf_pool *pool = NULL;
	struct shmbuf_message encoded;
	struct memory_wait wait;
	int err = on_host ? shmbuf_channel_pool(channel, &pool) : 0;

	if (err)
		return err;
	channel_begin_memory_wait(channel, &wait, timeout);
	pool_set_sending(true);
	err = shmbuf_encoder_encode_message(encoder, &encoded, message, pool, options->stream);
	pool_set_sending(false);
	channel_end_memory_wait(&wait, err);
	if (err)
		return err;
	if (wait.pool.deadline.end_ns)
		timeout = (double)MAX(wait.pool.deadline.end_ns - now_ns(), 1) / NS_PER_S;
	err = shmbuf_channel_send(channel, &encoded, options, timeout);
	if (err)
		shmbuf_encoder_take_back(encoder, message, &encoded, options->stream);
	shmbuf_message_release(&encoded);
	return err;
}

static int send_message(struct py_call *call, struct shmbuf_channel *channel, PyObject *codec,
			struct shmbuf_message *message, struct shmbuf_send_options *options,
			double timeout)
{
	struct py_encoder *encoder = codec ? py_as_encoder(codec) : NULL;
	bool on_host = call->device == SHMBUF_CPU;
	int err = encoder ? py_encoder_begin(encoder, call)
			  : py_to_text(codec, "codec", &options->codec);

	if (err)
		return err;
	options->stream = call->stream;
	PY_UNLOCKED(err = encoder ? send_encoded(channel, encoder->encoder, message, on_host,
						 options, timeout)
				  : shmbuf_channel_send(channel, message, options, timeout));
	if (err)
		channel_raise(err);
	return encoder ? py_encoder_end(encoder, call, err) : err;
}

PyObject *channel_send(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "send",
						 0,
						 1,
						 { "tensors", "meta", "codec", "to", "copy", "keep",
						   "stream", "timeout", "base" } };
	enum {
		TENSORS,
		META,
		CODEC,
		TO,
		COPY,
		KEEP,
		STREAM,
		TIMEOUT,
		BASE,
		COUNT
	};
	/* The message only borrows the Tensors' references, so they are spent here. */
	struct shmbuf_send_options options = { .transfer = SHMBUF_KEEP };
	double timeout = SHMBUF_FOREVER;
	bool copy = false, keep = false;
	struct py_outgoing outgoing, base;
	struct py_call call;
	PyObject *arg[COUNT];
	int64_t to = 0;

	if (py_parse(&signature, PY_ARGUMENTS, arg) ||
	    py_to_int(arg[TO], "to", 1, INT64_MAX, &to) || py_to_bool(arg[COPY], &copy) ||
	    py_to_bool(arg[KEEP], &keep) || py_to_timeout(arg[TIMEOUT], &timeout))
		return NULL;
	if (copy && keep)
		return PyErr_Format(PyExc_ValueError, "give `copy` or `keep`, not both");
	if (arg[BASE] && arg[CODEC] && py_as_encoder(arg[CODEC]))
		return PyErr_Format(PyExc_ValueError,
				    "an Encoder takes no base; codec='delta' does");
	options.to = to;

	int err = py_begin(&call, arg[STREAM]);

	if (!err)
		err = py_input_message(&call, arg[TENSORS], arg[META], &outgoing);
	if (!err && arg[BASE]) {
		err = py_input_message(&call, arg[BASE], NULL, &base);
		options.base = &base.message;
	}
	if (!err) {
		if (!keep)
			choose_copies(&outgoing, copy);
		err = send_message(&call, ((struct py_channel *)object)->channel, arg[CODEC],
				   &outgoing.message, &options, timeout);
		if (!err && !keep)
			spend_pool_tensors(&outgoing);
	}
	return py_end(&call, err) ? NULL : Py_NewRef(Py_None);
}

struct reception {
	double timeout;
	bool decode;
	int device;
	PyObject *stream, *base;
};

static bool needs_work(const struct shmbuf_tensor *tensor, const struct reception *how)
{
	return (how->decode && tensor->codec != SHMBUF_RAW) ||
	       (how->device != SHMBUF_SAME_DEVICE && tensor->device != how->device);
}

static int move_payloads(struct shmbuf_message *message, int device, shmbuf_stream stream)
{
	struct shmbuf_pool *pool;
	uint32_t *ties;
	int err = message_find_ties(message, &ties);

	if (!err)
		err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, &pool);

	/* Ties follow their tensors even after a failure, for the next receive to find. */
	for (size_t i = 0; i < message->count; i++) {
		struct shmbuf_tensor *tensor = &message->entries[i].tensor, before = *tensor;

		if (is_tied(ties, i)) {
			shmbuf_tensor_share(tensor, &message->entries[ties[i]].tensor);
			shmbuf_tensor_release(&before);
		} else if (!err && before.device != device) {
			err = shmbuf_tensor_clone(tensor, &before, pool, stream);
			if (!err)
				shmbuf_tensor_release(&before);
		}
	}
	free(ties);
	return err;
}

/* A later receive gets it, perhaps with more memory free or with other arguments. */
static void keep_unfinished(struct py_channel *self, struct shmbuf_message *message)
{
	struct unfinished *kept = self->closed ? NULL : PyMem_Malloc(sizeof(*kept));

	if (!kept) {
		shmbuf_message_release(message);
		return;
	}
	kept->message = *message;
	STAILQ_INSERT_HEAD(&self->unfinished, kept, next);
}

static bool take_unfinished(struct py_channel *self, struct shmbuf_message *out)
{
	struct unfinished *kept = STAILQ_FIRST(&self->unfinished);

	if (likely(!kept))
		return false;
	STAILQ_REMOVE_HEAD(&self->unfinished, next);
	*out = kept->message;
	PyMem_Free(kept);
	return true;
}

void channel_drop_unfinished(struct py_channel *self)
{
	for (struct shmbuf_message message; take_unfinished(self, &message);)
		shmbuf_message_release(&message);
}

static PyObject *finish_reception(struct py_channel *self, struct shmbuf_message *message,
				  const struct reception *how)
{
	struct py_outgoing base;
	struct py_call call;
	int err = py_begin(&call, how->stream);

	if (!err)
		err = py_use_device(&call, how->device);
	for (size_t i = 0; !err && i < message->count; i++) {
		const struct shmbuf_tensor *tensor = &message->entries[i].tensor;

		call.bytes += shmbuf_tensor_count(tensor) * shmbuf_dtype_size(tensor->dtype);
		err = py_use_device(&call, tensor->device);
	}
	if (!err && how->base)
		err = py_input_message(&call, how->base, NULL, &base);
	if (!err && how->decode)
		PY_RUN(&call,
		       err = shmbuf_message_decode_delta(message, how->base ? &base.message : NULL,
							 how->device, call.stream));
	else if (!err)
		PY_RUN(&call, err = move_payloads(message, how->device, call.stream));
	if (err == -EBADMSG || err == -EIO)
		shmbuf_message_release(message);
	else if (err)
		keep_unfinished(self, message);
	return py_finish_message(&call, err, message);
}

static PyObject *receive(struct py_channel *self, const struct reception *how, bool iterating)
{
	struct shmbuf_message message;
	int err = 0;

	if (!take_unfinished(self, &message))
		PY_UNLOCKED(err = shmbuf_channel_recv(self->channel, &message, how->timeout));
	if (err)
		return iterating && err == -EPIPE ? NULL : channel_raise(err);
	/* Fetch the first elements from the sender's cache while the Python objects are made. */
	if (message.count)
		__builtin_prefetch(message.entries[0].tensor.data);
	for (size_t i = 0; i < message.count; i++)
		if (needs_work(&message.entries[i].tensor, how))
			return finish_reception(self, &message, how);
	return py_message_new(NULL, &message);
}

static const struct reception plain_reception = { SHMBUF_FOREVER, true, SHMBUF_SAME_DEVICE };

PyObject *channel_recv(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"recv", 0, 1, { "timeout", "decode", "device", "stream", "base" }
	};
	enum {
		TIMEOUT,
		DECODE,
		DEVICE,
		STREAM,
		BASE,
		COUNT
	};
	struct reception how = plain_reception;
	PyObject *arg[COUNT];

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_timeout(arg[TIMEOUT], &how.timeout) ||
	    py_to_bool(arg[DECODE], &how.decode) || py_to_device(arg[DEVICE], &how.device))
		return NULL;
	if (arg[BASE] && !how.decode)
		return PyErr_Format(PyExc_ValueError,
				    "`base` is for decoding, and `decode` is false");
	how.stream = arg[STREAM];
	how.base = arg[BASE];
	return receive((struct py_channel *)object, &how, false);
}

PyObject *channel_next(PyObject *object)
{
	return receive((struct py_channel *)object, &plain_reception, true);
}
