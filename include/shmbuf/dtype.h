#ifndef SHMBUF_DTYPE_H
#define SHMBUF_DTYPE_H

#include <shmbuf/base.h>

/** The numbers are stored in files and never change. Complex types are carried, not computed on. */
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
	SHMBUF_DTYPE_END
};

enum shmbuf_dtype_kind {
	SHMBUF_KIND_NONE,
	SHMBUF_KIND_BOOL,
	SHMBUF_KIND_INT,
	SHMBUF_KIND_UINT,
	SHMBUF_KIND_FLOAT,
	SHMBUF_KIND_COMPLEX,
};

/** Bytes in an element, or 0 if `dtype` is not one. */
SHMBUF_API size_t shmbuf_dtype_size(enum shmbuf_dtype dtype);
SHMBUF_API enum shmbuf_dtype_kind shmbuf_dtype_kind(enum shmbuf_dtype dtype);

/** NumPy's and PyTorch's names: "float32", "bfloat16", "float8_e4m3fn". */
SHMBUF_API const char *shmbuf_dtype_name(enum shmbuf_dtype dtype);
SHMBUF_API int shmbuf_dtype_parse(const char *name, enum shmbuf_dtype *out);

#endif
