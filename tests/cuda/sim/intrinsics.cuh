/* The part of CUDA C++ that kernel.cuh lists, for the host's compiler. */
#ifndef TESTS_CUDA_INTRINSICS_CUH
#define TESTS_CUDA_INTRINSICS_CUH

#include "tests/cuda/sim/kernel_abi.h"

#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

#define DEVICE static inline

#define KERNEL(name, type, max_threads)                                                            \
	static_assert(sizeof(type) <= 4096 && (max_threads) <= 1024, "past a GPU's limits");       \
	static void name##_body(const type &args);                                                 \
	extern "C" __attribute__((visibility("default"))) const CUfunc_st cusim_kernel_##name = {  \
		#name, [](const void *args) { name##_body(*(const type *)args); }, sizeof(type),   \
		max_threads                                                                        \
	};                                                                                         \
	static void name##_body(const type &args)

#define DYNAMIC_SHARED(type, name) type *name = (type *)sim_dynamic_shared()

#define threadIdx sim_coordinate(SIM_THREAD_IDX)
#define blockDim sim_coordinate(SIM_BLOCK_DIM)
#define blockIdx sim_coordinate(SIM_BLOCK_IDX)
#define gridDim sim_coordinate(SIM_GRID_DIM)

#define __syncthreads() ((void)sim_barrier(__LINE__, 0))
#define __syncthreads_count(vote) ((int)sim_barrier(__LINE__, vote))
#define __syncthreads_or(vote) (sim_barrier(__LINE__, vote) != 0)
#define __syncthreads_and(vote) (sim_barrier(__LINE__, !(vote)) == 0)
#define __threadfence() ((void)0)
#define __threadfence_block() ((void)0)

/* Calls into the C library are not instrumented, so these two report their own accesses. */
DEVICE void *sim_memcpy(void *to, const void *from, size_t size)
{
	if (!__builtin_constant_p(size) || size > 8 || size & (size - 1)) {
		if (size) {
			sim_access(to, size, true);
			sim_access(from, size, false);
		}
	}
	return __builtin_memcpy(to, from, size);
}

DEVICE void *sim_memset(void *to, int byte, size_t size)
{
	if (size)
		sim_access(to, size, true);
	return __builtin_memset(to, byte, size);
}

#define memcpy sim_memcpy
#define memset sim_memset

/* clang-format off */
#define VECTOR2(name, type)                                                                        \
	struct alignas(2 * sizeof(type)) name { type x, y; };                                      \
	DEVICE name make_##name(type x, type y) { return { x, y }; }
#define VECTOR4(name, type)                                                                        \
	struct alignas(4 * sizeof(type)) name { type x, y, z, w; };                                \
	DEVICE name make_##name(type x, type y, type z, type w) { return { x, y, z, w }; }

VECTOR2(uint2, unsigned)
VECTOR2(int2, int)
VECTOR2(float2, float)
VECTOR2(double2, double)
VECTOR2(ulonglong2, unsigned long long)
VECTOR4(uint4, unsigned)
VECTOR4(int4, int)
VECTOR4(float4, float)
VECTOR4(ushort4, unsigned short)
VECTOR4(uchar4, unsigned char)

template <typename T> struct same { typedef T type; };
#define SAME(T) typename same<T>::type

template <typename To, typename From> DEVICE To bits_as(From from) { return __builtin_bit_cast(To, from); }

template <typename T> DEVICE T __ldg(const T *address) { return *address; }
template <typename T> DEVICE T __ldcs(const T *address) { return *address; }
template <typename T> DEVICE T __ldcg(const T *address) { return *address; }
template <typename T> DEVICE void __stcs(T *address, SAME(T) value) { *address = value; }
template <typename A, typename B> DEVICE auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <typename A, typename B> DEVICE auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }

/* Threads only switch at barriers and warp calls, so a plain update is atomic. */
#define ATOMIC(name, update)                                                                       \
	template <typename T> DEVICE T name(T *address, SAME(T) value)                             \
	{ T old = *address; *address = update; return old; }

ATOMIC(atomicAdd, old + value)
ATOMIC(atomicSub, old - value)
ATOMIC(atomicMin, min(old, value))
ATOMIC(atomicMax, max(old, value))
ATOMIC(atomicAnd, old & value)
ATOMIC(atomicOr, old | value)
ATOMIC(atomicXor, old ^ value)
ATOMIC(atomicExch, value)

template <typename T> DEVICE T atomicCAS(T *address, SAME(T) expected, SAME(T) value)
{ return *address == expected ? atomicExch(address, value) : *address; }

DEVICE int __popc(unsigned x) { return __builtin_popcount(x); }
DEVICE int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
DEVICE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
DEVICE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
DEVICE int __ffs(int x) { return __builtin_ffs(x); }
DEVICE int __ffsll(long long x) { return __builtin_ffsll(x); }
DEVICE unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
DEVICE unsigned long long __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
DEVICE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) { return ((uint64_t)high << 32 | low) << shift % 32 >> 32; }
DEVICE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) { return ((uint64_t)high << 32 | low) >> shift % 32; }

DEVICE unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }
DEVICE int __float_as_int(float x) { return bits_as<int>(x); }
DEVICE float __uint_as_float(unsigned x) { return bits_as<float>(x); }
DEVICE float __int_as_float(int x) { return bits_as<float>(x); }
DEVICE long long __double_as_longlong(double x) { return bits_as<long long>(x); }
DEVICE double __longlong_as_double(long long x) { return bits_as<double>(x); }
DEVICE int __float2int_rn(float x) { return x != x ? 0 : (int)fmin(fmax(rintf(x), -0x1p31), 0x1p31 - 1); }

#define ARITHMETIC(name, sign)                                                                     \
	DEVICE float __f##name##_rn(float a, float b) { return a sign b; }                         \
	DEVICE double __d##name##_rn(double a, double b) { return a sign b; }

ARITHMETIC(add, +)
ARITHMETIC(sub, -)
ARITHMETIC(mul, *)
ARITHMETIC(div, /)

DEVICE float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
DEVICE float __fsqrt_rn(float x) { return sqrtf(x); }
DEVICE float rsqrtf(float x) { return 1 / sqrtf(x); }
DEVICE double rsqrt(double x) { return 1 / sqrt(x); }

DEVICE void __syncwarp(unsigned mask = FULL_WARP) { sim_warp(SIM_BALLOT, mask, 0, 0); }
DEVICE unsigned __ballot_sync(unsigned mask, int vote) { return sim_warp(SIM_BALLOT, mask, vote != 0, 0); }
DEVICE int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
DEVICE int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
DEVICE unsigned __match_any_sync(unsigned mask, uint64_t value) { return sim_warp(SIM_MATCH, mask, value, 0); }

DEVICE float half_to_float(uint16_t bits) { return bits_as<_Float16>(bits); }
DEVICE uint16_t float_to_half(float x) { return x != x ? 0x7fff : bits_as<uint16_t>((_Float16)x); }
/* clang-format on */

DEVICE unsigned long long __brevll(unsigned long long x)
{
	unsigned long long reversed = 0;

	for (int bit = 0; bit < 64; bit++)
		reversed |= (x >> bit & 1) << (63 - bit);
	return reversed;
}

DEVICE unsigned __brev(unsigned x)
{
	return __brevll(x) >> 32;
}

DEVICE unsigned __dp4a(unsigned a, unsigned b, unsigned sum)
{
	for (int i = 0; i < 32; i += 8)
		sum += (a >> i & 0xff) * (b >> i & 0xff);
	return sum;
}

DEVICE uint32_t spread_signs(uint32_t bytes)
{
	return (bytes >> 7 & 0x01010101) * 255;
}

DEVICE unsigned __byte_perm(unsigned low, unsigned high, unsigned selector)
{
	uint64_t bytes = (uint64_t)high << 32 | low;
	unsigned result = 0;

	for (int i = 0; i < 4; i++)
		result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
	return result;
}

/* `source` counts within the caller's group of `width` lanes; outside it, a lane reads itself. */
template <typename T> DEVICE T shuffle(unsigned mask, T value, int source, int width)
{
	unsigned lane = threadIdx.x % WARP;
	uint64_t bits = 0;

	__builtin_memcpy(&bits, &value, sizeof(value));
	bits = sim_warp(SIM_SHUFFLE, mask, bits,
			source >= 0 && source < width ? lane / width * width + source : lane);
	__builtin_memcpy(&value, &bits, sizeof(value));
	return value;
}

#define SHUFFLE(name, source)                                                                      \
	template <typename T> DEVICE auto name(unsigned mask, T value, int by, int width = WARP)   \
	{                                                                                          \
		int own = threadIdx.x % width;                                                     \
                                                                                                   \
		(void)own;                                                                         \
		return shuffle(mask, +value, source, width);                                       \
	}

SHUFFLE(__shfl_sync, by &(width - 1))
SHUFFLE(__shfl_up_sync, own - by)
SHUFFLE(__shfl_down_sync, own + by)
SHUFFLE(__shfl_xor_sync, own ^ by)

#endif
