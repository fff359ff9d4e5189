/* The dtypes in DLPack and in the buffer protocol. */
#include "python/native/interop/interop.h"

const struct dtype_codes dtype_codes[SHMBUF_DTYPE_END] = {
	[SHMBUF_BOOL] = { 6, 8, "?" },
	[SHMBUF_INT8] = { 0, 8, "b" },
	[SHMBUF_INT16] = { 0, 16, "h" },
	[SHMBUF_INT32] = { 0, 32, "i" },
	[SHMBUF_INT64] = { 0, 64, "l" },
	[SHMBUF_UINT8] = { 1, 8, "B" },
	[SHMBUF_UINT16] = { 1, 16, "H" },
	[SHMBUF_UINT32] = { 1, 32, "I" },
	[SHMBUF_UINT64] = { 1, 64, "L" },
	[SHMBUF_FLOAT16] = { 2, 16, "e" },
	[SHMBUF_FLOAT32] = { 2, 32, "f" },
	[SHMBUF_FLOAT64] = { 2, 64, "d" },
	[SHMBUF_BFLOAT16] = { 4, 16 },
	[SHMBUF_COMPLEX32] = { 5, 32 },
	[SHMBUF_COMPLEX64] = { 5, 64, "Zf" },
	[SHMBUF_COMPLEX128] = { 5, 128, "Zd" },
	[SHMBUF_FLOAT8_E3M4] = { 7, 8 },
	[SHMBUF_FLOAT8_E4M3] = { 8, 8 },
	[SHMBUF_FLOAT8_E4M3B11FNUZ] = { 9, 8 },
	[SHMBUF_FLOAT8_E4M3FN] = { 10, 8 },
	[SHMBUF_FLOAT8_E4M3FNUZ] = { 11, 8 },
	[SHMBUF_FLOAT8_E5M2] = { 12, 8 },
	[SHMBUF_FLOAT8_E5M2FNUZ] = { 13, 8 },
	[SHMBUF_FLOAT8_E8M0FNU] = { 14, 8 },
	[SHMBUF_FLOAT6_E2M3FN] = { 15, 6 },
	[SHMBUF_FLOAT6_E3M2FN] = { 16, 6 },
	[SHMBUF_FLOAT4_E2M1FN] = { 17, 4 },
	[SHMBUF_FLOAT4_E2M1FN_X2] = { 17, 4 },
	[SHMBUF_INT1] = { 0, 1 },
	[SHMBUF_INT2] = { 0, 2 },
	[SHMBUF_INT3] = { 0, 3 },
	[SHMBUF_INT4] = { 0, 4 },
	[SHMBUF_INT5] = { 0, 5 },
	[SHMBUF_INT6] = { 0, 6 },
	[SHMBUF_INT7] = { 0, 7 },
	[SHMBUF_UINT1] = { 1, 1 },
	[SHMBUF_UINT2] = { 1, 2 },
	[SHMBUF_UINT3] = { 1, 3 },
	[SHMBUF_UINT4] = { 1, 4 },
	[SHMBUF_UINT5] = { 1, 5 },
	[SHMBUF_UINT6] = { 1, 6 },
	[SHMBUF_UINT7] = { 1, 7 },
	[SHMBUF_LONGDOUBLE] = { .format = "g" },
	[SHMBUF_CLONGDOUBLE] = { .format = "Zg" },
};

enum shmbuf_dtype dtype_from_dlpack(int code, int bits, int lanes)
{
	for (enum shmbuf_dtype dtype = SHMBUF_BOOL; bits && dtype < SHMBUF_DTYPE_END; dtype++)
		if (dtype_codes[dtype].code == code && dtype_codes[dtype].bits == bits)
			return dtype == SHMBUF_FLOAT4_E2M1FN && lanes == 2 ? SHMBUF_FLOAT4_E2M1FN_X2
									   : dtype;
	return SHMBUF_NO_DTYPE;
}

enum shmbuf_dtype dtype_from_format(const char *format, size_t size)
{
	enum shmbuf_dtype_kind kind = SHMBUF_KIND_NONE;

	/* The sizes of the integer codes depend on the prefix, so the item size decides. */
	if (strlen(format) == 1 && strchr("bhilqn", *format))
		kind = SHMBUF_KIND_INT;
	else if (strlen(format) == 1 && strchr("BHILQNc", *format))
		kind = SHMBUF_KIND_UINT;
	for (enum shmbuf_dtype dtype = SHMBUF_BOOL; dtype < SHMBUF_DTYPE_END; dtype++)
		if (dtype_codes[dtype].format && shmbuf_dtype_size(dtype) == size &&
		    (shmbuf_dtype_kind(dtype) == kind ||
		     !strcmp(format, dtype_codes[dtype].format)))
			return dtype;
	return SHMBUF_NO_DTYPE;
}
