/*
 * Includes typed.h, and through it the file that TYPED_CODE names, once for each type that steps
 * work in. CELL is the member of `union cell` in which a fold of that type gathers.
 */
#include "ops/formulas.h"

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
#define CELL real
#include "ops/typed.h"

#define T double
#define T_BITS 64
#define WRAPPING_T double
#define BITS_T uint64_t
#define SUFFIX f64
#define MATH(name) name
#define LOWEST (-INFINITY)
#define HIGHEST INFINITY
#define CELL real
#include "ops/typed.h" /* NOLINT(readability-duplicate-include) */

#define T int64_t
#define T_BITS 64
#define WRAPPING_T uint64_t
#define SUFFIX i64
#define LOWEST INT64_MIN
#define HIGHEST INT64_MAX
#define CELL integer
#include "ops/typed.h" /* NOLINT(readability-duplicate-include) */

/* It is too rare to be compiled for every tier. */
#if !defined(BUILD_AVX2) && !defined(BUILD_AVX512)
#define T uint64_t
#define T_BITS 64
#define WRAPPING_T uint64_t
#define SUFFIX u64
#define LOWEST 0
#define HIGHEST UINT64_MAX
#define CELL natural
#include "ops/typed.h" /* NOLINT(readability-duplicate-include) */
#endif

/* A GPU waits for its memory however wide the arithmetic is, so it works on 64-bit integers. */
#ifndef __cplusplus
#define T int32_t
#define T_BITS 32
#define WRAPPING_T uint32_t
#define SUFFIX i32
#define LOWEST INT32_MIN
#define HIGHEST INT32_MAX
#define CELL integer
#include "ops/typed.h" /* NOLINT(readability-duplicate-include) */

#define T uint8_t
#define T_BITS 8
#define WRAPPING_T uint8_t
#define SUFFIX u8
#define LOWEST 0
#define HIGHEST UINT8_MAX
#define CELL integer
#include "ops/typed.h" /* NOLINT(readability-duplicate-include) */
#endif
