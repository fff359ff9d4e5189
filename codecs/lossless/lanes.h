/*
 * The block coder is written once, for lanes that run in lockstep: the 32 threads of a warp on a
 * GPU, and a single one on a CPU. Every lane takes every branch that leads to a lanes_*() call.
 */
#ifndef CODECS_LOSSLESS_LANES_H
#define CODECS_LOSSLESS_LANES_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef CUDADRV_KERNEL_CUH

#define LANES WARP
#define INLINE DEVICE

INLINE uint32_t lane()
{
	return threadIdx.x % WARP;
}

/* Makes what each lane has stored visible to the others. */
INLINE void lanes_sync()
{
	__syncwarp();
}

INLINE uint32_t lanes_first(uint32_t value)
{
	return __shfl_sync(FULL_WARP, value, 0);
}

INLINE uint32_t lanes_sum(uint32_t value)
{
	for (int distance = WARP / 2; distance; distance /= 2)
		value += __shfl_xor_sync(FULL_WARP, value, distance);
	return value;
}

INLINE uint32_t lanes_or(uint32_t value)
{
	for (int distance = WARP / 2; distance; distance /= 2)
		value |= __shfl_xor_sync(FULL_WARP, value, distance);
	return value;
}

/* The sum over the lanes before this one. */
INLINE uint32_t lanes_prefix(uint32_t value, uint32_t *total)
{
	uint32_t through = warp_running_sum(value);

	*total = __shfl_sync(FULL_WARP, through, WARP - 1);
	return through - value;
}

INLINE uint32_t count_ones(uint32_t bits)
{
	return __popc(bits);
}

INLINE uint32_t bit_length(uint32_t bits)
{
	return 32 - __clz(bits);
}

/* A GPU's accesses are aligned to their size. */
typedef uint32_t lane_u32;
typedef uint64_t lane_u64;

#else

#define LANES 1
#define INLINE static inline __attribute__((always_inline))

INLINE uint32_t lane(void)
{
	return 0;
}

INLINE void lanes_sync(void)
{
}

/* The caller checks the value and then uses it, so the compiler must not reload it from memory. */
INLINE uint32_t lanes_first(uint32_t value)
{
	__asm__("" : "+r"(value));
	return value;
}

INLINE uint32_t lanes_sum(uint32_t value)
{
	return value;
}

INLINE uint32_t lanes_or(uint32_t value)
{
	return value;
}

INLINE uint32_t lanes_prefix(uint32_t value, uint32_t *total)
{
	*total = value;
	return 0;
}

INLINE uint32_t count_ones(uint32_t bits)
{
	return __builtin_popcount(bits);
}

INLINE uint32_t bit_length(uint32_t bits)
{
	return bits ? 32 - __builtin_clz(bits) : 0;
}

typedef uint32_t lane_u32 __attribute__((aligned(1), may_alias));
typedef uint64_t lane_u64 __attribute__((aligned(1), may_alias));

#endif

#define load_u32(from) (*(const lane_u32 *)(from))
#define load_u64(from) (*(const lane_u64 *)(from))
#define store_u32(to, value) (*(lane_u32 *)(to) = (value))
#define store_u64(to, value) (*(lane_u64 *)(to) = (value))

#endif
