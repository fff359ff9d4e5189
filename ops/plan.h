/*
 * Where an operation puts its kernels: they run at once on a CPU or a GPU, or are kept for a batch.
 * The first failure is remembered and what follows does nothing, so an operation is a plain list.
 */
#ifndef OPS_PLAN_H
#define OPS_PLAN_H

#include "cudadrv/gpu.h"
#include "ops/kernel/kernel.h"

#include <shmbuf/ops.h>

#define PLAN_TEMPORARIES 12

struct kernel_list {
	struct kernel *kernels;
	size_t count, capacity;
};

struct plan {
	int err;
	int device;
	struct gpu_call *gpu;	      /* if the kernels are launched now */
	struct kernel_list *recorded; /* if they are recorded for later */
	unsigned causes;	      /* of slowness, if `finds_causes` */
	bool finds_causes;

	int buffer_count;
	struct shmbuf_buffer *buffers[PLAN_TEMPORARIES];
	size_t small_space_used;
	union scalar small_space[128]; /* for small temporaries */
};

void plan_begin(struct plan *plan, int device, struct gpu_call *gpu, struct kernel_list *recorded);

/* Releases the temporaries. Returns the first failure. */
int plan_end(struct plan *plan);

/* A tensor as describe_like() gives, with memory that lasts until plan_end(). */
void plan_temporary(struct plan *plan, struct shmbuf_tensor *out, enum shmbuf_dtype dtype,
		    const struct shmbuf_tensor *like, unsigned axes);

/* A plain number as a constant of that work type. */
union scalar constant_as(enum shmbuf_dtype work, const struct shmbuf_operand *number);

/* The operands of a kernel; those that are zeroed come last. */
typedef struct shmbuf_operand kernel_inputs[KERNEL_INPUTS];

#define INPUTS(...) ((kernel_inputs){ __VA_ARGS__ })

/* `out = formula(inputs)`, which are broadcast to it. `dtype` gives the work type. */
void plan_map(struct plan *plan, enum formula formula, enum shmbuf_dtype dtype,
	      const struct shmbuf_tensor *out, const kernel_inputs inputs);

void plan_copy(struct plan *plan, const struct shmbuf_tensor *out, const struct shmbuf_tensor *in);
void plan_fill(struct plan *plan, const struct shmbuf_tensor *out, struct shmbuf_operand value);

/* A kernel over `axes` of the shape `domain`. `args.work` may be any dtype, as for plan_map(). */
void plan_reduce(struct plan *plan, struct kernel_args args, const struct shmbuf_tensor *out,
		 const struct shmbuf_tensor *domain, unsigned axes, const kernel_inputs inputs);

/* tensor_describe_sized() with the shape and order of `like`, but with `axes` of size 1. */
int64_t describe_like(struct shmbuf_tensor *out, enum shmbuf_dtype dtype,
		      const struct shmbuf_tensor *like, unsigned axes);

#endif
