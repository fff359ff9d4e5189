/*
 * PickledBatch: a Python object as a message.
 *
 * Its parts are the tensors and large buffers that were taken out of the object as it was pickled,
 * and the pickle, which refers to them. Each part is a view of a region of bytes, and tensors that
 * overlap have one region between them. The meta is a header, and then a record for each part. A
 * small region follows its first record; a large one is the message's next tensor. So is any region
 * on a GPU, which only a queue carries. A small pickle with no other part follows the header
 * itself.
 */
#ifndef PYTHON_MULTIPROCESSING_PICKLED_BATCH_H
#define PYTHON_MULTIPROCESSING_PICKLED_BATCH_H

#include "python/multiprocessing/multiprocessing.h"

struct batch_header {
	uint32_t tag;	     /* the sender's; first, as a queue's claim records that word */
	uint32_t plain_size; /* of a pickle that is the only part, else 0 */
	uint32_t serial;     /* of the mailbox that has its descriptors, if there are any */
	uint16_t mailbox, descriptors;
};

enum part_kind {
	PART_TORCH,  /* a torch.Tensor, which the pickle refers to by number */
	PART_TENSOR, /* the same for a shmbuf.Tensor */
	PART_BUFFER, /* the pickle's next out-of-band buffer */
	PART_PICKLE, /* the next piece of the pickle */
};

enum region_place {
	REGION_INLINE,
	REGION_TENSOR,
	REGION_PREVIOUS, /* that of the record before */
	REGION_NONE,	 /* for a PART_TENSOR, which is the message's next tensor as it is */
};

/* After it come `rank` sizes and `rank` strides, and then an inline region, padded to 8 bytes. */
struct record {
	uint64_t region_size, offset;
	uint32_t number;
	uint8_t place, dtype, rank, kind;
};

struct part {
	struct shmbuf_tensor view;
	PyObject *object, *owner; /* `owner` keeps the memory alive, and `object` its id */
	uint64_t span;		  /* bytes from the first element to the end of the last */
	uint64_t narrow_span;	  /* the same after narrow_gaps() */
	uint32_t number;
	enum part_kind kind;
};

struct pickled_batch {
	PyObject ob_base;
	struct shmbuf_message message;
	char *meta; /* the sender's `message.meta` */
	size_t meta_capacity;
	struct part **parts;
	size_t part_count;
	PyObject *numbers;	  /* id(object) -> the number of its part */
	bool for_queue;		  /* which carries GPU tensors too */
	uint64_t smallest_shared; /* from here up, PyTorch's shared tensors are pickled */
	shmbuf_stream stream;	  /* NULL unless all its GPU tensors are on one device */
	int stream_device;
	PyObject *reference; /* to its mailbox, until it is sent */
	PyObject *snapshots; /* what its entries lie in, once it is detached */
	bool crowded;
};

static inline shmbuf_stream stream_on(const struct pickled_batch *self, int device)
{
	return device == self->stream_device ? self->stream : NULL;
}

void narrow_gaps(struct shmbuf_tensor *view);

/* Fill the message: with `plain`, from that pickle, and otherwise from the parts. */
int pickled_batch_write(struct pickled_batch *self, const struct batch_header *header,
			const void *plain);

/* NULL with an exception if the message is no batch. */
const struct batch_header *pickled_batch_header(const struct shmbuf_message *message);

/*
 * Unless it is plain: a list of the pickle's pieces, one of its buffers, and a dict of the tensors
 * by number. With `copy`, no buffer or tensor keeps the message's memory.
 */
PyObject *pickled_batch_read(const struct shmbuf_message *message, bool copy);

#endif
