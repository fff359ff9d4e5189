/*
 * Where an operation puts its steps: they run at once on a CPU or a GPU, or are kept for a batch.
 * The first failure is remembered and what follows does nothing, so an operation is a plain list.
 */
#ifndef OPS_PLAN_H
#define OPS_PLAN_H

#include "cudadrv/gpu.h"
#include "ops/step.h"

#include <shmbuf/ops.h>

#define PLAN_TEMPORARIES 12

struct step_list {
	struct step *steps;
	size_t count, capacity;
};

struct plan {
	int err;
	int device;
	struct gpu_call *gpu;	/* if the steps are launched now */
	struct step_list *kept; /* if they are not run */
	unsigned causes;	/* of slowness; found only if `explains` */
	bool explains;
	struct step *only_step; /* receives the first step; NULL unless that is flat and alone */
	bool has_steps;

	int buffer_count;
	struct shmbuf_buffer *buffers[PLAN_TEMPORARIES];
	size_t room_used;
	union cell room[128]; /* for small temporaries */
};

void plan_begin(struct plan *plan, int device, struct gpu_call *gpu, struct step_list *kept);

/* Releases the temporaries. Returns the first failure. */
int plan_end(struct plan *plan);

/* A tensor for the plan's life, with the shape and order of `like` but for `axes`, of size 1. */
void plan_temporary(struct plan *plan, struct shmbuf_tensor *out, enum shmbuf_dtype dtype,
		    const struct shmbuf_tensor *like, unsigned axes);

/* The operands of a step; those that are zeroed come last. */
typedef struct shmbuf_operand step_inputs[STEP_INPUTS];

#define INPUTS(...) ((step_inputs){ __VA_ARGS__ })

/* `out = formula(inputs)`, which are broadcast to it. `dtype` gives the work type. */
void plan_map(struct plan *plan, enum formula formula, enum shmbuf_dtype dtype,
	      const struct shmbuf_tensor *out, const step_inputs inputs);

void plan_copy(struct plan *plan, const struct shmbuf_tensor *out, const struct shmbuf_tensor *in);
void plan_fill(struct plan *plan, const struct shmbuf_tensor *out, struct shmbuf_operand value);

/* A step over `axes` of the shape `domain`. `recipe.work` may be any dtype, as for plan_map(). */
void plan_fold(struct plan *plan, struct recipe recipe, const struct shmbuf_tensor *out,
	       const struct shmbuf_tensor *domain, unsigned axes, const step_inputs inputs);

/* Strides without gaps for a tensor, its axes in the order of those of `like`, of the same rank. */
void order_like(struct shmbuf_tensor *tensor, const struct shmbuf_tensor *like);

#endif
