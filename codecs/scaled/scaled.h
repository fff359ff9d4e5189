#ifndef CODECS_SCALED_SCALED_H
#define CODECS_SCALED_SCALED_H

#include "codecs/encode.h"

struct scaled_kernels {
	encode_write_fn *write;
	void (*read)(const struct payload *payloads, size_t payload_count, int64_t first,
		     size_t count, void *values, enum put put);
};

ISA_DECLARE(const struct scaled_kernels, scaled_kernels);

#endif
