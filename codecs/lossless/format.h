/* The payloads of the exact codecs. docs/lossless.md defines them, and they never change. */
#ifndef CODECS_LOSSLESS_FORMAT_H
#define CODECS_LOSSLESS_FORMAT_H

#include "shmbuf/base/host_device.h"

#include <shmbuf/dtype.h>

/*
 * `lossless`, `zstd` and `gzip` cut the raw bytes into chunks of one size. The payload is the
 * 64-bit offset of each chunk but the first, then the chunks. One that would not shrink is stored
 * raw.
 */
struct chunked {
	const uint8_t *payload;
	uint64_t size;
	uint64_t raw_size;
};

HOST_DEVICE uint64_t chunk_count(uint64_t raw_size, uint32_t chunk_size)
{
	return (raw_size + chunk_size - 1) / chunk_size;
}

HOST_DEVICE uint64_t chunk_index_size(uint64_t raw_size, uint32_t chunk_size)
{
	return raw_size ? (raw_size - 1) / chunk_size * 8 : 0;
}

HOST_DEVICE uint32_t chunk_raw_size(uint64_t raw_size, uint32_t chunk_size, uint64_t chunk)
{
	uint64_t left = raw_size - chunk * chunk_size;

	return left < chunk_size ? (uint32_t)left : chunk_size;
}

/* Whether a chunk may lie from `start` to `end`, as an index says. */
HOST_DEVICE bool chunk_fits(const struct chunked *in, uint32_t chunk_size, uint64_t chunk,
			    uint64_t start, uint64_t end)
{
	return start >= chunk_index_size(in->raw_size, chunk_size) && start < end &&
	       end <= in->size && end - start <= chunk_raw_size(in->raw_size, chunk_size, chunk);
}

#define LOSSLESS_BLOCK 8192u /* raw bytes that are coded together */
#define LOSSLESS_GROUP 256u  /* bytes of a plane that share a centre */
#define LOSSLESS_MAX_PLANES 8u
#define LOSSLESS_MAX_STAGES 8u

/* How an element's bits are rearranged, so that those which are easy to predict share a byte. */
enum lossless_transform {
	LOSSLESS_AS_IS,
	LOSSLESS_ZIGZAG,
	LOSSLESS_ROTATE,
	LOSSLESS_DOUBLE,
};

struct lossless_layout {
	uint8_t planes; /* the bytes of an element, or of one part of a complex one */
	uint8_t transform;
	uint8_t below_exponent; /* of a float: the bits under the exponent in the top plane */
};

HOST_DEVICE struct lossless_layout lossless_layout_of(enum shmbuf_dtype dtype)
{
	static const struct lossless_layout layouts[] = {
		{ 1, LOSSLESS_AS_IS, 0 },  /* none */
		{ 1, LOSSLESS_AS_IS, 0 },  /* bool */
		{ 1, LOSSLESS_ZIGZAG, 0 }, /* int8 */
		{ 2, LOSSLESS_ZIGZAG, 0 }, /* int16 */
		{ 4, LOSSLESS_ZIGZAG, 0 }, /* int32 */
		{ 8, LOSSLESS_ZIGZAG, 0 }, /* int64 */
		{ 1, LOSSLESS_AS_IS, 0 },  /* uint8 */
		{ 2, LOSSLESS_AS_IS, 0 },  /* uint16 */
		{ 4, LOSSLESS_AS_IS, 0 },  /* uint32 */
		{ 8, LOSSLESS_AS_IS, 0 },  /* uint64 */
		{ 2, LOSSLESS_ROTATE, 3 }, /* float16 */
		{ 2, LOSSLESS_ROTATE, 0 }, /* bfloat16 */
		{ 4, LOSSLESS_ROTATE, 0 }, /* float32 */
		{ 8, LOSSLESS_DOUBLE, 0 }, /* float64 */
		{ 1, LOSSLESS_ROTATE, 4 }, /* float8_e4m3fn */
		{ 1, LOSSLESS_ROTATE, 3 }, /* float8_e5m2 */
		{ 4, LOSSLESS_ROTATE, 0 }, /* complex64 */
		{ 8, LOSSLESS_DOUBLE, 0 }, /* complex128 */
		{ 2, LOSSLESS_ROTATE, 3 }, /* complex32 */
		{ 2, LOSSLESS_ROTATE, 0 }, /* bcomplex32 */
		{ 1, LOSSLESS_AS_IS, 0 },  /* float8_e8m0fnu */
		{ 1, LOSSLESS_ROTATE, 4 }, /* float8_e4m3fnuz */
		{ 1, LOSSLESS_ROTATE, 3 }, /* float8_e5m2fnuz */
		{ 1, LOSSLESS_ROTATE, 4 }, /* float8_e4m3b11fnuz */
		{ 1, LOSSLESS_ROTATE, 4 }, /* float8_e4m3 */
		{ 1, LOSSLESS_ROTATE, 5 }, /* float8_e3m4 */
		{ 1, LOSSLESS_AS_IS, 3 },  /* float8_e5m3fnu */
	};

	/* The other dtypes are coded as bytes. */
	return layouts[dtype <= SHMBUF_FLOAT8_E5M3FNU ? dtype : SHMBUF_UINT8];
}

enum {
	LOSSLESS_PLAIN,
	LOSSLESS_ESCAPE,
	LOSSLESS_CENTRE,
	LOSSLESS_SKIP,
	LOSSLESS_LOW,
};

/* `value` is the base of a plain stage, and how many bytes any other hands to the next. */
HOST_DEVICE uint32_t lossless_stage(uint32_t kind, uint32_t width, uint32_t shift, uint32_t value)
{
	return kind | width << 4 | shift << 8 | value << 16;
}

#define lossless_stage_kind(stage) ((stage) & 15)
#define lossless_stage_width(stage) ((stage) >> 4 & 15)
#define lossless_stage_shift(stage) ((stage) >> 8 & 255)
#define lossless_stage_value(stage) ((stage) >> 16)

/* The bytes that follow a stage's word, without padding, when the stage stands for `count`. */
HOST_DEVICE uint32_t lossless_body_size(uint32_t kind, uint32_t width, uint32_t count)
{
	if (kind == LOSSLESS_CENTRE)
		return (count + LOSSLESS_GROUP - 1) / LOSSLESS_GROUP;
	return kind == LOSSLESS_SKIP ? (count + 63) / 64 : (count + 7) / 8 * width;
}

HOST_DEVICE uint32_t lossless_stage_size(uint32_t kind, uint32_t width, uint32_t count)
{
	return 4 + (lossless_body_size(kind, width, count) + 3) / 4 * 4;
}

/* In working memory a plane has a spare group after it, so that no loop needs a partial last
 * iteration. */
HOST_DEVICE uint32_t lossless_plane_stride(uint32_t planes)
{
	return LOSSLESS_BLOCK / planes + LOSSLESS_GROUP;
}

/* A decoder's stages each start up to 63 bytes further on than they need to. */
#define LOSSLESS_WORK_SIZE(planes)                                                                 \
	(LOSSLESS_BLOCK + (planes) * LOSSLESS_GROUP + LOSSLESS_MAX_STAGES * 64)
#define LOSSLESS_WORK_BYTES LOSSLESS_WORK_SIZE(LOSSLESS_MAX_PLANES)

/* How far past a coded block the CPU kernels may read or write. */
#define LOSSLESS_OVERRUN 64u

#endif
