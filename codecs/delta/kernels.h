/* The loops of `delta`, for words of 1, 2, 4 or 8 bytes at any alignment. */
#ifndef CODECS_DELTA_KERNELS_H
#define CODECS_DELTA_KERNELS_H

#include <stddef.h>
#include <stdint.h>

/* find() takes this many bytes at a time, and may write this many offsets past the last. */
#define DELTA_FIND_STEP 512
#define DELTA_FIND_OVERRUN 16

/* Offsets and sizes are in bytes, and gaps in words. */
struct delta_kernels {
	uint64_t (*hash)(const void *data, size_t size);

	/*
	 * List the words that differ, from `*at` on, until there are `wanted` or more, or `size` is
	 * reached. Returns how many there are, and moves `*at` on.
	 */
	uint32_t (*find)(uint32_t *offsets, uint32_t wanted, const uint8_t *raw,
			 const uint8_t *base, uint32_t *at, uint32_t size, uint32_t word_size);

	/* The stored differences of the listed words, and the gaps before all but the first. */
	void (*gather)(uint8_t *differences, uint32_t *gaps, const uint8_t *raw,
		       const uint8_t *base, const uint32_t *offsets, uint32_t count,
		       uint32_t word_size);

	/* The words up to and with the last change; and making those changes. */
	uint64_t (*span)(const uint32_t *gaps, uint32_t count);
	void (*scatter)(uint8_t *raw, const uint8_t *differences, const uint32_t *gaps,
			uint32_t count, uint32_t word_size);

	/* Word by word. `to` may be `a`. */
	void (*subtract)(uint8_t *to, const uint8_t *a, const uint8_t *b, uint32_t size,
			 uint32_t word_size);
	void (*add)(uint8_t *to, const uint8_t *a, const uint8_t *b, uint32_t size,
		    uint32_t word_size);
};

#endif
