/* The kernels in kernels.cu, and their arguments. */
#ifndef CUDADRV_COPY_KERNELS_H
#define CUDADRV_COPY_KERNELS_H

#include "cudadrv/launch.h"
#include "shmbuf/base/host_device.h"

#include <stdint.h>

#define COPY_MAX_AXES 17 /* a tensor's, and the bytes of an element */
#define COPY_THREADS 256
#define COPY_TILE 32
#define COPY_AHEAD 4  /* words that a thread of copy_words loads before it stores any */
#define COPY_PIECE 16 /* bytes that a thread of copy_pieces stores at once */

struct copy_axis {
	uint64_t size;
	int64_t to_stride, from_stride; /* in bytes */
};

/* Axis 0 is the target's fastest. For copy_tiles, axis 1 is the source's. */
struct copy_args {
	char *to;
	const char *from;
	uint64_t count; /* of words, pieces or tiles */
	uint32_t word_size;
	uint32_t rank;
	struct copy_axis axes[COPY_MAX_AXES];
};

/* The most pieces that a row along axis 0 overlaps, wherever it starts. */
HOST_DEVICE uint64_t copy_pieces_in_row(const struct copy_args *args)
{
	return ((args->axes[0].size - 1) * args->word_size + 2 * COPY_PIECE - 1) / COPY_PIECE;
}

struct write_args {
	char *to;
	uint32_t size;
	char bytes[2036];
};

DECLARE_KERNEL(copy_words, struct copy_args, COPY_THREADS)
DECLARE_KERNEL(copy_pieces, struct copy_args, COPY_THREADS)
DECLARE_KERNEL(copy_tiles, struct copy_args, COPY_THREADS)
DECLARE_KERNEL(write_bytes, struct write_args, COPY_THREADS)

#endif
