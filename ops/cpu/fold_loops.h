/* The part of fold_kernels.c that is compiled for each type. `fold` is always a constant. */

typedef T TYPED(loose) __attribute__((aligned(1), may_alias));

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

SCALAR bool TYPED(beats_cell)(int fold, T x, const union cell *cell)
{
	__typeof__(cell->CELL) wide = x, so_far = cell->CELL;

	return (!TYPED(is_nan)((T)so_far)) & !(fold_is_max(fold) ? wide <= so_far : wide >= so_far);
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
			const TYPED(loose) *x = (const void *)(at.x + row * at.x_row_stride);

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

#ifdef MATH
#include "ops/cpu/float_folds.h"
#else
#include "ops/cpu/integer_folds.h"
#endif
