/* The checksum and byte-swap loops, compiled for each instruction set. */
#include "codecs/files/bytes.h"
#include "shmbuf/simd/isa.h"

#include <string.h>

/* Compiled here, xxHash takes the vector width of the tier. */
#define XXH_INLINE_ALL
#include <xxhash.h>

static uint64_t hash(const void *data, size_t size, uint64_t seed)
{
	return XXH3_64bits_withSeed(data, size, seed);
}

#define DEFINE_SWAP(bits)                                                                          \
	static void swap##bits(char *restrict to, const char *restrict from, size_t size)          \
	{                                                                                          \
		uint##bits##_t word;                                                               \
                                                                                                   \
		for (size_t i = 0; i < size / sizeof(word); i++) {                                 \
			memcpy(&word, from + i * sizeof(word), sizeof(word));                      \
			word = __builtin_bswap##bits(word);                                        \
			memcpy(to + i * sizeof(word), &word, sizeof(word));                        \
		}                                                                                  \
	}
DEFINE_SWAP(16)
DEFINE_SWAP(32)
DEFINE_SWAP(64)

static void swap(char *to, const char *from, size_t size, size_t word_size)
{
	if (word_size == 2)
		swap16(to, from, size);
	else if (word_size == 4)
		swap32(to, from, size);
	else if (word_size == 8)
		swap64(to, from, size);
	else if (word_size == 16)
		for (size_t i = 0; i < size; i++)
			to[i] = from[i ^ 15];
	else
		memcpy(to, from, size);
}

const struct byte_kernels ISA(byte_kernels) = { .hash = hash, .swap = swap };
