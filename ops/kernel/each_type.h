/*
 * Includes typed.h, and through it the file that TYPED_CODE names, once for each type that kernels
 * work in. ACC is the member of `union scalar` in which a reduction of that type accumulates.
 */
#include "ops/kernel/formulas.h"

#define TYPED_BITS(value) PASTE(SUFFIX, _bits)(value)
#define TYPED_FROM_BITS(bits) PASTE(SUFFIX, _from_bits)(bits)

#define T float
#define T_BITS 32
#define WRAPPING_T float
#define BITS_T uint32_t
#define SUFFIX f32
#define MATH(name) name##f
#define LOWEST (-INFINITY)
#define HIGHEST INFINITY
#define ACC real
#include "ops/kernel/typed.h"

#define T double
#define T_BITS 64
#define WRAPPING_T double
#define BITS_T uint64_t
#define SUFFIX f64
#define MATH(name) name
#define LOWEST (-INFINITY)
#define HIGHEST INFINITY
#define ACC real
#include "ops/kernel/typed.h" /* NOLINT(readability-duplicate-include) */

#define T int64_t
#define T_BITS 64
#define WRAPPING_T uint64_t
#define SUFFIX i64
#define LOWEST INT64_MIN
#define HIGHEST INT64_MAX
#define ACC integer
#include "ops/kernel/typed.h" /* NOLINT(readability-duplicate-include) */

/* uint64 is too rare to be compiled for every instruction set. */
#if !defined(BUILD_AVX2) && !defined(BUILD_AVX512)
#define T uint64_t
#define T_BITS 64
#define WRAPPING_T uint64_t
#define SUFFIX u64
#define T_IS_UINT64
#define LOWEST 0
#define HIGHEST UINT64_MAX
#define ACC natural
#include "ops/kernel/typed.h" /* NOLINT(readability-duplicate-include) */
#endif

/* A GPU is bound by memory at any width of arithmetic, so it has only the 64-bit integer types. */
#ifndef __cplusplus
#define T int32_t
#define T_BITS 32
#define WRAPPING_T uint32_t
#define SUFFIX i32
#define LOWEST INT32_MIN
#define HIGHEST INT32_MAX
#define ACC integer
#include "ops/kernel/typed.h" /* NOLINT(readability-duplicate-include) */

#define T int16_t
#define T_BITS 16
#define WRAPPING_T uint32_t
#define SUFFIX i16
#define LOWEST INT16_MIN
#define HIGHEST INT16_MAX
#define ACC integer
#include "ops/kernel/typed.h" /* NOLINT(readability-duplicate-include) */

#define T int8_t
#define T_BITS 8
#define WRAPPING_T uint8_t
#define SUFFIX i8
#define LOWEST INT8_MIN
#define HIGHEST INT8_MAX
#define ACC integer
#include "ops/kernel/typed.h" /* NOLINT(readability-duplicate-include) */

#define T uint8_t
#define T_BITS 8
#define WRAPPING_T uint8_t
#define SUFFIX u8
#define LOWEST 0
#define HIGHEST UINT8_MAX
#define ACC integer
#include "ops/kernel/typed.h" /* NOLINT(readability-duplicate-include) */
#endif
