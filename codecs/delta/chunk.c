/* A chunk of a `delta` payload: a header, and numbers in the blocks of the `lossless` coder. */
#include "codecs/delta/chunk.h"

#include "codecs/delta/kernels.h"
#include "codecs/lossless/lossless.h"
#include "shmbuf/base/util.h"
#include "shmbuf/simd/isa.h"

#include <errno.h>
#include <string.h>

ISA_DECLARE(const struct delta_kernels, delta_kernels);

enum chunk_kind {
	CHUNK_SPARSE, /* batches of gaps and differences */
	CHUNK_DENSE,  /* every word's difference */
	CHUNK_VALUES, /* the words themselves */
};

struct __attribute__((packed)) chunk_header {
	uint32_t checksum; /* of the rest of the chunk */
	uint64_t base_hash;
	uint8_t kind;
};

#define MAX_BATCH 2048u

/* Where more than one word in this many has changed, the gaps cost more than they save. */
#define SPARSE_SHARE 4

/* A chunk's entry in the index, and the payload's signature. */
#define CHUNK_OVERHEAD 16

static uint64_t hash(const uint8_t *data, size_t size)
{
	return ISA_SELECT(delta_kernels)->hash(data, size);
}

static uint32_t checksum_of(const uint8_t *chunk, uint32_t size)
{
	return (uint32_t)hash(chunk + sizeof(uint32_t), size - sizeof(uint32_t));
}

/* Encoding */

/* `size` goes on counting after `limit` is reached, but nothing more is written. */
struct chunk_writer {
	uint8_t *out;
	uint32_t size, limit;
};

static void put_bytes(struct chunk_writer *w, const void *bytes, uint32_t size)
{
	if (w->size + size <= w->limit)
		memcpy(w->out + w->size, bytes, size);
	w->size += size;
}

static void put_count(struct chunk_writer *w, uint16_t count)
{
	put_bytes(w, &count, sizeof(count));
}

static void put_blocks(struct chunk_writer *w, const struct chunk_coder *blocks, const void *words,
		       uint32_t size)
{
	for (uint32_t done = 0; done < size; done += LOSSLESS_BLOCK) {
		_Alignas(CACHE_LINE) uint8_t coded[LOSSLESS_BLOCK + LOSSLESS_OVERRUN];
		const uint8_t *raw = (const uint8_t *)words + done;
		uint32_t raw_size = MIN(LOSSLESS_BLOCK, size - done);
		uint32_t coded_size = blocks->encode(blocks, coded, raw, raw_size);

		put_count(w, coded_size);
		put_bytes(w, coded_size < raw_size ? coded : raw, coded_size);
	}
}

/* Returns false as soon as too many words have changed. */
static bool put_sparse(struct chunk_writer *w, const struct delta_coder *coder, const uint8_t *raw,
		       const uint8_t *base, uint32_t size)
{
	uint32_t word_size = coder->word_size, shift = __builtin_ctz(word_size);
	uint32_t at = 0, next = 0, total = 0;

	while (at < size) {
		_Alignas(CACHE_LINE) uint8_t differences[MAX_BATCH * sizeof(uint64_t)];
		_Alignas(CACHE_LINE) uint32_t offsets[MAX_BATCH + DELTA_FIND_OVERRUN],
			gaps[MAX_BATCH];
		uint32_t count =
			coder->kernels->find(offsets, MAX_BATCH - DELTA_FIND_STEP / word_size, raw,
					     base, &at, size, word_size);

		total += count;
		if (total * SPARSE_SHARE > size >> shift)
			return false;
		if (!count)
			break;
		coder->kernels->gather(differences, gaps, raw, base, offsets, count, word_size);
		gaps[0] = (offsets[0] - next) >> shift;
		next = offsets[count - 1] + word_size;
		put_count(w, count);
		put_blocks(w, &coder->gaps, gaps, count * sizeof(*gaps));
		put_blocks(w, &coder->differences, differences, count * word_size);
	}
	return true;
}

static void put_dense(struct chunk_writer *w, const struct delta_coder *coder, const uint8_t *raw,
		      const uint8_t *base, uint32_t size)
{
	for (uint32_t done = 0; done < size; done += LOSSLESS_BLOCK) {
		_Alignas(CACHE_LINE) uint8_t differences[LOSSLESS_BLOCK];
		uint32_t length = MIN(LOSSLESS_BLOCK, size - done);

		coder->kernels->subtract(differences, raw + done, base + done, length,
					 coder->word_size);
		put_blocks(w, &coder->differences, differences, length);
	}
}

/* Whether the values take no more than `rival` bytes. Codes only as many as it takes to tell. */
static bool values_are_smaller(struct delta_coder *coder, const uint8_t *raw, uint32_t size,
			       uint32_t rival)
{
	struct chunk_writer counter = { .size = sizeof(struct chunk_header) };
	uint32_t floor = 0;

	for (uint32_t done = 0; done < size && floor <= rival + CHUNK_OVERHEAD;
	     done += LOSSLESS_BLOCK) {
		uint32_t before = counter.size;

		put_blocks(&counter, &coder->values, raw + done, MIN(LOSSLESS_BLOCK, size - done));
		floor += counter.size - before - sizeof(uint16_t);
	}
	coder->lossless_floor += floor;
	return counter.size <= rival;
}

static int encode_chunk(const struct chunk_coder *chunks, uint8_t *out, const uint8_t *raw,
			uint32_t size)
{
	struct delta_coder *coder = container_of(chunks, struct delta_coder, chunks);
	struct chunk_header header = { .kind = CHUNK_SPARSE };
	struct chunk_writer w = { out, sizeof(header), size };

	if (coder->base) {
		const uint8_t *base = coder->base + (raw - coder->raw);

		header.base_hash = hash(base, size);
		if (!put_sparse(&w, coder, raw, base, size)) {
			header.kind = CHUNK_DENSE;
			w.size = sizeof(header);
			put_dense(&w, coder, raw, base, size);
		}
	}
	if (!coder->base || values_are_smaller(coder, raw, size, w.size)) {
		header = (struct chunk_header){ .kind = CHUNK_VALUES };
		w.size = sizeof(header);
		put_blocks(&w, &coder->values, raw, size);
	}
	if (w.size >= size)
		return (int)size;
	if (header.kind != CHUNK_VALUES)
		coder->used_base = true;
	memcpy(out, &header, sizeof(header));
	header.checksum = checksum_of(out, w.size);
	memcpy(out, &header, sizeof(header));
	return (int)w.size;
}

/* Decoding */

struct chunk_reader {
	const uint8_t *in;
	uint32_t left;
};

/* 0 if the chunk has ended. */
static uint32_t take_count(struct chunk_reader *r)
{
	uint16_t count;

	if (r->left < sizeof(count))
		return 0;
	memcpy(&count, r->in, sizeof(count));
	__asm__("" : "+r"(count)); /* what is checked must not be read a second time */
	r->in += sizeof(count);
	r->left -= sizeof(count);
	return count;
}

static bool take_blocks(struct chunk_reader *r, const struct chunk_coder *blocks, void *words,
			uint32_t size)
{
	for (uint32_t done = 0; done < size; done += LOSSLESS_BLOCK) {
		uint32_t raw_size = MIN(LOSSLESS_BLOCK, size - done), coded_size = take_count(r);
		uint8_t *raw = (uint8_t *)words + done;

		if (!coded_size || coded_size > MIN(raw_size, r->left))
			return false;
		r->left -= coded_size;
		if (coded_size == raw_size)
			memcpy(raw, r->in, raw_size);
		else if (blocks->decode(blocks, raw, raw_size, r->in, coded_size,
					r->left >= LOSSLESS_OVERRUN))
			return false;
		r->in += coded_size;
	}
	return true;
}

/* These two only check the chunk if `raw` is NULL. */
static bool take_sparse(struct chunk_reader *r, const struct delta_coder *coder, uint8_t *raw,
			uint32_t size)
{
	uint32_t word_size = coder->word_size;
	uint64_t next = 0;

	while (r->left) {
		_Alignas(CACHE_LINE) uint8_t differences[MAX_BATCH * sizeof(uint64_t)];
		_Alignas(CACHE_LINE) uint32_t gaps[MAX_BATCH];
		uint32_t count = take_count(r);

		if (!count || count > MAX_BATCH ||
		    !take_blocks(r, &coder->gaps, gaps, count * sizeof(*gaps)) ||
		    !take_blocks(r, &coder->differences, differences, count * word_size))
			return false;

		uint64_t end = next + coder->kernels->span(gaps, count) * word_size;

		if (end > size)
			return false;
		if (raw)
			coder->kernels->scatter(raw + next, differences, gaps, count, word_size);
		next = end;
	}
	return true;
}

/* Without a `base`, the blocks hold values. */
static bool take_dense(struct chunk_reader *r, const struct delta_coder *coder, uint8_t *raw,
		       const uint8_t *base, uint32_t size)
{
	for (uint32_t done = 0; done < size; done += LOSSLESS_BLOCK) {
		_Alignas(CACHE_LINE) uint8_t words[LOSSLESS_BLOCK];
		uint32_t length = MIN(LOSSLESS_BLOCK, size - done);

		if (!take_blocks(r, base ? &coder->differences : &coder->values,
				 raw && !base ? raw + done : words, length))
			return false;
		if (raw && base)
			coder->kernels->add(raw + done, base + done, words, length,
					    coder->word_size);
	}
	return !r->left;
}

static int decode_chunk(const struct chunk_coder *chunks, uint8_t *raw, uint32_t raw_size,
			const uint8_t *in, uint32_t size, __attribute__((unused)) bool may_overrun)
{
	const struct delta_coder *coder = container_of(chunks, struct delta_coder, chunks);
	const uint8_t *base = coder->base + (raw - coder->raw);
	struct chunk_header header;

	if (size < sizeof(header))
		return -EBADMSG;
	memcpy(&header, in, sizeof(header));
	if (header.kind > CHUNK_VALUES ||
	    (!coder->checked && header.checksum != checksum_of(in, size)))
		return -EBADMSG;
	if (header.kind == CHUNK_VALUES)
		base = NULL;
	else if (!coder->checked && header.base_hash != hash(base, raw_size))
		return DELTA_WRONG_BASE;

	struct chunk_reader r = { in + sizeof(header), size - sizeof(header) };

	if (chunks->check_only)
		raw = NULL;
	if (header.kind != CHUNK_SPARSE)
		return take_dense(&r, coder, raw, base, raw_size) ? 0 : -EBADMSG;
	if (raw && base && raw != base)
		memcpy(raw, base, raw_size);
	return take_sparse(&r, coder, raw, raw_size) ? 0 : -EBADMSG;
}

void delta_coder_init(struct delta_coder *coder, enum shmbuf_dtype dtype, const void *raw,
		      const void *base)
{
	struct chunk_coder values = lossless_block_coder(dtype), differences = values;

	differences.layout = (struct lossless_layout){ values.layout.planes, LOSSLESS_ZIGZAG };
	*coder = (struct delta_coder){
		.chunks = { DELTA_CHUNK, encode_chunk, decode_chunk },
		.values = values,
		.differences = differences,
		.gaps = lossless_block_coder(SHMBUF_UINT32),
		.kernels = ISA_SELECT(delta_kernels),
		.word_size = values.layout.planes,
		.raw = raw,
		.base = base,
	};
}
