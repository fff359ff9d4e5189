/* Encoding, decoding and joining chunked payloads on the host. */
#include "codecs/lossless/chunks.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define MIN_BATCH (32 * KIB)
#define MAX_BATCH (256 * KIB)
#define BATCHES_PER_THREAD 4
#define SPINS_BEFORE_SLEEP 2000

static uint64_t raw_size_of(enum shmbuf_dtype dtype, int64_t count)
{
	return (uint64_t)count * shmbuf_dtype_size(dtype);
}

struct chunked chunks_of(const struct payload *payload)
{
	return (struct chunked){ (const uint8_t *)payload->data, payload->size,
				 raw_size_of(payload->dtype, payload->count) };
}

/* The chunks that a thread takes at a time. The payload does not depend on it. */
static uint64_t batch_chunks(uint64_t raw_size, uint32_t chunk_size)
{
	uint64_t share = raw_size / shmbuf_get_num_threads() / BATCHES_PER_THREAD;

	return div_round_up(MIN(MAX(share, MIN_BATCH), MAX_BATCH), chunk_size);
}

static uint64_t get_start(const uint8_t *payload, uint64_t chunk)
{
	uint64_t start;

	memcpy(&start, payload + (chunk - 1) * 8, 8);
	__asm__("" : "+r"(start)); /* what is checked must not be read a second time */
	return start;
}

static void set_start(uint8_t *payload, uint64_t chunk, uint64_t start)
{
	if (chunk)
		memcpy(payload + (chunk - 1) * 8, &start, 8);
}

/* Where a chunk starts, unchecked. The one after the last starts at the end. */
static uint64_t chunk_start(const struct chunked *in, uint32_t chunk_size, uint64_t chunk)
{
	if (chunk * chunk_size >= in->raw_size)
		return in->size;
	return chunk ? get_start(in->payload, chunk) : chunk_index_size(in->raw_size, chunk_size);
}

static int fail_chunk(const struct payload *payload, uint64_t chunk)
{
	return fail(EBADMSG, "chunk %" PRIu64 " of the %s payload is malformed", chunk,
		    payload->codec->info.name);
}

/* Encoding */

/*
 * Threads take batches in order. One whose place is not known yet, since those before it are not
 * all done, is coded into the thread's scratch memory and copied once its turn has come.
 */
struct encoding {
	const struct chunk_coder *coder;
	const uint8_t *raw;
	uint64_t raw_size;
	uint8_t *payload;
	uint64_t chunks, batch_chunks;
	unsigned threads;
	_Atomic int err;

	_Alignas(CACHE_LINE) _Atomic uint64_t next_batch;
	_Alignas(CACHE_LINE) _Atomic uint32_t turn; /* the low bits of the batch to place next */
	_Atomic uint32_t sleepers;
	uint64_t size; /* of the payload so far; it belongs to whoever has the turn */
};

/*
 * These atomics are sequentially consistent. Loading `turn` pairs with the store in
 * reserve_output(), which publishes `size`. That stores `turn` and then loads `sleepers`; this
 * raises `sleepers` before the futex loads `turn`. So no wake-up is missed.
 */
static void wait_for_turn(struct encoding *e, uint32_t batch)
{
	for (uint32_t spins = 0, turn = e->turn; turn != batch; spins++, turn = e->turn) {
		if (spins < SPINS_BEFORE_SLEEP) {
			cpu_relax();
			continue;
		}
		e->sleepers++;
		futex_wait(&e->turn, turn, -1);
		e->sleepers--;
	}
}

/* Returns where the batch starts. */
static uint64_t reserve_output(struct encoding *e, uint32_t batch, uint64_t size)
{
	uint64_t start;

	wait_for_turn(e, batch);
	start = e->size;
	e->size += size;
	e->turn = batch + 1;
	if (e->sleepers)
		futex_wake_all(&e->turn);
	return start;
}

static uint32_t encode_chunk(struct encoding *e, uint64_t chunk, uint8_t *out)
{
	const uint8_t *raw = e->raw + chunk * e->coder->chunk_size;
	uint32_t raw_size = chunk_raw_size(e->raw_size, e->coder->chunk_size, chunk);
	int size = e->err ? 0 : e->coder->encode(e->coder, out, raw, raw_size);

	if (size < 0) {
		e->err = size;
		return 0;
	}
	if ((uint32_t)size == raw_size)
		memcpy(out, raw, raw_size);
	return size;
}

static void encode_batch(struct encoding *e, uint64_t batch, uint8_t *scratch)
{
	uint64_t first = batch * e->batch_chunks, end = MIN(first + e->batch_chunks, e->chunks);
	bool in_place = e->turn == (uint32_t)batch;
	uint8_t *out = in_place ? e->payload + e->size : scratch;
	uint64_t size = 0, start;

	for (uint64_t chunk = first; chunk < end; chunk++) {
		set_start(e->payload, chunk, size);
		size += encode_chunk(e, chunk, out + size);
	}
	start = reserve_output(e, batch, size);
	if (!in_place)
		memcpy(e->payload + start, scratch, size);
	for (uint64_t chunk = MAX(first, 1); chunk < end; chunk++)
		set_start(e->payload, chunk, start + get_start(e->payload, chunk));
}

static void encode_batches(void *context, size_t thread)
{
	struct encoding *e = context;
	uint8_t *scratch =
		e->threads > 1 ? malloc(e->batch_chunks * e->coder->chunk_size + LOSSLESS_OVERRUN)
			       : NULL;

	(void)thread;
	if (e->threads > 1 && !scratch)
		e->err = -ENOMEM;
	while (!e->err) {
		uint64_t batch = e->next_batch++;

		if (batch * e->batch_chunks >= e->chunks)
			break;
		encode_batch(e, batch, scratch);
	}
	free(scratch);
}

static uint64_t largest_size(uint64_t raw_size, uint32_t chunk_size)
{
	return chunk_index_size(raw_size, chunk_size) + raw_size + LOSSLESS_OVERRUN;
}

int chunks_allocate(struct encode_job *job, uint64_t *raw_size)
{
	*raw_size = raw_size_of(job->input->dtype, job->count);
	return encode_job_allocate(job, largest_size(*raw_size, job->codec->chunk_size));
}

static int encode_into(const struct chunk_coder *coder, const uint8_t *raw, uint64_t raw_size,
		       uint8_t *payload, uint64_t *size)
{
	struct encoding e = { .coder = coder, .raw = raw, .raw_size = raw_size };

	e.payload = payload;
	e.size = chunk_index_size(raw_size, coder->chunk_size);
	e.chunks = chunk_count(raw_size, coder->chunk_size);
	e.batch_chunks = batch_chunks(raw_size, coder->chunk_size);
	e.threads = MIN(shmbuf_get_num_threads(), div_round_up(e.chunks, e.batch_chunks));
	parallel_for(e.threads, encode_batches, &e);
	if (e.err)
		return fail(-e.err, "cannot compress: %s", strerror(-e.err));
	*size = e.size;
	return 0;
}

int chunks_encode(const struct chunk_coder *coder, struct encode_job *job)
{
	uint64_t raw_size;
	int err = chunks_allocate(job, &raw_size);

	if (err)
		return err;
	return encode_into(coder, job->input->data, raw_size, job->out.data,
			   &job->out.encoded_size);
}

/* Only the pages that the payload reaches are ever touched. */
int chunks_encode_private(const struct chunk_coder *coder, const uint8_t *raw, uint64_t raw_size,
			  uint8_t **payload, uint64_t *size)
{
	uint8_t *memory = malloc(largest_size(raw_size, coder->chunk_size));
	int err = memory ? encode_into(coder, raw, raw_size, memory, size) : fail_alloc();

	if (err)
		free(memory);
	else
		*payload = memory;
	return err;
}

/* Decoding */

int chunks_open(struct payload *payload)
{
	uint32_t chunk_size = payload->codec->chunk_size;
	uint64_t raw_size = raw_size_of(payload->dtype, payload->count);
	uint64_t index_size = chunk_index_size(raw_size, chunk_size);

	if (payload->size < index_size + chunk_count(raw_size, chunk_size) ||
	    payload->size > index_size + raw_size)
		return fail(EBADMSG,
			    "a %s payload of %" PRIu64 " bytes cannot hold %" PRId64 " %s elements",
			    payload->codec->info.name, payload->size, payload->count,
			    shmbuf_dtype_name(payload->dtype));
	return 0;
}

int chunk_decode(const struct chunk_coder *coder, const struct chunked *in, uint64_t chunk,
		 uint8_t *raw)
{
	uint64_t start = chunk_start(in, coder->chunk_size, chunk);
	uint64_t end = chunk_start(in, coder->chunk_size, chunk + 1);
	uint32_t raw_size = chunk_raw_size(in->raw_size, coder->chunk_size, chunk);

	if (!chunk_fits(in, coder->chunk_size, chunk, start, end))
		return -EBADMSG;
	if (end - start < raw_size)
		return coder->decode(coder, raw, raw_size, in->payload + start, end - start,
				     in->size - end >= LOSSLESS_OVERRUN);
	if (!coder->check_only)
		memcpy(raw, in->payload + start, raw_size);
	return 0;
}

struct decoding {
	const struct chunk_coder *coder;
	struct chunked in;
	uint8_t *raw;
	uint64_t chunks, batch_chunks;
	_Atomic int err;
	uint64_t failed_chunk; /* written by the thread that sets `err` */
};

static void decode_batch(void *context, size_t batch)
{
	struct decoding *d = context;
	uint64_t first = batch * d->batch_chunks, end = MIN(first + d->batch_chunks, d->chunks);

	for (uint64_t chunk = first; chunk < end && !d->err; chunk++) {
		int err = chunk_decode(d->coder, &d->in, chunk,
				       d->raw + chunk * d->coder->chunk_size);

		if (err && atomic_compare_exchange_strong(&d->err, &(int){ 0 }, err))
			d->failed_chunk = chunk;
	}
#ifdef __x86_64__
	__builtin_ia32_sfence(); /* orders non-temporal stores before parallel_for() returns */
#endif
}

int chunks_decode(const struct chunk_coder *coder, const struct payload *payload, void *elements)
{
	struct decoding d = { .coder = coder, .in = chunks_of(payload), .raw = elements };

	d.chunks = chunk_count(d.in.raw_size, coder->chunk_size);
	d.batch_chunks = batch_chunks(d.in.raw_size, coder->chunk_size);
	parallel_for(div_round_up(d.chunks, d.batch_chunks), decode_batch, &d);
	if (d.err == -ENOMEM)
		return fail_alloc();
	return d.err == -EBADMSG ? fail_chunk(payload, d.failed_chunk) : d.err;
}

/* Joining */

/* Append a piece's chunks at offset `*size`, and number them from `*next` on. */
static int append_piece(uint8_t *payload, uint64_t *size, uint64_t *next, uint32_t chunk_size,
			const struct payload *piece)
{
	struct chunked in = chunks_of(piece);
	uint64_t index_size = chunk_index_size(in.raw_size, chunk_size), start = index_size;

	for (uint64_t chunk = 0; chunk < chunk_count(in.raw_size, chunk_size); chunk++) {
		uint64_t end = chunk_start(&in, chunk_size, chunk + 1);

		if (!chunk_fits(&in, chunk_size, chunk, start, end))
			return fail_chunk(piece, chunk);
		set_start(payload, (*next)++, *size + start - index_size);
		start = end;
	}
	if (in.size)
		memcpy(payload + *size, in.payload + index_size, in.size - index_size);
	*size += in.size - index_size;
	return 0;
}

int chunks_join_after(struct encode_job *job, const struct payload *pieces, size_t count,
		      uint64_t lead)
{
	uint32_t chunk_size = pieces->codec->chunk_size;
	uint64_t raw_size = 0, coded_size = 0, size, next = 0;
	int err;

	for (size_t i = 0; i < count; i++) {
		struct chunked in = chunks_of(&pieces[i]);

		if (raw_size % chunk_size)
			return -ENOTSUP;
		raw_size += in.raw_size;
		coded_size += in.size - chunk_index_size(in.raw_size, chunk_size);
	}
	size = chunk_index_size(raw_size, chunk_size);
	err = encode_job_allocate(job, lead + size + coded_size);
	for (size_t i = 0; i < count && !err; i++)
		err = append_piece((uint8_t *)job->out.data + lead, &size, &next, chunk_size,
				   &pieces[i]);
	return err;
}

int chunks_join(struct encode_job *job, const struct payload *pieces, size_t count)
{
	return chunks_join_after(job, pieces, count, 0);
}
