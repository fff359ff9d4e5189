#include <shmbuf/dtype.h>

#include "shmbuf/base/error.h"

#include <string.h>

static const struct dtype_facts {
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
};

static const struct dtype_facts *facts_of(enum shmbuf_dtype dtype)
{
	return &dtypes[(unsigned)dtype < SHMBUF_DTYPE_END ? dtype : SHMBUF_NO_DTYPE];
}

size_t shmbuf_dtype_size(enum shmbuf_dtype dtype)
{
	return facts_of(dtype)->size;
}

enum shmbuf_dtype_kind shmbuf_dtype_kind(enum shmbuf_dtype dtype)
{
	return facts_of(dtype)->kind;
}

const char *shmbuf_dtype_name(enum shmbuf_dtype dtype)
{
	return facts_of(dtype)->name;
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
		"unknown dtype '%.64s'; there are bool, int8 to int64, uint8 to uint64, float16, "
		"bfloat16, float32, float64, float8_e4m3fn, float8_e5m2, complex64 and complex128",
		name);
}
