/*
 * The threshold and bitmap payloads, which are ND4J's messages. They send an element as a step:
 * plus or minus the threshold, rounded to the tensor's dtype. Both are little-endian 32-bit words.
 * For n elements, they are:
 *
 *   word   threshold                   bitmap
 *   0      the number of entries       n
 *   1      n                           n
 *   2      the threshold, as float32   the same
 *   3      0                           1
 *   4 on   the entries                 n / 16 + 1 words of marks
 *
 * A threshold message lists positions, counted from 1 and negated for a step down, in ascending
 * order. A bitmap has a word of marks for each 16 elements: bit b is the hit, and bit b + 16 the
 * sign, of the b-th. A hit is a step up, with the sign a step down; the sign alone is half a step
 * down.
 *
 * If any value was not finite, a side map follows. It has a word of marks for each 16 elements,
 * whose step is infinity and whose half step is NaN.
 */
#ifndef CODECS_SPARSE_FORMAT_H
#define CODECS_SPARSE_FORMAT_H

#include "codecs/codec.h"
#include "codecs/encode_args.h"

#define MARKS_PER_WORD 16
#define MARK_HIT 1U
#define MARK_SIGN 0x10000U

enum nd4j_format {
	ND4J_THRESHOLD = 0,
	ND4J_BITMAP = 1,
};

struct sparse_header {
	int32_t entries; /* a bitmap repeats `count` */
	int32_t count;
	float threshold;
	int32_t format;
};

SCALAR uint64_t marks_size(uint64_t count)
{
	return (count + MARKS_PER_WORD - 1) / MARKS_PER_WORD * 4;
}

/* Of the whole message. ND4J's bitmap has a spare word if 16 divides the count. */
SCALAR uint64_t bitmap_size(uint64_t count)
{
	return sizeof(struct sparse_header) + (count / MARKS_PER_WORD + 1) * 4;
}

SCALAR uint64_t threshold_size(uint64_t entries)
{
	return sizeof(struct sparse_header) + entries * 4;
}

SCALAR bool is_sparse_codec(int codec)
{
	return codec == SHMBUF_CODEC_THRESHOLD || codec == SHMBUF_CODEC_BITMAP;
}

/* Without the side map. */
SCALAR uint64_t message_size(struct sparse_header header)
{
	return header.format == ND4J_BITMAP ? bitmap_size(header.count)
					    : threshold_size(header.entries);
}

/* What is wrong with the header of a payload of `size` bytes for `count` elements, or NULL. */
SCALAR const char *header_problem(struct sparse_header header, int codec, uint64_t size,
				  int64_t count)
{
	bool bitmap = codec == SHMBUF_CODEC_BITMAP;

	if (header.format != (bitmap ? ND4J_BITMAP : ND4J_THRESHOLD))
		return "its header names another format";
	if (header.count != count || (uint32_t)header.entries > count ||
	    (bitmap && header.entries != header.count))
		return "its header has other counts";
	if (!(header.threshold > 0 && header.threshold <= FLT_MAX))
		return "its threshold is not a positive number";
	if (size != message_size(header) && size != message_size(header) + marks_size(count))
		return "its size does not match its header";
	return NULL;
}

SCALAR struct mark_values mark_values_for(float threshold, enum shmbuf_dtype dtype)
{
	float step = f32_round_to(dtype, threshold);
	struct mark_values values = { step, f32_round_to(dtype, step * 0.5F), 0 };

	return values;
}

/* The side map is added to the values, so an unmarked element is -0, which changes none. */
SCALAR struct mark_values side_map_values(void)
{
	struct mark_values values = { INFINITY, NAN, -0.0F };

	return values;
}

SCALAR uint32_t side_mark_of(double value)
{
	return value > 0 ? MARK_HIT : value < 0 ? MARK_HIT | MARK_SIGN : MARK_SIGN;
}

/* Counted from 1. */
SCALAR uint32_t entry_position(int32_t entry)
{
	return entry < 0 ? -(uint32_t)entry : (uint32_t)entry;
}

/* Each entry is read once, since it may be changing. */
SCALAR int32_t entry_at(const char *entries, uint64_t index)
{
#ifdef __CUDACC__
	return ((const int32_t *)entries)[index];
#else
	typedef int32_t loose __attribute__((aligned(1), may_alias));

	return ((const volatile loose *)entries)[index];
#endif
}

/* How many entries are for elements before `first`. */
SCALAR uint32_t entries_before(const char *entries, uint32_t entry_count, uint64_t first)
{
	uint32_t low = 0, high = first ? entry_count : 0;

	while (low < high) {
		uint32_t middle = low + (high - low) / 2;

		if (entry_position(entry_at(entries, middle)) <= first)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* What a scan of the values found. */
struct sparse_totals {
	unsigned long long peak_bits; /* of the largest finite magnitude, as a double */
	uint32_t marked;
	uint32_t not_finite; /* any but 0 if there was such a value */
};

enum scan_mode {
	SCAN_MARK = 1 << 0,   /* write the marks and count them; else they are read */
	SCAN_UPDATE = 1 << 1, /* leave in the residual what the marks do not send */
	SCAN_UNDO = 1 << 2,   /* reverse that */
};

/* For the kernels. Block b takes `tiles_per_block` tiles, from b times that on. */
struct sparse_args {
	struct encode_source source;
	uint32_t *marks, *side_map, *block_counts;
	int32_t *entries;
	struct sparse_totals *totals;
	uint32_t tiles_per_block, most_entries;
	struct mark_values values;
	unsigned mode;
	bool drop_rest; /* unmark the elements that have no entry */
};

DECLARE_KERNEL(scan_sparse_f32, struct sparse_args, TILE_THREADS)
DECLARE_KERNEL(scan_sparse_f64, struct sparse_args, TILE_THREADS)
DECLARE_KERNEL(find_peak_f32, struct sparse_args, TILE_THREADS)
DECLARE_KERNEL(find_peak_f64, struct sparse_args, TILE_THREADS)
DECLARE_KERNEL(list_entries, struct sparse_args, TILE_THREADS)

#endif
