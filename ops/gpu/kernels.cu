/* The CUDA kernels that run a struct kernel: a map or a reduction of any formula. */
#include "ops/gpu/operands.cuh"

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

/* Each iteration rotates the quads, since a register cannot be indexed. */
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
#include "ops/kernel/each_type.h"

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

DEVICE quad_place place_of(const kernel &kernel, const walk &walk, const position &at, int operand)
{
	return { (shmbuf_dtype)kernel.dtypes[operand], kernel.data[operand] + at.offsets[operand],
		 walk.axes[0].strides[operand], at.count };
}

/*
 * The formula's values at N quads. All loads of the first two inputs are issued before any is used.
 */
template <typename T, int N>
DEVICE void compute(const kernel &kernel, const walk &walk, const position *at, quad<T> *values)
{
	constexpr int EARLY = 2;
	quad<T> early[N][EARLY] = {};

	EACH(i, EARLY)
		if (i < kernel.inputs && kernel.data[i])
			EACH(n, N)
				early[n][i] = fetch<T>(place_of(kernel, walk, at[n], i));
	EACH(n, N) {
		quad<T> in[KERNEL_INPUTS] = {};

		EACH(i, KERNEL_INPUTS) {
			if (i >= kernel.inputs)
				break;
			if (kernel.data[i]) {
				quad_place from = place_of(kernel, walk, at[n], i);

				in[i] = i < EARLY ? early[n][i % EARLY] : fetch<T>(from);
				widen(from, in[i]);
			} else {
				EACH(j, QUAD)
					memcpy(&in[i].at[j], &kernel.constants[i], sizeof(T));
			}
		}
		values[n] = kernel.args.formula == F_COPY
				    ? in[0]
				    : evaluate(kernel.args.formula, in[0], in[1], in[2], in[3]);
	}
}

template <typename T> DEVICE unsigned dense_size(shmbuf_dtype dtype)
{
	return is_float<T> ? size_among<FLOATS>(dtype) : integer_size(dtype);
}

/* Call `use` with the formula's values at every `stride`-th quad of a row that is_dense(). */
template <typename T, typename Use>
DEVICE void compute_dense(const kernel &kernel, const position &row, uint64_t quads, uint64_t first,
			  uint32_t stride, Use use)
{
	for (; first < quads; first += DENSE_QUADS * stride) {
		quad<float> early[DENSE_QUADS][DENSE_INPUTS] = {};

		EACH(i, DENSE_INPUTS)
			if (i < kernel.inputs && kernel.data[i])
				EACH(n, DENSE_QUADS)
					early[n][i] = fetch_whole(
						dense_size<T>((shmbuf_dtype)kernel.dtypes[i]),
						kernel.data[i] + row.offsets[i],
						first + n * stride < quads ? first + n * stride
									   : first);
		EACH(n, DENSE_QUADS) {
			quad<T> in[KERNEL_INPUTS];

			if (first + n * stride >= quads)
				break;
			EACH(i, KERNEL_INPUTS) {
				if (i < DENSE_INPUTS && kernel.data[i])
					in[i] = widen_whole<T>((shmbuf_dtype)kernel.dtypes[i],
							       early[n][i % DENSE_INPUTS]);
				else
					EACH(j, QUAD)
						memcpy(&in[i].at[j], &kernel.constants[i],
						       sizeof(T));
			}
			use((int64_t)(first + n * stride) * QUAD,
			    kernel.args.formula == F_COPY
				    ? in[0]
				    : evaluate(kernel.args.formula, in[0], in[1], in[2], in[3]));
		}
	}
}

template <typename T> DEVICE void run_dense_map(const kernel &kernel)
{
	const int64_t out_stride = kernel.kept.axes[0].strides[KERNEL_OUT];

	compute_dense<T>(kernel, {}, quads_in_row(&kernel.kept), grid_thread(), grid_threads(),
			 [&](int64_t element, const quad<T> &values) {
				 put({ (shmbuf_dtype)kernel.dtypes[KERNEL_OUT],
				       kernel.data[KERNEL_OUT] + element * out_stride, out_stride,
				       QUAD },
				     values);
			 });
}

/* Past the end, a thread does its first quad again, and drops the result. */
template <typename T, int N>
DEVICE void run_map(const kernel &kernel, uint64_t block, uint64_t blocks)
{
	const uint64_t quads = quads_in(&kernel.kept);

	for (uint64_t first = block * N * KERNEL_THREADS + threadIdx.x; first < quads;
	     first += blocks * N * KERNEL_THREADS) {
		position at[N];
		quad<T> values[N];

		EACH(n, N)
			at[n] = locate({}, kernel.kept,
				       first + n * KERNEL_THREADS < quads
					       ? first + n * KERNEL_THREADS
					       : first,
				       QUAD);
		compute<T, N>(kernel, kernel.kept, at, values);
		EACH(n, N)
			if (first + n * KERNEL_THREADS < quads)
				put(place_of(kernel, kernel.kept, at[n], KERNEL_OUT), values[n]);
	}
}

/* Commutative: of equal extremes, the one with the lower index stays. */
template <typename T> DEVICE void join(int reduce, partial &so_far, partial next)
{
	if (reduce_is_index(reduce) && next.index < so_far.index) {
		partial later = so_far;

		so_far = next;
		next = later;
	}
	if (reduce_join(reduce, wide_dtype<T>, &so_far.acc, next.acc))
		so_far.index = next.index;
}

template <typename T>
DEVICE partial reduce_quad(int reduce, const quad<T> &values, const position &at)
{
	T result = values.at[0];
	int index = 0;

	EACH(i, QUAD) {
		if (!i || i >= at.count)
			continue;
		if (reduce <= REDUCE_PRODUCT) {
			result = combine(reduce, result, values.at[i]);
		} else if (beats(values.at[i], result, reduce_is_max(reduce))) {
			result = values.at[i];
			index = i;
		}
	}
	return { scalar_of(result), at.first + index };
}

template <typename T, int N>
DEVICE void accumulate(const kernel &kernel, const position &output, uint64_t first,
		       uint64_t stride, partial &so_far)
{
	const uint64_t quads = quads_in(&kernel.reduced);

	for (; first < quads; first += N * stride) {
		position at[N];
		quad<T> values[N];

		EACH(n, N)
			at[n] = locate(output, kernel.reduced,
				       first + n * stride < quads ? first + n * stride : first,
				       QUAD);
		compute<T, N>(kernel, kernel.reduced, at, values);
		EACH(n, N)
			if (first + n * stride < quads)
				join<T>(kernel.args.reduce, so_far,
					reduce_quad(kernel.args.reduce, values[n], at[n]));
	}
}

template <typename T>
DEVICE void accumulate_dense(const kernel &kernel, const position &output, uint64_t first,
			     uint64_t stride, partial &so_far)
{
	const int reduce = kernel.args.reduce;

	compute_dense<T>(kernel, output, quads_in_row(&kernel.reduced), first, stride,
			 [&](int64_t element, const quad<T> &values) {
				 join<T>(reduce, so_far,
					 reduce_quad(reduce, values, { {}, element, QUAD }));
			 });
}

/* A test's values are 0 and 1 of the work type, so here its count may be a float. */
DEVICE_CALL void finish(const kernel &kernel, char *out, shmbuf_dtype held, partial result)
{
	const kernel_args &args = kernel.args;
	shmbuf_dtype dtype = (shmbuf_dtype)kernel.dtypes[KERNEL_OUT];

	if (args.sets_flag) {
		out[walk_offset(&kernel.reduced, KERNEL_OUT, result.index)] = 1;
		return;
	}
	if (reduce_is_index(args.reduce)) {
		result.acc.integer = result.index;
		held = SHMBUF_INT64;
	} else if (args.divides || args.roots) {
		result.acc.real =
			reduce_finish(&args, held == SHMBUF_FLOAT64 ? result.acc.real
								    : (double)result.acc.integer);
		held = SHMBUF_FLOAT64;
	} else if (is_integer(dtype) && held == SHMBUF_FLOAT64) {
		result.acc.integer = (int64_t)result.acc.real;
	}
	store(dtype, out, held, result.acc);
}

template <typename T, int N, bool DENSE = false>
DEVICE void run_reduce(const kernel &kernel, const partition &partition, uint64_t block,
		       uint64_t blocks, partial *shared)
{
	const int reduce = kernel.args.reduce;
	const uint32_t lanes = partition.lanes, width = KERNEL_THREADS / lanes,
		       parts = partition.joins ? 1 : partition.parts;
	const uint32_t lane = partition.by_columns ? threadIdx.x / width : threadIdx.x % lanes;
	const uint32_t column = partition.by_columns ? threadIdx.x % width : threadIdx.x / lanes;
	const uint64_t outputs = kernel.kept.count;

	for (; block < (outputs + width - 1) / width * parts; block += blocks) {
		uint64_t group = block, part = take_digit(group, parts),
			 output = group * width + column;
		partial so_far = { reduce_identity(reduce, wide_dtype<T>), INT64_MAX };
		position at = locate({}, kernel.kept, output < outputs ? output : 0, 1);

		if (output < outputs && partition.joins) {
			for (uint32_t i = lane; i < partition.parts; i += lanes)
				join<T>(reduce, so_far,
					partition.partials[output * partition.parts + i]);
		} else if (output < outputs) {
			if constexpr (DENSE)
				accumulate_dense<T>(kernel, at, part * lanes + lane, parts * lanes,
						    so_far);
			else
				accumulate<T, N>(kernel, at, part * lanes + lane, parts * lanes,
						 so_far);
		}
		for (uint32_t half = lanes / 2; half; half /= 2) {
			if (lane >= half && lane < 2 * half)
				shared[threadIdx.x] = so_far;
			__syncthreads();
			if (lane < half)
				join<T>(reduce, so_far,
					shared[threadIdx.x +
					       half * (partition.by_columns ? width : 1)]);
		}
		if (!lane && output < outputs && parts > 1)
			partition.partials[output * parts + part] = so_far;
		else if (!lane && output < outputs)
			finish(kernel, kernel.data[KERNEL_OUT] + at.offsets[KERNEL_OUT],
			       wide_dtype<T>, so_far);
		if (lanes > 1)
			__syncthreads();
	}
}

template <typename T>
DEVICE void run(const kernel &kernel, const partition &partition, uint64_t block, uint64_t blocks,
		partial *shared)
{
	if (kernel.args.reduce)
		run_reduce<T, 1>(kernel, partition, block, blocks, shared);
	else
		run_map<T, 1>(kernel, block, blocks);
}

/*
 * float32 has kernels of its own, as the registers that other types need would lower its occupancy.
 */
DEFINE_KERNEL(map_floats)
{
	run_map<float, FLOAT_QUADS>(args.kernel, blockIdx.x, gridDim.x);
}

DEFINE_KERNEL(reduce_floats)
{
	__shared__ partial shared[KERNEL_THREADS];

	run_reduce<float, FLOAT_QUADS>(args.kernel, args.partition, blockIdx.x, gridDim.x, shared);
}

/* These four have few registers and instructions for each load, as the memory's full speed needs.
 */
DEFINE_KERNEL(dense_map)
{
	run_dense_map<float>(args.kernel);
}

DEFINE_KERNEL(dense_reduce)
{
	__shared__ partial shared[KERNEL_THREADS];

	run_reduce<float, DENSE_QUADS, true>(args.kernel, args.partition, blockIdx.x, gridDim.x,
					     shared);
}

DEFINE_KERNEL(dense_map_integers)
{
	run_dense_map<int64_t>(args.kernel);
}

DEFINE_KERNEL(dense_reduce_integers)
{
	__shared__ partial shared[KERNEL_THREADS];

	run_reduce<int64_t, DENSE_QUADS, true>(args.kernel, args.partition, blockIdx.x, gridDim.x,
					       shared);
}

DEFINE_KERNEL(map_or_reduce)
{
	__shared__ partial shared[KERNEL_THREADS];
	const bool in_batch = args.kernels;
	const kernel *next = in_batch ? args.kernels + args.starts[blockIdx.x] : &args.kernel;
	const kernel *end = in_batch ? args.kernels + args.starts[blockIdx.x + 1] : next + 1;
	const uint64_t block = in_batch ? 0 : blockIdx.x, blocks = in_batch ? 1 : gridDim.x;

	for (; next < end; next++) {
		partition partition =
			in_batch && next->args.reduce ? partition_reduction(next) : args.partition;

		if (next->args.work == SHMBUF_FLOAT32)
			run<float>(*next, partition, block, blocks, shared);
		else if (next->args.work == SHMBUF_FLOAT64)
			run<double>(*next, partition, block, blocks, shared);
		else if (next->args.work == SHMBUF_INT64)
			run<int64_t>(*next, partition, block, blocks, shared);
		else
			run<uint64_t>(*next, partition, block, blocks, shared);
		if (next + 1 < end)
			__syncthreads();
	}
}
