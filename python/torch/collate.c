/* Stacks a worker's samples straight into pool blocks, which are then sent without a copy. */
#include "python/torch/torch.h"

#include "shmbuf/memory/buffer.h"
#include "shmbuf/tensor/block.h"
#include "shmbuf/tensor/tensor.h"

/* A batch's large tensors past this many are copied once more. */
#define MAX_BLOCKS 1024

/* For smaller samples torch.stack() is quicker, as describing one here costs more than its copy. */
#define SMALLEST_STACKED_SAMPLE (4 * KIB)

static struct shmbuf_buffer *blocks[MAX_BLOCKS];
static size_t block_count;

struct shmbuf_buffer *collate_find_block(const void *data, uint64_t size)
{
	for (size_t i = 0; i < block_count; i++) {
		uint64_t offset = (uintptr_t)data - (uintptr_t)blocks[i]->data;

		if (offset < blocks[i]->size && size <= blocks[i]->size - offset)
			return blocks[i];
	}
	return NULL;
}

void collate_end(void)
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

int collate_attach(struct shmbuf_tensor *tensor, uint64_t size)
{
	if (size <= LARGEST_INLINE)
		return tensor_attach_private(tensor, size);
	drop_unused_blocks();

	struct shmbuf_tensor pooled = *tensor; /* a failure clears it */

	if (block_count == MAX_BLOCKS || tensor_attach(&pooled, NULL, SHMBUF_CPU, size))
		return tensor_attach_private(tensor, size);
	*tensor = pooled;
	blocks[block_count++] = shmbuf_buffer_ref(tensor->buffer);
	return 0;
}

/* The size of the batch, not of the sample, decides whether the stores bypass the caches. */
static int copy_sample(struct shmbuf_tensor *row, const struct shmbuf_tensor *sample,
		       uint64_t batch_size)
{
	if (!shmbuf_tensor_is_contiguous(sample))
		return shmbuf_tensor_copy(row, sample, NULL);

	const struct block_kernels *kernels = ISA_SELECT(block_kernels);

	if (batch_size < SMALLEST_STREAMED) {
		memcpy(row->data, sample->data, shmbuf_tensor_nbytes(row));
	} else {
		kernels->stream(row->data, sample->data, shmbuf_tensor_nbytes(row));
		kernels->stream_end();
	}
	return 0;
}

/* @return 1, 0 if the samples are left to PyTorch to convert or refuse, or a negative errno. */
static int fill(const struct shmbuf_tensor *batch, PyObject *samples)
{
	struct shmbuf_tensor row, sample;
	int err = shmbuf_tensor_wrap(&row, batch->data, batch->dtype, batch->rank - 1,
				     batch->shape + 1);

	if (err || shmbuf_tensor_nbytes(&row) < SMALLEST_STACKED_SAMPLE)
		return err;

	uint64_t size = shmbuf_tensor_nbytes(&row);

	for (int64_t i = 0; !err && i < batch->shape[0]; i++) {
		PyObject *owner;
		int found =
			plain_tensor_describe(PyTuple_GetItem(samples, i), false, &sample, &owner);

		if (found <= 0)
			return found;

		bool fits = sample.dtype == row.dtype && tensor_same_shape(&sample, &row);

		row.data = (char *)batch->data + i * size;
		if (fits)
			PY_UNLOCKED_IF(size >= PY_SMALL_WORK,
				       err = copy_sample(&row, &sample, size * batch->shape[0]));
		Py_DECREF(owner);
		if (!fits)
			return 0;
	}
	return err ? err : 1;
}

static PyObject *stack(PY_UNUSED, PyObject *arguments)
{
	struct shmbuf_tensor model, batch;
	int64_t shape[SHMBUF_MAX_RANK + 1];
	PyObject *object, *samples, *owner;

	if (!PyArg_ParseTuple(arguments, "OO!", &object, &PyTuple_Type, &samples))
		return NULL;

	int found = plain_tensor_describe(object, false, &model, &owner);

	if (found <= 0)
		return py_none_or_raise(found);
	Py_DECREF(owner);
	shape[0] = PyTuple_Size(samples);
	memcpy(shape + 1, model.shape, model.rank * sizeof(*shape));
	if (tensor_describe(&batch, model.dtype, model.rank + 1, shape))
		Py_RETURN_NONE;

	int err = collate_attach(&batch, shmbuf_tensor_nbytes(&batch));

	if (err)
		return py_raise(err);

	int filled = fill(&batch, samples);
	PyObject *result = filled < 0 ? py_raise(filled) : py_to_torch(&batch, NULL);

	shmbuf_tensor_release(&batch);
	return result ? Py_BuildValue("NO", result, filled ? Py_True : Py_False) : NULL;
}

static PyMethodDef functions[] = {
	{ "stack", stack, METH_VARARGS },
	{ NULL },
};

int collate_init(PyObject *module)
{
	return PyModule_AddFunctions(module, functions);
}
