/* Free blocks by size, with constant-time insertion, removal and good fit. */
#ifndef SHMBUF_MEMORY_BINS_H
#define SHMBUF_MEMORY_BINS_H

#include <shmbuf/pool.h>

#include <sys/queue.h>

/* A row for each power of two, cut into 16 columns. */
#define BIN_COLUMN_BITS 4
#define BIN_COLUMNS (1 << BIN_COLUMN_BITS)
#define BIN_ROWS 48

struct extent {
	uint64_t size; /* a multiple of SHMBUF_ALIGNMENT, and not 0 */
	LIST_ENTRY(extent) in_bin;
};

struct bins {
	uint64_t rows_in_use;
	uint16_t columns_in_use[BIN_ROWS];
	LIST_HEAD(, extent) lists[BIN_ROWS * BIN_COLUMNS];
};

static inline unsigned bin_of(uint64_t size)
{
	unsigned top_bit = 63 - __builtin_clzll(size);

	return (top_bit - __builtin_ctz(SHMBUF_ALIGNMENT)) * BIN_COLUMNS +
	       (size >> (top_bit - BIN_COLUMN_BITS) & (BIN_COLUMNS - 1));
}

static inline void bins_insert(struct bins *bins, struct extent *extent)
{
	unsigned bin = bin_of(extent->size);

	LIST_INSERT_HEAD(&bins->lists[bin], extent, in_bin);
	bins->columns_in_use[bin / BIN_COLUMNS] |= 1U << bin % BIN_COLUMNS;
	bins->rows_in_use |= (uint64_t)1 << bin / BIN_COLUMNS;
}

static inline void bins_remove(struct bins *bins, struct extent *extent)
{
	unsigned bin = bin_of(extent->size);

	LIST_REMOVE(extent, in_bin);
	if (!LIST_EMPTY(&bins->lists[bin]))
		return;
	bins->columns_in_use[bin / BIN_COLUMNS] &= ~(1U << bin % BIN_COLUMNS);
	if (!bins->columns_in_use[bin / BIN_COLUMNS])
		bins->rows_in_use &= ~((uint64_t)1 << bin / BIN_COLUMNS);
}

static inline struct extent *bins_first_above(const struct bins *bins, unsigned bin)
{
	unsigned row = bin / BIN_COLUMNS;
	unsigned columns = bins->columns_in_use[row] & ~1U << bin % BIN_COLUMNS;

	if (!columns) {
		uint64_t rows = bins->rows_in_use & ~(uint64_t)1 << row;

		if (!rows)
			return NULL;
		row = __builtin_ctzll(rows);
		columns = bins->columns_in_use[row];
	}
	return LIST_FIRST(&bins->lists[row * BIN_COLUMNS + __builtin_ctz(columns)]);
}

/* An extent of at least `size` bytes, left in its bin; NULL only if there is none. */
static inline struct extent *bins_find(const struct bins *bins, uint64_t size)
{
	unsigned bin = bin_of(size);
	struct extent *extent = LIST_FIRST(&bins->lists[bin]);

	if (extent && extent->size >= size)
		return extent;

	struct extent *larger = bins_first_above(bins, bin);

	if (larger)
		return larger;
	while (extent && extent->size < size)
		extent = LIST_NEXT(extent, in_bin);
	return extent;
}

#endif
