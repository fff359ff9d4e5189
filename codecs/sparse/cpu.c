/* The sparse encoder on a CPU. One pass over the values marks them and updates the residual. */
#include "codecs/sparse/sparse.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

#define CHUNK_WORDS (CODEC_CHUNK / MARKS_PER_WORD)
#define TILE_WORDS (CODEC_TILE / MARKS_PER_WORD)

/* Larger scratch memory comes from the pool, whose pages need no faulting in. */
#define MOST_FROM_HEAP (64 * KIB)

struct chunk {
	uint32_t marked;
	uint32_t entries_before;
	bool has_side_map; /* else its part of the side map was never written */
};

struct scan {
	const struct sparse_plan *plan;
	const struct sparse_kernels *kernels;
	size_t words, chunk_count;
	struct chunk *chunks;
	uint32_t *marks, *side_map;
	int32_t *entries;
};

static size_t words_of_chunk(const struct scan *scan, size_t index)
{
	return MIN(CHUNK_WORDS, scan->words - index * CHUNK_WORDS);
}

static void move_to_side_map(const struct encode_walk *walk, int64_t first, size_t count,
			     const char *values)
{
	const struct scan *scan = walk->context;
	size_t index = first / CODEC_CHUNK;
	double widened[CODEC_TILE];

	if (!scan->chunks[index].has_side_map)
		memset(scan->side_map + index * CHUNK_WORDS, 0, words_of_chunk(scan, index) * 4);
	scan->chunks[index].has_side_map = true;
	convert_run(SHMBUF_FLOAT64, widened, walk->work, values, count);
	for (size_t i = 0; i < count; i++) {
		size_t word = (first + i) / MARKS_PER_WORD, bit = i % MARKS_PER_WORD;
		double value = widened[i];

		if (!isfinite(value)) {
			scan->marks[word] &= ~((MARK_HIT | MARK_SIGN) << bit);
			scan->side_map[word] |= side_mark_of(value) << bit;
		}
	}
}

/* A chunk is counted once it is marked up to its end, while it is still in the cache. */
static void count_if_whole(const struct scan *scan, int64_t end)
{
	size_t index = (end - 1) / CODEC_CHUNK;

	if (end % CODEC_CHUNK == 0 || end == scan->plan->job->count)
		scan->chunks[index].marked = scan->kernels->count(scan->marks + index * CHUNK_WORDS,
								  words_of_chunk(scan, index));
}

static void mark_run(const struct encode_walk *walk, int64_t first, size_t count,
		     const void *values)
{
	const struct scan *scan = walk->context;

	if (!scan->kernels->mark(walk->work, values, count, scan->plan->values,
				 scan->marks + first / MARKS_PER_WORD))
		move_to_side_map(walk, first, count, values);
	count_if_whole(scan, first + (int64_t)count);
}

static size_t mark_and_update(const struct encode_walk *walk, int64_t first, size_t count)
{
	const struct scan *scan = walk->context;
	const struct encode_job *job = walk->job;
	size_t done = scan->kernels->mark_and_update(
		job->input->dtype, element_at(job->input, first), element_at(job->residual, first),
		count, scan->plan->values, (float)encode_residual_bound(job, walk->clip_at),
		scan->marks + first / MARKS_PER_WORD);

	if (done)
		count_if_whole(scan, first + (int64_t)done);
	return done;
}

/* Keep the first `kept` marks, all of which are hits. */
static void unmark_rest(const struct scan *scan, uint32_t kept)
{
	for (size_t index = 0; index < scan->chunk_count; index++) {
		uint32_t *marks = scan->marks + index * CHUNK_WORDS, left = kept;
		struct chunk *chunk = &scan->chunks[index];

		for (size_t i = 0; chunk->marked > kept && i < words_of_chunk(scan, index); i++) {
			uint32_t hits = marks[i] & 0xffff;

			for (; hits && left; left--)
				hits &= hits - 1;
			marks[i] &= ~(hits | hits << 16);
		}
		chunk->marked = MIN(chunk->marked, kept);
		kept -= chunk->marked;
	}
}

static void list_chunk(void *context, size_t index)
{
	const struct scan *scan = context;
	size_t word = index * CHUNK_WORDS, end = word + words_of_chunk(scan, index);
	int32_t *to = scan->entries + scan->chunks[index].entries_before, listed[CODEC_TILE + 2];

	for (; scan->chunks[index].marked && word < end; word += TILE_WORDS) {
		size_t count = scan->kernels->list(scan->marks + word, MIN(TILE_WORDS, end - word),
						   word * MARKS_PER_WORD, listed);

		to = mempcpy(to, listed, count * sizeof(*to));
	}
}

static void fill_message(struct scan *scan, const struct sparse_layout *layout, char *message)
{
	uint32_t *body = mempcpy(message, &layout->header, sizeof(layout->header));
	uint32_t *side_map = body + layout->body_size / 4;

	if (layout->header.format == ND4J_THRESHOLD) {
		scan->entries = (int32_t *)body;
		parallel_for(scan->chunk_count, list_chunk, scan);
	} else {
		if (body != scan->marks)
			memcpy(body, scan->marks, scan->words * 4);
		memset(body + scan->words, 0, layout->body_size - scan->words * 4);
	}
	for (size_t index = 0; (char *)side_map < message + layout->size; index++) {
		size_t words = words_of_chunk(scan, index);

		if (scan->chunks[index].has_side_map)
			memcpy(side_map, scan->side_map + index * CHUNK_WORDS, words * 4);
		else
			memset(side_map, 0, words * 4);
		side_map += words;
	}
}

static int scan_and_fill(struct scan *scan)
{
	const struct sparse_plan *plan = scan->plan;
	struct encode_job *job = plan->job;
	bool limited = plan->most_entries < job->count, not_finite = false;
	struct payload sent = { &bitmap_codec, .body = (char *)scan->marks, .by = plan->values,
				.values = SHMBUF_FLOAT32 };
	struct encode_walk walk = { job,
				    mark_run,
				    scan,
				    .takes_halves = true,
				    .sent = limited ? NULL : &sent,
				    .clip_at = plan->clip_at };
	uint32_t marked = 0;

	if (!limited && job->residual && job->residual->dtype == SHMBUF_FLOAT32)
		walk.fast_path = mark_and_update;
	encode_walk_run(&walk);
	walk.write = NULL;
	walk.fast_path = NULL;
	walk.sent = &sent;
	if (limited)
		unmark_rest(scan, plan->most_entries);
	if (limited && job->residual)
		encode_walk_run(&walk);
	for (size_t index = 0; index < scan->chunk_count; index++) {
		scan->chunks[index].entries_before = marked;
		marked += scan->chunks[index].marked;
		not_finite |= scan->chunks[index].has_side_map;
	}

	struct sparse_layout layout;
	struct shmbuf_buffer *replaced = NULL;
	int err = sparse_allocate(plan, marked, not_finite, &layout, &replaced);

	walk.undo = true;
	if (!err)
		fill_message(scan, &layout, job->out.data);
	else if (job->residual)
		encode_walk_run(&walk);
	shmbuf_buffer_unref(replaced);
	return err;
}

int sparse_encode_on_cpu(const struct sparse_plan *plan)
{
	struct encode_job *job = plan->job;
	struct scan scan = {
		.plan = plan,
		.kernels = ISA_SELECT(sparse_kernels),
		.words = marks_size(job->count) / 4,
		.chunk_count = div_round_up(job->count, CODEC_CHUNK),
	};
	bool in_payload = plan->form == SPARSE_BITMAP;
	size_t table_size = round_up((scan.chunk_count + 1) * sizeof(struct chunk), CACHE_LINE);
	size_t size = table_size + scan.words * (in_payload ? 4 : 8);
	struct shmbuf_buffer *pooled = NULL;
	int err = size > MOST_FROM_HEAP ? shmbuf_pool_alloc(NULL, size, &pooled) : 0;

	if (err)
		return err;

	char *scratch = pooled ? shmbuf_buffer_data(pooled) : malloc(size);

	if (!scratch)
		return fail_alloc();
	scan.chunks = memset(scratch, 0, table_size);
	scan.side_map = (uint32_t *)(scratch + table_size);
	scan.marks = scan.side_map + scan.words;
	if (in_payload)
		err = encode_job_allocate(job, bitmap_size(job->count));
	if (in_payload && !err)
		scan.marks = (uint32_t *)((struct sparse_header *)job->out.data + 1);
	if (!err)
		err = scan_and_fill(&scan);
	if (pooled)
		shmbuf_buffer_unref(pooled);
	else
		free(scratch);
	return err;
}

static void measure_run(const struct encode_walk *walk, int64_t first, size_t count,
			const void *values)
{
	double *peak = (double *)walk->context + first / CODEC_CHUNK;

	*peak = fmax(*peak, ISA_SELECT(convert_kernels)->peak(walk->work, values, count));
}

int sparse_peak_on_cpu(const struct encode_job *job, double *peak)
{
	size_t chunks = div_round_up(job->count, CODEC_CHUNK);
	double *peaks = calloc(chunks + 1, sizeof(*peaks));

	if (!peaks)
		return fail_alloc();
	encode_walk_run(&(struct encode_walk){ job, measure_run, peaks });
	*peak = 0;
	for (size_t i = 0; i < chunks; i++)
		*peak = fmax(*peak, peaks[i]);
	free(peaks);
	return 0;
}
