/*
 * The scaled codecs on a CPU. Whole blocks of finite values of up to 32 bits have a vector loop for
 * each format. The others (the last one, float64, or not all finite) use the kernels of cast.h.
 */
#include "codecs/cast/vec_put.h"
#include "codecs/encode.h"
#include "codecs/scaled/format.h"

#define SCALED_CODECS(X)                                                                           \
	X(SHMBUF_CODEC_FP8E4M3)                                                                    \
	X(SHMBUF_CODEC_FP8E5M2)                                                                    \
	X(SHMBUF_CODEC_INT8)                                                                       \
	X(SHMBUF_CODEC_UINT8)                                                                      \
	X(SHMBUF_CODEC_INT16)                                                                      \
	X(SHMBUF_CODEC_INT4)

VEC void put_header(char *to, enum shmbuf_dtype code, bool wide, struct scaled_block block)
{
	float narrow[] = { (float)block.scale, (float)block.offset };

	memcpy(to, wide ? (void *)&block : narrow, scaled_block_header_size(code, wide));
}

VEC struct scaled_block get_header(const char *from, enum shmbuf_dtype code, bool wide)
{
	struct scaled_block block = { 0 };
	float narrow[2] = { 0 };

	memcpy(wide ? (void *)&block : narrow, from, scaled_block_header_size(code, wide));
	return wide ? block : (struct scaled_block){ narrow[0], narrow[1] };
}

/* Turns the bits of a double into an integer of the same order, and back. */
VEC int64_t sortable(int64_t bits)
{
	return bits ^ (bits >> 63 & INT64_MAX);
}

static struct scaled_block measure_any(struct scaled_format format, enum shmbuf_dtype dtype,
				       const loose_i64 *bits, size_t count)
{
	int64_t low = INT64_MAX, high = INT64_MIN, finite = -1;

	for (size_t i = 0; i < count; i++) {
		int64_t keep = -(int64_t)((bits[i] & INT64_MAX) < (int64_t)F64_INFINITY),
			key = sortable(bits[i]);

		low = MIN(low, (key & keep) | (INT64_MAX & ~keep));
		high = MAX(high, (key & keep) | (INT64_MIN & ~keep));
		finite &= keep;
	}

	double least = low > high ? 0 : f64_from_bits(sortable(low));
	double greatest = low > high ? 0 : f64_from_bits(sortable(high));

	return scaled_block_for(format, dtype, least,
				scaled_has_offset(format.code) ? greatest : MAX(-least, greatest),
				finite);
}

VEC void to_numbers(float *numbers, struct scaled_format format, struct scaled_block block,
		    const loose_f64 *values, size_t count, bool wide)
{
	double inverse = 1 / fabs(block.scale), offset = block.offset;

	for (size_t i = 0; i < count; i++)
		numbers[i] = scaled_clamp(
			format, block.scale > 0,
			wide ? (float)SCALED_NUMBER(format.code, values[i], inverse, offset)
			     : SCALED_NUMBER(format.code, (float)values[i], (float)inverse,
					     (float)offset));
}

static void store_numbers(struct scaled_format format, char *codes, const float *numbers,
			  size_t count, enum put put)
{
	uint8_t bytes[CODEC_BLOCK] = { 0 };

	if (format.bits != 4) {
		ISA(convert_kernels).store(format.code, codes, SHMBUF_FLOAT32, numbers, count, put);
		return;
	}
	ISA(convert_kernels).store(format.code, bytes, SHMBUF_FLOAT32, numbers, count, PUT_STORE);
	for (size_t i = 0; i < div_round_up(count, 2); i++)
		codes[i] = (char)((bytes[2 * i] & 15) | bytes[2 * i + 1] << 4);
}

static void write_any_block(const struct encode_walk *walk, int64_t first, size_t count,
			    const void *given)
{
	const struct convert_kernels *convert = &ISA(convert_kernels);
	const struct encode_job *job = walk->job;
	struct scaled_format format = scaled_format_of(job->codec->id);
	bool wide = job->input->dtype == SHMBUF_FLOAT64;
	struct scaled_place place = scaled_place_of(format, wide, first, job->count);
	char *codes = (char *)job->out.data + place.codes;
	size_t size = div_round_up(count * format.bits, 8);
	const loose_f64 *values = given;
	double widened[CODEC_BLOCK];
	float numbers[CODEC_BLOCK];

	if (!wide) {
		convert->load(SHMBUF_FLOAT64, widened, walk->work, given, count, PUT_STORE);
		values = widened;
	}
	prefetch_ahead(given, count * element_size(walk->work));

	struct scaled_block block =
		measure_any(format, job->input->dtype, (const loose_i64 *)values, count);

	/* With constant arguments the loops have no branches, and are vectorised. */
	if (wide && !scaled_has_offset(format.code))
		to_numbers(numbers,
			   (struct scaled_format){ SHMBUF_INT8, 8, format.top, format.lower_top },
			   block, values, count, true);
	else if (wide)
		to_numbers(numbers, scaled_format_of(SHMBUF_CODEC_UINT8), block, values, count,
			   true);
	else
		to_numbers(numbers, format, block, values, count, false);
	for (size_t i = 0; block.scale < 0 && i < count; i++)
		if (!isfinite(values[i]))
			numbers[i] = scaled_code_of_special(format, (float)values[i]);
	store_numbers(format, codes, numbers, count, walk->put);
	memset(codes + size, 0, scaled_codes_size(format, count) - size);
	put_header((char *)job->out.data + place.header, format.code, wide, block);
}

VEC float largest_lane(vf32 v)
{
	int32_t key = vi32_largest((vi32)v ^ ((vi32)v >> 31 & INT32_MAX));

	return f32_from_bits(key ^ (key >> 31 & INT32_MAX));
}

/* False if a value is NaN. */
VEC bool find_range(enum shmbuf_dtype dtype, const char *values, float *low, float *high)
{
	vf32 above[4], below[4];
	vi32 nans = { 0 };

	for (size_t j = 0; j < 4; j++)
		above[j] = below[j] = vf32_load_as(dtype, values);
#pragma GCC unroll 2
	for (size_t i = 0; i < CODEC_BLOCK; i += 4 * LANES) {
		vf32 v[4];

		for (size_t j = 0; j < 4; j++) {
			v[j] = vf32_load_as(dtype, values + (i + j * LANES) * element_size(dtype));
			below[j] = vf32_min(below[j], v[j]);
			above[j] = vf32_max(above[j], v[j]);
		}
		nans |= vf32_nan_in_either(v[0], v[1]) | vf32_nan_in_either(v[2], v[3]);
	}
	*high = largest_lane(vf32_max(vf32_max(above[0], above[1]), vf32_max(above[2], above[3])));
	*low = -largest_lane(-vf32_min(vf32_min(below[0], below[1]), vf32_min(below[2], below[3])));
	return !vi32_any(nans);
}

/* The bits of magnitudes compare as integers do, with NaN the greatest. */
VEC float find_peak(enum shmbuf_dtype dtype, const char *values, size_t count)
{
	size_t size = element_size(dtype);
	vi32 peaks[2] = { 0 };

#pragma GCC unroll 4
	for (size_t i = 0; i < count * size; i += 2 * VEC_BYTES) {
		for (size_t j = 0; j < 2; j++) {
			vi32 bits = VEC_AT(vi32, values + i + j * VEC_BYTES) &
				    (size == 2 ? 0x7fff7fff : INT32_MAX);

			peaks[j] = vi32_max(peaks[j],
					    size == 2 ? vi32_max(bits, (vi32)((vu32)bits << 16))
						      : bits);
		}
	}

	uint32_t peak = vi32_largest(vi32_max(peaks[0], peaks[1]));

	return dtype == SHMBUF_FLOAT16 ? f32_from_f16(peak >> 16)
	       : size == 2	       ? f32_from_bf16(peak >> 16)
				       : f32_from_bits(peak);
}

/* Whether a scale can cover all of a block. Without an offset, `high` is the largest magnitude. */
VEC bool measure(struct scaled_format format, enum shmbuf_dtype dtype, const char *values,
		 float most, float *low, float *high)
{
	prefetch_ahead(values, scaled_block_length(format) * element_size(dtype));
	if (scaled_has_offset(format.code))
		return find_range(dtype, values, low, high) && *high < most && *low > -most;
	*low = 0;
	*high = find_peak(dtype, values, scaled_block_length(format));
	return *high < most;
}

/* A vector of codes of 8 or 16 bits, for values that the scale covers, so that none is clamped. */
VEC vi32 codes_of(enum shmbuf_dtype code, enum shmbuf_dtype dtype, const char *values, float offset,
		  float inverse)
{
	vf32 v[4], magnitudes[4];
	vi32 integers[4];

	for (size_t j = 0; j < 4 / element_size(code); j++) {
		v[j] = vf32_load_as(dtype, values + j * LANES * element_size(dtype));
		magnitudes[j] = SCALED_NUMBER(code, vf32_abs(v[j]), inverse, offset);
		integers[j] = vi32_round(SCALED_NUMBER(code, v[j], inverse, offset));
	}
	return is_integer(code) ? vi32_pack_within(code, integers)
				: vf32_pack_float8(code, magnitudes, v);
}

/* The low 4 bits of each byte of two vectors. */
VEC vi32 pack_int4(vi32 a, vi32 b)
{
	vi32 v[] = { a & 0x0f0f0f0f, b & 0x0f0f0f0f };

	for (size_t j = 0; j < 2; j++) {
		v[j] = (v[j] | v[j] >> 4) & 0x00ff00ff;
		v[j] = (v[j] | v[j] >> 8) & 0xffff;
	}
	return vi32_pack_within(SHMBUF_UINT16, v);
}

VEC void write_codes(struct scaled_format format, char *to, enum shmbuf_dtype dtype,
		     const char *values, float offset, float inverse, enum put put)
{
	size_t size = element_size(dtype);

	for (size_t i = 0; i < scaled_block_length(format); i += VEC_BYTES * 8 / format.bits) {
		vi32 codes = codes_of(format.code, dtype, values + i * size, offset, inverse);

		if (format.bits == 4)
			codes = pack_int4(codes, codes_of(format.code, dtype,
							  values + (i + VEC_BYTES) * size, offset,
							  inverse));
		vec_store(to + i * format.bits / 8, codes, put);
	}
}

/* Pipelined: a block's scale has a long latency, which overlaps with writing the block before. */
VEC void write_blocks(int codec, enum shmbuf_dtype work, const struct encode_walk *walk,
		      int64_t first, size_t count, const char *values)
{
	struct scaled_format format = scaled_format_of(codec);
	enum shmbuf_dtype dtype = walk->job->input->dtype;
	struct scaled_place place = scaled_place_of(format, false, first, walk->job->count);
	char *codes = (char *)walk->job->out.data + place.codes;
	char *header = (char *)walk->job->out.data + place.header;
	size_t length = scaled_block_length(format), blocks = count / length;
	size_t size = length * element_size(work);
	float most = (float)scaled_most(dtype), offset = 0, inverse = 0;

	for (size_t i = 0; i <= blocks; i++) {
		float low, high, next_offset = 0, next_inverse = 0;

		if (i < blocks &&
		    likely(measure(format, work, values + i * size, most, &low, &high))) {
			struct scaled_block block =
				scaled_block_for(format, dtype, low, high, true);

			put_header(header + i * scaled_block_header_size(format.code, false),
				   format.code, false, block);
			next_offset = (float)block.offset;
			next_inverse = 1 / (float)block.scale;
		} else if (i < blocks) {
			write_any_block(walk, first + (int64_t)(i * length), length,
					values + i * size);
		}
		if (inverse != 0)
			write_codes(format, codes + (i - 1) * length * format.bits / 8, work,
				    values + (i - 1) * size, offset, inverse, walk->put);
		offset = next_offset;
		inverse = next_inverse;
	}
}

VEC void write_any_dtype(int codec, const struct encode_walk *walk, int64_t first, size_t count,
			 const char *values)
{
	if (walk->work == SHMBUF_FLOAT16)
		write_blocks(codec, SHMBUF_FLOAT16, walk, first, count, values);
	else if (walk->work == SHMBUF_BFLOAT16)
		write_blocks(codec, SHMBUF_BFLOAT16, walk, first, count, values);
	else
		write_blocks(codec, SHMBUF_FLOAT32, walk, first, count, values);
}

static void scaled_write(const struct encode_walk *walk, int64_t first, size_t count,
			 const void *values)
{
	size_t length = scaled_block_length(scaled_format_of(walk->job->codec->id));
	size_t done = walk->work == SHMBUF_FLOAT64 ? 0 : count & -length;

	switch (walk->job->codec->id) {
#define CASE(codec)                                                                                \
	case codec:                                                                                \
		write_any_dtype(codec, walk, first, done, values);                                 \
		break;
		SCALED_CODECS(CASE)
#undef CASE
	default:
		break;
	}
	for (; done < count; done += length)
		write_any_block(walk, first + (int64_t)done, MIN(length, count - done),
				(const char *)values + done * element_size(walk->work));
}

static void read_any_block(const struct payload *payload, int64_t first, size_t count, void *values,
			   enum put put)
{
	const struct convert_kernels *convert = &ISA(convert_kernels);
	struct scaled_format format = scaled_format_of(payload->codec->id);
	bool wide = payload->dtype == SHMBUF_FLOAT64;
	struct scaled_place place = scaled_place_of(format, wide, first, payload->count);
	struct scaled_block block = get_header(payload->data + place.header, format.code, wide);
	const char *codes = payload->data + place.codes;
	double scale = fabs(block.scale), decoded[CODEC_BLOCK];
	float numbers[CODEC_BLOCK];

	if (format.bits == 4)
		for (size_t i = 0; i < count; i++)
			numbers[i] = (float)scaled_int4((uint8_t)codes[i / 2] >> i % 2 * 4);
	else
		convert->load(SHMBUF_FLOAT32, numbers, format.code, codes, count, PUT_STORE);
	for (size_t i = 0; wide && i < count; i++)
		decoded[i] = SCALED_VALUE(format.code, numbers[i], scale, block.offset);
	for (size_t i = 0; !wide && i < count; i++)
		decoded[i] =
			SCALED_VALUE(format.code, numbers[i], (float)scale, (float)block.offset);
	for (size_t i = 0; block.scale < 0 && i < count; i++)
		if (scaled_value_of_special(format, numbers[i]) != 0)
			decoded[i] = scaled_value_of_special(format, numbers[i]);
	if (!wide)
		convert->store(SHMBUF_FLOAT32, numbers, SHMBUF_FLOAT64, decoded, count, PUT_STORE);
	if (element_size(payload->dtype) == 2)
		convert->round(payload->dtype, numbers, count);
	if (element_size(payload->values) == 2)
		convert->store(payload->values, values, SHMBUF_FLOAT32, numbers, count, put);
	else
		convert->load(payload->values, values, payload->values,
			      wide ? (void *)decoded : numbers, count, put);
}

static void read_any_blocks(const struct payload *payloads, size_t payload_count, int64_t first,
			    size_t count, void *values, enum put put)
{
	for (size_t k = 0; k < payload_count; k++)
		read_any_block(&payloads[k], first, count, values,
			       payload_count > 1 ? put_in_turn(put, k) : put);
}

/* A block of finite values in one payload. */
struct plain_block {
	const char *codes;
	float scale, offset;
};

/* LANES codes of 4 bits, widened. */
VEC vi32 vi32_load_i4(const char *from)
{
#if LANES == 16
	vu32 both = (vu32)(VEC_AT(int64_t, from) - (vi64){ 0 });
	vu32 words =
		__builtin_shufflevector(both, both, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1);

	return (vi32)(words << (vu32){ 28, 24, 20, 16, 12, 8, 4, 0, 28, 24, 20, 16, 12, 8, 4,
				       0 }) >>
	       28;
#elif LANES == 8
	return (vi32)((vu32)vi32_all(VEC_AT(int32_t, from))
		      << (vu32){ 28, 24, 20, 16, 12, 8, 4, 0 }) >>
	       28;
#else
	return (vi32)((vu32)vi32_all(VEC_AT(uint16_t, from)) << (vu32){ 28, 24, 20, 16 }) >> 28;
#endif
}

VEC vf32 values_at(struct scaled_format format, struct plain_block block, size_t index)
{
	enum shmbuf_dtype code = format.code;
	const char *codes = block.codes + index * format.bits / 8;

	if (format.bits == 4)
		return SCALED_VALUE(code, vf32_from_i32(vi32_load_i4(codes)), block.scale, 0.0F);
	if (code == SHMBUF_FLOAT8_E4M3FN)
		return SCALED_VALUE(code, vf32_load_e4m3_over_256(codes), block.scale * 256, 0.0F);
	return SCALED_VALUE(code, vf32_load_as(code, codes), block.scale, block.offset);
}

VEC void sum_plain_blocks(struct scaled_format format, enum shmbuf_dtype dtype,
			  const struct plain_block *blocks, size_t block_count, char *values,
			  enum put put)
{
	for (size_t i = 0; i < scaled_block_length(format); i += SUM_STRIDE) {
		vf32 sums[SUM_VECTORS];

		sums_begin(sums, values + i * 4, put);
		for (size_t k = 0; k < block_count; k++) {
			struct plain_block block = blocks[k];

			block.codes += i * format.bits / 8;
			if (sum_prefetches(block_count))
				prefetch_ahead(block.codes, SUM_STRIDE * format.bits / 8);
			EACH_SUM(j)
				sums[j] +=
					vf32_round_to(dtype, values_at(format, block, j * LANES));
		}
		sums_end(sums, values + i * 4, put);
	}
}

VEC void store_plain_block(struct scaled_format format, enum shmbuf_dtype half,
			   struct plain_block block, char *to, enum put put)
{
	prefetch_ahead(block.codes, scaled_block_length(format) * format.bits / 8);
#pragma GCC unroll 2
	for (size_t i = 0; i < scaled_block_length(format); i += 2 * LANES) {
		vf32 v[] = { values_at(format, block, i), values_at(format, block, i + LANES) };

		vec_store(to + i * 2,
			  half == SHMBUF_FLOAT16 ? vf32_pack_f16(v[0], v[1])
						 : vf32_pack_numbers(half, v),
			  put);
	}
}

VEC void read_blocks(struct scaled_format format, const struct payload *payloads,
		     size_t payload_count, int64_t first, size_t count, char *values, enum put put)
{
	struct scaled_place place = scaled_place_of(format, false, first, payloads->count);
	size_t size = element_size(payloads->values), length = scaled_block_length(format);

	for (size_t i = 0; i < count; i += length) {
		struct plain_block blocks[GROUP_SIZE];
		char *to = values + i * size;
		bool plain = true;

		for (size_t k = 0; k < payload_count; k++) {
			const char *header = payloads[k].data + place.header;
			struct scaled_block block = get_header(header, format.code, false);

			__builtin_prefetch(
				(const void *)((uintptr_t)header +
					       scaled_tile_size(format, false, CODEC_TILE)));
			blocks[k] = (struct plain_block){ payloads[k].data + place.codes,
							  (float)block.scale, (float)block.offset };
			plain &= block.scale > 0;
		}
		if (unlikely(!plain))
			read_any_blocks(payloads, payload_count, first + (int64_t)i, length, to,
					put);
		else if (payloads->values == SHMBUF_FLOAT16)
			store_plain_block(format, SHMBUF_FLOAT16, blocks[0], to, put);
		else if (payloads->values == SHMBUF_BFLOAT16)
			store_plain_block(format, SHMBUF_BFLOAT16, blocks[0], to, put);
		else if (payloads->dtype == SHMBUF_FLOAT16)
			sum_plain_blocks(format, SHMBUF_FLOAT16, blocks, payload_count, to, put);
		else if (payloads->dtype == SHMBUF_BFLOAT16)
			sum_plain_blocks(format, SHMBUF_BFLOAT16, blocks, payload_count, to, put);
		else
			sum_plain_blocks(format, SHMBUF_FLOAT32, blocks, payload_count, to, put);
		place.codes += length * format.bits / 8;
		place.header += scaled_block_header_size(format.code, false);
	}
}

static void scaled_read(const struct payload *payloads, size_t payload_count, int64_t first,
			size_t count, void *values, enum put put)
{
	size_t length = scaled_block_length(scaled_format_of(payloads->codec->id));
	size_t done = payloads->values == SHMBUF_FLOAT64 ? 0 : count & -length;

	switch (payloads->codec->id) {
#define CASE(codec)                                                                                \
	case codec:                                                                                \
		read_blocks(scaled_format_of(codec), payloads, payload_count, first, done, values, \
			    put);                                                                  \
		break;
		SCALED_CODECS(CASE)
#undef CASE
	default:
		break;
	}
	for (; done < count; done += length)
		read_any_blocks(payloads, payload_count, first + (int64_t)done,
				MIN(length, count - done),
				(char *)values + done * element_size(payloads->values), put);
}

const struct scaled_kernels ISA(scaled_kernels) = { .write = scaled_write, .read = scaled_read };
