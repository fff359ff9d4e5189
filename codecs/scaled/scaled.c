/* fp8e4m3, fp8e5m2, int8, uint8, int16 and int4. format.h has their payload. */
#include "codecs/encode.h"
#include "codecs/scaled/format.h"

ISA_DECLARE(const struct scaled_encoder, scaled_encoder);
ISA_DECLARE(const struct scaled_decoder, scaled_decoder);

static uint64_t scaled_size(const struct codec *codec, enum shmbuf_dtype dtype, int64_t count)
{
	struct scaled_format format = scaled_format_of(codec->id);
	bool wide = dtype == SHMBUF_FLOAT64;

	return count / CODEC_TILE * scaled_tile_size(format, wide, CODEC_TILE) +
	       scaled_tile_size(format, wide, count % CODEC_TILE);
}

static int scaled_encode(struct encode_job *job)
{
	const struct scaled_encoder *cpu = ISA_SELECT(scaled_encoder);

	if (job->codec->id == SHMBUF_CODEC_INT4)
		return encode_fixed(job, cpu->write, cpu->update, launch_encode_int4_f32,
				    launch_encode_int4_f64);
	return encode_fixed(job, cpu->write, cpu->update, launch_encode_scaled_f32,
			    launch_encode_scaled_f64);
}

static int scaled_open(struct payload *payload)
{
	payload->values = shmbuf_accumulator_dtype(payload->dtype);
	payload->groupable = payload->values == SHMBUF_FLOAT32;
	return 0;
}

static void scaled_read(const struct payload *payloads, size_t payload_count, int64_t first,
			size_t count, void *values, enum put put,
			__attribute__((unused)) uint64_t *cursor)
{
	ISA_SELECT(scaled_decoder)->read(payloads, payload_count, first, count, values, put);
}

#define SCALED_CODEC(codec_id, name, summary)                                                      \
	{                                                                                          \
		.info = { name, name, summary, true },                                             \
		.id = (codec_id),                                                                  \
		.on_gpu = true,                                                                    \
		.size = scaled_size,                                                               \
		.encode = scaled_encode,                                                           \
		.open = scaled_open,                                                               \
		.read_values = scaled_read,                                                        \
	}

const struct codec fp8e4m3_codec = SCALED_CODEC(
	SHMBUF_CODEC_FP8E4M3, "fp8e4m3", "8-bit floats with 3 fraction bits, scaled per block");
const struct codec fp8e5m2_codec = SCALED_CODEC(
	SHMBUF_CODEC_FP8E5M2, "fp8e5m2", "8-bit floats with 2 fraction bits, scaled per block");
const struct codec int8_codec =
	SCALED_CODEC(SHMBUF_CODEC_INT8, "int8", "8-bit steps around zero, scaled per block");
const struct codec uint8_codec = SCALED_CODEC(
	SHMBUF_CODEC_UINT8, "uint8", "8-bit steps from each block's least value to its greatest");
const struct codec int16_codec =
	SCALED_CODEC(SHMBUF_CODEC_INT16, "int16", "16-bit steps around zero, scaled per block");
const struct codec int4_codec =
	SCALED_CODEC(SHMBUF_CODEC_INT4, "int4", "4-bit steps around zero, scaled per block");
