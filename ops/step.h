/*
 * Every operation comes down to a few steps, and a step is all that a CPU or a GPU can run. It maps
 * a formula over its inputs, and may fold the values along some axes. It goes by value.
 */
#ifndef OPS_STEP_H
#define OPS_STEP_H

#include "ops/formulas.h"
#include "shmbuf/tensor/walk.h"

#define STEP_INPUTS (WALK_OPERANDS - 1)
#define STEP_OUT STEP_INPUTS /* the output's place among the operands */

enum fold {
	FOLD_NONE,
	FOLD_SUM,
	FOLD_PRODUCT,
	FOLD_MIN,
	FOLD_MAX,
	FOLD_ARGMIN,
	FOLD_ARGMAX,
	FOLD_END
};

/* A fold gathers in 64 bits. A constant has the work type, and lies at the start. */
union cell {
	double real;
	int64_t integer;
	uint64_t natural;
	float single;
};

/* What a step computes. */
struct recipe {
	uint8_t formula;
	uint8_t work; /* the dtype that the inputs are converted to: one of each_type.h */
	uint8_t fold;
	bool divides, roots; /* a fold's result is divided by `divisor`, and then its square root */
	bool marks;	     /* an index is not stored: the output is set to 1 at that place */
	bool along_rows;     /* a softmax of one input, whose rows are contiguous; the CPU only */
	double divisor;
};

struct step {
	struct recipe recipe;
	uint8_t inputs;
	bool is_flat; /* little work, on runs of elements of the work type */
	uint8_t dtypes[WALK_OPERANDS];
	char *data[WALK_OPERANDS]; /* NULL for a constant */
	union cell constants[STEP_INPUTS];
	struct walk kept;
	struct walk reduced; /* set only for a fold, or along rows */
};

SCALAR bool fold_is_index(int fold)
{
	return fold >= FOLD_ARGMIN;
}

SCALAR bool fold_is_max(int fold)
{
	return fold == FOLD_MAX || fold == FOLD_ARGMAX;
}

/* The dtype of the cells of a fold. */
SCALAR enum shmbuf_dtype cell_dtype(const struct recipe *recipe)
{
	if (formula_is_test(recipe->formula))
		return SHMBUF_INT64;
	if (recipe->work == SHMBUF_UINT64)
		return SHMBUF_UINT64;
	return recipe->work >= SHMBUF_FLOAT32 ? SHMBUF_FLOAT64 : SHMBUF_INT64;
}

SCALAR union cell cell_identity(int fold, enum shmbuf_dtype dtype)
{
	union cell cell;

	if (dtype == SHMBUF_FLOAT64)
		cell.real = fold <= FOLD_PRODUCT ? fold == FOLD_PRODUCT
			    : fold_is_max(fold)	 ? -INFINITY
						 : INFINITY;
	else if (fold <= FOLD_PRODUCT)
		cell.integer = fold == FOLD_PRODUCT;
	else if (dtype == SHMBUF_UINT64)
		cell.natural = fold_is_max(fold) ? 0 : UINT64_MAX;
	else
		cell.integer = fold_is_max(fold) ? INT64_MIN : INT64_MAX;
	return cell;
}

/* Join `next`, which comes later, into `cell`. For an extreme, returns whether it took its place.
 */
SCALAR bool cell_join(int fold, enum shmbuf_dtype dtype, union cell *cell, union cell next)
{
	bool is_max = fold_is_max(fold), wins;

	if (fold <= FOLD_PRODUCT) {
		if (dtype == SHMBUF_FLOAT64)
			cell->real =
				fold == FOLD_SUM ? cell->real + next.real : cell->real * next.real;
		else
			cell->natural = fold == FOLD_SUM ? cell->natural + next.natural
							 : cell->natural * next.natural;
		return false;
	}
	if (dtype == SHMBUF_FLOAT64)
		wins = cell->real == cell->real &&
		       !(is_max ? next.real <= cell->real : next.real >= cell->real);
	else if (dtype == SHMBUF_UINT64)
		wins = is_max ? next.natural > cell->natural : next.natural < cell->natural;
	else
		wins = is_max ? next.integer > cell->integer : next.integer < cell->integer;
	if (wins)
		*cell = next;
	return wins;
}

SCALAR double fold_finish(const struct recipe *recipe, double total)
{
	double share = recipe->divides ? total / recipe->divisor : total;

	return recipe->roots ? sqrt(share) : share;
}

/* The widest step that any input takes on the first axis of one of the step's walks. */
SCALAR int64_t step_spread(const struct step *step, const struct walk *walk)
{
	int64_t widest = 0;

	for (int i = 0; i < step->inputs; i++) {
		int64_t bytes = walk->axes[0].strides[i] < 0 ? -walk->axes[0].strides[i]
							     : walk->axes[0].strides[i];

		widest = bytes > widest ? bytes : widest;
	}
	return walk->axes[0].size > 1 ? widest : INT64_MAX;
}

/* Where the `index`-th element of a walk lies in one operand, in bytes. */
SCALAR int64_t walk_offset(const struct walk *walk, int operand, int64_t index)
{
	int64_t offset = 0;

	for (int axis = 0; axis < walk->rank; axis++) {
		offset += index % walk->axes[axis].size * walk->axes[axis].strides[operand];
		index /= walk->axes[axis].size;
	}
	return offset;
}

#endif
