/* A call's operands: keeping them alive, and ordering their streams with the call's own. */
#include "python/native/interop/interop.h"
#include "shmbuf/memory/buffer.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/cuda.h>

#define EVENT_CAPSULE "shmbuf.event"

int py_begin(struct py_call *call, PyObject *stream)
{
	call->stream = NULL;
	call->device = SHMBUF_CPU;
	call->has_stream = stream;
	call->bytes = 0;
	call->hold_count = 0;
	call->hold_capacity = PY_INLINE_HOLDS;
	call->holds = call->inline_holds;
	return stream ? py_to_stream(stream, &call->stream) : 0;
}

static int current_stream(int device, shmbuf_stream *out)
{
	PyObject *handle = py_support("current_stream", "(i)", SHMBUF_CUDA_ORDINAL(device));
	int err = handle ? py_to_stream(handle, out) : PY_RAISED;

	Py_XDECREF(handle);
	return err;
}

int py_use_device(struct py_call *call, int device)
{
	if (device <= SHMBUF_CPU || call->device != SHMBUF_CPU)
		return 0;
	call->device = device;
	return call->has_stream ? 0 : current_stream(device, &call->stream);
}

int py_use_pool(struct py_call *call, const struct shmbuf_pool *pool)
{
	return pool ? py_use_device(call, shmbuf_pool_device(pool)) : 0;
}

/* Room for one more hold, which counts once the caller has filled it. */
static struct py_hold *next_hold(struct py_call *call)
{
	if (unlikely(call->hold_count == call->hold_capacity)) {
		struct py_hold *holds = PyMem_Malloc(4 * call->hold_count * sizeof(*holds));

		if (!holds) {
			PyErr_NoMemory();
			return NULL;
		}
		memcpy(holds, call->holds, call->hold_count * sizeof(*holds));
		if (call->holds != call->inline_holds)
			PyMem_Free(call->holds);
		call->holds = holds;
		call->hold_capacity *= 4;
	}
	return &call->holds[call->hold_count];
}

int py_hold(struct py_call *call, PyObject *object)
{
	struct py_hold *hold = object ? next_hold(call) : NULL;

	if (!hold) {
		Py_XDECREF(object);
		return PY_RAISED;
	}
	*hold = (struct py_hold){ object, SHMBUF_CPU };
	call->hold_count++;
	return 0;
}

void *py_scratch(struct py_call *call, size_t size)
{
	PyObject *memory = PyByteArray_FromStringAndSize(NULL, size);

	return py_hold(call, memory) ? NULL : PyByteArray_AsString(memory);
}

/* Many operands share one stream, which is ordered with the call's just once. */
static int order_home_before(struct py_call *call, struct py_hold *hold)
{
	shmbuf_stream used = call_stream_on(call, hold->device);

	if (hold->home == used)
		return 0;
	for (const struct py_hold *earlier = call->holds; earlier < hold; earlier++)
		if (earlier->device == hold->device && earlier->home == hold->home) {
			hold->home = used;
			return 0;
		}
	return shmbuf_cuda_stream_wait(hold->device, used, hold->device, hold->home);
}

int tensor_order_before(const struct py_tensor *self, shmbuf_stream stream)
{
	const struct py_order *order = self->order;
	int device = self->tensor.device;

	if (!order || !order->pending)
		return 0;
	if (order->event)
		return shmbuf_cuda_stream_wait_event(
			device, stream, PyCapsule_GetPointer(order->event, EVENT_CAPSULE));
	return stream ? shmbuf_cuda_stream_wait(device, stream, device, NULL) : 0;
}

static struct py_hold *hold_tensor(struct py_call *call, struct py_tensor *self)
{
	struct py_hold *hold = next_hold(call);
	int device = self->tensor.device;

	if (!hold)
		return NULL;
	*hold = (struct py_hold){ Py_NewRef(&self->ob_base), device, call_stream_on(call, device) };
	self->borrowers++;
	call->hold_count++;
	return hold;
}

static int borrow_tensor(struct py_call *call, struct py_tensor *self, struct shmbuf_tensor *out)
{
	int device = self->tensor.device;
	int err = py_use_device(call, device);

	if (err)
		return err;
	if (self->tensor.flags & SHMBUF_SPENT)
		return shmbuf_tensor_check(&self->tensor);

	struct py_hold *hold = hold_tensor(call, self);

	if (!hold)
		return PY_RAISED;
	copy_tensor_fields(out, &self->tensor);
	if (device == SHMBUF_CPU)
		return 0;
	if (device != call->device &&
	    ((err = current_stream(device, &hold->home)) || (err = order_home_before(call, hold))))
		return err;
	return tensor_order_before(self, call_stream_on(call, device));
}

PyObject *call_borrow_foreign(struct py_call *call, PyObject *object, enum foreign_use use,
			      struct shmbuf_tensor *out)
{
	struct py_hold *hold = next_hold(call);
	int err = hold ? foreign_describe(call, object, use, out, hold) : PY_RAISED;

	if (err)
		return py_raise(err);
	call->hold_count++;
	if (hold->device != SHMBUF_CPU && (err = order_home_before(call, hold)))
		return py_raise(err);
	return hold->owner;
}

static int borrow(struct py_call *call, PyObject *object, enum foreign_use use,
		  struct shmbuf_tensor *out)
{
	struct py_tensor *self = py_as_tensor(object);
	int err = self						? borrow_tensor(call, self, out)
		  : call_borrow_foreign(call, object, use, out) ? 0
								: PY_RAISED;

	if (!err)
		call->bytes += shmbuf_tensor_count(out) * shmbuf_dtype_size(out->dtype);
	return err;
}

int py_input(struct py_call *call, PyObject *object, struct shmbuf_tensor *out)
{
	int err = borrow(call, object, FOREIGN_READ, out);

	/* An upload of read-only memory may outlast the call, which only a segment's survives. */
	if (!err && !(out->buffer && out->buffer->segment))
		out->flags &= ~SHMBUF_READ_ONLY;
	return err;
}

int py_output(struct py_call *call, PyObject *object, struct shmbuf_tensor *out)
{
	if (!object) {
		memset(out, 0, offsetof(struct shmbuf_tensor, shape));
		return 0;
	}

	int err = borrow(call, object, FOREIGN_WRITE, out);

	if (!err && out->flags & SHMBUF_READ_ONLY)
		return fail(EINVAL, "the tensor to be written is read-only");
	return err;
}

PyObject *py_result(struct py_call *call, struct shmbuf_tensor *tensor)
{
	/* The library passed an operand through, whose memory is only borrowed. */
	if (unlikely(!tensor->buffer)) {
		int err = shmbuf_tensor_clone(tensor, tensor, NULL, call->stream);

		if (err)
			return py_raise(err);
	}

	PyObject *object = py_tensor_new(tensor);
	struct py_tensor *self = (struct py_tensor *)object;

	if (!self || !self->order)
		return object;
	if (call->device == SHMBUF_CPU)
		call->device = self->tensor.device;
	if (!hold_tensor(call, self))
		Py_CLEAR(object);
	return object;
}

static void release_event(PyObject *capsule)
{
	shmbuf_cuda_event_release(PyCapsule_GetPointer(capsule, EVENT_CAPSULE));
}

static int record_event(const struct py_call *call, PyObject **out)
{
	struct shmbuf_cuda_event *event;
	int err = shmbuf_cuda_event_record(call->device, call->stream, &event);

	if (err)
		return err;
	*out = PyCapsule_New(event, EVENT_CAPSULE, release_event);
	if (!*out)
		shmbuf_cuda_event_release(event);
	return *out ? 0 : PY_RAISED;
}

/* A Tensor remembers an event and not the stream, which its owner may destroy. */
static int order_after(const struct py_call *call, const struct py_hold *hold, PyObject **event)
{
	struct py_tensor *self = py_as_tensor(hold->owner);
	shmbuf_stream used = call_stream_on(call, hold->device);
	int err = 0;

	if (hold->home != used)
		err = shmbuf_cuda_stream_wait(hold->device, hold->home, hold->device, used);
	if (!err && self && used && !*event)
		err = record_event(call, event);
	if (!err && self) {
		Py_XDECREF(self->order->event);
		self->order->event = used ? Py_NewRef(*event) : NULL;
		self->order->pending = true;
	}
	return err;
}

static int order_all_after(const struct py_call *call)
{
	PyObject *event = NULL;
	int err = 0;

	for (size_t i = 0; !err && i < call->hold_count; i++)
		if (call->holds[i].device != SHMBUF_CPU)
			err = order_after(call, &call->holds[i], &event);
	Py_XDECREF(event);
	return err;
}

int py_end(struct py_call *call, int err)
{
	if (err)
		py_raise(err);

	/* A call that failed may still have queued work. */
	int order_err = call->device == SHMBUF_CPU ? 0 : order_all_after(call);

	if (order_err)
		py_raise(order_err);
	for (size_t i = 0; i < call->hold_count; i++) {
		PyObject *owner = call->holds[i].owner;

		if (py_as_tensor(owner))
			tensor_end_borrow(py_as_tensor(owner));
		Py_DECREF(owner);
	}
	if (call->holds != call->inline_holds)
		PyMem_Free(call->holds);
	return err || order_err ? PY_RAISED : 0;
}

PyObject *py_finish(struct py_call *call, int err, PyObject *given, struct shmbuf_tensor *out)
{
	PyObject *result = err ? NULL : given ? Py_NewRef(given) : py_result(call, out);

	if (py_end(call, err || result ? err : PY_RAISED))
		Py_CLEAR(result);
	return result;
}

PyObject *py_finish_alias(struct py_call *call, int err, struct shmbuf_tensor *out)
{
	PyObject *result = py_finish(call, err, NULL, out);

	if (result)
		py_as_tensor(result)->sent_as_copy = true;
	return result;
}
