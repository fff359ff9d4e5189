/* Reductions of floats. The compiler may not reorder them, so they are vectorised by hand. */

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

VEC V TYPED(start)(int reduce)
{
	return V_OP(all)(TYPED(is_extreme)(reduce) ? TYPED(no_extreme)(reduce)
						   : reduce == REDUCE_PRODUCT);
}

/* With a NaN it gives `so_far`. */
VEC V TYPED(number_extreme)(int reduce, V so_far, V x)
{
	return reduce_is_max(reduce) ? V_OP(max)(x, so_far) : V_OP(min)(x, so_far);
}

VEC V_MASK TYPED(nan_lanes)(V x)
{
	return x != x; /* NOLINT(misc-redundant-expression) */
}

/* Argmin and argmax detect NaN separately; see struct scan. */
VEC V TYPED(join)(int reduce, V so_far, V x)
{
	if (reduce == REDUCE_ARGMIN || reduce == REDUCE_ARGMAX)
		return TYPED(number_extreme)(reduce, so_far, x);
	if (TYPED(is_extreme)(reduce))
		return (V)((V_MASK)TYPED(number_extreme)(reduce, so_far, x) | TYPED(nan_lanes)(x));
	return reduce == REDUCE_PRODUCT ? so_far * x : so_far + x;
}

VEC V TYPED(take)(int reduce, V so_far, V x, V y)
{
	switch (reduce) {
	case REDUCE_SQUARES:
		return V_OP(multiply_add)(x, x, so_far);
	case REDUCE_DOT:
		return V_OP(multiply_add)(x, y, so_far);
	case REDUCE_SQUARED_DIFFERENCES:
		return V_OP(multiply_add)(x - y, x - y, so_far);
	case REDUCE_DIFFERENCES:
		return so_far + V_OP(abs)(x - y);
	default:
		return TYPED(join)(reduce, so_far, x);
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

/* The reduction of all lanes, in every lane. */
VEC V TYPED(join_lanes)(int reduce, V v)
{
	if (V_LANES > 8)
		v = TYPED(join)(reduce, v, SWAPPED(v, 8));
	if (V_LANES > 4)
		v = TYPED(join)(reduce, v, SWAPPED(v, 4));
	if (V_LANES > 2)
		v = TYPED(join)(reduce, v, SWAPPED(v, 2));
	return TYPED(join)(reduce, v, SWAPPED(v, 1));
}

#undef SWAPPED

VEC V TYPED(join_chains)(int reduce, const V *chains)
{
	return TYPED(join)(reduce, TYPED(join)(reduce, chains[0], chains[1]),
			   TYPED(join)(reduce, chains[2], chains[3]));
}

/* The last vector of a run overlaps the one before it. Keep `before` in the lanes already taken. */
VEC V TYPED(unless_taken)(V numbers, int64_t taken, V before, V after)
{
	return V_OP(select)(numbers < (T)taken, before, after);
}

VEC vf64 TYPED(join_wide)(int reduce, vf64 accs, vf64 x)
{
	if (TYPED(is_extreme)(reduce)) {
		vf64 extreme = reduce_is_max(reduce) ? vf64_max(x, accs) : vf64_min(x, accs);

		return (vf64)((vi64)extreme | (x != x)); /* NOLINT(misc-redundant-expression) */
	}
	return reduce == REDUCE_PRODUCT ? accs * x : accs + x;
}

VEC double TYPED(join_acc)(int reduce, double acc, double x)
{
	if (TYPED(is_extreme)(reduce))
		return TYPED(join_wide)(reduce, vf64_all(acc), vf64_all(x))[0];
	return reduce == REDUCE_PRODUCT ? acc * x : acc + x;
}

VEC void TYPED(join_to_accs)(int reduce, union scalar *accs, V x)
{
#if T_BITS == 32
	vf64 parts[] = { vf64_from_half(x, 0), vf64_from_half(x, 1) };
#else
	vf64 parts[] = { x };
#endif

	UNROLLED for (size_t i = 0; i < ARRAY_SIZE(parts); i++, accs += LANES64)
		VEC_AT(vf64, accs) = TYPED(join_wide)(reduce, VEC_AT(vf64, accs), parts[i]);
}

#define OWN_DTYPE (T_BITS == 32 ? SHMBUF_FLOAT32 : SHMBUF_FLOAT64)
#define UNROLL_WIDTH (CHAINS * V_LANES)

/* One row of each input. */
struct TYPED(row) {
	enum shmbuf_dtype dtype;
	const char *x, *y;
	bool y_repeats, x_alternates;
	int64_t ahead; /* bytes to what is prefetched */
};

VEC V TYPED(take_at)(int reduce, V so_far, struct TYPED(row) row, int64_t i)
{
	V x = row.x_alternates ? TYPED(load_alternate)(row.x, i) : TYPED(load)(row.dtype, row.x, i);
	V y = x;

	if (reduce >= REDUCE_DOT)
		y = row.y_repeats ? V_OP(all)(VEC_AT(T, row.y)) : TYPED(load)(row.dtype, row.y, i);
	return TYPED(take)(reduce, so_far, x, y);
}

VEC int64_t TYPED(stride_of)(struct TYPED(row) row)
{
	return (int64_t)element_size(row.dtype) << row.x_alternates;
}

/*
 * Whole groups of CHAINS vectors, from `*done` up to `end`. With a `share`, each chain reads its
 * own run of that length.
 */
VEC V TYPED(reduce_unrolled)(int reduce, struct TYPED(row) row, int64_t share, int64_t *done,
			     int64_t end)
{
	int64_t size = TYPED(stride_of)(row);
	V chains[CHAINS];

	UNROLLED for (int k = 0; k < CHAINS; k++) chains[k] = TYPED(start)(reduce);
	if (share) {
#pragma GCC unroll 1
		for (int64_t i = *done / CHAINS; *done + UNROLL_WIDTH <= end;
		     *done += UNROLL_WIDTH, i += V_LANES)
			UNROLLED for (int k = 0; k < CHAINS; k++) chains[k] =
				TYPED(take_at)(reduce, chains[k], row, i + k * share);
		return TYPED(join_chains)(reduce, chains);
	}
#pragma GCC unroll 1
	for (; *done + UNROLL_WIDTH <= end; *done += UNROLL_WIDTH) {
		UNROLLED for (int64_t line = 0; line < UNROLL_WIDTH * size; line += CACHE_LINE)
			__builtin_prefetch(
				(const void *)((uintptr_t)row.x + *done * size + row.ahead + line));
		UNROLLED for (int k = 0; k < CHAINS; k++) chains[k] =
			TYPED(take_at)(reduce, chains[k], row, *done + k * V_LANES);
	}
	return TYPED(join_chains)(reduce, chains);
}

/* Of a row that is at least one vector long. */
VEC double TYPED(reduce_row)(int reduce, double acc, struct TYPED(row) row, int64_t count,
			     bool splits)
{
	V so_far = TYPED(start)(reduce), rest = so_far;
	V numbers = row.x_alternates ? TYPED(alternate_numbers)() : TYPED(lane_numbers)();
	int64_t done = 0, share = splits ? count / UNROLL_WIDTH * V_LANES : 0;

	for (int sums = 1; done + UNROLL_WIDTH <= count; sums++) {
		int64_t end = TYPED(is_extreme)(reduce)
				      ? count
				      : MIN(done + SHORT_SUM * UNROLL_WIDTH, count);

		so_far = TYPED(join)(reduce, so_far,
				     TYPED(reduce_unrolled)(reduce, row, share, &done, end));
		if (sums % SHORT_SUM == 0) {
			acc = TYPED(join_acc)(reduce, acc, TYPED(join_lanes)(reduce, so_far)[0]);
			so_far = TYPED(start)(reduce);
		}
	}
#pragma GCC unroll 1
	for (; done + V_LANES <= count; done += V_LANES)
		rest = TYPED(take_at)(reduce, rest, row, done);
	if (done < count)
		rest = TYPED(unless_taken)(numbers, done + V_LANES - count, rest,
					   TYPED(take_at)(reduce, rest, row, count - V_LANES));
	return TYPED(join_acc)(reduce, acc,
			       TYPED(join_lanes)(reduce, TYPED(join)(reduce, so_far, rest))[0]);
}

/* `row` says only how the rows are stored. */
VEC void TYPED(reduce_rows_of)(int reduce, struct TYPED(row) row, const struct reduce_block *block)
{
	const struct reduce_block at = *block;
	int64_t bytes = at.width * TYPED(stride_of)(row);

	row.x = at.x;
	row.ahead = PREFETCH_DISTANCE;

	/* Prefetch the following rows, and not the gaps between them. */
	if (at.height > 1 && at.x_row_stride != bytes && bytes <= 4 * PREFETCH_DISTANCE)
		row.ahead = at.x_row_stride * (bytes < PREFETCH_DISTANCE / 2 ? 4 : 1);

	for (int64_t i = 0; i < at.height; i++, row.x += at.x_row_stride) {
		union scalar *acc = &at.accs[at.one_acc ? 0 : i];

		if (reduce >= REDUCE_DOT)
			row.y = at.y + i * at.y_row_stride;
		if (__builtin_expect(bytes >= SHORTEST_SPLIT_ROW, 0))
			acc->real = TYPED(reduce_row)(reduce, acc->real, row, at.width, true);
		else
			acc->real = TYPED(reduce_row)(reduce, acc->real, row, at.width, false);
	}
}

/* Rows that are shorter than a vector, an element at a time. */
VEC void TYPED(reduce_short_rows)(int reduce, const struct reduce_block *block)
{
	for (int64_t row = 0; row < block->height; row++) {
		const TYPED(unaligned) *x = (const void *)(block->x + row * block->x_row_stride);
		const TYPED(unaligned) *y =
			reduce < REDUCE_DOT ? x
					    : (const void *)(block->y + row * block->y_row_stride);
		union scalar *acc = &block->accs[block->one_acc ? 0 : row];
		V so_far = TYPED(start)(reduce);

#pragma GCC unroll 1
		for (int64_t i = 0; i < block->width; i++)
			so_far = TYPED(take)(reduce, so_far, V_OP(all)(x[i]),
					     V_OP(all)(y[block->y_repeats ? 0 : i]));
		acc->real = TYPED(join_acc)(reduce, acc->real, so_far[0]);
	}
}

VEC void TYPED(reduce_rows)(int reduce, const struct reduce_block *block)
{
	if (block->width < V_LANES)
		TYPED(reduce_short_rows)(reduce, block);
	else if (reduce >= REDUCE_DOT && block->y_repeats)
		TYPED(reduce_rows_of)(reduce, (struct TYPED(row)){ OWN_DTYPE, .y_repeats = true },
				      block);
	else
		TYPED(reduce_rows_of)(reduce, (struct TYPED(row)){ OWN_DTYPE }, block);
}

/* `vectors` neighbouring vectors of columns, down `height` rows. */
VEC void TYPED(reduce_down)(int reduce, enum shmbuf_dtype dtype, const struct reduce_block *at,
			    int64_t height, int64_t left, int vectors, int64_t taken)
{
	struct TYPED(row) row = { dtype, at->x, at->y };
	V chains[CHAINS];

	UNROLLED for (int k = 0; k < vectors; k++) chains[k] = TYPED(start)(reduce);
#pragma GCC unroll 1
	for (int64_t i = 0; i < height; i++, row.x += at->x_row_stride) {
		if (reduce >= REDUCE_DOT)
			row.y = at->y + i * at->y_row_stride;
		UNROLLED for (int k = 0; k < vectors; k++) chains[k] =
			TYPED(take_at)(reduce, chains[k], row, left + k * V_LANES);
	}
	if (vectors == 1)
		chains[0] = TYPED(unless_taken)(TYPED(lane_numbers)(), taken, TYPED(start)(reduce),
						chains[0]);
	UNROLLED for (int k = 0; k < vectors; k++)
		TYPED(join_to_accs)(reduce, at->accs + left + k * V_LANES, chains[k]);
}

VEC void TYPED(reduce_columns_of)(int reduce, enum shmbuf_dtype dtype,
				  const struct reduce_block *block)
{
	struct reduce_block at = *block;

	for (int64_t top = 0; top < at.height; top += COLUMN_ROWS) {
		int64_t height = MIN(COLUMN_ROWS, at.height - top), next = 0;

		at.x = block->x + top * at.x_row_stride;
		at.y = block->y + top * at.y_row_stride;
		for (; next + UNROLL_WIDTH <= at.width; next += UNROLL_WIDTH)
			TYPED(reduce_down)(reduce, dtype, &at, height, next, CHAINS, 0);
		for (; next < at.width; next += V_LANES) {
			int64_t left = MIN(next, at.width - V_LANES);

			TYPED(reduce_down)(reduce, dtype, &at, height, left, 1, next - left);
		}
	}
}

VEC void TYPED(reduce_columns)(int reduce, const struct reduce_block *block)
{
	TYPED(reduce_columns_of)(reduce, OWN_DTYPE, block);
}

/* The index of the first extreme, by a scalar loop: for short rows, and those with a NaN. */
static int64_t TYPED(search)(const TYPED(unaligned) * x, int64_t count, bool is_max)
{
	int64_t index = 0;

	for (int64_t i = 1; i < count && !TYPED(is_nan)(x[index]); i++)
		if (TYPED(beats)(x[i], x[index], is_max))
			index = i;
	return index;
}

/*
 * Each lane records which group of CHAINS vectors held its extreme, so only that group is searched
 * at the end. The sum is NaN if an element was. A block is short enough for a float to hold an
 * index exactly.
 */
struct TYPED(scan) {
	V best, indices, sum;
};

/* The row has UNROLL_WIDTH elements or more. */
VEC struct TYPED(scan) TYPED(scan_row)(int reduce, const char *x, int64_t count)
{
	struct TYPED(scan) scan = { TYPED(start)(reduce_is_max(reduce) ? REDUCE_MAX : REDUCE_MIN) };
	V here = { 0 }, last = V_OP(all)((T)(count - UNROLL_WIDTH)), v[CHAINS];

	for (int64_t next = 0; next < count;
	     next += UNROLL_WIDTH, here = V_OP(min)(here + UNROLL_WIDTH, last)) {
		int64_t left = MIN(next, count - UNROLL_WIDTH);

		prefetch_ahead(x + left * sizeof(T), CHAINS * VEC_BYTES);
		UNROLLED for (int k = 0; k < CHAINS; k++) v[k] =
			TYPED(load)(OWN_DTYPE, x, left + k * V_LANES);

		V group = TYPED(join_chains)(reduce, v);
		V_MASK wins = reduce_is_max(reduce) ? group > scan.best : group < scan.best;

		scan.indices = V_OP(max)(scan.indices, (V)(wins & (V_MASK)here));
		scan.best = TYPED(number_extreme)(reduce, scan.best, group);
		scan.sum += TYPED(join_chains)(REDUCE_SUM, v);
	}
	return scan;
}

/* Leaves the row's extreme, and the start of the first group that has it, in every lane. */
VEC void TYPED(merge_lanes)(int reduce, struct TYPED(scan) * scan)
{
	V wanted = TYPED(join_lanes)(reduce, scan->best);

	scan->indices =
		TYPED(join_lanes)(REDUCE_ARGMIN, V_OP(select)(scan->best == wanted, scan->indices,
							      V_OP(all)(INFINITY)));
	scan->best = wanted;
}

VEC int64_t TYPED(index_of_extreme)(int reduce, const struct TYPED(scan) * scan, const char *x,
				    int64_t count)
{
	if (count < UNROLL_WIDTH || V_OP(bits_ge)(scan->sum, scan->sum) != (1U << V_LANES) - 1)
		return TYPED(search)((const void *)x, count, reduce_is_max(reduce));

	int64_t left = (int32_t)scan->indices[0];
	uint64_t matches = (uint64_t)1 << (UNROLL_WIDTH - 1);

	UNROLLED for (int k = 0; k < CHAINS; k++)
	{
		V values = TYPED(load)(OWN_DTYPE, x, left + k * V_LANES);

		matches |= (uint64_t)(reduce_is_max(reduce) ? V_OP(bits_ge)(values, scan->best)
							    : V_OP(bits_ge)(scan->best, values))
			   << k * V_LANES;
	}
	return left + __builtin_ctzll(matches);
}

/* Each phase is a chain of dependent instructions, so several rows are interleaved to hide it. */
VEC void TYPED(index_in_rows)(int reduce, const struct reduce_block *block)
{
	const struct reduce_block at = *block;
	struct TYPED(scan) scans[SCANS_AT_ONCE];

	for (int64_t top = 0; top < at.height; top += SCANS_AT_ONCE) {
		int64_t rows = MIN(SCANS_AT_ONCE, at.height - top),
			scanned = at.width < UNROLL_WIDTH ? 0 : rows;

#pragma GCC unroll 1
		for (int64_t i = 0; i < scanned; i++)
			scans[i] = TYPED(scan_row)(reduce, at.x + (top + i) * at.x_row_stride,
						   at.width);
#pragma GCC unroll 1
		for (int64_t i = 0; i < scanned; i++)
			TYPED(merge_lanes)(reduce, &scans[i]);
#pragma GCC unroll 1
		for (int64_t row = top; row < top + rows; row++) {
			const char *x = at.x + row * at.x_row_stride;
			int64_t index =
				TYPED(index_of_extreme)(reduce, &scans[row - top], x, at.width);
			T extreme = VEC_AT(T, x + index * sizeof(T));

			if (TYPED(beats_acc)(reduce, extreme, &at.accs[row])) {
				at.accs[row].real = extreme;
				at.indices[row] = at.first_index + index;
			}
		}
	}
}

VEC void TYPED(reduce_windows_at)(int reduce, const struct window_block *at, const char *x,
				  char *out, int64_t left, int vectors)
{
	V chains[CHAINS];

	UNROLLED for (int k = 0; k < vectors; k++) chains[k] =
		TYPED(load)(OWN_DTYPE, x + at->offsets[0], left + k * V_LANES);
#pragma GCC unroll 1
	for (int i = 1; i < at->offset_count; i++)
		UNROLLED for (int k = 0; k < vectors; k++) chains[k] =
			TYPED(join)(reduce, chains[k],
				    TYPED(load)(OWN_DTYPE, x + at->offsets[i], left + k * V_LANES));
	UNROLLED for (int k = 0; k < vectors;
		      k++) VEC_AT(V, out + (left + k * V_LANES) * sizeof(T)) =
		reduce == REDUCE_SUM && at->divisor != 1 ? chains[k] / (T)at->divisor : chains[k];
}

VEC void TYPED(reduce_windows)(int reduce, const struct window_block *block)
{
	const struct window_block at = *block;

	for (int64_t row = 0; row < at.height; row++) {
		const char *x = at.x + row * at.x_row_stride;
		char *out = at.out + row * at.out_row_stride;
		int64_t next = 0;

		for (; next + UNROLL_WIDTH <= at.width; next += UNROLL_WIDTH)
			TYPED(reduce_windows_at)(reduce, &at, x, out, next, CHAINS);
		for (; next < at.width; next += V_LANES)
			TYPED(reduce_windows_at)(reduce, &at, x, out, MIN(next, at.width - V_LANES),
						 1);
	}
}

static void TYPED(windows)(int reduce, const struct window_block *block)
{
	if (reduce == REDUCE_SUM)
		TYPED(reduce_windows)(REDUCE_SUM, block);
	else if (reduce == REDUCE_MAX)
		TYPED(reduce_windows)(REDUCE_MAX, block);
	else
		TYPED(reduce_windows)(REDUCE_MIN, block);
}

/* As in a matrix product, each element that is loaded serves a whole row or column of the sums. */
VEC void TYPED(reduce_pairs)(int reduce, const struct pair_block *block)
{
	const char *panel = block->panel, *rows[PAIR_ROWS];
	TYPED(unaligned) *sums = block->sums;
	V chains[PAIR_ROWS][2] = { 0 };

	UNROLLED for (int i = 0; i < PAIR_ROWS; i++) rows[i] =
		block->rows + MIN(i, block->row_count - 1) * block->row_stride;
#pragma GCC unroll 2
	for (int64_t left = block->length, offset = 0; left;
	     left--, offset += block->stride, panel += 2 * VEC_BYTES) {
		V first = VEC_AT(V, panel), second = VEC_AT(V, panel + VEC_BYTES);

		UNROLLED for (int i = 0; i < PAIR_ROWS; i++)
		{
			V element = V_OP(all)(VEC_AT(T, rows[i] + offset));

			chains[i][0] = TYPED(take)(reduce, chains[i][0], element, first);
			chains[i][1] = TYPED(take)(reduce, chains[i][1], element, second);
		}
	}
	UNROLLED for (int i = 0; i < 2 * PAIR_ROWS; i++) VEC_AT(V, sums + i * V_LANES) +=
		chains[i / 2][i % 2];
}

static void TYPED(pairs)(int reduce, const struct pair_block *block)
{
	if (reduce == REDUCE_DOT)
		TYPED(reduce_pairs)(REDUCE_DOT, block);
	else if (reduce == REDUCE_SQUARED_DIFFERENCES)
		TYPED(reduce_pairs)(REDUCE_SQUARED_DIFFERENCES, block);
	else
		TYPED(reduce_pairs)(REDUCE_DIFFERENCES, block);
}

VEC void TYPED(unstaged_as)(int reduce, enum shmbuf_dtype dtype, bool by_columns,
			    const struct reduce_block *block)
{
	if (T_BITS == 64 || dtype == OWN_DTYPE)
		TYPED(reduce_rows_of)(
			reduce, (struct TYPED(row)){ OWN_DTYPE, .x_alternates = true }, block);
	else if (by_columns && dtype == SHMBUF_FLOAT16)
		TYPED(reduce_columns_of)(reduce, SHMBUF_FLOAT16, block);
	else if (by_columns)
		TYPED(reduce_columns_of)(reduce, SHMBUF_BFLOAT16, block);
	else if (dtype == SHMBUF_FLOAT16)
		TYPED(reduce_rows_of)(reduce, (struct TYPED(row)){ SHMBUF_FLOAT16 }, block);
	else
		TYPED(reduce_rows_of)(reduce, (struct TYPED(row)){ SHMBUF_BFLOAT16 }, block);
}

static void TYPED(unstaged)(int reduce, enum shmbuf_dtype dtype, bool by_columns,
			    const struct reduce_block *block)
{
	if (reduce == REDUCE_SUM)
		TYPED(unstaged_as)(REDUCE_SUM, dtype, by_columns, block);
	else if (reduce == REDUCE_SQUARES)
		TYPED(unstaged_as)(REDUCE_SQUARES, dtype, by_columns, block);
	else if (reduce == REDUCE_MAX)
		TYPED(unstaged_as)(REDUCE_MAX, dtype, by_columns, block);
	else
		TYPED(unstaged_as)(REDUCE_MIN, dtype, by_columns, block);
}

DEFINE_REDUCE(sum, REDUCE_SUM, reduce_rows, reduce_columns)
DEFINE_REDUCE(product, REDUCE_PRODUCT, reduce_rows, reduce_columns)
DEFINE_REDUCE(min, REDUCE_MIN, reduce_rows, reduce_columns)
DEFINE_REDUCE(max, REDUCE_MAX, reduce_rows, reduce_columns)
DEFINE_REDUCE(argmin, REDUCE_ARGMIN, index_in_rows, index_in_columns)
DEFINE_REDUCE(argmax, REDUCE_ARGMAX, index_in_rows, index_in_columns)
DEFINE_REDUCE(squares, REDUCE_SQUARES, reduce_rows, reduce_columns)
DEFINE_REDUCE(dot, REDUCE_DOT, reduce_rows, reduce_columns)
DEFINE_REDUCE(squared_differences, REDUCE_SQUARED_DIFFERENCES, reduce_rows, reduce_columns)
DEFINE_REDUCE(differences, REDUCE_DIFFERENCES, reduce_rows, reduce_columns)

const struct reduce_loops LOOPS_OF(reduce_loops, SUFFIX) = {
	.narrowest = V_LANES,
	LIST_REDUCE(sum, REDUCE_SUM),
	LIST_REDUCE(product, REDUCE_PRODUCT),
	LIST_REDUCE(min, REDUCE_MIN),
	LIST_REDUCE(max, REDUCE_MAX),
	LIST_REDUCE(argmin, REDUCE_ARGMIN),
	LIST_REDUCE(argmax, REDUCE_ARGMAX),
	LIST_REDUCE(squares, REDUCE_SQUARES),
	LIST_REDUCE(dot, REDUCE_DOT),
	LIST_REDUCE(squared_differences, REDUCE_SQUARED_DIFFERENCES),
	LIST_REDUCE(differences, REDUCE_DIFFERENCES),
	.windows = TYPED(windows),
	.pairs = TYPED(pairs),
	.unstaged = TYPED(unstaged),
};
