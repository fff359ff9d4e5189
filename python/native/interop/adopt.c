/*
 * Tensors over other libraries' memory.
 *
 * The last reference to such a buffer may go in a thread without the GIL, or under a lock that a
 * thread with the GIL is waiting for. So its owner is left on a list, for the interpreter to drop.
 */
#include "python/native/interop/interop.h"
#include "shmbuf/tensor/tensor.h"

#include <stdatomic.h>
#include <stdlib.h>

struct adoption {
	PyObject *owner;
	struct adoption *next;
};

static struct adoption *_Atomic orphans;

void release_orphans(void)
{
	if (likely(!atomic_load_explicit(&orphans, memory_order_relaxed)))
		return;
	for (struct adoption *orphan = atomic_exchange(&orphans, NULL), *next; orphan;
	     orphan = next) {
		next = orphan->next;
		Py_DECREF(orphan->owner);
		free(orphan);
	}
}

static int release_orphans_when_called(void *Py_UNUSED(context))
{
	release_orphans();
	return 0;
}

static void leave_orphan(void *context)
{
	struct adoption *orphan = context, *first = orphans;

	do
		orphan->next = first;
	while (!atomic_compare_exchange_weak(&orphans, &first, orphan));

	/* If Python's queue is full, the next Tensor to be freed does it. */
	if (!first && Py_IsInitialized())
		Py_AddPendingCall(release_orphans_when_called, NULL);
}

static int attach_owner(struct shmbuf_tensor *tensor, PyObject *owner)
{
	struct byte_span span = tensor_span(tensor);
	struct adoption *adoption = malloc(sizeof(*adoption));

	if (!adoption)
		return fail_alloc();

	int err = shmbuf_buffer_wrap((void *)((uintptr_t)tensor->data + span.low),
				     span.high - span.low, tensor->device, leave_orphan, adoption,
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

	if (py_as_tensor(object))
		return Py_NewRef(object);
	py_begin(&call, NULL);

	PyObject *owner = call_borrow_foreign(&call, object, FOREIGN_KEEP, &tensor);
	int err = owner ? shmbuf_tensor_check(&tensor) : PY_RAISED;

	return py_finish(&call, err ? err : attach_owner(&tensor, owner), NULL, &tensor);
}
