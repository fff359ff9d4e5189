/* Vectors of the float type T, and what each fold does with them. `fold` is always a constant. */

#define V PASTE(v, SUFFIX)
#define V_MASK PASTE(vi, T_BITS)
#define V_LANES (VEC_BYTES >> (T_BITS == 32 ? 2 : 3))
#define V_OP(name) PASTE(V, _##name)

VEC V TYPED(load)(enum shmbuf_dtype dtype, const char *row, int64_t i)
{
#if T_BITS == 32
	return vf32_load_as(dtype, row + i * element_size(dtype));
#else
	return VEC_AT(V, row + i * element_size(dtype));
#endif
}

VEC V TYPED(lane_numbers)(void)
{
	static const T numbers[] = { 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15 };

	return VEC_AT(V, numbers);
}

VEC V_MASK TYPED(odd_lanes)(void)
{
	static const T ones[] = { 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1, 0, 1 };

	return VEC_AT(V, ones) != 0;
}

/* Every other element, out of order. Nothing past the last of them is read. */
VEC V TYPED(load_alternate)(const char *row, int64_t i)
{
	const char *first = row + 2 * i * sizeof(T);

	return V_OP(select)(TYPED(odd_lanes)(), VEC_AT(V, first + VEC_BYTES - sizeof(T)),
			    VEC_AT(V, first));
}

/* Which of those elements each lane has. */
VEC V TYPED(alternate_numbers)(void)
{
	V numbers = TYPED(lane_numbers)();

	return V_OP(select)(TYPED(odd_lanes)(), numbers + (V_LANES - 1), numbers) / 2;
}

VEC V TYPED(start)(int fold)
{
	return V_OP(all)(TYPED(is_extreme)(fold) ? TYPED(no_extreme)(fold) : fold == FOLD_PRODUCT);
}

/* With a NaN it gives `so_far`. */
VEC V TYPED(number_extreme)(int fold, V so_far, V x)
{
	return fold_is_max(fold) ? V_OP(max)(x, so_far) : V_OP(min)(x, so_far);
}

VEC V_MASK TYPED(nan_lanes)(V x)
{
	return x != x; /* NOLINT(misc-redundant-expression) */
}

/* An index looks for NaN in its own way. */
VEC V TYPED(join)(int fold, V so_far, V x)
{
	if (fold == FOLD_ARGMIN || fold == FOLD_ARGMAX)
		return TYPED(number_extreme)(fold, so_far, x);
	if (TYPED(is_extreme)(fold))
		return (V)((V_MASK)TYPED(number_extreme)(fold, so_far, x) | TYPED(nan_lanes)(x));
	return fold == FOLD_PRODUCT ? so_far * x : so_far + x;
}

VEC V TYPED(take)(int fold, V so_far, V x, V y)
{
	switch (fold) {
	case FOLD_SQUARES:
		return V_OP(multiply_add)(x, x, so_far);
	case FOLD_DOT:
		return V_OP(multiply_add)(x, y, so_far);
	case FOLD_SQUARED_DIFFERENCES:
		return V_OP(multiply_add)(x - y, x - y, so_far);
	case FOLD_DIFFERENCES:
		return so_far + V_OP(abs)(x - y);
	default:
		return TYPED(join)(fold, so_far, x);
	}
}

/* Each lane and the one whose number differs from its own by the bit `distance` change places. */
#if V_LANES == 2
#define SWAPPED(v, d) __builtin_shufflevector(v, v, 1, 0)
#elif V_LANES == 4
#define SWAPPED(v, d) __builtin_shufflevector(v, v, FOUR_LANES(0, (d) % 4))
#elif V_LANES == 8
#define SWAPPED(v, d) __builtin_shufflevector(v, v, FOUR_LANES(0, (d) % 8), FOUR_LANES(4, (d) % 8))
#else
#define SWAPPED(v, d)                                                                              \
	__builtin_shufflevector(v, v, FOUR_LANES(0, d), FOUR_LANES(4, d), FOUR_LANES(8, d),        \
				FOUR_LANES(12, d))
#endif

/* The fold of all lanes, in every lane. */
VEC V TYPED(join_lanes)(int fold, V v)
{
	if (V_LANES > 8)
		v = TYPED(join)(fold, v, SWAPPED(v, 8));
	if (V_LANES > 4)
		v = TYPED(join)(fold, v, SWAPPED(v, 4));
	if (V_LANES > 2)
		v = TYPED(join)(fold, v, SWAPPED(v, 2));
	return TYPED(join)(fold, v, SWAPPED(v, 1));
}

#undef SWAPPED

VEC V TYPED(join_chains)(int fold, const V *chains)
{
	return TYPED(join)(fold, TYPED(join)(fold, chains[0], chains[1]),
			   TYPED(join)(fold, chains[2], chains[3]));
}

/* The last vector of a run overlaps the one before it, and leaves out what that has taken. */
VEC V TYPED(unless_taken)(V numbers, int64_t taken, V before, V after)
{
	return V_OP(select)(numbers < (T)taken, before, after);
}

VEC vf64 TYPED(join_wide)(int fold, vf64 cells, vf64 x)
{
	if (TYPED(is_extreme)(fold)) {
		vf64 extreme = fold_is_max(fold) ? vf64_max(x, cells) : vf64_min(x, cells);

		return (vf64)((vi64)extreme | (x != x)); /* NOLINT(misc-redundant-expression) */
	}
	return fold == FOLD_PRODUCT ? cells * x : cells + x;
}

VEC double TYPED(join_cell)(int fold, double cell, double x)
{
	if (TYPED(is_extreme)(fold))
		return TYPED(join_wide)(fold, vf64_all(cell), vf64_all(x))[0];
	return fold == FOLD_PRODUCT ? cell * x : cell + x;
}

VEC void TYPED(join_to_cells)(int fold, union cell *cells, V x)
{
#if T_BITS == 32
	vf64 parts[] = { vf64_from_half(x, 0), vf64_from_half(x, 1) };
#else
	vf64 parts[] = { x };
#endif

	UNROLLED for (size_t i = 0; i < ARRAY_SIZE(parts); i++, cells += LANES64)
		VEC_AT(vf64, cells) = TYPED(join_wide)(fold, VEC_AT(vf64, cells), parts[i]);
}
