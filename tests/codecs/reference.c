/* The plain casts and codecs that the kernels are compared with. */
#include "tests/codecs/reference.h"

#include <math.h>
#include <string.h>

struct float_format {
	int fraction, bias;
	uint64_t largest; /* the code of the largest finite value */
};

static const struct float_format formats[SHMBUF_DTYPE_END] = {
	[SHMBUF_FLOAT8_E4M3FN] = { 3, 7, 0x7e },
	[SHMBUF_FLOAT8_E5M2] = { 2, 15, 0x7b },
	[SHMBUF_FLOAT16] = { 10, 15, 0x7bff },
	[SHMBUF_BFLOAT16] = { 7, 127, 0x7f7f },
	[SHMBUF_FLOAT32] = { 23, 127, 0x7f7fffff },
	[SHMBUF_FLOAT64] = { 52, 1023, 0x7fefffffffffffff },
};

bool is_float(enum shmbuf_dtype dtype)
{
	return formats[dtype].fraction;
}

static uint64_t top_bit(enum shmbuf_dtype dtype)
{
	return (uint64_t)1 << (8 * shmbuf_dtype_size(dtype) - 1);
}

static long double magnitude_of_code(enum shmbuf_dtype dtype, uint64_t code)
{
	struct float_format format = formats[dtype];
	uint64_t one = (uint64_t)1 << format.fraction;
	int exponent = (int)(code / one);

	if (code > format.largest)
		return code == format.largest + 1 && dtype != SHMBUF_FLOAT8_E4M3FN ? INFINITY : NAN;
	return ldexp((double)(exponent ? one + code % one : code),
		     (exponent ? exponent : 1) - format.bias - format.fraction);
}

long double value_of_code(enum shmbuf_dtype dtype, uint64_t code)
{
	uint64_t top = top_bit(dtype), rest = code & (top - 1);

	if (is_float(dtype))
		return code & top ? -magnitude_of_code(dtype, rest)
				  : magnitude_of_code(dtype, rest);
	if (dtype == SHMBUF_BOOL)
		return (code & 0xff) != 0;
	if (shmbuf_dtype_kind(dtype) == SHMBUF_KIND_INT)
		return (long double)rest - (long double)(code & top);
	return (long double)(rest | (code & top));
}

static uint64_t code_of_magnitude(enum shmbuf_dtype dtype, long double magnitude)
{
	struct float_format format = formats[dtype];
	uint64_t overflow = format.largest + (dtype != SHMBUF_FLOAT8_E4M3FN);

	if (isnan(magnitude))
		return top_bit(dtype) - 1;
	if (magnitude == 0 || isinf(magnitude))
		return magnitude == 0 ? 0 : overflow;

	int least = 1 - format.bias, exponent = ilogbl(magnitude);

	exponent = exponent < least ? least : exponent;

	uint64_t code = ((uint64_t)(exponent - least) << format.fraction) +
			llrintl(ldexpl(magnitude, format.fraction - exponent));

	return code > format.largest ? overflow : code;
}

uint64_t code_of_value(enum shmbuf_dtype dtype, long double value)
{
	uint64_t top = top_bit(dtype);

	if (is_float(dtype))
		return code_of_magnitude(dtype, fabsl(value)) | (signbit(value) ? top : 0);
	if (dtype == SHMBUF_BOOL)
		return value != 0;

	bool is_signed = shmbuf_dtype_kind(dtype) == SHMBUF_KIND_INT;
	long double min = is_signed ? -(long double)top : 0, max = min + 2.0L * top - 1;
	long double whole = isnan(value) ? 0 : value < min ? min : value > max ? max : rintl(value);

	return whole < 0 ? (uint64_t)(int64_t)whole & (2 * top - 1) : (uint64_t)whole;
}

double rounded(enum shmbuf_dtype dtype, double value)
{
	if (dtype == SHMBUF_FLOAT32 || dtype == SHMBUF_FLOAT64)
		return dtype == SHMBUF_FLOAT32 ? (float)value : value;
	return (double)value_of_code(dtype, code_of_value(dtype, value));
}

double largest_of(enum shmbuf_dtype dtype)
{
	return (double)value_of_code(dtype, formats[dtype].largest);
}

static uint64_t read_code(enum shmbuf_dtype dtype, const void *array, int64_t index)
{
	size_t size = shmbuf_dtype_size(dtype);
	uint64_t code = 0;

	memcpy(&code, (const char *)array + index * size, size);
	return code;
}

uint64_t code_at(const struct shmbuf_tensor *tensor, int64_t index)
{
	return read_code(tensor->dtype, tensor->data, index);
}

void set_code(struct shmbuf_tensor *tensor, int64_t index, uint64_t code)
{
	size_t size = shmbuf_dtype_size(tensor->dtype);

	memcpy((char *)tensor->data + index * size, &code, size);
}

long double value_at(const struct shmbuf_tensor *tensor, int64_t index)
{
	return value_of_code(tensor->dtype, code_at(tensor, index));
}

void set_value(struct shmbuf_tensor *tensor, int64_t index, long double value)
{
	set_code(tensor, index, code_of_value(tensor->dtype, value));
}

static double read_value(enum shmbuf_dtype dtype, const void *array, int64_t index)
{
	return (double)value_of_code(dtype, read_code(dtype, array, index));
}

static int read_int4(const void *array, int64_t index)
{
	int byte = ((const uint8_t *)array)[index / 2], code = index % 2 ? byte / 16 : byte % 16;

	return code < 8 ? code : code - 16;
}

double scaled_value_at(const struct shmbuf_tensor *encoded, int64_t index)
{
	static const struct {
		enum shmbuf_dtype code;
		double infinity, minus_infinity, nan;
	} codecs[SHMBUF_CODEC_END] = {
		[SHMBUF_CODEC_FP8E4M3] = { SHMBUF_FLOAT8_E4M3FN, 448, -448, NAN },
		[SHMBUF_CODEC_FP8E5M2] = { SHMBUF_FLOAT8_E5M2, 57344, -57344, NAN },
		[SHMBUF_CODEC_INT8] = { SHMBUF_INT8, 127, -127, -128 },
		[SHMBUF_CODEC_UINT8] = { SHMBUF_UINT8, 254, 253, 255 },
		[SHMBUF_CODEC_INT16] = { SHMBUF_INT16, 32767, -32767, -32768 },
		[SHMBUF_CODEC_INT4] = { SHMBUF_INT8, 7, -7, -8 },
	};
	__typeof__(*codecs) codec = codecs[encoded->codec];
	enum shmbuf_dtype work = encoded->dtype == SHMBUF_FLOAT64 ? SHMBUF_FLOAT64 : SHMBUF_FLOAT32;
	int64_t fields = codec.code == SHMBUF_UINT8 ? 2 : 1, within = index % 4096;
	int64_t left = shmbuf_tensor_count(encoded) - (index - within);
	bool is_int4 = encoded->codec == SHMBUF_CODEC_INT4;
	size_t bits = is_int4 ? 4 : 8 * shmbuf_dtype_size(codec.code), block = is_int4 ? 128 : 256;
	const char *tile =
		(const char *)encoded->data +
		index / 4096 * (512 * bits + 4096 / block * fields * shmbuf_dtype_size(work));
	const char *headers = tile + ((left < 4096 ? left : 4096) * bits + 63) / 64 * 8;
	double number = is_int4 ? read_int4(tile, within) : read_value(codec.code, tile, within);
	double scale = read_value(work, headers, within / block * fields);
	double value = rounded(work, number * fabs(scale));

	if (scale < 0 && (number == codec.infinity || number == codec.minus_infinity))
		return number == codec.infinity ? INFINITY : -INFINITY;
	if (scale < 0 && number == codec.nan)
		return NAN;
	if (fields == 2)
		value = 2 *
			rounded(work, value + read_value(work, headers, within / block * 2 + 1));
	return rounded(encoded->dtype, value);
}

static void mark(uint32_t *words, int64_t index, bool hit, bool sign)
{
	words[index / 16] |= ((uint32_t)hit | (uint32_t)sign << 16) << index % 16;
}

static double step_for(double value, double step, double half_step)
{
	if (!isfinite(value))
		return value;
	return value >= step ? step : value <= -step ? -step : value <= -half_step ? -half_step : 0;
}

uint64_t reference_sparse(uint32_t *words, struct shmbuf_tensor *decoded,
			  const struct shmbuf_tensor *input, struct shmbuf_tensor *residual,
			  struct sparse_rule rule)
{
	enum shmbuf_dtype work = input->dtype == SHMBUF_FLOAT64 ? SHMBUF_FLOAT64 : SHMBUF_FLOAT32;
	int64_t count = shmbuf_tensor_count(input);
	double step = rounded(input->dtype, rule.threshold);
	double half_step = rule.half_steps ? rounded(input->dtype, step / 2) : step;
	double bound = rule.clip ? rounded(work, rule.clip * step) : INFINITY;
	uint64_t entries = 0;
	bool all_finite = true;

	for (int64_t i = 0; i < count; i++) {
		double kept = residual ? (double)value_at(residual, i) : 0;
		double value = rounded(work, (double)value_at(input, i) + kept);
		double sent = step_for(value, step, half_step);

		if (isfinite(sent) && rule.limit && entries == rule.limit)
			sent = 0;
		all_finite &= isfinite(sent);
		if (isfinite(sent) && sent != 0 && rule.bitmap)
			mark(words + 4, i, fabs(sent) == step, sent < 0);
		else if (isfinite(sent) && sent != 0)
			words[4 + entries++] = sent < 0 ? -(i + 1) : i + 1;
		set_value(decoded, i, sent);
		kept = isfinite(sent) ? fmax(-bound, fmin(rounded(work, value - sent), bound)) : 0;
		if (residual)
			set_value(residual, i,
				  copysign(fmin(fabs(kept), largest_of(residual->dtype)), kept));
	}
	words[0] = rule.bitmap ? (uint64_t)count : entries;
	words[1] = count;
	words[2] = code_of_value(SHMBUF_FLOAT32, rule.threshold);
	words[3] = rule.bitmap;

	uint64_t length = rule.bitmap ? (uint64_t)count / 16 + 5 : 4 + entries;

	for (int64_t i = 0; i < count && !all_finite; i++) {
		long double sent = value_at(decoded, i);

		if (!isfinite(sent))
			mark(words + length, i, isinf(sent), !(sent > 0));
	}
	return 4 * (length + (all_finite ? 0 : (count + 15) / 16));
}
