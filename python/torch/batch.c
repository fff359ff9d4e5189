/* Memory for a worker's collate function to stack into, and finding it again behind a tensor. */
#include "python/torch/parcel.h"

#include "shmbuf/buffer.h"
#include "shmbuf/tensor_util.h"

#include <string.h>

/* A batch's large tensors past this many are copied once more. */
#define MAX_BLOCKS 1024

static struct shmbuf_buffer *blocks[MAX_BLOCKS];
static size_t block_count;

struct shmbuf_buffer *batch_find_block(const void *data, uint64_t size)
{
	for (size_t i = 0; i < block_count; i++) {
		uint64_t offset = (uintptr_t)data - (uintptr_t)blocks[i]->data;

		if (offset < blocks[i]->size && size <= blocks[i]->size - offset)
			return blocks[i];
	}
	return NULL;
}

void batch_end(void)
{
	while (block_count)
		shmbuf_buffer_unref(blocks[--block_count]);
}

/* A dataset may collate many times on the way to one batch. */
static void drop_unused_blocks(void)
{
	for (size_t i = block_count; i--;) {
		if (blocks[i]->refs > 1)
			continue;
		shmbuf_buffer_unref(blocks[i]);
		blocks[i] = blocks[--block_count];
	}
}

/* Past the pool's budget, ordinary memory serves. */
static int attach_memory(struct shmbuf_tensor *tensor)
{
	uint64_t size = shmbuf_tensor_nbytes(tensor);

	if (size <= LARGEST_SMALL_PART)
		return tensor_attach_private(tensor, size);
	drop_unused_blocks();

	struct shmbuf_tensor pooled = *tensor; /* a failure clears it */

	if (block_count == MAX_BLOCKS || tensor_attach(&pooled, NULL, SHMBUF_CPU, size))
		return tensor_attach_private(tensor, size);
	*tensor = pooled;
	blocks[block_count++] = shmbuf_buffer_ref(tensor->buffer);
	return 0;
}

static PyObject *empty_batch(PY_UNUSED, PyObject *arguments)
{
	struct shmbuf_tensor sample, batch;
	int64_t shape[SHMBUF_MAX_RANK + 1];
	PyObject *object, *owner;
	Py_ssize_t length;

	if (!PyArg_ParseTuple(arguments, "On", &object, &length))
		return NULL;

	int found = plain_tensor_describe(object, &sample, &owner);

	if (found <= 0)
		return py_none_or_raise(found);
	Py_DECREF(owner);
	shape[0] = length;
	memcpy(shape + 1, sample.shape, sample.rank * sizeof(*shape));
	if (tensor_describe(&batch, sample.dtype, sample.rank + 1, shape))
		Py_RETURN_NONE;

	int err = attach_memory(&batch);

	if (err)
		return py_raise(err);

	PyObject *result = py_to_torch(&batch, NULL);

	shmbuf_tensor_release(&batch);
	return result;
}

static PyMethodDef functions[] = {
	{ "empty_batch", empty_batch, METH_VARARGS },
	{ NULL },
};

int batch_init(PyObject *module)
{
	return PyModule_AddFunctions(module, functions);
}
