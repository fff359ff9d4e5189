/* Folds of floats. Their order matters, so the vectors are spelled out. */
#include "ops/cpu/float_vectors.h"

#define OWN_DTYPE (T_BITS == 32 ? SHMBUF_FLOAT32 : SHMBUF_FLOAT64)
#define TURN (CHAINS * V_LANES)

/* One row of each input. */
struct TYPED(row) {
	enum shmbuf_dtype dtype;
	const char *x, *y;
	bool y_repeats, x_alternates;
	int64_t ahead; /* bytes to what is prefetched */
};

VEC V TYPED(take_at)(int fold, V so_far, struct TYPED(row) row, int64_t i)
{
	V x = row.x_alternates ? TYPED(load_alternate)(row.x, i) : TYPED(load)(row.dtype, row.x, i);
	V y = x;

	if (fold >= FOLD_DOT)
		y = row.y_repeats ? V_OP(all)(VEC_AT(T, row.y)) : TYPED(load)(row.dtype, row.y, i);
	return TYPED(take)(fold, so_far, x, y);
}

VEC int64_t TYPED(step_of)(struct TYPED(row) row)
{
	return (int64_t)element_size(row.dtype) << row.x_alternates;
}

/* Whole turns from `*done` on, up to `end`. With a `share`, each chain has a run of that length. */
VEC V TYPED(fold_turns)(int fold, struct TYPED(row) row, int64_t share, int64_t *done, int64_t end)
{
	int64_t size = TYPED(step_of)(row);
	V chains[CHAINS];

	UNROLLED for (int k = 0; k < CHAINS; k++) chains[k] = TYPED(start)(fold);
	if (share) {
#pragma GCC unroll 1
		for (int64_t i = *done / CHAINS; *done + TURN <= end; *done += TURN, i += V_LANES)
			UNROLLED for (int k = 0; k < CHAINS; k++) chains[k] =
				TYPED(take_at)(fold, chains[k], row, i + k * share);
		return TYPED(join_chains)(fold, chains);
	}
#pragma GCC unroll 1
	for (; *done + TURN <= end; *done += TURN) {
		UNROLLED for (int64_t line = 0; line < TURN * size; line += CACHE_LINE)
			__builtin_prefetch(
				(const void *)((uintptr_t)row.x + *done * size + row.ahead + line));
		UNROLLED for (int k = 0; k < CHAINS; k++) chains[k] =
			TYPED(take_at)(fold, chains[k], row, *done + k * V_LANES);
	}
	return TYPED(join_chains)(fold, chains);
}

/* Of a row that is at least one vector long. */
VEC double TYPED(fold_row)(int fold, double cell, struct TYPED(row) row, int64_t count, bool splits)
{
	V so_far = TYPED(start)(fold), rest = so_far;
	V numbers = row.x_alternates ? TYPED(alternate_numbers)() : TYPED(lane_numbers)();
	int64_t done = 0, share = splits ? count / TURN * V_LANES : 0;

	for (int sums = 1; done + TURN <= count; sums++) {
		int64_t end = TYPED(is_extreme)(fold) ? count : MIN(done + SHORT_SUM * TURN, count);

		so_far = TYPED(join)(fold, so_far, TYPED(fold_turns)(fold, row, share, &done, end));
		if (sums % SHORT_SUM == 0) {
			cell = TYPED(join_cell)(fold, cell, TYPED(join_lanes)(fold, so_far)[0]);
			so_far = TYPED(start)(fold);
		}
	}
#pragma GCC unroll 1
	for (; done + V_LANES <= count; done += V_LANES)
		rest = TYPED(take_at)(fold, rest, row, done);
	if (done < count)
		rest = TYPED(unless_taken)(numbers, done + V_LANES - count, rest,
					   TYPED(take_at)(fold, rest, row, count - V_LANES));
	return TYPED(join_cell)(fold, cell,
				TYPED(join_lanes)(fold, TYPED(join)(fold, so_far, rest))[0]);
}

/* `row` says only how the rows are stored. */
VEC void TYPED(fold_rows_of)(int fold, struct TYPED(row) row, const struct fold_block *block)
{
	const struct fold_block at = *block;
	int64_t bytes = at.width * TYPED(step_of)(row);

	row.x = at.x;
	row.ahead = PREFETCH_DISTANCE;

	/* What lies between short rows is not wanted. */
	if (at.height > 1 && at.x_row_stride != bytes && bytes <= 4 * PREFETCH_DISTANCE)
		row.ahead = at.x_row_stride * (bytes < PREFETCH_DISTANCE / 2 ? 4 : 1);

	for (int64_t i = 0; i < at.height; i++, row.x += at.x_row_stride) {
		union cell *cell = &at.cells[at.one_cell ? 0 : i];

		if (fold >= FOLD_DOT)
			row.y = at.y + i * at.y_row_stride;
		if (__builtin_expect(bytes >= SHORTEST_SPLIT_ROW, 0))
			cell->real = TYPED(fold_row)(fold, cell->real, row, at.width, true);
		else
			cell->real = TYPED(fold_row)(fold, cell->real, row, at.width, false);
	}
}

/* Rows that are shorter than a vector, an element at a time. */
VEC void TYPED(fold_short_rows)(int fold, const struct fold_block *block)
{
	for (int64_t row = 0; row < block->height; row++) {
		const TYPED(loose) *x = (const void *)(block->x + row * block->x_row_stride);
		const TYPED(loose) *y =
			fold < FOLD_DOT ? x : (const void *)(block->y + row * block->y_row_stride);
		union cell *cell = &block->cells[block->one_cell ? 0 : row];
		V so_far = TYPED(start)(fold);

#pragma GCC unroll 1
		for (int64_t i = 0; i < block->width; i++)
			so_far = TYPED(take)(fold, so_far, V_OP(all)(x[i]),
					     V_OP(all)(y[block->y_repeats ? 0 : i]));
		cell->real = TYPED(join_cell)(fold, cell->real, so_far[0]);
	}
}

VEC void TYPED(fold_rows)(int fold, const struct fold_block *block)
{
	if (block->width < V_LANES)
		TYPED(fold_short_rows)(fold, block);
	else if (fold >= FOLD_DOT && block->y_repeats)
		TYPED(fold_rows_of)(fold, (struct TYPED(row)){ OWN_DTYPE, .y_repeats = true },
				    block);
	else
		TYPED(fold_rows_of)(fold, (struct TYPED(row)){ OWN_DTYPE }, block);
}

/* `vectors` neighbouring vectors of columns, down `height` rows. */
VEC void TYPED(fold_down)(int fold, const struct fold_block *at, int64_t height, int64_t left,
			  int vectors, int64_t taken)
{
	struct TYPED(row) row = { OWN_DTYPE, at->x, at->y };
	V chains[CHAINS];

	UNROLLED for (int k = 0; k < vectors; k++) chains[k] = TYPED(start)(fold);
#pragma GCC unroll 1
	for (int64_t i = 0; i < height; i++, row.x += at->x_row_stride) {
		if (fold >= FOLD_DOT)
			row.y = at->y + i * at->y_row_stride;
		UNROLLED for (int k = 0; k < vectors; k++) chains[k] =
			TYPED(take_at)(fold, chains[k], row, left + k * V_LANES);
	}
	if (vectors == 1)
		chains[0] = TYPED(unless_taken)(TYPED(lane_numbers)(), taken, TYPED(start)(fold),
						chains[0]);
	UNROLLED for (int k = 0; k < vectors; k++)
		TYPED(join_to_cells)(fold, at->cells + left + k * V_LANES, chains[k]);
}

VEC void TYPED(fold_columns)(int fold, const struct fold_block *block)
{
	struct fold_block at = *block;

	for (int64_t top = 0; top < at.height; top += COLUMN_ROWS) {
		int64_t height = MIN(COLUMN_ROWS, at.height - top), next = 0;

		at.x = block->x + top * at.x_row_stride;
		at.y = block->y + top * at.y_row_stride;
		for (; next + TURN <= at.width; next += TURN)
			TYPED(fold_down)(fold, &at, height, next, CHAINS, 0);
		for (; next < at.width; next += V_LANES) {
			int64_t left = MIN(next, at.width - V_LANES);

			TYPED(fold_down)(fold, &at, height, left, 1, next - left);
		}
	}
}

/* The first extreme of `count` elements, which no vector has looked at or which may hold a NaN. */
static int64_t TYPED(search)(const TYPED(loose) * x, int64_t count, bool is_max)
{
	int64_t place = 0;

	for (int64_t i = 1; i < count && !TYPED(is_nan)(x[place]); i++)
		if (TYPED(beats)(x[i], x[place], is_max))
			place = i;
	return place;
}

/*
 * Each lane keeps the turn in which its extreme came, so only one turn is searched at the end. A
 * sum shows whether there was a NaN. A float holds the place exactly, since a block is short.
 */
struct TYPED(race) {
	V best, places, sum;
};

/* Over a row of one turn or more. */
VEC struct TYPED(race) TYPED(run_race)(int fold, const char *x, int64_t count)
{
	struct TYPED(race) race = { TYPED(start)(fold_is_max(fold) ? FOLD_MAX : FOLD_MIN) };
	V here = { 0 }, last = V_OP(all)((T)(count - TURN)), v[CHAINS];

	for (int64_t next = 0; next < count; next += TURN, here = V_OP(min)(here + TURN, last)) {
		int64_t left = MIN(next, count - TURN);

		prefetch_ahead(x + left * sizeof(T), CHAINS * VEC_BYTES);
		UNROLLED for (int k = 0; k < CHAINS; k++) v[k] =
			TYPED(load)(OWN_DTYPE, x, left + k * V_LANES);

		V turn = TYPED(join_chains)(fold, v);
		V_MASK wins = fold_is_max(fold) ? turn > race.best : turn < race.best;

		race.places = V_OP(max)(race.places, (V)(wins & (V_MASK)here));
		race.best = TYPED(number_extreme)(fold, race.best, turn);
		race.sum += TYPED(join_chains)(FOLD_SUM, v);
	}
	return race;
}

/* Leaves the row's extreme, and the first turn that has it, in every lane. */
VEC void TYPED(settle_race)(int fold, struct TYPED(race) * race)
{
	V wanted = TYPED(join_lanes)(fold, race->best);

	race->places = TYPED(join_lanes)(
		FOLD_ARGMIN, V_OP(select)(race->best == wanted, race->places, V_OP(all)(INFINITY)));
	race->best = wanted;
}

VEC int64_t TYPED(place_of_winner)(int fold, const struct TYPED(race) * race, const char *x,
				   int64_t count)
{
	if (count < TURN || V_OP(bits_ge)(race->sum, race->sum) != (1U << V_LANES) - 1)
		return TYPED(search)((const void *)x, count, fold_is_max(fold));

	int64_t left = (int32_t)race->places[0];
	uint64_t matches = (uint64_t)1 << (TURN - 1);

	UNROLLED for (int k = 0; k < CHAINS; k++)
	{
		V values = TYPED(load)(OWN_DTYPE, x, left + k * V_LANES);

		matches |= (uint64_t)(fold_is_max(fold) ? V_OP(bits_ge)(values, race->best)
							: V_OP(bits_ge)(race->best, values))
			   << k * V_LANES;
	}
	return left + __builtin_ctzll(matches);
}

/* Each stage is a chain of slow instructions, so several rows go through it side by side. */
VEC void TYPED(place_in_rows)(int fold, const struct fold_block *block)
{
	const struct fold_block at = *block;
	struct TYPED(race) races[RACES_AT_ONCE];

	for (int64_t top = 0; top < at.height; top += RACES_AT_ONCE) {
		int64_t rows = MIN(RACES_AT_ONCE, at.height - top),
			raced = at.width < TURN ? 0 : rows;

#pragma GCC unroll 1
		for (int64_t i = 0; i < raced; i++)
			races[i] =
				TYPED(run_race)(fold, at.x + (top + i) * at.x_row_stride, at.width);
#pragma GCC unroll 1
		for (int64_t i = 0; i < raced; i++)
			TYPED(settle_race)(fold, &races[i]);
#pragma GCC unroll 1
		for (int64_t row = top; row < top + rows; row++) {
			const char *x = at.x + row * at.x_row_stride;
			int64_t place =
				TYPED(place_of_winner)(fold, &races[row - top], x, at.width);
			T extreme = VEC_AT(T, x + place * sizeof(T));

			if (TYPED(beats_cell)(fold, extreme, &at.cells[row])) {
				at.cells[row].real = extreme;
				at.places[row] = at.first_place + place;
			}
		}
	}
}

VEC void TYPED(fold_taps_at)(int fold, const struct tap_block *at, const char *x, char *out,
			     int64_t left, int vectors)
{
	V chains[CHAINS];

	UNROLLED for (int k = 0; k < vectors; k++) chains[k] =
		TYPED(load)(OWN_DTYPE, x + at->taps[0], left + k * V_LANES);
#pragma GCC unroll 1
	for (int i = 1; i < at->tap_count; i++)
		UNROLLED for (int k = 0; k < vectors; k++) chains[k] =
			TYPED(join)(fold, chains[k],
				    TYPED(load)(OWN_DTYPE, x + at->taps[i], left + k * V_LANES));
	UNROLLED for (int k = 0; k < vectors;
		      k++) VEC_AT(V, out + (left + k * V_LANES) * sizeof(T)) =
		fold == FOLD_SUM && at->divisor != 1 ? chains[k] / (T)at->divisor : chains[k];
}

VEC void TYPED(fold_taps)(int fold, const struct tap_block *block)
{
	const struct tap_block at = *block;

	for (int64_t row = 0; row < at.height; row++) {
		const char *x = at.x + row * at.x_row_stride;
		char *out = at.out + row * at.out_row_stride;
		int64_t next = 0;

		for (; next + TURN <= at.width; next += TURN)
			TYPED(fold_taps_at)(fold, &at, x, out, next, CHAINS);
		for (; next < at.width; next += V_LANES)
			TYPED(fold_taps_at)(fold, &at, x, out, MIN(next, at.width - V_LANES), 1);
	}
}

static void TYPED(taps)(int fold, const struct tap_block *block)
{
	if (fold == FOLD_SUM)
		TYPED(fold_taps)(FOLD_SUM, block);
	else if (fold == FOLD_MAX)
		TYPED(fold_taps)(FOLD_MAX, block);
	else
		TYPED(fold_taps)(FOLD_MIN, block);
}

/* As in a matrix product, each element that is loaded serves a whole row or column of the sums. */
VEC void TYPED(fold_pairs)(int fold, const struct pair_block *block)
{
	const char *panel = block->panel, *rows[PAIR_ROWS];
	TYPED(loose) *sums = block->sums;
	V chains[PAIR_ROWS][2] = { 0 };

	UNROLLED for (int i = 0; i < PAIR_ROWS; i++) rows[i] =
		block->rows + MIN(i, block->row_count - 1) * block->row_stride;
#pragma GCC unroll 2
	for (int64_t left = block->length, offset = 0; left;
	     left--, offset += block->step, panel += 2 * VEC_BYTES) {
		V first = VEC_AT(V, panel), second = VEC_AT(V, panel + VEC_BYTES);

		UNROLLED for (int i = 0; i < PAIR_ROWS; i++)
		{
			V element = V_OP(all)(VEC_AT(T, rows[i] + offset));

			chains[i][0] = TYPED(take)(fold, chains[i][0], element, first);
			chains[i][1] = TYPED(take)(fold, chains[i][1], element, second);
		}
	}
	UNROLLED for (int i = 0; i < 2 * PAIR_ROWS; i++) VEC_AT(V, sums + i * V_LANES) +=
		chains[i / 2][i % 2];
}

static void TYPED(pairs)(int fold, const struct pair_block *block)
{
	if (fold == FOLD_DOT)
		TYPED(fold_pairs)(FOLD_DOT, block);
	else if (fold == FOLD_SQUARED_DIFFERENCES)
		TYPED(fold_pairs)(FOLD_SQUARED_DIFFERENCES, block);
	else
		TYPED(fold_pairs)(FOLD_DIFFERENCES, block);
}

VEC void TYPED(sum_rows_of)(int fold, struct TYPED(row) row, const struct fold_block *block)
{
	if (fold == FOLD_SUM)
		TYPED(fold_rows_of)(FOLD_SUM, row, block);
	else
		TYPED(fold_rows_of)(FOLD_SQUARES, row, block);
}

static void TYPED(unstaged_rows)(int fold, enum shmbuf_dtype dtype, const struct fold_block *block)
{
	if (T_BITS == 64 || dtype == OWN_DTYPE)
		TYPED(sum_rows_of)(fold, (struct TYPED(row)){ OWN_DTYPE, .x_alternates = true },
				   block);
	else if (dtype == SHMBUF_FLOAT16)
		TYPED(sum_rows_of)(fold, (struct TYPED(row)){ SHMBUF_FLOAT16 }, block);
	else
		TYPED(sum_rows_of)(fold, (struct TYPED(row)){ SHMBUF_BFLOAT16 }, block);
}

DEFINE_FOLD(sum, FOLD_SUM, fold_rows, fold_columns)
DEFINE_FOLD(product, FOLD_PRODUCT, fold_rows, fold_columns)
DEFINE_FOLD(min, FOLD_MIN, fold_rows, fold_columns)
DEFINE_FOLD(max, FOLD_MAX, fold_rows, fold_columns)
DEFINE_FOLD(argmin, FOLD_ARGMIN, place_in_rows, place_in_columns)
DEFINE_FOLD(argmax, FOLD_ARGMAX, place_in_rows, place_in_columns)
DEFINE_FOLD(squares, FOLD_SQUARES, fold_rows, fold_columns)
DEFINE_FOLD(dot, FOLD_DOT, fold_rows, fold_columns)
DEFINE_FOLD(squared_differences, FOLD_SQUARED_DIFFERENCES, fold_rows, fold_columns)
DEFINE_FOLD(differences, FOLD_DIFFERENCES, fold_rows, fold_columns)

const struct fold_loops LOOPS_OF(fold_loops, SUFFIX) = {
	.narrowest = V_LANES,
	LIST_FOLD(sum, FOLD_SUM),
	LIST_FOLD(product, FOLD_PRODUCT),
	LIST_FOLD(min, FOLD_MIN),
	LIST_FOLD(max, FOLD_MAX),
	LIST_FOLD(argmin, FOLD_ARGMIN),
	LIST_FOLD(argmax, FOLD_ARGMAX),
	LIST_FOLD(squares, FOLD_SQUARES),
	LIST_FOLD(dot, FOLD_DOT),
	LIST_FOLD(squared_differences, FOLD_SQUARED_DIFFERENCES),
	LIST_FOLD(differences, FOLD_DIFFERENCES),
	.taps = TYPED(taps),
	.pairs = TYPED(pairs),
	.unstaged_rows = TYPED(unstaged_rows),
};
