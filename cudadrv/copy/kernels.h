/* The arguments of the kernels in copy_kernels.cu. */
#ifndef CUDADRV_COPY_KERNELS_H
#define CUDADRV_COPY_KERNELS_H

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

#endif
