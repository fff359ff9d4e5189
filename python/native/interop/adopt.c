/*
 * Tensors over other libraries' memory.
 *
 * The last reference to such a buffer may be dropped in a thread without the GIL, or under a lock
 * that a thread with the GIL is waiting for. So its owner is queued for the interpreter to drop.
 */
#include "python/native/interop/interop.h"
#include "shmbuf/tensor/tensor.h"

#include <stdatomic.h>
#include <stdlib.h>

struct adoption {
	PyObject *owner;
	struct adoption *next;
};

static struct adoption *_Atomic deferred;

void release_deferred(void)
{
	if (likely(!atomic_load_explicit(&deferred, memory_order_relaxed)))
		return;
	for (struct adoption *adoption = atomic_exchange(&deferred, NULL), *next; adoption;
	     adoption = next) {
		next = adoption->next;
		Py_DECREF(adoption->owner);
		free(adoption);
	}
}

static int release_in_pending_call(void *Py_UNUSED(context))
{
	release_deferred();
	return 0;
}

static void defer_release(void *context)
{
	struct adoption *adoption = context, *first = deferred;

	do
		adoption->next = first;
	while (!atomic_compare_exchange_weak(&deferred, &first, adoption));

	/* If Python's queue of calls is full, the next Tensor to be freed empties the list. */
	if (!first && Py_IsInitialized())
		Py_AddPendingCall(release_in_pending_call, NULL);
}

static int attach_owner(struct shmbuf_tensor *tensor, PyObject *owner)
{
	struct byte_span span = tensor_span(tensor);
	struct adoption *adoption = malloc(sizeof(*adoption));

	if (!adoption)
		return fail_alloc();

	int err = shmbuf_buffer_wrap((void *)((uintptr_t)tensor->data + span.low),
				     span.high - span.low, tensor->device, defer_release, adoption,
				     &tensor->buffer);

	if (err) {
		free(adoption);
		return err;
	}
	adoption->owner = Py_NewRef(owner);
	return 0;
}

PyObject *py_tensor_adopt(PyObject *object)
{
	struct shmbuf_tensor tensor;
	struct py_call call;
	struct foreign foreign = { &call, FOREIGN_KEEP, &tensor };

	if (py_as_tensor(object))
		return Py_NewRef(object);
	if (py_begin(&call, NULL) || foreign_describe(&foreign, object) ||
	    py_check(shmbuf_tensor_check(&tensor)))
		return py_abort(&call);
	if (tensor.buffer)
		shmbuf_buffer_ref(tensor.buffer);
	else if (py_check(attach_owner(&tensor, foreign.owner)))
		return py_abort(&call);

	/* A write to a copy would never reach the array. */
	tensor.flags |= foreign.copied ? SHMBUF_READ_ONLY : 0;

	PyObject *result = py_result(&call, &tensor);

	if (result) {
		py_as_tensor(result)->source = Py_XNewRef(foreign.source);
		py_as_tensor(result)->is_snapshot = py_as_tensor(result)->sent_as_copy =
			foreign.copied;
	}
	return py_return(&call, result);
}
