/* Copies into a process's own memory: of what it has received, or has yet to send. */
#include "python/multiprocessing/multiprocessing.h"
#include "python/native/tensor/methods.h"
#include "shmbuf/base/memfd.h"

#include <stdlib.h>
#include <sys/mman.h>

/* Words of a tensor by which an earlier snapshot of it is looked up. */
#define SAMPLES 16

/* Faulting in small pages takes ten times as long as the copy that fills them. */
static void advise_huge_pages(char *data, uint64_t size)
{
	uint64_t lead = -(uintptr_t)data % HUGE_PAGE;

	if (size >= 2 * HUGE_PAGE)
		madvise(data + lead, (size - lead) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
}

int tensor_attach_private(struct shmbuf_tensor *tensor, uint64_t size)
{
	/* PyTorch aligns its own tensors so. aligned_alloc() takes several times as long. */
	char *memory = malloc(size + CACHE_LINE);

	if (!memory)
		return fail_alloc();
	tensor->data = memory + -(uintptr_t)memory % CACHE_LINE;
	advise_huge_pages(memory, size);

	int err = shmbuf_buffer_wrap(tensor->data, size, SHMBUF_CPU, free, memory, &tensor->buffer);

	if (err)
		free(memory);
	return err;
}

int tensor_copy_private(struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor from = *tensor;
	uint64_t size = shmbuf_tensor_nbytes(&from);
	int err = tensor_describe(tensor, from.dtype, from.rank, from.shape);

	if (!err)
		err = tensor_attach_private(tensor, size);
	if (!err)
		PY_UNLOCKED_IF(size >= PY_SMALL_WORK,
			       err = shmbuf_tensor_copy(tensor, &from, NULL));
	if (err)
		shmbuf_tensor_release(tensor);
	return err;
}

/* `tensor` is contiguous. */
static PyObject *snapshot_key(const struct shmbuf_tensor *tensor)
{
	uint64_t size = shmbuf_tensor_nbytes(tensor), words[SAMPLES + 1] = { size };

	for (uint64_t i = 0; size >= sizeof(*words) && i < SAMPLES; i++)
		memcpy(&words[i + 1], (char *)tensor->data + (size - sizeof(*words)) / SAMPLES * i,
		       sizeof(*words));
	return PyBytes_FromStringAndSize((const char *)words, sizeof(words));
}

static bool has_same_bytes(PyObject *snapshot, const struct shmbuf_tensor *tensor)
{
	bool same = false;

	if (py_as_tensor(snapshot)) {
		const void *data = tensor_of(snapshot)->data;

		PY_UNLOCKED(same = !memcmp(data, tensor->data, shmbuf_tensor_nbytes(tensor)));
	}
	return same;
}

static PyObject *host_snapshot(const struct shmbuf_tensor *tensor, PyObject *known)
{
	struct shmbuf_tensor copy = *tensor;
	bool copied = !shmbuf_tensor_is_contiguous(tensor);

	if (copied && py_check(tensor_copy_private(&copy)))
		return NULL;

	PyObject *key = snapshot_key(&copy);
	PyObject *snapshot = key ? PyObject_CallMethod(known, "get", "(O)", key) : NULL;

	if (snapshot && !has_same_bytes(snapshot, &copy)) {
		Py_CLEAR(snapshot);
		if (copied || !py_check(tensor_copy_private(&copy)))
			snapshot = py_tensor_new(&copy);
		if (snapshot && PyObject_SetItem(known, key, snapshot))
			Py_CLEAR(snapshot);
	} else if (copied) {
		shmbuf_tensor_release(&copy);
	}
	Py_XDECREF(key);
	return snapshot;
}

PyObject *tensor_snapshot(const struct shmbuf_tensor *tensor, PyObject *known, shmbuf_stream stream)
{
	struct shmbuf_tensor copy;
	int err;

	if (tensor->device == SHMBUF_CPU)
		return host_snapshot(tensor, known);
	PY_UNLOCKED(err = shmbuf_tensor_clone(&copy, tensor, NULL, stream));
	return err ? py_raise(err) : py_tensor_new(&copy);
}

static PyObject *fill(PY_UNUSED, PyObject *arguments)
{
	Py_buffer to, from;

	if (!PyArg_ParseTuple(arguments, "w*y*", &to, &from))
		return NULL;

	size_t size = MIN(to.len, from.len);

	advise_huge_pages(to.buf, size);
	PY_UNLOCKED_IF(size >= PY_SMALL_WORK, memcpy(to.buf, from.buf, size));
	PyBuffer_Release(&to);
	PyBuffer_Release(&from);
	return PyLong_FromSize_t(size);
}

int private_memory_init(PyObject *module)
{
	static PyMethodDef functions[] = {
		{ "fill", fill, METH_VARARGS },
		{ NULL },
	};

	return PyModule_AddFunctions(module, functions);
}
