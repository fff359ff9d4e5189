/*
 * Whole blocks of finite float32 values have loops for each format. The other blocks (the last one,
 * float64, or not all finite) pass through plain numbers, and convert.h packs those.
 */
#include "codecs/scaled.h"
#include "codecs/scaled_format.h"
#include "codecs/vec_put.h"

#define SCALED_CODECS(X)                                                                           \
	X(SHMBUF_CODEC_FP8E4M3)                                                                    \
	X(SHMBUF_CODEC_FP8E5M2)                                                                    \
	X(SHMBUF_CODEC_INT8)                                                                       \
	X(SHMBUF_CODEC_UINT8)                                                                      \
	X(SHMBUF_CODEC_INT16)

VEC void put_header(char *to, enum shmbuf_dtype code, bool wide, struct scaled_block block)
{
	for (int i = 0; i <= scaled_has_offset(code); i++) {
		if (wide)
			((loose_f64 *)to)[i] = i ? block.offset : block.scale;
		else
			((loose_f32 *)to)[i] = (float)(i ? block.offset : block.scale);
	}
}

VEC struct scaled_block get_header(const char *from, enum shmbuf_dtype code, bool wide)
{
	const loose_f64 *doubles = (const loose_f64 *)from;
	const loose_f32 *floats = (const loose_f32 *)from;

	return (struct scaled_block){
		.scale = wide ? doubles[0] : floats[0],
		.offset = !scaled_has_offset(code) ? 0
			  : wide		   ? doubles[1]
						   : floats[1],
	};
}

/* Turns the bits of a double into an integer of the same order, and back. */
VEC int64_t in_order(int64_t bits)
{
	return bits ^ (bits >> 63 & INT64_MAX);
}

static struct scaled_block measure_any(struct scaled_format format, enum shmbuf_dtype dtype,
				       const loose_i64 *bits, size_t count)
{
	int64_t low = INT64_MAX, high = INT64_MIN, finite = -1;

	for (size_t i = 0; i < count; i++) {
		int64_t keep = -(int64_t)((bits[i] & INT64_MAX) < (int64_t)F64_INFINITY),
			key = in_order(bits[i]);

		low = MIN(low, (key & keep) | (INT64_MAX & ~keep));
		high = MAX(high, (key & keep) | (INT64_MIN & ~keep));
		finite &= keep;
	}

	double least = low > high ? 0 : f64_from_bits(in_order(low));
	double greatest = low > high ? 0 : f64_from_bits(in_order(high));

	return scaled_block_for(format, dtype, least,
				scaled_has_offset(format.code) ? greatest : MAX(-least, greatest),
				finite);
}

VEC void to_numbers(float *numbers, enum shmbuf_dtype code, float top, struct scaled_block block,
		    const loose_f64 *values, size_t count, bool wide)
{
	double inverse = scaled_round(1 / fabs(block.scale), wide);

	for (size_t i = 0; i < count; i++)
		numbers[i] =
			scaled_code_of_finite(code, top, block.offset, inverse, values[i], wide);
}

static void write_any_block(const struct encode_walk *walk, int64_t first, size_t count,
			    const void *given)
{
	const struct convert_kernels *convert = &ISA(convert_kernels);
	const struct encode_job *job = walk->job;
	struct scaled_format format = scaled_format_of(job->codec->id);
	bool wide = job->input->dtype == SHMBUF_FLOAT64;
	struct scaled_place place = scaled_place_of(format.code, wide, first, job->count);
	char *codes = (char *)job->out.data + place.codes;
	size_t size = count * element_size(format.code);
	const loose_f64 *values = given;
	double widened[CODEC_BLOCK];
	float numbers[CODEC_BLOCK];

	if (walk->work == SHMBUF_FLOAT32) {
		convert->load(SHMBUF_FLOAT64, widened, SHMBUF_FLOAT32, given, count, PUT_STORE);
		values = widened;
	}
	prefetch_ahead(given, count * element_size(walk->work));

	struct scaled_block block =
		measure_any(format, job->input->dtype, (const loose_i64 *)values, count);
	float top = block.scale > 0 ? format.top : format.lower_top;

	if (scaled_has_offset(format.code))
		to_numbers(numbers, SHMBUF_UINT8, top, block, values, count, wide);
	else
		to_numbers(numbers, SHMBUF_INT8, top, block, values, count, wide);
	for (size_t i = 0; block.scale < 0 && i < count; i++)
		if (!isfinite(values[i]))
			numbers[i] = scaled_code_of_other(format, values[i]);
	convert->store(format.code, codes, SHMBUF_FLOAT32, numbers, count, walk->put);
	memset(codes + size, 0, scaled_codes_size(format.code, count) - size);
	put_header((char *)job->out.data + place.header, format.code, wide, block);
}

/* False if a value is not finite. The bits of floats are compared as integers. */
VEC bool measure(enum shmbuf_dtype code, const char *values, float *low, float *high)
{
	vi32 above[2] = { vi32_all(INT32_MIN), vi32_all(INT32_MIN) },
	     below[2] = { vi32_all(INT32_MAX), vi32_all(INT32_MAX) };

	prefetch_ahead(values, CODEC_BLOCK * 4);
	for (size_t i = 0; i < CODEC_BLOCK * 4; i += 2 * VEC_BYTES) {
		for (size_t j = 0; j < 2; j++) {
			vi32 bits = VEC_AT(vi32, values + i + j * VEC_BYTES);
			vi32 key = scaled_has_offset(code) ? bits ^ (bits >> 31 & INT32_MAX)
							   : bits & INT32_MAX;

			above[j] = vi32_max(above[j], key);
			below[j] = vi32_min(below[j], key);
		}
	}

	int32_t greatest = vi32_largest(vi32_max(above[0], above[1]));
	int32_t least = scaled_has_offset(code) ? ~vi32_largest(~vi32_min(below[0], below[1])) : 0;

	*high = f32_from_bits(greatest ^ (greatest >> 31 & INT32_MAX));
	*low = f32_from_bits(least ^ (least >> 31 & INT32_MAX));
	return greatest < (int32_t)F32_INFINITY && least > ~(int32_t)F32_INFINITY;
}

/* As scaled_code_of_finite() and then vf32_codes(), which need not look for NaN here. */
VEC vi32 codes_of(struct scaled_format format, vf32 v, float offset, float inverse)
{
	vf32 top = vf32_all(format.top);

	if (scaled_has_offset(format.code))
		return vi32_round(
			vf32_min(vf32_max((v * 0.5F - offset) * inverse, vf32_all(0)), top));
	if (is_integer(format.code))
		return vi32_round(vf32_min(vf32_max(v * inverse, -top), top));

	bool e4m3 = format.code == SHMBUF_FLOAT8_E4M3FN;
	vi32 held = (vi32)vf32_min(vf32_abs(v) * inverse, top);

	return vi32_small_float_code(held, e4m3 ? 3 : 2, e4m3 ? 7 : 15) | ((vi32)v >> 24 & 0x80);
}

VEC void write_codes(struct scaled_format format, char *to, const char *values, float offset,
		     float inverse, enum put put)
{
	size_t size = element_size(format.code);

	for (size_t i = 0; i < CODEC_BLOCK; i += VEC_BYTES / size) {
		vi32 c[4];

		for (size_t j = 0; j < 4 / size; j++)
			c[j] = codes_of(format, VEC_AT(vf32, values + i * 4 + j * VEC_BYTES),
					offset, inverse);
		vf32_put(to + i * size,
			 (vf32)(size == 2 ? vi32_pack_16(c[0], c[1])
					  : vi32_pack_8(c[0], c[1], c[2], c[3])),
			 put == PUT_STREAM ? put : PUT_STORE);
	}
}

/* A block's scale takes long to work out, so that starts while the block before it is written. */
VEC void write_blocks(int codec, const struct encode_walk *walk, int64_t first, size_t count,
		      const char *values)
{
	struct scaled_format format = scaled_format_of(codec);
	enum shmbuf_dtype dtype = walk->job->input->dtype;
	struct scaled_place place = scaled_place_of(format.code, false, first, walk->job->count);
	char *codes = (char *)walk->job->out.data + place.codes,
	     *header = (char *)walk->job->out.data + place.header;
	float offset = 0, inverse = 0;

	for (size_t i = 0; i <= count; i += CODEC_BLOCK) {
		float low, high, next_offset = 0, next_inverse = 0;

		if (i < count && likely(measure(format.code, values + i * 4, &low, &high))) {
			struct scaled_block block =
				scaled_block_for(format, dtype, low, high, true);

			put_header(header + i / CODEC_BLOCK *
						    scaled_block_header_size(format.code, false),
				   format.code, false, block);
			next_offset = (float)block.offset;
			next_inverse = 1 / (float)block.scale;
		} else if (i < count) {
			write_any_block(walk, first + (int64_t)i, CODEC_BLOCK, values + i * 4);
		}
		if (inverse != 0)
			write_codes(format, codes + (i - CODEC_BLOCK) * element_size(format.code),
				    values + (i - CODEC_BLOCK) * 4, offset, inverse, walk->put);
		offset = next_offset;
		inverse = next_inverse;
	}
}

static void scaled_write(const struct encode_walk *walk, int64_t first, size_t count,
			 const void *values)
{
	size_t done = walk->work == SHMBUF_FLOAT32 ? count - count % CODEC_BLOCK : 0;

	switch (walk->job->codec->id) {
#define CASE(codec)                                                                                \
	case codec:                                                                                \
		write_blocks(codec, walk, first, done, values);                                    \
		break;
		SCALED_CODECS(CASE)
#undef CASE
	default:
		break;
	}
	for (; done < count; done += CODEC_BLOCK)
		write_any_block(walk, first + (int64_t)done, MIN(CODEC_BLOCK, count - done),
				(const char *)values + done * element_size(walk->work));
}

static void read_any_block(const struct payload *payload, int64_t first, size_t count, void *values,
			   enum put put)
{
	const struct convert_kernels *convert = &ISA(convert_kernels);
	struct scaled_format format = scaled_format_of(payload->codec->id);
	bool wide = payload->dtype == SHMBUF_FLOAT64;
	struct scaled_place place = scaled_place_of(format.code, wide, first, payload->count);
	struct scaled_block block = get_header(payload->data + place.header, format.code, wide);
	double scale = fabs(block.scale), decoded[CODEC_BLOCK];
	float numbers[CODEC_BLOCK];

	convert->load(SHMBUF_FLOAT32, numbers, format.code, payload->data + place.codes, count,
		      PUT_STORE);
	for (size_t i = 0; i < count; i++)
		decoded[i] = scaled_has_offset(format.code)
				     ? scaled_value_of_finite(SHMBUF_UINT8, scale, block.offset,
							      numbers[i], wide)
				     : numbers[i] * scale;
	for (size_t i = 0; block.scale < 0 && i < count; i++)
		if (scaled_value_of_other(format, numbers[i]) != 0)
			decoded[i] = scaled_value_of_other(format, numbers[i]);
	if (!wide)
		convert->store(SHMBUF_FLOAT32, numbers, SHMBUF_FLOAT64, decoded, count, PUT_STORE);
	convert->load(payload->values, values, payload->values, wide ? (void *)decoded : numbers,
		      count, put);
}

VEC void read_blocks(int codec, const struct payload *payload, int64_t first, size_t count,
		     char *values, enum put put)
{
	enum shmbuf_dtype code = scaled_format_of(codec).code;
	struct scaled_place place = scaled_place_of(code, false, first, payload->count);
	const char *header = payload->data + place.header, *codes = payload->data + place.codes;

	__builtin_prefetch(
		(const void *)((uintptr_t)header + scaled_tile_size(code, false, CODEC_TILE)));
	for (size_t i = 0; i < count; i += CODEC_BLOCK) {
		struct scaled_block block =
			get_header(header + i / CODEC_BLOCK * scaled_block_header_size(code, false),
				   code, false);
		float scale = (float)block.scale, offset = (float)block.offset;

		if (unlikely(!(scale > 0))) {
			read_any_block(payload, first + (int64_t)i, CODEC_BLOCK, values + i * 4,
				       put);
			continue;
		}
		prefetch_ahead(codes + i * element_size(code), CODEC_BLOCK * element_size(code));
#pragma GCC unroll 4
		for (size_t j = i; j < i + CODEC_BLOCK; j += LANES) {
			vf32 v = vf32_load_as(code, codes + j * element_size(code)) * scale;

			vf32_put(values + j * 4, scaled_has_offset(code) ? (v + offset) * 2 : v,
				 put);
		}
	}
}

static void scaled_read(const struct payload *payload, int64_t first, size_t count, void *values,
			enum put put)
{
	size_t done = payload->values == SHMBUF_FLOAT32 ? count - count % CODEC_BLOCK : 0;

	switch (payload->codec->id) {
#define CASE(codec)                                                                                \
	case codec:                                                                                \
		FOR_PUT(put, read_blocks, codec, payload, first, done, values);                    \
		break;
		SCALED_CODECS(CASE)
#undef CASE
	default:
		break;
	}
	for (; done < count; done += CODEC_BLOCK)
		read_any_block(payload, first + (int64_t)done, MIN(CODEC_BLOCK, count - done),
			       (char *)values + done * element_size(payload->values), put);
}

const struct scaled_kernels ISA(scaled_kernels) = { .write = scaled_write, .read = scaled_read };
