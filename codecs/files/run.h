/* Tensors as runs of elements in C order, and the dtype that a run is to have. */
#ifndef CODECS_FILES_RUN_H
#define CODECS_FILES_RUN_H

#include "codecs/files/bytes.h"

#include <shmbuf/message.h>

/* The bytes of a contiguous tensor, without a reference. */
static inline struct bytes run_bytes(const struct shmbuf_tensor *run)
{
	return (struct bytes){ run->data, shmbuf_tensor_nbytes(run), run->buffer };
}

/* The reverse: one raw axis, which takes over the reference. */
static inline struct shmbuf_tensor run_of_bytes(const struct bytes *bytes, enum shmbuf_dtype dtype)
{
	return (struct shmbuf_tensor){ bytes->data,
				       bytes->buffer,
				       .dtype = dtype,
				       .rank = 1,
				       .shape = { (int64_t)(bytes->size /
							    shmbuf_dtype_size(dtype)) },
				       .strides = { 1 } };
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

int check_cast_dtype(enum shmbuf_dtype dtype);

/* Fails if a tensor would need a cast that there is not. */
int cast_rule_make(struct cast_rule *out, enum shmbuf_dtype dtype,
		   const struct shmbuf_message *table);

/* The same for a part of a message. `has_floats` is about the tensors that were left out. */
int cast_rule_make_part(struct cast_rule *out, enum shmbuf_dtype dtype,
			const struct shmbuf_message *table, bool has_floats);
enum shmbuf_dtype cast_rule_apply(struct cast_rule rule, enum shmbuf_dtype dtype);

/* For long work: runs the interrupt check as often as a wait would. */
int check_interrupt_when_due(int64_t *due_ns);

#endif
