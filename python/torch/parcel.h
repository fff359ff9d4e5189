/*
 * A parcel is a Python object as a message. Its parts are the tensors and large buffers that the
 * pickler took out of the object, and last the pickle, which refers to them by number.
 *
 * The meta is a run of records, one for each part. A small part's bytes follow its record, and the
 * receiver copies them out, so that keeping one keeps nothing else alive. A large part's bytes are
 * the message's next tensor, and are used in place.
 */
#ifndef PYTHON_TORCH_PARCEL_H
#define PYTHON_TORCH_PARCEL_H

#include "python/native/native.h"

#define LARGEST_SMALL_PART (32 * KIB)

/* After it come `rank` sizes and `rank` strides, and then a small part's bytes, padded to 8. */
struct part_record {
	uint64_t size;
	uint8_t dtype;
	uint8_t rank;
	uint8_t is_tensor; /* else it is bytes */
	uint8_t is_large;
	uint8_t padding[4];
};

/* A message with a meta of this size is no parcel, but the number of a worker that has spilled. */
#define NOTICE_SIZE sizeof(uint32_t)

int pack_init(PyObject *module);
int batch_init(PyObject *module);
int raw_queue_init(PyObject *module);

/* The message of a finished Parcel, valid while that lives. NULL with an exception otherwise. */
struct shmbuf_message *parcel_message(PyObject *parcel);

/* A list of the parts. With `copy`, none of them refers to the message's memory. */
PyObject *parcel_unpack(const struct shmbuf_message *message, bool copy);

/*
 * Describe a plain torch.Tensor on the host, whose memory holds its values.
 * @return 1 with a new reference to what keeps that memory alive, 0 for anything else, or
 * PY_RAISED.
 */
int plain_tensor_describe(PyObject *object, struct shmbuf_tensor *out, PyObject **owner);

/* Give a described tensor `size` bytes of ordinary memory. */
int tensor_attach_private(struct shmbuf_tensor *tensor, uint64_t size);

/* The pool block of the batch being made that holds this range, or NULL. */
struct shmbuf_buffer *batch_find_block(const void *data, uint64_t size);

/* Let go of that batch's blocks. */
void batch_end(void);

#endif
