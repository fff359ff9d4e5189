/* Sums and means of raw or encoded tensors. docs/codecs.md has examples. */
#ifndef SHMBUF_ACCUMULATE_H
#define SHMBUF_ACCUMULATE_H

#include <shmbuf/message.h>

/** A range of encoded inputs starts at a multiple of this many elements. */
#define SHMBUF_RANGE_ALIGNMENT 4096

enum shmbuf_reduction {
	SHMBUF_SUM = 0,
	SHMBUF_MEAN = 1,
};

struct shmbuf_accumulate_options {
	enum shmbuf_reduction op;
	uint64_t mean_of; /* what a mean divides by; 0: the number of inputs */
	bool has_scale;
	double scale;
	bool add;	 /* on top of what `out` holds */
	bool write_back; /* also store the result in every input; they must be raw and writable */

	/* Of a zeroed `out`. By default the inputs' dtype, and the first input's device. */
	enum shmbuf_dtype dtype;
	struct shmbuf_pool *pool;

	/*
	 * With a `count`, only the elements from `first` on, in C order, take part. `out` then has
	 * `count` elements in any shape.
	 */
	int64_t first;
	int64_t count;

	shmbuf_stream stream;

	/* A zeroed `out` gets the first input's order of axes, and not C order. That is faster. */
	bool keep_layout;
	uint64_t reserved[3];
};

/**
 * out = scale * (x1 + ... + xk), in one pass and in input order. Each input may be raw or encoded,
 * on the host or any GPU, and may be `out` itself. They have one shape and one dtype; where the
 * dtype of `out` is given, any mix of floats or any mix of integers will do.
 *
 * Floats are added in float32, or in float64 if the inputs or `out` are. A mean divides the sum
 * before it is scaled. With `add`, a sum that is neither divided nor scaled starts from `out`, so
 * adding inputs in several calls to a tensor of shmbuf_accumulator_dtype() gives the bits of one
 * call. Finish with that tensor as the only input, and `mean_of`.
 *
 * Integers are added exactly, and a mean is rounded to nearest even. A scale needs a float `out`. A
 * bool `out` is true where the result is not 0, so a sum of bools is their logical or.
 *
 * On a GPU the call waits for its stream if it has to check the range of integers, which the dtypes
 * often make needless, or a threshold, bitmap or lossless payload.
 *
 * @return 0; -ERANGE if an integer result does not fit `out`, or with `write_back` an input; or
 *         -EBADMSG for a malformed payload. The inputs are then unchanged. So is `out`, if it is an
 *         input or `add` or `write_back` is set.
 */
SHMBUF_API int shmbuf_accumulate(struct shmbuf_tensor *out, const struct shmbuf_tensor *inputs,
				 size_t count, const struct shmbuf_accumulate_options *options);

/**
 * shmbuf_accumulate() for each name of `count` messages, in one pass. They have the same names, in
 * any order, and so has `out` if it has entries. A zeroed `out` becomes a new message, with the
 * first input's order, meta and structure. There are no ranges.
 *
 * Tied tensors are summed once. A new result ties what every input does. Where a given `out` ties
 * two names, each input must have the same values for both.
 *
 * @return As shmbuf_accumulate(), whose promises after a failure hold for the whole of `out`; or
 *         -EINVAL, before anything is written, if the messages differ. The error names the tensor.
 */
SHMBUF_API int shmbuf_message_accumulate(struct shmbuf_message *out,
					 const struct shmbuf_message *inputs, size_t count,
					 const struct shmbuf_accumulate_options *options);

/** float32, float64, int64 or uint64: what holds a sum of `dtype`. SHMBUF_NO_DTYPE if none does. */
SHMBUF_API enum shmbuf_dtype shmbuf_accumulator_dtype(enum shmbuf_dtype dtype);

#endif
