/* The part of fold_kernels.c that is compiled for each type. `fold` is always a constant. */

typedef T TYPED(loose) __attribute__((aligned(1), may_alias));

/* What a sum or a product gathers in before it reaches its cell. */
#ifdef MATH
#define TOTAL T
#define WRAPPING_CELL real
#else
#define TOTAL uint64_t
#define WRAPPING_CELL natural
#endif

SCALAR bool TYPED(is_extreme)(int fold)
{
	return fold == FOLD_MIN || fold == FOLD_MAX;
}

SCALAR T TYPED(no_extreme)(int fold)
{
	return fold_is_max(fold) ? LOWEST : HIGHEST;
}

SCALAR T TYPED(extreme)(int fold, T so_far, T x)
{
	return fold_is_max(fold) ? TYPED(maximum)(x, so_far) : TYPED(minimum)(x, so_far);
}

SCALAR void TYPED(extreme_to_cell)(int fold, union cell *cell, T x)
{
	__typeof__(cell->CELL) wide = x, so_far = cell->CELL;

	cell->CELL = (TYPED(is_nan)(x) | (fold_is_max(fold) ? wide > so_far : wide < so_far))
			     ? wide
			     : so_far;
}

SCALAR void TYPED(total_to_cell)(int fold, union cell *cell, TOTAL total)
{
	cell->WRAPPING_CELL =
		fold == FOLD_PRODUCT ? cell->WRAPPING_CELL * total : cell->WRAPPING_CELL + total;
}

#ifdef MATH

#define LANE T

SCALAR T TYPED(start)(int fold)
{
	return TYPED(is_extreme)(fold) ? TYPED(no_extreme)(fold) : fold == FOLD_PRODUCT;
}

SCALAR T TYPED(join)(int fold, T so_far, T x)
{
	return TYPED(is_extreme)(fold) ? TYPED(extreme)(fold, so_far, x)
	       : fold == FOLD_PRODUCT  ? so_far * x
				       : so_far + x;
}

SCALAR T TYPED(take)(int fold, T so_far, const TYPED(loose) * x, const TYPED(loose) * y, int64_t i)
{
	if (fold == FOLD_DOT)
		return MULTIPLY_ADD(x[i], y[i], so_far);
	if (fold == FOLD_SQUARED_DIFFERENCES)
		return MULTIPLY_ADD(x[i] - y[i], x[i] - y[i], so_far);
	return TYPED(join)(fold, so_far, x[i]);
}

SCALAR T TYPED(join_lanes)(int fold, const T *lanes)
{
	T eight[8], four[4];

#pragma GCC unroll 1
	for (int i = 0; i < 8; i++)
		eight[i] = TYPED(join)(fold, TYPED(join)(fold, lanes[i], lanes[i + 8]),
				       TYPED(join)(fold, lanes[i + 16], lanes[i + 24]));
#pragma GCC unroll 1
	for (int i = 0; i < 4; i++)
		four[i] = TYPED(join)(fold, eight[i], eight[i + 4]);
	return TYPED(join)(fold, TYPED(join)(fold, four[0], four[2]),
			   TYPED(join)(fold, four[1], four[3]));
}

/* The last strip of a run overlaps the one before it, and leaves out what that has taken. */
SCALAR T TYPED(fold_run)(int fold, const TYPED(loose) * x, const TYPED(loose) * y, size_t y_mask,
			 int64_t count)
{
	T lanes[STRIP];
	int64_t done = 0;

	if (count < STRIP) {
		T so_far = TYPED(start)(fold);

#pragma GCC unroll 1
		for (; done < (count & (STRIP - 1)); done++) {
			so_far = TYPED(take)(fold, so_far, x, y, done);
			__asm__("" : "+r"(done)); /* too short for vectors to pay */
		}
		return so_far;
	}
	EACH_LANE(lane)
		lanes[lane] = TYPED(start)(fold);
	while (done + STRIP <= count) {
		int64_t end =
			TYPED(is_extreme)(fold) ? count : MIN(done + SHORT_SUM * STRIP, count);
		T recent[STRIP];

		EACH_LANE(lane)
			recent[lane] = TYPED(start)(fold);
#pragma GCC unroll 1
		for (; done + STRIP <= end; done += STRIP) {
			EACH_LANE(lane)
				recent[lane] = TYPED(take)(fold, recent[lane], x + done,
							   y + (done & y_mask), lane);
		}
		EACH_LANE(lane)
			lanes[lane] = TYPED(join)(fold, lanes[lane], recent[lane]);
	}
	if (done < count) {
		int taken = (int)(STRIP - (count - done));

		done = count - STRIP;
		EACH_LANE(lane) {
			T next =
				TYPED(take)(fold, lanes[lane], x + done, y + (done & y_mask), lane);

			lanes[lane] = lane < taken ? lanes[lane] : next;
		}
	}
	return TYPED(join_lanes)(fold, lanes);
}

#else

/* A block has too few bytes for their sum to pass 32 bits. */
#define LANE __typeof__(_Generic((T)0, uint8_t: (uint32_t)0, default: (uint64_t)0))

SCALAR T TYPED(fold_run)(int fold, const TYPED(loose) * x, const void *y, size_t y_mask,
			 int64_t count)
{
	T so_far = TYPED(no_extreme)(fold);

	(void)y, (void)y_mask;
	for (int64_t i = 0; i < count; i++)
		so_far = TYPED(extreme)(fold, so_far, x[i]);
	return so_far;
}

#endif

SCALAR void TYPED(total_of_row)(int fold, union cell *cell, const TYPED(loose) * x,
				const TYPED(loose) * y, size_t y_mask, int64_t count)
{
#ifdef MATH
	const int64_t piece = SHORT_SUM * SHORT_SUM * STRIP;
	union cell total = *cell;

	for (int64_t done = 0, some; done < count; done += some) {
		some = count - done < piece + STRIP ? count - done : piece;

		T part = TYPED(fold_run)(fold, x + done, y + (done & y_mask), y_mask, some);

		TYPED(total_to_cell)(fold, &total, part);
	}
	*cell = total;
#else
	uint64_t product = 1;
	LANE sum = 0;

	(void)y, (void)y_mask;
	for (int64_t i = 0; i < count; i++) {
		product *= x[i];
		sum += x[i];
	}
	TYPED(total_to_cell)(fold, cell, fold == FOLD_PRODUCT ? product : sum);
#endif
}

SCALAR void TYPED(fold_rows)(int fold, const struct fold_block *block)
{
	for (int64_t row = 0; row < block->height; row++) {
		const TYPED(loose) *x = (const void *)(block->x + row * block->x_row_step), *y = x;
		size_t y_mask = FEED_RUN;
		T repeated[STRIP];

		if (fold >= FOLD_DOT)
			y = (const void *)(block->y + row * block->y_row_step);
		if (fold >= FOLD_DOT && block->y_repeats) {
			EACH_LANE(lane)
				repeated[lane] = *y;
			y = repeated;
			y_mask = 0;
		}
		if (TYPED(is_extreme)(fold)) {
			T extreme = TYPED(fold_run)(fold, x, y, y_mask, block->width);

			TYPED(extreme_to_cell)(fold, &block->cells[row], extreme);
		} else {
			TYPED(total_of_row)(fold, &block->cells[row], x, y, y_mask, block->width);
		}
	}
}

/* Sets `left` to each strip's first column, and `taken` to its lanes that an earlier one had. */
#define EACH_STRIP(left, taken, width)                                                             \
	for (int64_t next = 0, left, taken;                                                        \
	     left = MAX(MIN(next, (width) - STRIP), 0), taken = next - (left), next < (width);     \
	     next += STRIP)

SCALAR void TYPED(total_of_columns)(int fold, const struct fold_block *block)
{
	const struct fold_block at = *block;

	EACH_STRIP(left, taken, at.width) {
		TOTAL lanes[STRIP], identity = fold == FOLD_PRODUCT;

		EACH_LANE(lane)
			lanes[lane] = identity;
		for (int64_t row = 0; row < at.height; row++) {
			const TYPED(loose) *x = (const void *)(at.x + row * at.x_row_step);
#ifdef MATH
			const TYPED(loose) *y =
				fold < FOLD_DOT ? x : (const void *)(at.y + row * at.y_row_step);

			EACH_LANE(lane)
				lanes[lane] =
					TYPED(take)(fold, lanes[lane], x + left, y + left, lane);
#else
			EACH_LANE(lane)
				lanes[lane] = fold == FOLD_PRODUCT ? lanes[lane] * x[left + lane]
								   : lanes[lane] + x[left + lane];
#endif
		}
		EACH_LANE(lane)
			TYPED(total_to_cell)(fold, &at.cells[left + lane],
					     lane < (int)taken ? identity : lanes[lane]);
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
			const TYPED(loose) *x = (const void *)(at.x + row * at.x_row_step);

			EACH_LANE(lane)
				lanes[lane] = TYPED(extreme)(fold, lanes[lane], x[left + lane]);
		}
		(void)taken;
		EACH_LANE(lane)
			TYPED(extreme_to_cell)(fold, &at.cells[left + lane], lanes[lane]);
	}
}

DEFINE_FOLD(sum, FOLD_SUM, fold_rows, total_of_columns)
DEFINE_FOLD(product, FOLD_PRODUCT, fold_rows, total_of_columns)
DEFINE_FOLD(min, FOLD_MIN, fold_rows, extreme_of_columns)
DEFINE_FOLD(max, FOLD_MAX, fold_rows, extreme_of_columns)

static T TYPED(extreme_of)(bool is_max, const void *x, int64_t count)
{
	union cell cell = { .CELL = is_max ? LOWEST : HIGHEST };
	struct fold_block row = { .cells = &cell, .width = count, .height = 1, .x = x };

	(is_max ? TYPED(rows_max) : TYPED(rows_min))(&row);
	return (T)cell.CELL;
}

/* If another process has changed the element meanwhile, any place will do. */
static int64_t TYPED(find)(const TYPED(loose) * x, int64_t count, T wanted)
{
	for (int64_t done = 0; done < count; done += SEARCH_PIECE) {
		uint32_t some = (uint32_t)MIN(count - done, SEARCH_PIECE), found = UINT32_MAX;
		const TYPED(loose) *piece = x + done;

		for (uint32_t i = 0; i < some; i++) {
			uint32_t matches = (piece[i] == wanted) | TYPED(is_nan)(piece[i]);
			uint32_t place = i | (matches - 1);

			found = place < found ? place : found;
		}
		if (found < some)
			return done + found;
	}
	return 0;
}

SCALAR bool TYPED(beats_cell)(int fold, T x, const union cell *cell)
{
	__typeof__(cell->CELL) wide = x, so_far = cell->CELL;

	return (!TYPED(is_nan)((T)so_far)) & !(fold_is_max(fold) ? wide <= so_far : wide >= so_far);
}

/* In a long run few blocks bring a new extreme, so few are searched. */
SCALAR void TYPED(place_in_rows)(int fold, const struct fold_block *block)
{
	for (int64_t row = 0; row < block->height; row++) {
		const void *x = block->x + row * block->x_row_step;
		T extreme = TYPED(extreme_of)(fold_is_max(fold), x, block->width);

		if (TYPED(beats_cell)(fold, extreme, &block->cells[row])) {
			block->cells[row].CELL = extreme;
			block->places[row] =
				block->first_place + TYPED(find)(x, block->width, extreme);
		}
	}
}

SCALAR void TYPED(place_in_columns)(int fold, const struct fold_block *block)
{
	const struct fold_block at = *block;

	EACH_STRIP(left, taken, at.width) {
		T lanes[STRIP], rows[STRIP];

		EACH_LANE(lane) {
			lanes[lane] = TYPED(no_extreme)(fold);
			rows[lane] = 0;
		}
		for (int32_t row = 0; row < at.height; row++) {
			const TYPED(loose) *x = (const void *)(at.x + row * at.x_row_step);

			EACH_LANE(lane) {
				T value = x[left + lane];
				bool wins = TYPED(beats)(value, lanes[lane], fold_is_max(fold));

				lanes[lane] = wins ? value : lanes[lane];
				rows[lane] = wins ? (T)row : rows[lane];
			}
		}
		(void)taken;
		EACH_LANE(lane) {
			union cell *cell = &at.cells[left + lane];
			int64_t place = at.places[left + lane],
				wins = -(int64_t)TYPED(beats_cell)(fold, lanes[lane], cell);
			union cell extreme = { .CELL = lanes[lane] };

			cell->integer = (extreme.integer & wins) | (cell->integer & ~wins);
			at.places[left + lane] =
				((at.first_place + (int32_t)rows[lane]) & wins) | (place & ~wins);
		}
	}
}

DEFINE_FOLD(argmin, FOLD_ARGMIN, place_in_rows, place_in_columns)
DEFINE_FOLD(argmax, FOLD_ARGMAX, place_in_rows, place_in_columns)

#ifdef MATH
DEFINE_FOLD(dot, FOLD_DOT, fold_rows, total_of_columns)
DEFINE_FOLD(squared_differences, FOLD_SQUARED_DIFFERENCES, fold_rows, total_of_columns)
#endif

const struct fold_loops LOOPS_OF(fold_loops, SUFFIX) = {
	LIST_FOLD(sum, FOLD_SUM),	LIST_FOLD(product, FOLD_PRODUCT),
	LIST_FOLD(min, FOLD_MIN),	LIST_FOLD(max, FOLD_MAX),
	LIST_FOLD(argmin, FOLD_ARGMIN), LIST_FOLD(argmax, FOLD_ARGMAX),
#ifdef MATH
	LIST_FOLD(dot, FOLD_DOT),	LIST_FOLD(squared_differences, FOLD_SQUARED_DIFFERENCES),
#endif
};

#undef TOTAL
#undef WRAPPING_CELL
#undef LANE
