/* The arguments of the accumulate kernels. */
#ifndef CODECS_ACCUMULATE_SUM_ARGS_H
#define CODECS_ACCUMULATE_SUM_ARGS_H

#include "codecs/accumulate/sum_rule.h"
#include "codecs/encode_args.h"

/* More inputs than this are listed in device memory. */
#define INPUTS_BY_VALUE 32

struct sum_input {
	const char *data; /* of a raw input: the first element of the range */
	uint64_t size;
	enum shmbuf_dtype dtype;
	int codec;
};

/* Block b takes `tiles_per_block` tiles, from b times that on. */
struct sum_args {
	char *out;
	uint32_t *faults;	     /* zeroed; NULL if the sum cannot have any */
	int64_t first, count, total; /* the range, and the elements of a whole input */
	struct sum_rule rule;
	enum shmbuf_dtype dtype;
	uint32_t tiles_per_block, input_count;
	bool has_sparse;
	enum shmbuf_dtype alike; /* if all inputs are raw, aligned floats of one dtype: that one */
	const struct sum_input *table; /* or NULL */
	struct sum_input inputs[INPUTS_BY_VALUE];
};

#endif
