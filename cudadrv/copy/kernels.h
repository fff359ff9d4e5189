/* The kernels in kernels.cu, and their arguments. */
#ifndef CUDADRV_COPY_KERNELS_H
#define CUDADRV_COPY_KERNELS_H

#include "cudadrv/launch.h"

#include <stdint.h>

#define COPY_MAX_AXES 17 /* a tensor's, and the bytes of an element */
#define COPY_THREADS 256
#define COPY_TILE 32

struct copy_axis {
	uint64_t size;
	int64_t to_stride, from_stride; /* in bytes */
};

/* Axis 0 is the target's fastest. For copy_tiles, axis 1 is the source's. */
struct copy_args {
	char *to;
	const char *from;
	uint64_t count; /* of words, or of tiles */
	uint32_t word_size;
	uint32_t rank;
	struct copy_axis axes[COPY_MAX_AXES];
};

struct write_args {
	char *to;
	uint32_t size;
	char bytes[2036];
};

DECLARE_KERNEL(copy_words, struct copy_args, COPY_THREADS)
DECLARE_KERNEL(copy_tiles, struct copy_args, COPY_THREADS)
DECLARE_KERNEL(write_bytes, struct write_args, COPY_THREADS)

#endif
