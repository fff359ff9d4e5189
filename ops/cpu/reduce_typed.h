/* The part of reduce_loops.c that is compiled for each type. `reduce` is always a constant. */

typedef T TYPED(unaligned) __attribute__((aligned(1), may_alias));

SCALAR bool TYPED(is_extreme)(int reduce)
{
	return reduce == REDUCE_MIN || reduce == REDUCE_MAX;
}

SCALAR T TYPED(no_extreme)(int reduce)
{
	return reduce_is_max(reduce) ? LOWEST : HIGHEST;
}

SCALAR T TYPED(extreme)(int reduce, T so_far, T x)
{
	return reduce_is_max(reduce) ? TYPED(maximum)(x, so_far) : TYPED(minimum)(x, so_far);
}

SCALAR void TYPED(extreme_to_acc)(int reduce, union scalar *acc, T x)
{
	__typeof__(acc->ACC) wide = x, so_far = acc->ACC;

	acc->ACC = ((int)TYPED(is_nan)(x) | (reduce_is_max(reduce) ? wide > so_far : wide < so_far))
			   ? wide
			   : so_far;
}

SCALAR bool TYPED(beats_acc)(int reduce, T x, const union scalar *acc)
{
	__typeof__(acc->ACC) wide = x, so_far = acc->ACC;

	return (int)!TYPED(is_nan)((T)so_far) &
	       !(reduce_is_max(reduce) ? wide <= so_far : wide >= so_far);
}

SCALAR void TYPED(index_in_columns)(int reduce, const struct reduce_block *block)
{
	const struct reduce_block at = *block;

	EACH_STRIP(left, taken, at.width) {
		T lanes[STRIP], rows[STRIP];

		EACH_LANE(lane) {
			lanes[lane] = TYPED(no_extreme)(reduce);
			rows[lane] = 0;
		}
		for (int32_t row = 0; row < at.height; row++) {
			const TYPED(unaligned) *x = (const void *)(at.x + row * at.x_row_stride);

			EACH_LANE(lane) {
				T value = x[left + lane];
				bool wins = TYPED(beats)(value, lanes[lane], reduce_is_max(reduce));

				lanes[lane] = wins ? value : lanes[lane];
				rows[lane] = wins ? (T)row : rows[lane];
			}
		}
		(void)taken;
		EACH_LANE(lane) {
			union scalar *acc = &at.accs[left + lane];
			int64_t index = at.indices[left + lane],
				wins = -(int64_t)TYPED(beats_acc)(reduce, lanes[lane], acc);
			union scalar extreme = { .ACC = lanes[lane] };

			acc->integer = (extreme.integer & wins) | (acc->integer & ~wins);
			at.indices[left + lane] =
				((at.first_index + (int32_t)rows[lane]) & wins) | (index & ~wins);
		}
	}
}

#ifdef MATH
#include "ops/cpu/reduce_float.h"
#else

/* Reductions of integers. Their order does not matter, so the compiler vectorises plain loops. */

SCALAR T TYPED(extreme_of)(int reduce, const TYPED(unaligned) * x, int64_t count)
{
	T so_far = TYPED(no_extreme)(reduce);
	int64_t share =
		count * (int64_t)sizeof(T) >= SHORTEST_SPLIT_ROW ? count / CHAINS & -STRIP : 0;

	for (int64_t i = 0; i < share; i++) {
		T group = x[i];

		UNROLLED for (int k = 1; k < CHAINS; k++) group =
			TYPED(extreme)(reduce, group, x[i + k * share]);
		so_far = TYPED(extreme)(reduce, so_far, group);
	}
#pragma GCC unroll 2
	for (int64_t i = CHAINS * share; i < count; i++)
		so_far = TYPED(extreme)(reduce, so_far, x[i]);
	return so_far;
}

SCALAR uint64_t TYPED(combine)(int reduce, uint64_t so_far, uint64_t x)
{
	return reduce == REDUCE_PRODUCT ? so_far * x : so_far + x;
}

SCALAR T TYPED(term)(int reduce, T x)
{
	return reduce == REDUCE_NONZEROS ? x != 0 : x;
}

SCALAR uint64_t TYPED(total_of)(int reduce, const TYPED(unaligned) * x, int64_t count)
{
	uint64_t total = reduce == REDUCE_PRODUCT;

#if T_BITS == 8
	/*
	 * The compiler emits psadbw for a sum of absolute differences, so hide that one side is 0.
	 */
	if (reduce != REDUCE_PRODUCT) {
		uint8_t zero = 0;
		int sum = 0;

		__asm__("" : "+r"(zero));
		for (int64_t i = 0; i < count; i++)
			sum += abs((uint8_t)(TYPED(term)(reduce, x[i]) ^ LOWEST) - zero);
		return sum + LOWEST * count;
	}
#elif T_BITS == 16
	if (reduce != REDUCE_PRODUCT) {
		int32_t sum = 0; /* a row has at most 2^15 elements */

		for (int64_t i = 0; i < count; i++)
			sum += TYPED(term)(reduce, x[i]);
		return sum;
	}
#endif
	for (int64_t i = 0; i < count; i++)
		total = TYPED(combine)(reduce, total, TYPED(term)(reduce, x[i]));
	return total;
}

SCALAR void TYPED(reduce_rows)(int reduce, const struct reduce_block *block)
{
	for (int64_t row = 0; row < block->height; row++) {
		const void *x = block->x + row * block->x_row_stride;
		union scalar *acc = &block->accs[block->one_acc ? 0 : row];

		if (T_BITS == 8 && TYPED(is_extreme)(reduce) && block->of_bools &&
		    block->width > 8 * STRIP &&
		    (TYPED(extreme_of)(reduce, x, 2 * STRIP) != 0) == reduce_is_max(reduce))
			acc->integer = reduce_is_max(reduce);
		else if (TYPED(is_extreme)(reduce))
			TYPED(extreme_to_acc)(reduce, acc,
					      TYPED(extreme_of)(reduce, x, block->width));
		else
			acc->natural = TYPED(combine)(reduce, acc->natural,
						      TYPED(total_of)(reduce, x, block->width));
	}
}

SCALAR void TYPED(total_of_columns)(int reduce, const struct reduce_block *block)
{
	const struct reduce_block at = *block;
	bool is_narrow = reduce == REDUCE_NONZEROS || (reduce == REDUCE_SUM && T_BITS <= 16);

	EACH_STRIP(left, taken, at.width) {
		uint64_t wide[STRIP], identity = reduce == REDUCE_PRODUCT;
		int32_t narrow[STRIP];

		EACH_LANE(lane) {
			wide[lane] = identity;
			narrow[lane] = 0;
		}
		for (int64_t row = 0; row < at.height; row++) {
			const TYPED(unaligned) *x = (const void *)(at.x + row * at.x_row_stride);

			EACH_LANE(lane) {
				if (is_narrow)
					narrow[lane] +=
						(int32_t)TYPED(term)(reduce, x[left + lane]);
				else
					wide[lane] =
						TYPED(combine)(reduce, wide[lane], x[left + lane]);
			}
		}
		EACH_LANE(lane) {
			uint64_t *acc = &at.accs[left + lane].natural;
			uint64_t total = is_narrow ? (uint64_t)narrow[lane] : wide[lane];

			*acc = TYPED(combine)(reduce, *acc, lane < (int)taken ? identity : total);
		}
	}
}

SCALAR void TYPED(extreme_of_columns)(int reduce, const struct reduce_block *block)
{
	const struct reduce_block at = *block;

	EACH_STRIP(left, taken, at.width) {
		T lanes[STRIP];

		EACH_LANE(lane)
			lanes[lane] = TYPED(no_extreme)(reduce);
		for (int64_t row = 0; row < at.height; row++) {
			const TYPED(unaligned) *x = (const void *)(at.x + row * at.x_row_stride);

			EACH_LANE(lane)
				lanes[lane] = TYPED(extreme)(reduce, lanes[lane], x[left + lane]);
		}
		(void)taken;
		EACH_LANE(lane)
			TYPED(extreme_to_acc)(reduce, &at.accs[left + lane], lanes[lane]);
	}
}

SCALAR void TYPED(extreme_of_windows)(int reduce, const struct window_block *block)
{
	const struct window_block at = *block;
	T ceiling = at.of_bools ? 1 : HIGHEST;

	for (int64_t row = 0; row < at.height; row++) {
		TYPED(unaligned) *out = (void *)(at.out + row * at.out_row_stride);

		EACH_STRIP(left, taken, at.width) {
			const char *first = at.x + row * at.x_row_stride + left * sizeof(T);
			T lanes[STRIP];

			EACH_LANE(lane)
				lanes[lane] = TYPED(no_extreme)(reduce);
			for (int i = 0; i < at.offset_count; i++) {
				const TYPED(unaligned) *x = (const void *)(first + at.offsets[i]);

				__asm__(""); /* or GCC joins two passes into one scalar loop */
				EACH_LANE(lane)
					lanes[lane] = TYPED(extreme)(reduce, lanes[lane], x[lane]);
			}
			(void)taken;
			EACH_LANE(lane)
				out[left + lane] = TYPED(minimum)(lanes[lane], ceiling);
		}
	}
}

static void TYPED(windows)(int reduce, const struct window_block *block)
{
	if (reduce == REDUCE_MAX)
		TYPED(extreme_of_windows)(REDUCE_MAX, block);
	else
		TYPED(extreme_of_windows)(REDUCE_MIN, block);
}

/* The first index of `wanted`, or 0 if another process has changed that element meanwhile. */
static int64_t TYPED(find)(const TYPED(unaligned) * x, int64_t count, T wanted)
{
	for (int64_t done = 0; done < count; done += 4 * STRIP) {
		uint32_t some = (uint32_t)MIN(count - done, 4 * STRIP), found = UINT32_MAX;
		const TYPED(unaligned) *piece = x + done;

		for (uint32_t i = 0; i < some; i++) {
			uint32_t matches = piece[i] == wanted;
			uint32_t index = i | (matches - 1);

			found = index < found ? index : found;
		}
		if (found < some)
			return done + found;
	}
	return 0;
}

/* A block is searched for the index only if it holds a new extreme, which few do. */
SCALAR void TYPED(index_in_rows)(int reduce, const struct reduce_block *block)
{
	for (int64_t row = 0; row < block->height; row++) {
		const void *x = block->x + row * block->x_row_stride;
		T extreme = TYPED(extreme_of)(reduce, x, block->width);

		if (TYPED(beats_acc)(reduce, extreme, &block->accs[row])) {
			block->accs[row].ACC = extreme;
			block->indices[row] =
				block->first_index + TYPED(find)(x, block->width, extreme);
		}
	}
}

DEFINE_REDUCE(sum, REDUCE_SUM, reduce_rows, total_of_columns)
DEFINE_REDUCE(product, REDUCE_PRODUCT, reduce_rows, total_of_columns)
DEFINE_REDUCE(nonzeros, REDUCE_NONZEROS, reduce_rows, total_of_columns)
DEFINE_REDUCE(min, REDUCE_MIN, reduce_rows, extreme_of_columns)
DEFINE_REDUCE(max, REDUCE_MAX, reduce_rows, extreme_of_columns)
DEFINE_REDUCE(argmin, REDUCE_ARGMIN, index_in_rows, index_in_columns)
DEFINE_REDUCE(argmax, REDUCE_ARGMAX, index_in_rows, index_in_columns)

const struct reduce_loops LOOPS_OF(reduce_loops, SUFFIX) = {
	.narrowest = STRIP,
	LIST_REDUCE(sum, REDUCE_SUM),
	LIST_REDUCE(product, REDUCE_PRODUCT),
	LIST_REDUCE(nonzeros, REDUCE_NONZEROS),
	LIST_REDUCE(min, REDUCE_MIN),
	LIST_REDUCE(max, REDUCE_MAX),
	LIST_REDUCE(argmin, REDUCE_ARGMIN),
	LIST_REDUCE(argmax, REDUCE_ARGMAX),
	.windows = TYPED(windows),
};

#endif
