/* What the files of the module shmbuf.multiprocessing._native share, and offer to the loader. */
#ifndef PYTHON_MULTIPROCESSING_MULTIPROCESSING_H
#define PYTHON_MULTIPROCESSING_MULTIPROCESSING_H

#include "python/native/native.h"

#include <shmbuf/queue.h>

/* A receiver copies this much or less into its own memory, so that it keeps nothing else alive. */
#define LARGEST_INLINE (32 * KIB)

int pickled_batch_init(PyObject *module);
int mailboxes_init(PyObject *module);
int private_memory_init(PyObject *module);
int frames_init(PyObject *module);
int lent_tensors_init(PyObject *module);

/* NULL with an exception for anything but a RawQueue. */
struct shmbuf_queue *py_to_queue(PyObject *object);

/* The message of a PickledBatch, valid while that lives. NULL with an exception for any other. */
struct shmbuf_message *pickled_batch_message(PyObject *batch);

/* The stream for a put of a PickledBatch's GPU tensors. */
shmbuf_stream pickled_batch_stream(PyObject *batch);

/* Call once a PickledBatch has been sent: its mailbox is then the receiver's to empty. */
void pickled_batch_sent(PyObject *batch);

/* Have a received PickledBatch copy its parts, so that they keep none of the message's memory. */
void pickled_batch_mark_crowded(PyObject *batch);

/*
 * Append an empty PickledBatch to `list`, and give its message to receive into, so that nothing can
 * fail once a message is taken. The second call takes it off again.
 */
struct shmbuf_message *pickled_batch_append(PyObject *list);
void pickled_batch_drop_last(PyObject *list);

void reference_disown(PyObject *reference);

/* Set by load_torch(), which imports PyTorch. */
extern PyObject *torch_tensor_type;
int load_torch(void);

/* Whether it lies in PyTorch's shared memory. An exception counts as true, and stays set. */
bool torch_is_shared(PyObject *tensor);

/*
 * Describe a plain torch.Tensor whose memory holds its values, on the host unless `gpu_too`.
 * @return 1 with a new reference to what keeps that memory alive, 0 for anything else, or
 * PY_RAISED.
 */
int plain_tensor_describe(PyObject *object, bool gpu_too, struct shmbuf_tensor *out,
			  PyObject **owner);

/* Give a described tensor `size` bytes of ordinary memory. */
int tensor_attach_private(struct shmbuf_tensor *tensor, uint64_t size);

/* Replace a borrowed host tensor by a contiguous copy in ordinary memory. */
int tensor_copy_private(struct shmbuf_tensor *tensor);

/*
 * A Tensor with a contiguous copy of `tensor`'s elements. On the host, that is one from the weak
 * mapping `known` if it has the same bytes.
 */
PyObject *tensor_snapshot(const struct shmbuf_tensor *tensor, PyObject *known,
			  shmbuf_stream stream);

#endif
