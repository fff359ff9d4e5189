/*
 * What a kernel may use. Every .cu file includes this first. nvcc builds the file for GPUs, and the
 * host's C++17 compiler builds it again for the simulated driver.
 *
 *     DEFINE_KERNEL(scale)
 *     {
 *             for (uint64_t i = grid_thread(); i < args.count; i += grid_threads())
 *                     args.out[i] = 2 * args.in[i];
 *     }
 *
 * Declare the kernel, under a name that is unique in the library, as launch.h says, and add the
 * file with `cuda_sources += files('scale.cu')`. Helpers are `DEVICE`, and may be templates; those
 * shared with C are `HOST_DEVICE`. elements.cuh loads and stores elements by dtype. Constant tables
 * are `static __device__ const`.
 *
 * The target is compute capability 7.5, without fused multiply-add or flush to zero. Include no
 * other CUDA header: they are slow to compile, and the simulator has only these:
 *
 *   threadIdx, blockDim (x), blockIdx, gridDim (x, y), __shared__, DYNAMIC_SHARED(), __align__
 *   __syncthreads, __syncthreads_or, _and, _count, __syncwarp, __threadfence, __threadfence_block
 *   __shfl_sync, __shfl_up_sync, _down_, _xor_, __ballot_sync, __any_sync, __all_sync,
 *   __match_any_sync; atomicAdd, Sub, Min, Max, And, Or, Xor, Exch, CAS
 *   uint2, uint4, int2, int4, float2, float4, double2, ulonglong2, ushort4, uchar4, their make_*()
 *   __ldg, __ldcs, __ldcg, __stcs; __popc, __clz, __ffs, __brev and their ll forms, __byte_perm,
 *   __funnelshift_l, _r, __umulhi, __umul64hi, unsigned __dp4a, min, max, memcpy, <math.h>
 *   __float_as_uint and its kin, __float2int_rn, __fadd_rn, __fmul_rn, __fdiv_rn, __dadd_rn, ...
 *   half_to_float(), float_to_half() and spread_signs(), below
 *
 * The simulator runs one block at a time, blocks and threads in changing order, so a block never
 * waits for another. It checks the bounds, alignment and reachability of every access, fills shared
 * and fresh memory with junk, and refuses a barrier that only some threads reach.
 */
#ifndef CUDADRV_KERNEL_CUH
#define CUDADRV_KERNEL_CUH

#include <math.h>
#include <stdint.h>
#include <string.h>

#define WARP 32
#define FULL_WARP 0xffffffffu

#ifdef __CUDACC__

#define DEVICE static __device__ __forceinline__

/* A grid constant is read in place, so indexing an array in `args` makes no copy of it. */
#define KERNEL(name, type, max_threads)                                                            \
	extern "C" __global__ void __launch_bounds__(max_threads)                                  \
		name(const __grid_constant__ type args)

#define DYNAMIC_SHARED(type, name)                                                                 \
	extern __shared__ __align__(16) unsigned char dynamic_shared[];                            \
	type *name = (type *)dynamic_shared

DEVICE float half_to_float(uint16_t bits)
{
	float value;

	asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
	return value;
}

/* To nearest even. Any NaN becomes 0x7fff. */
DEVICE uint16_t float_to_half(float value)
{
	uint16_t bits;

	asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
	return bits;
}

/* Each byte becomes 255 if its top bit is set, and else 0. */
DEVICE uint32_t spread_signs(uint32_t bytes)
{
	asm("prmt.b32 %0, %0, 0, 0xba98;" : "+r"(bytes));
	return bytes;
}

#else
#include "tests/cuda/sim/intrinsics.cuh"
#endif

#include "cudadrv/launch.h"
#include "shmbuf/base/host_device.h"

/* To cap its registers, a kernel may instead give KERNEL() a multiple of its threads. */
#define DEFINE_KERNEL(name) KERNEL(name, name##_kernel_args, name##_kernel_threads)

#ifdef __CUDACC__
#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#else
#define UNROLLED
#define ROLLED
#endif

/* Unrolled, so that what it indexes stays in registers. */
#define EACH(i, count) UNROLLED for (int i = 0; i < (count); i++)

/* For long code, of which there should be one copy. */
#define DEVICE_CALL static __device__ __attribute__((noinline, unused))

/* Divide `index` by `base`, and return the remainder. In 32 bits if possible, which is far faster.
 */
DEVICE uint64_t take_digit(uint64_t &index, uint64_t base)
{
	uint64_t rest = (index | base) >> 32 ? index / base : (uint32_t)index / (uint32_t)base;
	uint64_t digit = index - rest * base;

	index = rest;
	return digit;
}

/* The sum of `value` over this lane and those before it. */
DEVICE uint32_t warp_running_sum(uint32_t value)
{
	EACH(bit, 5) {
		uint32_t below = __shfl_up_sync(FULL_WARP, value, 1 << bit);

		value += threadIdx.x % WARP >= 1U << bit ? below : 0;
	}
	return value;
}

DEVICE uint64_t grid_thread()
{
	return (uint64_t)blockIdx.x * blockDim.x + threadIdx.x;
}

DEVICE uint64_t grid_threads()
{
	return (uint64_t)gridDim.x * blockDim.x;
}

#endif
