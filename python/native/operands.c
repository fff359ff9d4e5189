/* A call's operands: keeping them alive, and ordering their streams with the call's own. */
#include "python/native/tensor/methods.h"
#include "shmbuf/memory/buffer.h"

#include <shmbuf/cuda.h>

#define EVENT_CAPSULE "shmbuf.event"

int py_begin(struct py_call *call, PyObject *stream)
{
	call->stream = NULL;
	call->device = SHMBUF_CPU;
	call->has_stream = stream;
	call->has_torch_operand = false;
	call->bytes = 0;
	call->stagings = NULL;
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

static int grow_holds(struct py_call *call)
{
	struct py_hold *holds = PyMem_Malloc(4 * call->hold_count * sizeof(*holds));

	if (!holds)
		return py_discard(PyErr_NoMemory());
	memcpy(holds, call->holds, call->hold_count * sizeof(*holds));
	if (call->holds != call->inline_holds)
		PyMem_Free(call->holds);
	call->holds = holds;
	call->hold_capacity *= 4;
	return 0;
}

/* Order the hold's stream before the call's, but only once for all operands that share it. */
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
	return py_check(shmbuf_cuda_stream_wait(hold->device, used, hold->device, hold->home));
}

int call_hold_memory(struct py_call *call, PyObject *owner, int device, shmbuf_stream home)
{
	if (!owner || (unlikely(call->hold_count == call->hold_capacity) && grow_holds(call))) {
		Py_XDECREF(owner);
		return PY_RAISED;
	}

	struct py_hold *hold = &call->holds[call->hold_count++];

	*hold = (struct py_hold){ owner, device, home };
	if (py_as_tensor(owner))
		py_as_tensor(owner)->borrowers++;
	return device == SHMBUF_CPU ? 0 : order_home_before(call, hold);
}

int py_hold(struct py_call *call, PyObject *object)
{
	return call_hold_memory(call, object, SHMBUF_CPU, NULL);
}

void *py_scratch(struct py_call *call, size_t size)
{
	PyObject *memory = PyByteArray_FromStringAndSize(NULL, size);

	return py_hold(call, memory) ? NULL : PyByteArray_AsString(memory);
}

int tensor_order_before(struct py_tensor *self, shmbuf_stream stream)
{
	const struct py_tensor *base = tensor_base(self);
	int device = self->tensor.device;

	if (base->event)
		return py_check(shmbuf_cuda_stream_wait_event(
			device, stream, PyCapsule_GetPointer(base->event, EVENT_CAPSULE)));
	return base->pending && stream
		       ? py_check(shmbuf_cuda_stream_wait(device, stream, device, NULL))
		       : 0;
}

static int borrow_tensor(struct py_call *call, struct py_tensor *self, struct shmbuf_tensor *out)
{
	int device = self->tensor.device;

	if (py_use_device(call, device))
		return PY_RAISED;

	shmbuf_stream used = call_stream_on(call, device), home = used;

	if (device != SHMBUF_CPU && device != call->device && current_stream(device, &home))
		return PY_RAISED;
	if (self->tensor.flags & SHMBUF_SPENT)
		return py_check(shmbuf_tensor_check(&self->tensor));
	if (call_hold_memory(call, Py_NewRef(&self->ob_base), device, home))
		return PY_RAISED;
	copy_tensor_fields(out, tensor_of(&self->ob_base));
	return device == SHMBUF_CPU ? 0 : tensor_order_before(self, used);
}

static int borrow(struct foreign *operand, PyObject *object)
{
	struct py_tensor *self = py_as_tensor(object);

	if (self ? borrow_tensor(operand->call, self, operand->tensor)
		 : foreign_describe(operand, object))
		return PY_RAISED;
	if (self)
		operand->source = tensor_base(self)->source;
	operand->call->bytes +=
		shmbuf_tensor_count(operand->tensor) * shmbuf_dtype_size(operand->tensor->dtype);
	return 0;
}

int py_input(struct py_call *call, PyObject *object, struct shmbuf_tensor *out)
{
	if (borrow(&(struct foreign){ call, FOREIGN_READ, out }, object))
		return PY_RAISED;

	/* An upload of read-only memory may outlast the call, which is safe only for a segment. */
	if (!(out->buffer && out->buffer->segment))
		out->flags &= ~SHMBUF_READ_ONLY;
	return 0;
}

int py_output(struct py_call *call, PyObject *object, struct shmbuf_tensor *out)
{
	struct foreign operand = { call, FOREIGN_WRITE, out };

	if (!object) {
		memset(out, 0, offsetof(struct shmbuf_tensor, shape));
		return 0;
	}
	if (borrow(&operand, object))
		return PY_RAISED;
	if (likely(!(out->flags & SHMBUF_READ_ONLY)))
		return operand.source ? increment_version(operand.source) : 0;
	if (py_as_tensor(object) && tensor_base(py_as_tensor(object))->tensor.flags & SHMBUF_SPENT)
		return py_fail(PyExc_ValueError,
			       "the view is read-only, since a send handed its tensor over");
	return py_fail(PyExc_ValueError, "the tensor to be written is read-only or immutable, as "
					 "one that was sent to several peers is; write to a copy");
}

PyObject *py_result(struct py_call *call, struct shmbuf_tensor *tensor)
{
	/* The library passed an operand through, whose memory is only borrowed. */
	if (unlikely(!tensor->buffer) &&
	    py_check(shmbuf_tensor_clone(tensor, tensor, NULL, call->stream)))
		return NULL;

	int device = tensor->device;
	PyObject *object = py_tensor_new(tensor);

	if (!object || device == SHMBUF_CPU)
		return object;
	if (call->device == SHMBUF_CPU)
		call->device = device;
	if (call_hold_memory(call, Py_NewRef(object), device, call_stream_on(call, device)))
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

	if (py_check(shmbuf_cuda_event_record(call->device, call->stream, &event)))
		return PY_RAISED;
	*out = PyCapsule_New(event, EVENT_CAPSULE, release_event);
	if (!*out)
		shmbuf_cuda_event_release(event);
	return *out ? 0 : PY_RAISED;
}

/* A Tensor keeps an event, and not the stream, which its owner may destroy. */
static int order_after(const struct py_call *call, const struct py_hold *hold, PyObject **event)
{
	struct py_tensor *self = py_as_tensor(hold->owner);
	shmbuf_stream used = call_stream_on(call, hold->device);

	if (hold->home != used &&
	    py_check(shmbuf_cuda_stream_wait(hold->device, hold->home, hold->device, used)))
		return PY_RAISED;
	if (!self)
		return 0;
	if (used && !*event && record_event(call, event))
		return PY_RAISED;
	self = tensor_base(self);
	Py_XDECREF(self->event);
	self->event = used ? Py_NewRef(*event) : NULL;
	self->pending = true;
	return 0;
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
	err = py_check(err);

	/* A call that failed may still have written its outputs, and queued work. */
	if (unlikely(call->stagings) && py_check(finish_staging(call)))
		err = PY_RAISED;
	if (call->device != SHMBUF_CPU && order_all_after(call))
		err = PY_RAISED;
	for (size_t i = 0; i < call->hold_count; i++) {
		PyObject *owner = call->holds[i].owner;

		if (py_as_tensor(owner))
			tensor_end_borrow(py_as_tensor(owner));
		Py_DECREF(owner);
	}
	if (call->holds != call->inline_holds)
		PyMem_Free(call->holds);
	return err;
}

PyObject *py_return(struct py_call *call, PyObject *result)
{
	if (py_end(call, result ? 0 : PY_RAISED))
		Py_CLEAR(result);
	return result;
}

PyObject *py_finish(struct py_call *call, int err, PyObject *given, struct shmbuf_tensor *out)
{
	return py_return(call, err     ? py_raise(err)
			       : given ? Py_NewRef(given)
				       : py_result(call, out));
}

PyObject *py_finish_alias(struct py_call *call, int err, struct shmbuf_tensor *out)
{
	PyObject *result = py_finish(call, err, NULL, out);

	if (result)
		py_as_tensor(result)->sent_as_copy = true;
	return result;
}

PyObject *py_finish_encoded(struct py_call *call, int err, struct shmbuf_tensor *out, int64_t sent)
{
	PyObject *result = py_finish(call, err, NULL, out);

	if (result)
		py_as_tensor(result)->sent = sent;
	return result;
}
