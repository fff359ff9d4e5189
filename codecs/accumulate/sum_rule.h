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
};

SCALAR bool rule_rescales(const struct sum_rule *rule)
{
	return rule->divisor != 1 || rule->scale != 1;
}

/* Rounded to nearest even, and cut to 64 bits. */
SCALAR uint64_t integer_quotient(__int128 total, uint64_t divisor)
{
	unsigned __int128 magnitude = total < 0 ? -total : total;
	uint64_t quotient =
		magnitude >> 64 ? (uint64_t)(magnitude / divisor) : (uint64_t)magnitude / divisor;
	uint64_t remainder = (uint64_t)magnitude - quotient * divisor;

	quotient += remainder + (quotient & 1) > divisor - remainder;
	return total < 0 ? -quotient : quotient;
}

SCALAR double f64_from_i128(__int128 total)
{
	unsigned __int128 magnitude = total < 0 ? -total : total;
	double value = (double)(uint64_t)(magnitude >> 64) * 0x1p64 + (double)(uint64_t)magnitude;

	return total < 0 ? -value : value;
}

SCALAR __int128 i128_from_element(uint64_t widened, enum shmbuf_dtype dtype)
{
	return dtype == SHMBUF_UINT64 ? (__int128)widened : (__int128)(int64_t)widened;
}

#endif
