/* Folds of integers. Their order does not matter, so the compiler makes vectors of plain loops. */

SCALAR T TYPED(extreme_of)(int fold, const TYPED(loose) * x, int64_t count)
{
	T so_far = TYPED(no_extreme)(fold);
	int64_t share =
		count * (int64_t)sizeof(T) >= SHORTEST_SPLIT_ROW ? count / CHAINS & -STRIP : 0;

	for (int64_t i = 0; i < share; i++) {
		T turn = x[i];

		UNROLLED for (int k = 1; k < CHAINS; k++) turn =
			TYPED(extreme)(fold, turn, x[i + k * share]);
		so_far = TYPED(extreme)(fold, so_far, turn);
	}
#pragma GCC unroll 2
	for (int64_t i = CHAINS * share; i < count; i++)
		so_far = TYPED(extreme)(fold, so_far, x[i]);
	return so_far;
}

SCALAR uint64_t TYPED(combine)(int fold, uint64_t so_far, uint64_t x)
{
	return fold == FOLD_PRODUCT ? so_far * x : so_far + x;
}

SCALAR uint64_t TYPED(total_of)(int fold, const TYPED(loose) * x, int64_t count)
{
	uint64_t total = fold == FOLD_PRODUCT;

#if T_BITS == 8
	/* There is an instruction for sums of distances, if the compiler cannot see the zero. */
	if (fold == FOLD_SUM) {
		uint8_t zero = 0;
		int sum = 0;

		__asm__("" : "+r"(zero));
		for (int64_t i = 0; i < count; i++)
			sum += abs(x[i] - zero);
		return sum;
	}
#endif
	for (int64_t i = 0; i < count; i++)
		total = TYPED(combine)(fold, total, x[i]);
	return total;
}

SCALAR void TYPED(fold_rows)(int fold, const struct fold_block *block)
{
	for (int64_t row = 0; row < block->height; row++) {
		const void *x = block->x + row * block->x_row_stride;
		union cell *cell = &block->cells[block->one_cell ? 0 : row];

		if (TYPED(is_extreme)(fold))
			TYPED(extreme_to_cell)(fold, cell,
					       TYPED(extreme_of)(fold, x, block->width));
		else
			cell->natural = TYPED(combine)(fold, cell->natural,
						       TYPED(total_of)(fold, x, block->width));
	}
}

SCALAR void TYPED(total_of_columns)(int fold, const struct fold_block *block)
{
	const struct fold_block at = *block;

	for (int64_t row = 0; row < at.height; row++) {
		const TYPED(loose) *x = (const void *)(at.x + row * at.x_row_stride);

#pragma GCC ivdep
		for (int64_t i = 0; i < at.width; i++)
			at.cells[i].natural = TYPED(combine)(fold, at.cells[i].natural, x[i]);
	}
}

SCALAR void TYPED(extreme_of_columns)(int fold, const struct fold_block *block)
{
	const struct fold_block at = *block;

	EACH_STRIP(left, taken, at.width) {
		T lanes[STRIP];

		EACH_LANE(lane)
			lanes[lane] = TYPED(no_extreme)(fold);
		for (int64_t row = 0; row < at.height; row++) {
			const TYPED(loose) *x = (const void *)(at.x + row * at.x_row_stride);

			EACH_LANE(lane)
				lanes[lane] = TYPED(extreme)(fold, lanes[lane], x[left + lane]);
		}
		(void)taken;
		EACH_LANE(lane)
			TYPED(extreme_to_cell)(fold, &at.cells[left + lane], lanes[lane]);
	}
}

/* If another process has changed the element meanwhile, any place will do. */
static int64_t TYPED(find)(const TYPED(loose) * x, int64_t count, T wanted)
{
	for (int64_t done = 0; done < count; done += 4 * STRIP) {
		uint32_t some = (uint32_t)MIN(count - done, 4 * STRIP), found = UINT32_MAX;
		const TYPED(loose) *piece = x + done;

		for (uint32_t i = 0; i < some; i++) {
			uint32_t matches = piece[i] == wanted;
			uint32_t place = i | (matches - 1);

			found = place < found ? place : found;
		}
		if (found < some)
			return done + found;
	}
	return 0;
}

/* In a long run few blocks bring a new extreme, so few are searched. */
SCALAR void TYPED(place_in_rows)(int fold, const struct fold_block *block)
{
	for (int64_t row = 0; row < block->height; row++) {
		const void *x = block->x + row * block->x_row_stride;
		T extreme = TYPED(extreme_of)(fold, x, block->width);

		if (TYPED(beats_cell)(fold, extreme, &block->cells[row])) {
			block->cells[row].CELL = extreme;
			block->places[row] =
				block->first_place + TYPED(find)(x, block->width, extreme);
		}
	}
}

DEFINE_FOLD(sum, FOLD_SUM, fold_rows, total_of_columns)
DEFINE_FOLD(product, FOLD_PRODUCT, fold_rows, total_of_columns)
DEFINE_FOLD(min, FOLD_MIN, fold_rows, extreme_of_columns)
DEFINE_FOLD(max, FOLD_MAX, fold_rows, extreme_of_columns)
DEFINE_FOLD(argmin, FOLD_ARGMIN, place_in_rows, place_in_columns)
DEFINE_FOLD(argmax, FOLD_ARGMAX, place_in_rows, place_in_columns)

const struct fold_loops LOOPS_OF(fold_loops, SUFFIX) = {
	.narrowest = STRIP,
	LIST_FOLD(sum, FOLD_SUM),
	LIST_FOLD(product, FOLD_PRODUCT),
	LIST_FOLD(min, FOLD_MIN),
	LIST_FOLD(max, FOLD_MAX),
	LIST_FOLD(argmin, FOLD_ARGMIN),
	LIST_FOLD(argmax, FOLD_ARGMAX),
};
