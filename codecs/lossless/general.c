/* The `zstd` and `gzip` codecs: each chunk is one Zstandard frame, or one gzip member. */
#define ZLIB_CONST

#include "codecs/lossless/chunks.h"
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

struct library {
	int (*compress)(uint8_t *out, const uint8_t *raw, uint32_t size, int level);
	int (*expand)(uint8_t *raw, uint32_t raw_size, const uint8_t *in, uint32_t size);
};

struct library_coder {
	struct chunk_coder chunks;
	const struct library *library;
	int level;
};

static int zstd_compress(uint8_t *out, const uint8_t *raw, uint32_t size, int level)
{
	size_t coded = ZSTD_compress(out, size, raw, size, level);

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

static int gzip_compress(uint8_t *out, const uint8_t *raw, uint32_t size, int level)
{
	z_stream z = { .next_in = raw, .avail_in = size, .next_out = out, .avail_out = size };
	int result;

	if (deflateInit2(&z, level, Z_DEFLATED, GZIP_WINDOW, GZIP_MEMORY_LEVEL, Z_DEFAULT_STRATEGY))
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

static const struct library zstd = { zstd_compress, zstd_expand };
static const struct library gzip = { gzip_compress, gzip_expand };

static int encode_chunk(const struct chunk_coder *chunks, uint8_t *out, const uint8_t *raw,
			uint32_t size)
{
	const struct library_coder *coder = container_of(chunks, struct library_coder, chunks);

	return coder->library->compress(out, raw, size, coder->level);
}

/* Neither library promises to stay in bounds on input that changes, so it is shown a copy. */
static int decode_chunk(const struct chunk_coder *chunks, uint8_t *raw, uint32_t raw_size,
			const uint8_t *in, uint32_t size, bool may_overrun)
{
	const struct library_coder *coder = container_of(chunks, struct library_coder, chunks);
	uint8_t *copy = malloc(size);
	int err;

	(void)may_overrun;
	if (!copy)
		return -ENOMEM;
	err = coder->library->expand(raw, raw_size, memcpy(copy, in, size), size);
	free(copy);
	return err;
}

static struct library_coder coder_for(const struct library *library, int level)
{
	return (struct library_coder){ { GENERAL_CHUNK, encode_chunk, decode_chunk },
				       library,
				       level };
}

static int zstd_encode(struct encode_job *job)
{
	struct library_coder coder = coder_for(&zstd, (int)job->parameter);

	return chunks_encode(&coder.chunks, job);
}

static int gzip_encode(struct encode_job *job)
{
	struct library_coder coder = coder_for(&gzip, (int)job->parameter);

	return chunks_encode(&coder.chunks, job);
}

static int general_open(struct payload *payload)
{
	return chunks_open(GENERAL_CHUNK, payload);
}

static int general_decode(const struct payload *payload, void *elements, shmbuf_stream stream)
{
	struct library_coder coder =
		coder_for(payload->codec->id == SHMBUF_CODEC_ZSTD ? &zstd : &gzip, 0);

	(void)stream;
	return chunks_decode(&coder.chunks, payload, elements);
}

static int general_join(struct encode_job *job, const struct payload *pieces, size_t count)
{
	return chunks_join(GENERAL_CHUNK, job, pieces, count);
}

const struct codec zstd_codec = {
	.info = { "zstd", "zstd[:LEVEL]", "Zstandard; finds repeats in any bytes", false },
	.id = SHMBUF_CODEC_ZSTD,
	.parameter = { "a level from 1 to 19", 1, 19, ZSTD_CLEVEL_DEFAULT, true },
	.encode = zstd_encode,
	.open = general_open,
	.decode = general_decode,
	.join = general_join,
};

const struct codec gzip_codec = {
	.info = { "gzip", "gzip[:LEVEL]", "gzip; finds repeats in any bytes, slowly", false },
	.id = SHMBUF_CODEC_GZIP,
	.parameter = { "a level from 1 to 9", 1, 9, 6, true },
	.encode = gzip_encode,
	.open = general_open,
	.decode = general_decode,
	.join = general_join,
};
