/*
 * The scaled encoders on a CPU. Whole blocks of finite values of up to 32 bits have a vector loop
 * for each format. The others (the last one, float64, or not all finite) use the kernels of cast.h.
 */
#include "codecs/encode.h"
#include "codecs/scaled/vec_codes.h"

VEC void put_header(char *to, enum shmbuf_dtype code, bool wide, struct scaled_block block)
{
	float narrow[] = { (float)block.scale, (float)block.offset };

	memcpy(to, wide ? (void *)&block : narrow, scaled_block_header_size(code, wide));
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

/* The elements of a block, and with `updates` its float32 residual. */
struct source {
	enum shmbuf_dtype dtype;
	bool updates;
	const char *input;
	char *residual;
};

VEC struct source source_from(struct source source, size_t index)
{
	source.input += index * element_size(source.dtype);
	if (source.updates)
		source.residual += index * sizeof(float);
	return source;
}

VEC vf32 source_at(struct source source, size_t index)
{
	source = source_from(source, index);

	vf32 v = vf32_load_as(source.dtype, source.input);

	return source.updates ? v + VEC_AT(vf32, source.residual) : v;
}

/* False if a value is NaN. */
VEC bool find_range(struct source source, float *low, float *high)
{
	vf32 above[4], below[4];
	vi32 nans = { 0 };

	for (size_t j = 0; j < 4; j++)
		above[j] = below[j] = source_at(source, 0);
#pragma GCC unroll 2
	for (size_t i = 0; i < CODEC_BLOCK; i += 4 * LANES) {
		vf32 v[4];

		for (size_t j = 0; j < 4; j++) {
			v[j] = source_at(source, i + j * LANES);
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
VEC float find_peak(struct source source, size_t count)
{
	enum shmbuf_dtype dtype = source.updates ? SHMBUF_FLOAT32 : source.dtype;
	size_t size = element_size(dtype);
	vi32 peaks[2] = { 0 };

#pragma GCC unroll 4
	for (size_t i = 0; i < count * size; i += 2 * VEC_BYTES) {
		for (size_t j = 0; j < 2; j++) {
			size_t at = i + j * VEC_BYTES;
			vi32 bits = size == 2 ? VEC_AT(vi32, source.input + at) & 0x7fff7fff
					      : (vi32)vf32_abs(source_at(source, at / 4));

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
VEC bool measure(struct scaled_format format, struct source source, float most, float *low,
		 float *high)
{
	if (scaled_has_offset(format.code))
		return find_range(source, low, high) && *high < most && *low > -most;
	*low = 0;
	*high = find_peak(source, scaled_block_length(format));
	return *high < most;
}

/* A vector of codes of 8 or 16 bits, for values that the scale covers, so that none is clamped. */
VEC vi32 codes_of(enum shmbuf_dtype code, struct source source, float offset, float inverse)
{
	vf32 v[4], magnitudes[4];
	vi32 integers[4];

	for (size_t j = 0; j < 4 / element_size(code); j++) {
		v[j] = source_at(source, j * LANES);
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

/* Prefetches are spread among the arithmetic, since a burst of them stalls. */
VEC void write_codes(struct scaled_format format, char *to, struct source source,
		     struct plain_block block, float inverse, enum put put)
{
	size_t step = VEC_BYTES * 8 / format.bits;

	for (size_t i = 0; i < scaled_block_length(format); i += step) {
		struct source part = source_from(source, i);
		vi32 codes = codes_of(format.code, part, block.offset, inverse);

		prefetch_one_of(1 + source.updates, part.input, step * element_size(source.dtype));
		if (format.bits == 4)
			codes = pack_int4(codes, codes_of(format.code, source_from(part, VEC_BYTES),
							  block.offset, inverse));
		vec_store(to + i * format.bits / 8, codes, put);
		if (!source.updates)
			continue;
		prefetch_one_of(2, part.residual, step * sizeof(float));
		block.codes = (const char *)&codes;
		for (size_t j = 0; j < step; j += LANES)
			VEC_AT(vf32, part.residual + j * sizeof(float)) =
				source_at(part, j) -
				vf32_round_to(source.dtype, values_at(format, block, j));
	}
}

/*
 * Whole blocks of one tile. Returns how many elements it took: it stops before a block that a scale
 * cannot cover. A scale has a long latency, which overlaps with writing the block before.
 */
VEC size_t write_blocks(int codec, const struct encode_walk *walk, int64_t first, size_t count,
			struct source source)
{
	struct scaled_format format = scaled_format_of(codec);
	enum shmbuf_dtype dtype = walk->job->input->dtype;
	struct scaled_place place = scaled_place_of(format, false, first, walk->job->count);
	char *codes = (char *)walk->job->out.data + place.codes;
	char *header = (char *)walk->job->out.data + place.header;
	size_t length = scaled_block_length(format);
	float most = (float)scaled_most(dtype), inverse = 0;
	struct plain_block previous = { 0 };
	enum put put = walk->put;

	for (size_t done = 0;; done += length) {
		struct scaled_block block = { 1 };
		float low, high;
		bool covered =
			done + length <= count &&
			likely(measure(format, source_from(source, done), most, &low, &high));

		if (covered) {
			block = scaled_block_for(format, dtype, low, high, true);
			put_header(header, format.code, false, block);
			header += scaled_block_header_size(format.code, false);
		}

		float next_inverse = 1 / (float)block.scale;

		if (done)
			write_codes(format, codes + (done - length) * format.bits / 8,
				    source_from(source, done - length), previous, inverse, put);
		if (!covered)
			return done;
		previous = (struct plain_block){ NULL, (float)block.scale, (float)block.offset };
		inverse = next_inverse;
	}
}

VEC size_t write_any_dtype(int codec, const struct encode_walk *walk, int64_t first, size_t count,
			   struct source source)
{
	switch (source.dtype) {
	case SHMBUF_FLOAT16:
		source.dtype = SHMBUF_FLOAT16;
		return write_blocks(codec, walk, first, count, source);
	case SHMBUF_BFLOAT16:
		source.dtype = SHMBUF_BFLOAT16;
		return write_blocks(codec, walk, first, count, source);
	case SHMBUF_FLOAT32:
		source.dtype = SHMBUF_FLOAT32;
		return write_blocks(codec, walk, first, count, source);
	default:
		return 0;
	}
}

VEC size_t write_any_codec(const struct encode_walk *walk, int64_t first, size_t count,
			   struct source source)
{
	switch (walk->job->codec->id) {
#define CASE(codec)                                                                                \
	case codec:                                                                                \
		return write_any_dtype(codec, walk, first, count, source);
		SCALED_CODECS(CASE)
#undef CASE
	default:
		return 0;
	}
}

static void scaled_write(const struct encode_walk *walk, int64_t first, size_t count,
			 const void *values)
{
	size_t length = scaled_block_length(scaled_format_of(walk->job->codec->id));
	struct source source = { walk->work, false, values };

	for (size_t done = 0; done < count; done += length) {
		done += write_any_codec(walk, first + (int64_t)done, count - done,
					source_from(source, done));
		if (done < count)
			write_any_block(walk, first + (int64_t)done, MIN(length, count - done),
					source_from(source, done).input);
	}
}

static size_t scaled_update(const struct encode_walk *walk, int64_t first, size_t count)
{
	const struct encode_job *job = walk->job;
	size_t done = 0, taken, wanted;

	do {
		int64_t at = first + (int64_t)done;
		struct source source = { job->input->dtype, true, element_at(job->input, at),
					 element_at(job->residual, at) };

		wanted = MIN(count - done, CODEC_TILE - (size_t)at % CODEC_TILE);
		taken = write_any_codec(walk, at, wanted, source);
		done += taken;
	} while (taken == wanted && done < count);
	return done;
}

const struct scaled_encoder ISA(scaled_encoder) = { .write = scaled_write,
						    .update = scaled_update };
