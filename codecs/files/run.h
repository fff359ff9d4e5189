/* Tensors as runs of elements in C order, and the dtype that a run is to have. */
#ifndef FILES_RUN_H
#define FILES_RUN_H

#include "codecs/files/bytes.h"

#include <shmbuf/message.h>

/* The bytes of a contiguous tensor, without a reference. */
static inline struct bytes run_bytes(const struct shmbuf_tensor *run)
{
	return (struct bytes){ run->data, shmbuf_tensor_nbytes(run), run->buffer };
}

/* Give a contiguous tensor one axis. */
static inline void flatten(struct shmbuf_tensor *tensor)
{
	tensor->shape[0] = shmbuf_tensor_count(tensor);
	tensor->strides[0] = 1;
	tensor->rank = 1;
}

/* Replace `tensor` by a new raw one of `dtype`. On failure it stays as it was. */
int cast_in_place(struct shmbuf_tensor *tensor, enum shmbuf_dtype dtype, shmbuf_stream stream);

/*
 * `count` elements of any tensor, from the `first` in C order, as one raw axis of `dtype` on the
 * host: a view where that will do, and otherwise a copy.
 */
int run_extract(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int64_t first,
		int64_t count, enum shmbuf_dtype dtype, shmbuf_stream stream);

/* A request to cast a message, as it applies to each of its tensors. */
struct cast_rule {
	enum shmbuf_dtype dtype;
	bool floats_only;
};

int cast_rule_make(struct cast_rule *out, enum shmbuf_dtype dtype,
		   const struct shmbuf_message *table);
enum shmbuf_dtype cast_rule_apply(struct cast_rule rule, enum shmbuf_dtype dtype);

/* Between the steps of long work: runs the interrupt check as often as a wait would. */
int check_interrupt_when_due(int64_t *due_ns);

#endif
