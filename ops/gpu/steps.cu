#include "ops/gpu/elements.cuh"

template <typename T> DEVICE T take_first(quad<T> &values, T last)
{
	T first = values.at[0];

	values = { { values.at[1], values.at[2], values.at[3], last } };
	return first;
}

/* Long formulas stay in a loop, which saves registers and code. */
template <typename T, int formula>
constexpr int
	copies = sizeof(T) > 4 || (formula >= F_FLOOR_DIVIDE && formula <= F_POWER) ||
				 (formula >= F_EXPM1 && formula <= F_COS) || formula == F_ABS_POWER
			 ? 1
			 : QUAD;

#ifdef __CUDACC__
#define UNROLLED_BY_FACTOR _Pragma("unroll factor")
#else
#define UNROLLED_BY_FACTOR
#endif

/* The quads turn, since a register cannot be indexed. */
/* clang-format off */
#define FORMULA_CASE(name, inputs, expression)                                                     \
	case F_##name: {                                                                           \
		[[maybe_unused]] constexpr int factor = copies<T, F_##name>;                       \
                                                                                                   \
		UNROLLED_BY_FACTOR for (int i = 0; i < QUAD; i++) {                                \
			[[maybe_unused]] T a = first.at[0], b = take_first(second, a),             \
					   c = take_first(third, a), d = take_first(fourth, a);    \
                                                                                                   \
			take_first(first, (T)(expression));                                        \
		}                                                                                  \
		break;                                                                             \
	}
/* clang-format on */

#define TYPED_CODE "ops/gpu/evaluate.cuh"
#include "ops/each_type.h"

struct position {
	int64_t offsets[WALK_OPERANDS];
	int64_t first; /* the element's number in the walk */
	int count;     /* of the quad that starts there */
};

/* Move on by the `index`-th piece of a walk, whose rows are cut into pieces of `unit` elements. */
DEVICE position locate(position at, const walk &walk, uint64_t index, int unit)
{
	uint64_t size = walk.axes[0].size, x = index * unit;

	at.first = x;
	if (walk.rank > 1) {
		x = take_digit(index, (size + unit - 1) / unit) * unit;
		at.first = index * size + x;
	}
	at.count = size - x < QUAD ? (int)(size - x) : QUAD;
	EACH(i, WALK_OPERANDS)
		at.offsets[i] += (int64_t)x * walk.axes[0].strides[i];
	ROLLED for (int axis = 1; axis < walk.rank; axis++)
	{
		int64_t y = axis + 1 < walk.rank ? take_digit(index, walk.axes[axis].size) : index;

		EACH(i, WALK_OPERANDS)
			at.offsets[i] += y * walk.axes[axis].strides[i];
	}
	return at;
}

DEVICE quad_place place_of(const step &step, const walk &walk, const position &at, int operand)
{
	return { (shmbuf_dtype)step.dtypes[operand], step.data[operand] + at.offsets[operand],
		 walk.axes[0].strides[operand], at.count };
}

/* The formula's values at N quads. The usual inputs of all are asked for before any is used. */
template <typename T, int N>
DEVICE void compute(const step &step, const walk &walk, const position *at, quad<T> *values)
{
	constexpr int EARLY = 2;
	quad<T> early[N][EARLY] = {};

	EACH(i, EARLY)
		if (i < step.inputs && step.data[i])
			EACH(n, N)
				early[n][i] = fetch<T>(place_of(step, walk, at[n], i));
	EACH(n, N) {
		quad<T> in[STEP_INPUTS] = {};

		EACH(i, STEP_INPUTS) {
			if (i >= step.inputs)
				break;
			if (step.data[i]) {
				quad_place from = place_of(step, walk, at[n], i);

				in[i] = i < EARLY ? early[n][i % EARLY] : fetch<T>(from);
				widen(from, in[i]);
			} else {
				EACH(j, QUAD)
					memcpy(&in[i].at[j], &step.constants[i], sizeof(T));
			}
		}
		values[n] = step.recipe.formula == F_COPY
				    ? in[0]
				    : evaluate(step.recipe.formula, in[0], in[1], in[2], in[3]);
	}
}

/* Call `use` with the formula's values at every `stride`-th quad of a row that is_dense(). */
template <typename Use>
DEVICE void compute_dense(const step &step, const position &row, uint64_t quads, uint64_t first,
			  uint32_t stride, Use use)
{
	for (; first < quads; first += DENSE_QUADS * stride) {
		quad<float> early[DENSE_QUADS][DENSE_INPUTS] = {};

		EACH(i, DENSE_INPUTS)
			if (i < step.inputs && step.data[i])
				EACH(n, DENSE_QUADS)
					early[n][i] = fetch_whole((shmbuf_dtype)step.dtypes[i],
								  step.data[i] + row.offsets[i],
								  first + n * stride < quads
									  ? first + n * stride
									  : first);
		EACH(n, DENSE_QUADS) {
			quad<float> in[STEP_INPUTS];

			if (first + n * stride >= quads)
				break;
			EACH(i, STEP_INPUTS) {
				in[i] = early[n][i % DENSE_INPUTS];
				if (i >= DENSE_INPUTS || !step.data[i])
					EACH(j, QUAD)
						in[i].at[j] = step.constants[i].single;
				else if (step.dtypes[i] != SHMBUF_FLOAT32)
					widen_halves((shmbuf_dtype)step.dtypes[i], in[i]);
			}
			use((int64_t)(first + n * stride) * QUAD,
			    step.recipe.formula == F_COPY
				    ? in[0]
				    : evaluate(step.recipe.formula, in[0], in[1], in[2], in[3]));
		}
	}
}

DEVICE void run_dense_map(const step &step)
{
	const int64_t out_step = step.kept.axes[0].strides[STEP_OUT];

	compute_dense(step, {}, quads_in_row(&step.kept), grid_thread(), grid_threads(),
		      [&](int64_t element, const quad<float> &values) {
			      put({ (shmbuf_dtype)step.dtypes[STEP_OUT],
				    step.data[STEP_OUT] + element * out_step, out_step, QUAD },
				  values);
		      });
}

/* Past the end, a thread does its first quad again, and drops the result. */
template <typename T, int N> DEVICE void run_map(const step &step, uint64_t block, uint64_t blocks)
{
	const uint64_t quads = quads_in(&step.kept);

	for (uint64_t first = block * N * STEP_THREADS + threadIdx.x; first < quads;
	     first += blocks * N * STEP_THREADS) {
		position at[N];
		quad<T> values[N];

		EACH(n, N)
			at[n] = locate({}, step.kept,
				       first + n * STEP_THREADS < quads ? first + n * STEP_THREADS
									: first,
				       QUAD);
		compute<T, N>(step, step.kept, at, values);
		EACH(n, N)
			if (first + n * STEP_THREADS < quads)
				put(place_of(step, step.kept, at[n], STEP_OUT), values[n]);
	}
}

/* In either order: of equal extremes, the one at the earlier place stays. */
template <typename T> DEVICE void join(int fold, gathered &so_far, gathered next)
{
	if (fold_is_index(fold) && next.place < so_far.place) {
		gathered later = so_far;

		so_far = next;
		next = later;
	}
	if (cell_join(fold, wide_dtype<T>, &so_far.cell, next.cell))
		so_far.place = next.place;
}

template <typename T> DEVICE gathered fold_quad(int fold, const quad<T> &values, const position &at)
{
	T result = values.at[0];
	int place = 0;

	EACH(i, QUAD) {
		if (!i || i >= at.count)
			continue;
		if (fold <= FOLD_PRODUCT) {
			result = combine(fold, result, values.at[i]);
		} else if (beats(values.at[i], result, fold_is_max(fold))) {
			result = values.at[i];
			place = i;
		}
	}
	return { cell_of(result), at.first + place };
}

template <typename T, int N>
DEVICE void gather(const step &step, const position &output, uint64_t first, uint64_t stride,
		   gathered &so_far)
{
	const uint64_t quads = quads_in(&step.reduced);

	for (; first < quads; first += N * stride) {
		position at[N];
		quad<T> values[N];

		EACH(n, N)
			at[n] = locate(output, step.reduced,
				       first + n * stride < quads ? first + n * stride : first,
				       QUAD);
		compute<T, N>(step, step.reduced, at, values);
		EACH(n, N)
			if (first + n * stride < quads)
				join<T>(step.recipe.fold, so_far,
					fold_quad(step.recipe.fold, values[n], at[n]));
	}
}

DEVICE void gather_dense(const step &step, const position &output, uint64_t first, uint64_t stride,
			 gathered &so_far)
{
	const int fold = step.recipe.fold;

	compute_dense(step, output, quads_in_row(&step.reduced), first, stride,
		      [&](int64_t element, const quad<float> &values) {
			      join<float>(fold, so_far,
					  fold_quad(fold, values, { {}, element, QUAD }));
		      });
}

/* A test's values are 0 and 1 of the work type, so here its count may be a float. */
DEVICE_CALL void finish(const step &step, char *out, shmbuf_dtype held, gathered result)
{
	const recipe &recipe = step.recipe;
	shmbuf_dtype dtype = (shmbuf_dtype)step.dtypes[STEP_OUT];

	if (recipe.marks) {
		out[walk_offset(&step.reduced, STEP_OUT, result.place)] = 1;
		return;
	}
	if (fold_is_index(recipe.fold)) {
		result.cell.integer = result.place;
		held = SHMBUF_INT64;
	} else if (recipe.divides || recipe.roots) {
		result.cell.real =
			fold_finish(&recipe, held == SHMBUF_FLOAT64 ? result.cell.real
								    : (double)result.cell.integer);
		held = SHMBUF_FLOAT64;
	} else if (is_integer(dtype) && held == SHMBUF_FLOAT64) {
		result.cell.integer = (int64_t)result.cell.real;
	}
	store(dtype, out, held, result.cell);
}

template <typename T, int N, bool DENSE = false>
DEVICE void run_fold(const step &step, const sharing &sharing, uint64_t block, uint64_t blocks,
		     gathered *shared)
{
	const int fold = step.recipe.fold;
	const uint32_t lanes = sharing.lanes, width = STEP_THREADS / lanes,
		       parts = sharing.joins ? 1 : sharing.parts;
	const uint32_t lane = sharing.by_columns ? threadIdx.x / width : threadIdx.x % lanes;
	const uint32_t column = sharing.by_columns ? threadIdx.x % width : threadIdx.x / lanes;
	const uint64_t outputs = step.kept.count;

	for (; block < (outputs + width - 1) / width * parts; block += blocks) {
		uint64_t group = block, part = take_digit(group, parts),
			 output = group * width + column;
		gathered so_far = { cell_identity(fold, wide_dtype<T>), INT64_MAX };
		position at = locate({}, step.kept, output < outputs ? output : 0, 1);

		if (output < outputs && sharing.joins)
			for (uint32_t i = lane; i < sharing.parts; i += lanes)
				join<T>(fold, so_far, sharing.partials[output * sharing.parts + i]);
		else if (output < outputs && DENSE)
			gather_dense(step, at, part * lanes + lane, parts * lanes, so_far);
		else if (output < outputs)
			gather<T, N>(step, at, part * lanes + lane, parts * lanes, so_far);
		for (uint32_t half = lanes / 2; half; half /= 2) {
			if (lane >= half && lane < 2 * half)
				shared[threadIdx.x] = so_far;
			__syncthreads();
			if (lane < half)
				join<T>(fold, so_far,
					shared[threadIdx.x +
					       half * (sharing.by_columns ? width : 1)]);
		}
		if (!lane && output < outputs && parts > 1)
			sharing.partials[output * parts + part] = so_far;
		else if (!lane && output < outputs)
			finish(step, step.data[STEP_OUT] + at.offsets[STEP_OUT], wide_dtype<T>,
			       so_far);
		if (lanes > 1)
			__syncthreads();
	}
}

template <typename T>
DEVICE void run(const step &step, const sharing &sharing, uint64_t block, uint64_t blocks,
		gathered *shared)
{
	if (step.recipe.fold)
		run_fold<T, 1>(step, sharing, block, blocks, shared);
	else
		run_map<T, 1>(step, block, blocks);
}

/* These two are apart from the rest, whose registers would lower their occupancy. */
DEFINE_KERNEL(map_floats)
{
	run_map<float, FLOAT_QUADS>(args.step, blockIdx.x, gridDim.x);
}

DEFINE_KERNEL(fold_floats)
{
	__shared__ gathered shared[STEP_THREADS];

	run_fold<float, FLOAT_QUADS>(args.step, args.sharing, blockIdx.x, gridDim.x, shared);
}

/* These two have few registers and instructions for each load, as the memory's full speed needs. */
DEFINE_KERNEL(dense_map)
{
	run_dense_map(args.step);
}

DEFINE_KERNEL(dense_fold)
{
	__shared__ gathered shared[STEP_THREADS];

	run_fold<float, DENSE_QUADS, true>(args.step, args.sharing, blockIdx.x, gridDim.x, shared);
}

DEFINE_KERNEL(any_steps)
{
	__shared__ gathered shared[STEP_THREADS];
	const bool in_batch = args.steps;
	const step *next = in_batch ? args.steps + args.starts[blockIdx.x] : &args.step;
	const step *end = in_batch ? args.steps + args.starts[blockIdx.x + 1] : next + 1;
	const uint64_t block = in_batch ? 0 : blockIdx.x, blocks = in_batch ? 1 : gridDim.x;

	for (; next < end; next++) {
		sharing sharing = in_batch && next->recipe.fold ? share_fold(next) : args.sharing;

		if (next->recipe.work == SHMBUF_FLOAT32)
			run<float>(*next, sharing, block, blocks, shared);
		else if (next->recipe.work == SHMBUF_FLOAT64)
			run<double>(*next, sharing, block, blocks, shared);
		else if (next->recipe.work == SHMBUF_INT64)
			run<int64_t>(*next, sharing, block, blocks, shared);
		else
			run<uint64_t>(*next, sharing, block, blocks, shared);
		if (next + 1 < end)
			__syncthreads();
	}
}
