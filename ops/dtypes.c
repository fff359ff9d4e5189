/* Promotion of dtypes, and the values that each can hold. */
#include "ops/dtypes.h"

static bool is_signed(enum shmbuf_dtype dtype)
{
	return dtype >= SHMBUF_INT8 && dtype <= SHMBUF_INT64;
}

static enum shmbuf_dtype promote_integers(enum shmbuf_dtype narrow, enum shmbuf_dtype wide)
{
	if (is_signed(narrow) == is_signed(wide) ||
	    (is_signed(wide) && element_size(wide) > element_size(narrow)))
		return wide;
	switch (element_size(wide)) {
	case 1:
		return SHMBUF_INT16;
	case 2:
		return SHMBUF_INT32;
	case 4:
		return SHMBUF_INT64;
	default:
		return SHMBUF_FLOAT64;
	}
}

static enum shmbuf_dtype promote_mixed(enum shmbuf_dtype integer, enum shmbuf_dtype real)
{
	if (real != SHMBUF_FLOAT16 && real != SHMBUF_FLOAT32)
		return real;
	return element_size(integer) == 1 ? real
	       : fits_f32(integer)	  ? SHMBUF_FLOAT32
					  : SHMBUF_FLOAT64;
}

enum shmbuf_dtype dtype_promote(enum shmbuf_dtype a, enum shmbuf_dtype b)
{
	if (a == b || a <= SHMBUF_BOOL || b <= SHMBUF_BOOL)
		return a > b ? a : b;
	if (is_integer(a) != is_integer(b))
		return is_integer(a) ? promote_mixed(a, b) : promote_mixed(b, a);

	bool a_is_wider = element_size(a) > element_size(b);

	if (is_integer(a))
		return a_is_wider ? promote_integers(b, a) : promote_integers(a, b);
	return element_size(a) == element_size(b) ? SHMBUF_FLOAT32 : a_is_wider ? a : b;
}

enum shmbuf_dtype operands_dtype(const struct shmbuf_operand *operands, int count)
{
	enum shmbuf_dtype dtype = SHMBUF_NO_DTYPE;
	enum shmbuf_dtype_kind kind = SHMBUF_KIND_NONE;

	for (int i = 0; i < count; i++) {
		if (operands[i].tensor)
			dtype = dtype_promote(dtype, operands[i].tensor->dtype);
		else if (operands[i].kind > kind)
			kind = operands[i].kind;
	}
	if (kind == SHMBUF_KIND_FLOAT && dtype < SHMBUF_FLOAT16)
		return SHMBUF_FLOAT64;
	if (kind > SHMBUF_KIND_BOOL && dtype <= SHMBUF_BOOL)
		return kind == SHMBUF_KIND_UINT ? SHMBUF_UINT64 : SHMBUF_INT64;
	return dtype ? dtype : SHMBUF_BOOL;
}

bool number_fits(const struct shmbuf_operand *number, enum shmbuf_dtype dtype)
{
	if (!is_integer(dtype) || number->kind == SHMBUF_KIND_BOOL)
		return true;

	struct integer_range range = integer_range_of(dtype);

	if (number->kind == SHMBUF_KIND_FLOAT || dtype == SHMBUF_BOOL)
		return false;
	if (number->kind == SHMBUF_KIND_INT && number->integer < 0)
		return number->integer >= range.min;
	return number->natural <= range.max;
}

double number_rounded(const struct shmbuf_operand *number, enum shmbuf_dtype dtype)
{
	double value = number_value(number);

	return element_size(dtype) == 2 ? f32_round_to(dtype, f32_odd_from_f64(value)) : value;
}

struct shmbuf_operand dtype_limit(enum shmbuf_dtype dtype, bool largest, bool finite)
{
	struct integer_range range = integer_range_of(dtype);
	double real = !finite			      ? INFINITY
		      : dtype == SHMBUF_FLOAT8_E4M3FN ? 448
		      : dtype == SHMBUF_FLOAT8_E5M2   ? 57344
						      : largest_finite(dtype);

	if (dtype == SHMBUF_BOOL)
		return (struct shmbuf_operand){ .kind = SHMBUF_KIND_BOOL, .integer = largest };
	if (!is_integer(dtype))
		return (struct shmbuf_operand)SHMBUF_REAL(largest ? real : -real);
	if (largest)
		return (struct shmbuf_operand){ .kind = SHMBUF_KIND_UINT, .natural = range.max };
	return (struct shmbuf_operand)SHMBUF_INTEGER(range.min);
}
