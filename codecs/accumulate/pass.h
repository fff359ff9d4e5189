/* What the parts of a sum on the CPU share. */
#ifndef CODECS_ACCUMULATE_PASS_H
#define CODECS_ACCUMULATE_PASS_H

#include "codecs/accumulate/sum.h"

#include <stdatomic.h>

struct pass {
	const struct sum *sum;
	const struct convert_kernels *kernels;
	struct payload *inputs;	 /* a raw one has no codec */
	struct strided *strided; /* NULL if all the tensors are contiguous */
	size_t first_task, task_count;
	size_t run;
	enum put put;
	bool in_place; /* the values are built in `out` itself */
	bool alike;    /* alike.c can do the sum */
	bool undoes;   /* this pass subtracts what the one before it added */
	_Atomic unsigned faults;
};

/* The elements that a thread is working on. Each operand has them side by side. */
struct run {
	struct pass *pass;
	int64_t first; /* among the inputs' elements, or among `elements` */
	size_t count;
	char *out;
	enum put put;
	const char *const *elements; /* of each input, if they are strided */
	uint64_t *cursors;
};

static inline const char *raw_elements(const struct run *run, size_t index)
{
	const struct payload *input = &run->pass->inputs[index];

	return (run->elements ? run->elements[index] : input->data) +
	       run->first * element_size(input->dtype);
}

/* Of a raw input, or of an exact codec's, which are decoded into `tile`. */
const void *run_elements(const struct run *run, size_t index, void *tile);

/* Do the pass's work on a run. */
void run_sum(const struct run *run);
void run_sum_integers(const struct run *run);
void run_undo_integers(const struct run *run);

/* Set the pass's `strided`, which the caller frees, and its `task_count`. */
int strided_plan(struct pass *pass);
void strided_task(struct pass *pass, size_t task);

/* The most inputs of alike.c. More streams than this defeat the hardware's prefetchers. */
#define ALIKE_INPUTS 16

struct alike_sum {
	enum shmbuf_dtype dtype;
	char *out; /* may be an input */
	const char *const *inputs;
	size_t input_count;

	/* Of floats: out = sum / divisor * scale, plus what `out` held if `adds_out` is set. */
	bool rescales, adds_out;
	double divisor, scale;
	double inverse; /* of a divisor that is a power of two, and else 0 */
};

struct alike_kernels {
	/* Returns how many it did: it stops short of integers of which a partial sum overflows. */
	size_t (*sum)(const struct alike_sum *sum, size_t count, enum put put);
};

ISA_DECLARE(const struct alike_kernels, alike_kernels);

#endif
