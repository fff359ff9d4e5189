/* The name, size and kind of each dtype. */
#include <shmbuf/dtype.h>

#include "shmbuf/base/error.h"

#include <string.h>

static const struct dtype_info {
	const char *name;
	uint8_t size;
	uint8_t kind;
} dtypes[SHMBUF_DTYPE_END] = {
	[SHMBUF_NO_DTYPE] = { "unknown", 0, SHMBUF_KIND_NONE },
	[SHMBUF_BOOL] = { "bool", 1, SHMBUF_KIND_BOOL },
	[SHMBUF_INT8] = { "int8", 1, SHMBUF_KIND_INT },
	[SHMBUF_INT16] = { "int16", 2, SHMBUF_KIND_INT },
	[SHMBUF_INT32] = { "int32", 4, SHMBUF_KIND_INT },
	[SHMBUF_INT64] = { "int64", 8, SHMBUF_KIND_INT },
	[SHMBUF_UINT8] = { "uint8", 1, SHMBUF_KIND_UINT },
	[SHMBUF_UINT16] = { "uint16", 2, SHMBUF_KIND_UINT },
	[SHMBUF_UINT32] = { "uint32", 4, SHMBUF_KIND_UINT },
	[SHMBUF_UINT64] = { "uint64", 8, SHMBUF_KIND_UINT },
	[SHMBUF_FLOAT16] = { "float16", 2, SHMBUF_KIND_FLOAT },
	[SHMBUF_BFLOAT16] = { "bfloat16", 2, SHMBUF_KIND_FLOAT },
	[SHMBUF_FLOAT32] = { "float32", 4, SHMBUF_KIND_FLOAT },
	[SHMBUF_FLOAT64] = { "float64", 8, SHMBUF_KIND_FLOAT },
	[SHMBUF_FLOAT8_E4M3FN] = { "float8_e4m3fn", 1, SHMBUF_KIND_FLOAT },
	[SHMBUF_FLOAT8_E5M2] = { "float8_e5m2", 1, SHMBUF_KIND_FLOAT },
	[SHMBUF_COMPLEX64] = { "complex64", 8, SHMBUF_KIND_COMPLEX },
	[SHMBUF_COMPLEX128] = { "complex128", 16, SHMBUF_KIND_COMPLEX },
	[SHMBUF_COMPLEX32] = { "complex32", 4, SHMBUF_KIND_COMPLEX },
	[SHMBUF_BCOMPLEX32] = { "bcomplex32", 4, SHMBUF_KIND_COMPLEX },
	[SHMBUF_FLOAT8_E8M0FNU] = { "float8_e8m0fnu", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_FLOAT8_E4M3FNUZ] = { "float8_e4m3fnuz", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_FLOAT8_E5M2FNUZ] = { "float8_e5m2fnuz", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_FLOAT8_E4M3B11FNUZ] = { "float8_e4m3b11fnuz", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_FLOAT8_E4M3] = { "float8_e4m3", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_FLOAT8_E3M4] = { "float8_e3m4", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_FLOAT8_E5M3FNU] = { "float8_e5m3fnu", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_FLOAT6_E2M3FN] = { "float6_e2m3fn", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_FLOAT6_E3M2FN] = { "float6_e3m2fn", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_FLOAT4_E2M1FN] = { "float4_e2m1fn", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_FLOAT4_E2M1FN_X2] = { "float4_e2m1fn_x2", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_INT1] = { "int1", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_INT2] = { "int2", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_INT3] = { "int3", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_INT4] = { "int4", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_INT5] = { "int5", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_INT6] = { "int6", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_INT7] = { "int7", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_UINT1] = { "uint1", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_UINT2] = { "uint2", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_UINT3] = { "uint3", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_UINT4] = { "uint4", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_UINT5] = { "uint5", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_UINT6] = { "uint6", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_UINT7] = { "uint7", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_BITS1X8] = { "bits1x8", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_BITS2X4] = { "bits2x4", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_BITS4X2] = { "bits4x2", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_BITS8] = { "bits8", 1, SHMBUF_KIND_OPAQUE },
	[SHMBUF_BITS16] = { "bits16", 2, SHMBUF_KIND_OPAQUE },
	[SHMBUF_LONGDOUBLE] = { "longdouble", 16, SHMBUF_KIND_OPAQUE },
	[SHMBUF_CLONGDOUBLE] = { "clongdouble", 32, SHMBUF_KIND_OPAQUE },
};

static const struct dtype_info *dtype_info(enum shmbuf_dtype dtype)
{
	return &dtypes[(unsigned)dtype < SHMBUF_DTYPE_END ? dtype : SHMBUF_NO_DTYPE];
}

size_t shmbuf_dtype_size(enum shmbuf_dtype dtype)
{
	return dtype_info(dtype)->size;
}

enum shmbuf_dtype_kind shmbuf_dtype_kind(enum shmbuf_dtype dtype)
{
	return dtype_info(dtype)->kind;
}

bool shmbuf_dtype_is_computable(enum shmbuf_dtype dtype)
{
	return dtype_info(dtype)->kind >= SHMBUF_KIND_BOOL &&
	       dtype_info(dtype)->kind <= SHMBUF_KIND_FLOAT;
}

const char *shmbuf_dtype_name(enum shmbuf_dtype dtype)
{
	return dtype_info(dtype)->name;
}

int shmbuf_dtype_parse(const char *name, enum shmbuf_dtype *out)
{
	for (int dtype = SHMBUF_BOOL; dtype < SHMBUF_DTYPE_END; dtype++) {
		if (!strcmp(name, dtypes[dtype].name)) {
			*out = dtype;
			return 0;
		}
	}
	return fail(
		EINVAL,
		"unknown dtype '%.64s'; names are those of NumPy and PyTorch, such as bool, int8, "
		"uint64, float16, bfloat16, float32, float8_e4m3fn and complex64",
		name);
}
