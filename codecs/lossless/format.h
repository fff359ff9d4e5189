/*
 * The payloads of the exact codecs. One that follows this description will always decode. Numbers
 * are little-endian. The dtype and the count of elements are kept beside the payload.
 *
 * Chunks. The tensor's bytes, in C order, are cut into chunks: of 8 KiB for `lossless`, where they
 * are called blocks, and of 256 KiB for `zstd`, `gzip` and `delta`. The last may be shorter. The
 * payload is the 64-bit offset of each chunk but the first, and then the chunks. An empty tensor
 * has an empty payload. A chunk that is as long as its raw bytes is those bytes. None is longer,
 * and none is empty. A shorter one is a coded block, a Zstandard frame, a gzip member, or a delta's
 * chunk.
 *
 * Planes. A word is an element of E bytes, half of a complex one, or a byte of a dtype that is not
 * listed here. Its bits are first rearranged, from the top bit down:
 *
 *     bool, uint8 to uint64,         as they are
 *     float8_e8m0fnu and _e5m3fnu
 *     int8 to int64                  2x for x >= 0, and -2x - 1 otherwise
 *     float16, bfloat16, and the     rotated left by one bit, so that the sign comes last
 *     other float8_ dtypes
 *     float32                        the top 16 bits rotated left by one bit; then the low 16
 *     float64                        exponent bit 10; bits 6 to 0; bits 9 to 7, each XOR bit 10;
 *                                    the top 4 bits of the mantissa; the sign; the low 48
 *
 * Plane p is byte p of each of the block's rearranged words, where 0 is the lowest. A coded block
 * is planes 0 to E - 1 in turn, and nothing more.
 *
 * Stages. A plane is one to eight stages, of which the last, and only the last, is PLAIN. Each
 * stands for n bytes x[0] to x[n - 1]: the first for the plane, and each later one for the bytes y
 * that the stage before it hands on. A stage is a 32-bit header, a body, and padding to a multiple
 * of 4 bytes. The header has:
 *
 *     bits 0 to 3     kind
 *     bits 4 to 7     width
 *     bits 8 to 15    shift; 0 unless the kind is PLAIN
 *     bits 16 to 31   value; unless the kind is PLAIN, the number of bytes handed on, at most n
 *
 *     kind       width            body and meaning
 *     0 PLAIN    0 to 8 - shift   Fields. x[i] = (f[i] << shift) XOR value. value is below 256,
 *                                 and 0 if width is 8.
 *     1 ESCAPE   1 to 7           Fields. x[i] = f[i], plus the next unused y if f[i] is all ones.
 *                                 Every y is used.
 *     2 CENTRE   0                A byte c for each 256 of x. x[i] = c[i / 256] + d, where d is
 *                                 0, -1, 1, -2, ... for y[i] = 0, 1, 2, 3, ... value is n.
 *     3 SKIP     0                A bit for each 8 of x. Those 8 bytes are the next 8 unused y if
 *                                 the bit is set, else zeros. Every y is used.
 *     4 LOW      1 to 7           Fields. x[i] = (y[i] << width) + f[i]. value is n.
 *
 * Arithmetic is modulo 256. The fields f are n numbers of `width` bits in ceil(n / 8) * width
 * bytes. Fields and bits are packed from the lowest bit of the first byte up. A decoder ignores
 * padding, and the fields and bits beyond n.
 *
 * Repeats. A `lossless` payload has this form if its size modulo 4 is 1, or 3 where the raw size
 * modulo 4 is 1. No payload of blocks has such a size. It is one byte, a body, and up to 3 bytes of
 * padding. The byte's high four bits count the padding, and its low four give the body:
 *
 *     1   One element, which is every element.
 *     2   Chunks of 1 MiB, with offsets from the body's start. A coded one is a Zstandard frame of
 *         its planes, with no bits rearranged.
 *
 * Deltas. A delta is the bytes 0f 64 65 6c 74 61 01 ff and then chunks, with offsets from the end
 * of those. It is a `lossless` payload instead if it starts otherwise, or if the raw size is at
 * most 8 KiB and the payload is no smaller. A coded chunk is the low 32 bits of the XXH3-64 hash of
 * its other bytes, the XXH3-64 hash of the same chunk of the base, a byte for its kind, and a body:
 *
 *     0   Batches. Each is a 16-bit count from 1 to 2,048, a list of that many uint32 gaps, and a
 *         list of as many differences. A gap is the words to skip before the next change. A
 *         positive difference is stored less 1.
 *     1   A list of every word's difference.
 *     2   A list of the new words. The base's hash is ignored.
 *
 * A difference is the new word less the base's, as a signed integer of E bytes that wraps. A list
 * is cut into blocks of 8 KiB, each coded or raw as above, and each after its 16-bit size.
 */
#ifndef CODECS_LOSSLESS_FORMAT_H
#define CODECS_LOSSLESS_FORMAT_H

#include "shmbuf/base/host_device.h"

#include <shmbuf/dtype.h>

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
