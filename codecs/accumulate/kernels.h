/* The arithmetic of a sum, which the CPU and the GPU both follow, and the GPU's kernels. */
#ifndef CODECS_ACCUMULATE_KERNELS_H
#define CODECS_ACCUMULATE_KERNELS_H

#include "codecs/encode_args.h"

struct sum_rule {
	uint64_t divisor;
	double scale;
	enum shmbuf_dtype work; /* float32, float64, or int64 for all integers */
	bool add;
	bool is_cast;	  /* of one input: integers saturate */
	bool finite_only; /* of floats: any other result becomes 0 */

	/* The dtypes whose minimum and maximum bound the result; 0 if it needs no check. */
	enum shmbuf_dtype min_of, max_of;
};

/* What a pass found wrong, as bits that threads can OR together. */
#define SUM_TOO_LOW 1U
#define SUM_TOO_HIGH 2U
#define SUM_MALFORMED(codec) (4U << (codec))

SCALAR struct integer_range rule_limits(const struct sum_rule *rule)
{
	struct integer_range limits = { integer_range_of(rule->min_of).min,
					integer_range_of(rule->max_of).max };

	return limits;
}

SCALAR unsigned integer_faults(__int128 value, struct integer_range limits)
{
	return (value < limits.min ? SUM_TOO_LOW : 0) | (value > limits.max ? SUM_TOO_HIGH : 0);
}

/* For a float result that is written back to integers, and so rounded. */
SCALAR unsigned float_faults(double value, struct integer_range limits)
{
	return (value >= (double)limits.min - 0.5 ? 0 : SUM_TOO_LOW) |
	       (value < (double)limits.max + 0.5 ? 0 : SUM_TOO_HIGH);
}

SCALAR bool rule_rescales(const struct sum_rule *rule)
{
	return rule->divisor != 1 || rule->scale != 1;
}

/* Rounded to nearest even. */
SCALAR __int128 integer_quotient(__int128 total, uint64_t divisor)
{
	unsigned __int128 magnitude = total < 0 ? -total : total;
	unsigned __int128 quotient =
		magnitude >> 64 ? magnitude / divisor : (uint64_t)magnitude / divisor;
	uint64_t remainder = (uint64_t)magnitude - (uint64_t)quotient * divisor;

	quotient += remainder + ((uint64_t)quotient & 1) > divisor - remainder;
	return total < 0 ? -(__int128)quotient : (__int128)quotient;
}

SCALAR double f64_from_i128(__int128 total)
{
	unsigned __int128 magnitude = total < 0 ? -total : total;
	double value = (double)(uint64_t)(magnitude >> 64) * 0x1p64 + (double)(uint64_t)magnitude;

	return total < 0 ? -value : value;
}

/* More inputs than this are listed in device memory. */
#define INPUTS_BY_VALUE 32

struct sum_input {
	const char *data; /* of a raw input: the first element of the range */
	uint64_t size;
	enum shmbuf_dtype dtype;
	uint16_t codec;
	uint16_t slots; /* of shared memory, that a tile of it is unpacked into */
};

/* A block has a slot for each warp, or as many as fit in 48 KiB beside its other shared memory. */
#define MAX_SLOTS (TILE_THREADS / 32)
#define SLOT_MEMORY (46 * 1024)
#define THRESHOLD_SLOT_SIZE 1056

/* Block b takes `tiles_per_block` tiles, from b times that on. */
struct sum_args {
	char *out;
	uint32_t *faults;	     /* zeroed; NULL if the sum cannot have any */
	int64_t first, count, total; /* the range, and the elements of a whole input */
	struct sum_rule rule;
	enum shmbuf_dtype dtype;
	uint32_t tiles_per_block, input_count;
	uint32_t slot_count, slot_size;
	bool has_threshold;
	enum shmbuf_dtype alike; /* if alike.cuh can add the inputs: the dtype that they store */
	const struct sum_input *table; /* or NULL */
	struct sum_input inputs[INPUTS_BY_VALUE];
};

DECLARE_KERNEL(check_sparse, struct sum_args, TILE_THREADS)
DECLARE_KERNEL(sum_f32, struct sum_args, TILE_THREADS)
DECLARE_KERNEL(sum_f32_lossless, struct sum_args, TILE_THREADS)
DECLARE_KERNEL(sum_f64, struct sum_args, TILE_THREADS)
DECLARE_KERNEL(sum_integers, struct sum_args, TILE_THREADS)

#endif
