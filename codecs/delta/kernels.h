/* The loops of `delta`, for words of 1, 2, 4 or 8 bytes at any alignment. */
#ifndef CODECS_DELTA_KERNELS_H
#define CODECS_DELTA_KERNELS_H

#include <stdint.h>

/* find() may write this many offsets beyond those that it was asked for. */
#define DELTA_FIND_OVERRUN 64

/* Offsets and sizes are in bytes. */
struct delta_kernels {
	/*
	 * List the words that differ, from `*at` on, until there are `wanted` or more, or `size` is
	 * reached. Returns how many there are, and moves `*at` on.
	 */
	uint32_t (*find)(uint32_t *offsets, uint32_t wanted, const uint8_t *raw,
			 const uint8_t *base, uint32_t *at, uint32_t size, uint32_t word_size);

	/* The stored differences of the listed words; and the reverse, in place. */
	void (*gather)(uint8_t *differences, const uint8_t *raw, const uint8_t *base,
		       const uint32_t *offsets, uint32_t count, uint32_t word_size);
	void (*scatter)(uint8_t *raw, const uint8_t *differences, const uint32_t *offsets,
			uint32_t count, uint32_t word_size);

	/* Word by word. `to` may be `a`. */
	void (*subtract)(uint8_t *to, const uint8_t *a, const uint8_t *b, uint32_t size,
			 uint32_t word_size);
	void (*add)(uint8_t *to, const uint8_t *a, const uint8_t *b, uint32_t size,
		    uint32_t word_size);
};

#endif
