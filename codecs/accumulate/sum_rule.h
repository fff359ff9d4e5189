/* The arithmetic of a sum, which the CPU and the GPU both follow. */
#ifndef CODECS_ACCUMULATE_SUM_RULE_H
#define CODECS_ACCUMULATE_SUM_RULE_H

#include "shmbuf/simd/scalar.h"

struct sum_rule {
	uint64_t divisor;
	double scale;
	enum shmbuf_dtype work; /* float32, float64, or int64 for all integers */
	bool add;
	bool is_cast;	  /* of one input: integers saturate */
	bool finite_only; /* of floats: any other result becomes 0 */
	bool wide;	  /* of integers: the running total may not fit int64 */

	/* The result must lie from the first's least value to the second's greatest. 0: it will. */
	enum shmbuf_dtype min_of, max_of;
};

/* What a pass found wrong, as bits that threads can OR together. */
enum sum_fault {
	SUM_TOO_LOW = 1,
	SUM_TOO_HIGH = 2,
};

SCALAR struct integer_range rule_limits(const struct sum_rule *rule)
{
	struct integer_range limits = { integer_range_of(rule->min_of).min,
					integer_range_of(rule->max_of).max };

	return limits;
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

#endif
