/*
 * Slow and plain statements of what the kernels must do, which share no code with them. A long
 * double holds every value of every dtype. Tensors here are contiguous and on the host.
 */
#ifndef TESTS_CODECS_REFERENCE_H
#define TESTS_CODECS_REFERENCE_H

#include <shmbuf/shmbuf.h>

bool is_float(enum shmbuf_dtype dtype);

/* What the low bits of `code` stand for. */
long double value_of_code(enum shmbuf_dtype dtype, uint64_t code);

/* The cast: nearest even, saturating for integers and float8_e4m3fn. */
uint64_t code_of_value(enum shmbuf_dtype dtype, long double value);
double rounded(enum shmbuf_dtype dtype, double value);
double largest_of(enum shmbuf_dtype dtype);

uint64_t code_at(const struct shmbuf_tensor *tensor, int64_t index);
void set_code(struct shmbuf_tensor *tensor, int64_t index, uint64_t code);
long double value_at(const struct shmbuf_tensor *tensor, int64_t index);
void set_value(struct shmbuf_tensor *tensor, int64_t index, long double value);

/* An element of a scaled codec's payload, as codecs/scaled/format.h lays it out. */
double scaled_value_at(const struct shmbuf_tensor *encoded, int64_t index);

struct sparse_rule {
	float threshold;
	bool bitmap, half_steps;
	double clip;
	uint64_t limit;
};

/*
 * Fill the zeroed `words` with a threshold or bitmap payload, and `decoded` with what it stands
 * for. `residual` may be NULL. Returns the payload's size.
 */
uint64_t reference_sparse(uint32_t *words, struct shmbuf_tensor *decoded,
			  const struct shmbuf_tensor *input, struct shmbuf_tensor *residual,
			  struct sparse_rule rule);

#endif
