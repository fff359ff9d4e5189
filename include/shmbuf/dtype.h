/* The types of elements. */
#ifndef SHMBUF_DTYPE_H
#define SHMBUF_DTYPE_H

#include <shmbuf/base.h>

/**
 * The numbers are stored in files and never change. A value of fewer than 8 bits lies in the low
 * bits of a byte of its own, as in NumPy's ml_dtypes and in PyTorch.
 */
enum shmbuf_dtype {
	SHMBUF_NO_DTYPE = 0,
	SHMBUF_BOOL = 1,
	SHMBUF_INT8 = 2,
	SHMBUF_INT16 = 3,
	SHMBUF_INT32 = 4,
	SHMBUF_INT64 = 5,
	SHMBUF_UINT8 = 6,
	SHMBUF_UINT16 = 7,
	SHMBUF_UINT32 = 8,
	SHMBUF_UINT64 = 9,
	SHMBUF_FLOAT16 = 10,
	SHMBUF_BFLOAT16 = 11,
	SHMBUF_FLOAT32 = 12,
	SHMBUF_FLOAT64 = 13,
	SHMBUF_FLOAT8_E4M3FN = 14,
	SHMBUF_FLOAT8_E5M2 = 15,
	SHMBUF_COMPLEX64 = 16,
	SHMBUF_COMPLEX128 = 17,
	SHMBUF_COMPLEX32 = 18,	/* two float16 */
	SHMBUF_BCOMPLEX32 = 19, /* two bfloat16 */
	SHMBUF_FLOAT8_E8M0FNU = 20,
	SHMBUF_FLOAT8_E4M3FNUZ = 21,
	SHMBUF_FLOAT8_E5M2FNUZ = 22,
	SHMBUF_FLOAT8_E4M3B11FNUZ = 23,
	SHMBUF_FLOAT8_E4M3 = 24,
	SHMBUF_FLOAT8_E3M4 = 25,
	SHMBUF_FLOAT8_E5M3FNU = 26,
	SHMBUF_FLOAT6_E2M3FN = 27,
	SHMBUF_FLOAT6_E3M2FN = 28,
	SHMBUF_FLOAT4_E2M1FN = 29,
	SHMBUF_FLOAT4_E2M1FN_X2 = 30, /* two values in an element, the first in the low bits */
	SHMBUF_INT1 = 31,
	SHMBUF_INT2 = 32,
	SHMBUF_INT3 = 33,
	SHMBUF_INT4 = 34,
	SHMBUF_INT5 = 35,
	SHMBUF_INT6 = 36,
	SHMBUF_INT7 = 37,
	SHMBUF_UINT1 = 38,
	SHMBUF_UINT2 = 39,
	SHMBUF_UINT3 = 40,
	SHMBUF_UINT4 = 41,
	SHMBUF_UINT5 = 42,
	SHMBUF_UINT6 = 43,
	SHMBUF_UINT7 = 44,
	SHMBUF_BITS1X8 = 45,
	SHMBUF_BITS2X4 = 46,
	SHMBUF_BITS4X2 = 47,
	SHMBUF_BITS8 = 48,
	SHMBUF_BITS16 = 49,
	SHMBUF_LONGDOUBLE = 50, /* C's long double, whose bits depend on the architecture */
	SHMBUF_CLONGDOUBLE = 51,
	SHMBUF_DTYPE_END = 52 /* grows with the library */
};

enum shmbuf_dtype_kind {
	SHMBUF_KIND_NONE = 0,
	SHMBUF_KIND_BOOL = 1,
	SHMBUF_KIND_INT = 2,
	SHMBUF_KIND_UINT = 3,
	SHMBUF_KIND_FLOAT = 4,
	SHMBUF_KIND_COMPLEX = 5,
	SHMBUF_KIND_OPAQUE = 6, /* the library does not interpret the bits */
};

/** Bytes in an element, or 0 if `dtype` is not one. */
SHMBUF_API size_t shmbuf_dtype_size(enum shmbuf_dtype dtype);
SHMBUF_API enum shmbuf_dtype_kind shmbuf_dtype_kind(enum shmbuf_dtype dtype);

/**
 * Whether casts, lossy codecs, sums and operations take it. Complex and opaque dtypes are only
 * copied, sent, stored and losslessly compressed, bit for bit.
 */
SHMBUF_API bool shmbuf_dtype_is_computable(enum shmbuf_dtype dtype);

/** NumPy's and PyTorch's names: "float32", "bfloat16", "float8_e4m3fn". */
SHMBUF_API const char *shmbuf_dtype_name(enum shmbuf_dtype dtype);
SHMBUF_API int shmbuf_dtype_parse(const char *name, enum shmbuf_dtype *out);

#endif
