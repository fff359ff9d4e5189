/* The `zstd` and `gzip` codecs: each chunk is one Zstandard frame, or one gzip member. */
#define ZLIB_CONST

#include "codecs/lossless/lossless.h"
#include "shmbuf/base/util.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#define GENERAL_CHUNK (256 * KIB)
#define GZIP_WINDOW (MAX_WBITS + 16) /* the 16 asks for a gzip header */
#define GZIP_MEMORY_LEVEL 8

static int zstd_compress(const struct chunk_coder *coder, uint8_t *out, const uint8_t *raw,
			 uint32_t size)
{
	size_t coded = ZSTD_compress(out, size, raw, size, coder->level);

	if (!ZSTD_isError(coded))
		return coded;
	return ZSTD_getErrorCode(coded) == ZSTD_error_memory_allocation ? -ENOMEM : (int)size;
}

static int zstd_expand(uint8_t *raw, uint32_t raw_size, const uint8_t *in, uint32_t size)
{
	size_t expanded = ZSTD_decompress(raw, raw_size, in, size);

	if (expanded == raw_size)
		return 0;
	return ZSTD_getErrorCode(expanded) == ZSTD_error_memory_allocation ? -ENOMEM : -EBADMSG;
}

static int gzip_compress(const struct chunk_coder *coder, uint8_t *out, const uint8_t *raw,
			 uint32_t size)
{
	z_stream z = { .next_in = raw, .avail_in = size, .next_out = out, .avail_out = size };
	int result;

	if (deflateInit2(&z, coder->level, Z_DEFLATED, GZIP_WINDOW, GZIP_MEMORY_LEVEL,
			 Z_DEFAULT_STRATEGY))
		return -ENOMEM;
	result = deflate(&z, Z_FINISH);
	deflateEnd(&z);
	return result == Z_STREAM_END ? z.total_out : size;
}

static int gzip_expand(uint8_t *raw, uint32_t raw_size, const uint8_t *in, uint32_t size)
{
	z_stream z = { .next_in = in, .avail_in = size, .next_out = raw, .avail_out = raw_size };
	int result;

	if (inflateInit2(&z, GZIP_WINDOW))
		return -ENOMEM;
	result = inflate(&z, Z_FINISH);
	inflateEnd(&z);
	if (result == Z_STREAM_END && !z.avail_in && !z.avail_out)
		return 0;
	return result == Z_MEM_ERROR ? -ENOMEM : -EBADMSG;
}

/* Neither library promises to stay in bounds on input that changes, so it is given a copy. */
static int decode_chunk(const struct chunk_coder *coder, uint8_t *raw, uint32_t raw_size,
			const uint8_t *in, uint32_t size, __attribute__((unused)) bool may_overrun)
{
	uint8_t *copy = malloc(size);

	if (!copy)
		return -ENOMEM;
	memcpy(copy, in, size);

	int err = (coder->encode == zstd_compress ? zstd_expand : gzip_expand)(raw, raw_size, copy,
									       size);

	free(copy);
	return err;
}

static struct chunk_coder coder_for(const struct codec *codec, int level)
{
	return (struct chunk_coder){ GENERAL_CHUNK,
				     codec->id == SHMBUF_CODEC_ZSTD ? zstd_compress : gzip_compress,
				     decode_chunk, level };
}

struct chunk_coder zstd_chunk_coder(int level)
{
	return (struct chunk_coder){ GENERAL_CHUNK, zstd_compress, decode_chunk, level };
}

static int general_encode(struct encode_job *job)
{
	struct chunk_coder coder = coder_for(job->codec, (int)job->parameter);

	return chunks_encode(&coder, job);
}

static int general_decode(const struct payload *payload, void *elements, shmbuf_stream stream)
{
	struct chunk_coder coder = coder_for(payload->codec, 0);

	(void)stream;
	return chunks_decode(&coder, payload, elements);
}

const struct codec zstd_codec = {
	.info = { "zstd", "zstd[:LEVEL]", "Zstandard; finds repeats in any bytes", false },
	.id = SHMBUF_CODEC_ZSTD,
	.parameter = { "a level from 1 to 19", 1, 19, ZSTD_CLEVEL_DEFAULT, true },
	.chunk_size = GENERAL_CHUNK,
	.encode = general_encode,
	.open = chunks_open,
	.decode = general_decode,
	.join = chunks_join,
};

const struct codec gzip_codec = {
	.info = { "gzip", "gzip[:LEVEL]", "gzip; finds repeats in any bytes, slowly", false },
	.id = SHMBUF_CODEC_GZIP,
	.parameter = { "a level from 1 to 9", 1, 9, 6, true },
	.chunk_size = GENERAL_CHUNK,
	.encode = general_encode,
	.open = chunks_open,
	.decode = general_decode,
	.join = chunks_join,
};
