/*
 * PickledBatch: a Python object as a message.
 *
 * Its parts are the tensors and large buffers that were taken out of the object as it was pickled,
 * and last the pickle, which refers to them by number. Each part is a view of a region of bytes,
 * and tensors that overlap have one region between them. The meta is a run of records, one for each
 * part. A small region follows its first record; a large one is the message's next tensor.
 * So is any region on a GPU, which only a queue carries.
 */
#ifndef PYTHON_TORCH_PICKLED_BATCH_H
#define PYTHON_TORCH_PICKLED_BATCH_H

#include "python/torch/torch.h"

enum region_place {
	REGION_INLINE,
	REGION_TENSOR,
	REGION_PREVIOUS, /* that of the record before */
	REGION_NONE,	 /* the part is a shmbuf.Tensor, and the message's next tensor as it is */
};

/* After it come `rank` sizes and `rank` strides, and then an inline region, padded to 8 bytes. */
struct record {
	uint64_t region_size, offset;
	uint32_t number;
	uint8_t place, dtype, rank;
	uint8_t is_tensor; /* else it is bytes */
};

/* A dict of the parts by number. With `copy`, none of them keeps the message's memory. */
PyObject *pickled_batch_read(const struct shmbuf_message *message, bool copy);

#endif
