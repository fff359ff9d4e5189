/* The codecs, their names and specs, and opening their payloads. */
#include "codecs/codec.h"
#include "codecs/lossless/lossless.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern const struct codec fp16_codec, bf16_codec, fp8e4m3_codec, fp8e5m2_codec, int8_codec,
	uint8_codec, int16_codec, threshold_codec, bitmap_codec, flexible_codec, adaptive_codec,
	zstd_codec, gzip_codec, int4_codec, delta_codec;

static const struct codec raw_codec = { .info = { "raw", "raw", "as it is" }, .on_gpu = true };

/* In the order of their numbers. */
static const struct codec *const codecs[SHMBUF_CODEC_END] = {
	&raw_codec,	 &fp16_codec,	  &bf16_codec,	   &fp8e4m3_codec,   &fp8e5m2_codec,
	&int8_codec,	 &uint8_codec,	  &int16_codec,	   &threshold_codec, &bitmap_codec,
	&flexible_codec, &adaptive_codec, &lossless_codec, &zstd_codec,	     &gzip_codec,
	&int4_codec,	 &delta_codec,
};

const struct codec *codec_find(int id)
{
	return id >= 0 && id < SHMBUF_CODEC_END ? codecs[id] : NULL;
}

const struct codec *codec_of(const struct shmbuf_tensor *tensor)
{
	if (tensor->codec != SHMBUF_CODEC_LOSSLESS)
		return codec_find(tensor->codec);
	return lossless_form(shmbuf_tensor_count(tensor) * shmbuf_dtype_size(tensor->dtype),
			     tensor->encoded_size);
}

const struct shmbuf_codec_info *shmbuf_codec_info(int codec)
{
	return codec_find(codec) ? &codecs[codec]->info : NULL;
}

const char *shmbuf_codec_name(int codec)
{
	return codec_find(codec) ? codecs[codec]->info.name : "unknown";
}

static int unknown_codec(const char *text)
{
	char known[SHMBUF_CODEC_END * 24] = "";
	size_t length = 0;

	for (int id = 0; id < SHMBUF_CODEC_END; id++)
		length += snprintf(known + length, sizeof(known) - length, "%s%.20s",
				   id ? ", " : "", codecs[id]->info.usage);
	return fail(EINVAL, "unknown codec '%.64s'; there are %s", text, known);
}

/* A spec means the same whatever locale the program has set. NAN if `text` is not a number. */
static double read_number(const char *text)
{
	char *end;
	double number = strtod_l(text, &end, c_locale());

	return end != text && !*end ? number : NAN;
}

static int parse_parameter(const struct codec *codec, const char *text, double *out)
{
	const char *colon = strchr(text, ':'), *meaning = codec->parameter.meaning;
	double number = colon ? read_number(colon + 1) : codec->parameter.fallback;
	bool fits = number >= codec->parameter.min && number <= codec->parameter.max &&
		    (!codec->parameter.integer || number == floor(number));

	if (colon && !meaning)
		return fail(EINVAL, "bad codec '%.64s': %s takes no parameter", text,
			    codec->info.name);
	if (colon ? !fits : isnan(number))
		return fail(EINVAL, "bad codec '%.64s': %s takes %s", text, codec->info.usage,
			    meaning);
	*out = number;
	return 0;
}

int shmbuf_codec_parse(const char *text, struct shmbuf_codec_spec *out)
{
	const char *spec = text ? text : "raw";
	size_t length = strcspn(spec, ":");

	for (int id = 0; id < SHMBUF_CODEC_END; id++) {
		const char *name = codecs[id]->info.name;

		if (name[0] == spec[0] && !strncmp(name, spec, length) && !name[length]) {
			int err = parse_parameter(codecs[id], spec, &out->parameter);

			if (!err)
				out->codec = id;
			return err;
		}
	}
	return unknown_codec(spec);
}

bool codec_takes(const struct codec *codec, enum shmbuf_dtype dtype)
{
	return codec->encode &&
	       (!codec->info.lossy || (dtype >= SHMBUF_FLOAT16 && dtype <= SHMBUF_FLOAT64));
}

bool shmbuf_codec_applies(const struct shmbuf_codec_spec *spec, enum shmbuf_dtype dtype)
{
	const struct codec *codec = codec_find(spec->codec);

	return codec && codec_takes(codec, dtype) && dtype != codec->plain_dtype;
}

bool codec_applies_in_message(const struct shmbuf_codec_spec *spec, enum shmbuf_dtype dtype,
			      int rank)
{
	return shmbuf_codec_applies(spec, dtype) && (rank || !codec_find(spec->codec)->info.lossy);
}

void payload_describe(struct payload *payload, const struct codec *codec,
		      const struct shmbuf_tensor *tensor)
{
	int64_t count = shmbuf_tensor_count(tensor);

	*payload = (struct payload){
		.codec = codec,
		.data = tensor->data,
		.size = tensor->encoded_size,
		.device = tensor->device,
		.dtype = tensor->dtype,
		.count = count,
		.end = count,
		.values = SHMBUF_FLOAT32,
	};
}

int payload_open(struct payload *payload, const struct shmbuf_tensor *tensor, int64_t first,
		 int64_t end)
{
	const struct codec *codec = codec_find(tensor->codec);
	int err = shmbuf_tensor_check(tensor);

	if (err)
		return err;
	if (!codec || !codec->open)
		return fail(EBADMSG, "no codec of this version makes payloads numbered %d",
			    tensor->codec);
	if (!codec_takes(codec, tensor->dtype))
		return fail(EBADMSG, "a payload of %s cannot hold %s", codec->info.name,
			    shmbuf_dtype_name(tensor->dtype));
	codec = codec_of(tensor);
	payload_describe(payload, codec, tensor);
	payload->first = first;
	payload->end = end;

	uint64_t size =
		codec->size ? codec->size(codec, payload->dtype, payload->count) : payload->size;

	if (size != payload->size)
		return fail(EBADMSG,
			    "the %s payload of %" PRId64 " elements has %" PRIu64
			    " bytes, not %" PRIu64,
			    codec->info.name, payload->count, payload->size, size);
	return codec->open(payload);
}
