/* Copying a rectangle of elements with any strides, on the calling thread. */
#ifndef SHMBUF_TENSOR_BLOCK_H
#define SHMBUF_TENSOR_BLOCK_H

#include "shmbuf/base/util.h"
#include "shmbuf/simd/isa.h"

/* An output this large is written past the caches, where it would only evict the inputs. */
#define SMALLEST_STREAMED (16 * MIB)

/* Strides are in bytes: to the next element of a row, and to the next row. */
struct grid {
	char *data;
	int64_t stride, row_stride;
};

struct block_kernels {
	/* The two do not overlap. `size` is that of an element: 1, 2, 4, 8, 16 or 32. */
	void (*copy)(struct grid to, struct grid from, int64_t width, int64_t height, int64_t size);

	/* memcpy() past the caches. Call stream_end() before another thread may read the bytes. */
	void (*stream)(char *to, const char *from, size_t size);
	void (*stream_end)(void);
};

ISA_DECLARE(const struct block_kernels, block_kernels);

#endif
