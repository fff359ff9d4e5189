/* A sum of raw or encoded tensors in one pass. A cast or a decode is a sum of one input. */
#ifndef CODECS_ACCUMULATE_SUM_H
#define CODECS_ACCUMULATE_SUM_H

#include "codecs/accumulate/kernels.h"
#include "codecs/codec.h"
#include "shmbuf/tensor/layout.h"

struct sum {
	struct shmbuf_tensor *out; /* has `count` elements */
	const struct shmbuf_tensor *inputs;
	size_t input_count;
	int64_t first, count; /* of the inputs' elements */
	struct sum_rule rule;
	shmbuf_stream stream;
	bool keeps_out; /* a fault must leave `out` as it was */
	bool defers;	/* only sum_unstage() may write `out` */
};

/* The error for a pass's faults. `sum` is needed only if they are of its range. */
int sum_fail(const struct sum *sum, unsigned faults);

/* The steps of shmbuf_accumulate() around sum_run(). The second checks, and allocates a zeroed
 * `out`. */
int sum_check_options(const struct shmbuf_accumulate_options *options, size_t count);
int sum_prepare(struct sum *sum, struct shmbuf_tensor *out, const struct shmbuf_tensor *inputs,
		size_t count, const struct shmbuf_accumulate_options *options);
int sum_write_back(const struct sum *sum);

int sum_check_input(const struct shmbuf_tensor *input);
int sum_check_range(const struct shmbuf_tensor *input, int64_t first, int64_t count);
int sum_check_out(const struct shmbuf_tensor *out);
int sum_check_shape(const struct shmbuf_tensor *out, const struct shmbuf_tensor *input);

/* Whether a fault can turn up after part of `out` has been written. */
bool sum_may_fault(const struct sum *sum);

/* In `pool`, or with NULL in the default pool of `device`. */
int sum_allocate_out(struct shmbuf_tensor *out, enum shmbuf_dtype dtype, int rank,
		     const int64_t *shape, struct shmbuf_pool *pool, int device);

/* The same, with the shape of `like` and its axes in the same order in memory. */
int sum_allocate_like(struct shmbuf_tensor *out, enum shmbuf_dtype dtype,
		      const struct shmbuf_tensor *like, struct shmbuf_pool *pool);

/* shmbuf_cast() that allocates in that way, if the dtype changes. */
int cast_keeping_layout(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			enum shmbuf_dtype dtype, struct shmbuf_pool *pool, shmbuf_stream stream);

/* Take checked tensors from any device, with any strides, that overlap in any way. */
int sum_run(const struct sum *sum);

/*
 * A sum that is not empty, whose inputs `device` can decode by the tile, and that overlap `out`
 * exactly or not at all. On the CPU all are on the host, and contiguous unless cpu_takes_strides();
 * on a GPU the inputs are if only a range of them is taken.
 */
struct staged_sum {
	struct sum sum;
	int device;
	struct shmbuf_tensor *tensors; /* the views and copies that it needs, or NULL */
};

/* End with sum_unstage(), after a failure too. Without `err`, that stores a deferred result. */
int sum_stage(struct staged_sum *staged, const struct sum *given);
int sum_unstage(struct staged_sum *staged, int err);

/* These take staged sums. Many, each with as many inputs, are checked first and run in one pass. */
int accumulate_many_on_cpu(const struct sum *const *sums, size_t count, size_t *failed);
int accumulate_on_cpu(const struct sum *sum);
int accumulate_on_gpu(int device, const struct sum *sum);

/* Whether the inputs are raw, and have the shape of `out`. */
bool sum_is_elementwise(const struct sum *sum);

bool cpu_takes_strides(const struct sum *sum);

/* Whether the CPU can restore `out` after a result that does not fit, and so needs no temporary. */
bool cpu_can_undo(const struct sum *sum);

/* The most bytes in a tile of values. */
#define TILE_BYTES (CODEC_TILE * sizeof(double))

/* Put what a lossy payload's elements decode to, as values of `work`. At most a tile of them, or of
 * a sparse one TILE_BYTES. */
void payload_put_values(const struct payload *payload, int64_t first, size_t count,
			enum shmbuf_dtype work, void *values, enum put put, uint64_t *cursor);

/* A contiguous copy in the default pool of `device`. Stays encoded. */
int tensor_clone_to(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int device,
		    shmbuf_stream stream);

#endif
