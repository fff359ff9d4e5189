/* NumPy's rules for dtypes and plain numbers, and PyTorch's for the floats that NumPy lacks. */
#ifndef OPS_DTYPES_H
#define OPS_DTYPES_H

#include "shmbuf/simd/scalar.h"

#include <shmbuf/ops.h>

static inline bool operand_is_given(const struct shmbuf_operand *operand)
{
	return operand->tensor || operand->kind;
}

static inline double number_value(const struct shmbuf_operand *number)
{
	return number->kind == SHMBUF_KIND_FLOAT  ? number->real
	       : number->kind == SHMBUF_KIND_UINT ? (double)number->natural
						  : (double)number->integer;
}

/* 0 for bool, 1 for integers and 2 for floats. No value is cast to a lower class implicitly. */
static inline int dtype_class(enum shmbuf_dtype dtype)
{
	return dtype == SHMBUF_BOOL ? 0 : is_integer(dtype) ? 1 : 2;
}

/* The type of each_type.h in which `device` computes on a dtype. */
static inline enum shmbuf_dtype work_dtype(enum shmbuf_dtype dtype, int device)
{
	if (!is_integer(dtype))
		return dtype == SHMBUF_FLOAT64 ? dtype : SHMBUF_FLOAT32;
	if (dtype == SHMBUF_UINT64)
		return dtype;
	if (device != SHMBUF_CPU || dtype == SHMBUF_UINT32 || dtype == SHMBUF_INT64)
		return SHMBUF_INT64;
	return dtype == SHMBUF_BOOL ? SHMBUF_UINT8 : dtype == SHMBUF_UINT16 ? SHMBUF_INT32 : dtype;
}

/* The smallest dtype that holds both. Either may be SHMBUF_NO_DTYPE. */
enum shmbuf_dtype dtype_promote(enum shmbuf_dtype a, enum shmbuf_dtype b);

/* Numbers only raise the class: float32 and 2.5 give float32, and int8 and 2.5 give float64. */
enum shmbuf_dtype operands_dtype(const struct shmbuf_operand *operands, int count);

/* Whether an integer dtype holds the number. A float dtype takes any. */
bool number_fits(const struct shmbuf_operand *number, enum shmbuf_dtype dtype);

/* The number as float16 or bfloat16 holds it. Other floats leave it as it is. */
double number_rounded(const struct shmbuf_operand *number, enum shmbuf_dtype dtype);

/* The largest or lowest value of a dtype; of a float, an infinity unless it must be `finite`. */
struct shmbuf_operand dtype_limit(enum shmbuf_dtype dtype, bool largest, bool finite);

#endif
