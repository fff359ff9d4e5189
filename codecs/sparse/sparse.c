/* threshold and bitmap: their specs, reading their payloads, and joining them. */
#include "codecs/sparse/sparse.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <inttypes.h>

#define HEADER_SIZE sizeof(struct sparse_header)

int sparse_check_count(int64_t count)
{
	if (count > SHMBUF_MAX_SPARSE_COUNT)
		return fail(E2BIG,
			    "%" PRId64
			    " elements is past the limit of %d for a threshold or bitmap message",
			    count, SHMBUF_MAX_SPARSE_COUNT);
	return 0;
}

float sparse_threshold_within(double threshold, enum shmbuf_dtype dtype)
{
	double least = dtype == SHMBUF_FLOAT16 ? 0x1p-23 : 2 * FLT_MIN;

	return (float)MIN(MAX(threshold, least), MIN(largest_finite(dtype), FLT_MAX));
}

int sparse_encode(struct encode_job *job, double threshold, enum sparse_form form)
{
	struct sparse_plan plan = { job, form,
				    sparse_threshold_within(threshold, job->input->dtype) };

	plan.values = mark_values_for(plan.threshold, job->input->dtype);
	if (form != SPARSE_BITMAP)
		plan.values.half_step = plan.values.step;
	plan.clip_at = job->clip * plan.values.step;
	plan.most_entries =
		job->limit ? MIN(job->limit, (uint64_t)job->count) : (uint64_t)job->count;
	return job->input->device == SHMBUF_CPU ? sparse_encode_on_cpu(&plan)
						: sparse_encode_on_gpu(&plan);
}

int sparse_allocate(const struct sparse_plan *plan, uint64_t marked, bool not_finite,
		    struct sparse_layout *layout, struct shmbuf_buffer **replaced)
{
	struct encode_job *job = plan->job;
	uint32_t sent = MIN(marked, plan->most_entries);
	bool bitmap =
		plan->form == SPARSE_BITMAP ||
		(plan->form == SPARSE_SMALLER && threshold_size(sent) > bitmap_size(job->count));
	uint64_t size = bitmap ? bitmap_size(job->count) : threshold_size(sent);

	job->codec = bitmap ? &bitmap_codec : &threshold_codec;
	job->state->sent = sent;
	*layout = (struct sparse_layout){
		.header = { (int32_t)(bitmap ? job->count : sent), (int32_t)job->count,
			    plan->threshold, bitmap ? ND4J_BITMAP : ND4J_THRESHOLD },
		.body_size = size - HEADER_SIZE,
		.size = size + (not_finite ? marks_size(job->count) : 0),
	};
	if (layout->size == job->out.encoded_size)
		return 0;
	*replaced = job->out.buffer;
	return encode_job_allocate(job, layout->size);
}

static int encode_with_parameter(struct encode_job *job)
{
	return sparse_encode(job, job->parameter,
			     job->codec == &bitmap_codec ? SPARSE_BITMAP : SPARSE_THRESHOLD);
}

static int malformed(const struct payload *payload, const char *why)
{
	return fail(EBADMSG, "malformed %s message for %" PRId64 " elements: %s",
		    payload->codec->info.name, payload->count, why);
}

static int sparse_open(struct payload *payload)
{
	bool bitmap = payload->codec == &bitmap_codec;
	struct sparse_header header;

	if (payload->count > SHMBUF_MAX_SPARSE_COUNT)
		return malformed(payload, "that is more than one can hold");
	if (payload->size < (bitmap ? bitmap_size(payload->count) : HEADER_SIZE))
		return malformed(payload, "it is cut short");
	if (payload->device != SHMBUF_CPU)
		return 0;
	memcpy(&header, payload->data, sizeof(header));
	/* The copy is what is checked, so the compiler must not read the payload in its place. */
	__asm__ volatile("" : "+m"(header));

	const char *problem =
		header_problem(header, payload->codec->id, payload->size, payload->count);

	if (problem)
		return malformed(payload, problem);
	payload->body = payload->data + HEADER_SIZE;
	payload->entries = header.entries;
	payload->threshold = header.threshold;
	payload->by = mark_values_for(header.threshold, payload->dtype);
	payload->has_side_map = payload->size != message_size(header);
	payload->groupable = bitmap && !payload->has_side_map;
	if (bitmap)
		return 0;

	uint32_t start = entries_before(payload->body, payload->entries, payload->first);
	uint32_t stop = payload->end == payload->count
				? payload->entries
				: entries_before(payload->body, payload->entries, payload->end);

	if (start > stop || !ISA_SELECT(sparse_kernels)
				     ->in_order(payload->body + start * 4ULL, stop - start,
						payload->first, payload->end))
		return malformed(payload, "its positions are out of order or out of range");
	return 0;
}

static const char *side_map_of(const struct payload *payload)
{
	return payload->data + payload->size - marks_size(payload->count);
}

static void add_side_map(const struct payload *payload, int64_t first, size_t count, void *values)
{
	if (!payload->has_side_map)
		return;

	struct marks_input input = { side_map_of(payload) + marks_size(first), side_map_values() };

	ISA_SELECT(sparse_kernels)->read(&input, 1, count, values, PUT_ADD);
}

static void bitmap_read(const struct payload *payloads, size_t payload_count, int64_t first,
			size_t count, void *values, enum put put,
			__attribute__((unused)) uint64_t *cursor)
{
	const struct sparse_kernels *kernels = ISA_SELECT(sparse_kernels);
	struct marks_input inputs[GROUP_SIZE] = { 0 };

	for (size_t k = 0; k < payload_count; k++)
		inputs[k] = (struct marks_input){ payloads[k].body + marks_size(first),
						  payloads[k].by };
	if (element_size(payloads->values) == 2)
		kernels->read_halves(inputs[0], count, payloads->values, values, put);
	else
		kernels->read(inputs, payload_count, count, values,
			      payloads->has_side_map && put == PUT_STREAM ? PUT_STORE : put);
	add_side_map(payloads, first, count, values);
}

/* The cursor is one more than the index of the next entry. */
static void threshold_read(const struct payload *payload,
			   __attribute__((unused)) size_t payload_count, int64_t first,
			   size_t count, void *values, __attribute__((unused)) enum put put,
			   uint64_t *cursor)
{
	typedef float loose __attribute__((aligned(1), may_alias));
	const char *body = payload->body;
	const float steps[] = { payload->by.step, -payload->by.step };
	uint32_t entries = payload->entries, first_position = (uint32_t)first + 1;
	uint64_t next = *cursor ? *cursor - 1 : entries_before(body, entries, first);

	for (; next < entries; next++) {
		int32_t entry = entry_at(body, next);
		uint32_t offset = entry_position(entry) - first_position;

		if (offset >= count)
			break;
		((loose *)values)[offset] += steps[entry < 0];
	}
	*cursor = next + 1;
	add_side_map(payload, first, count, values);
}

static char *append_entries(char *to, const struct payload *piece, uint32_t first)
{
	for (uint32_t i = 0; i < piece->entries; i++) {
		int32_t entry = entry_at(piece->body, i);
		uint32_t moved = (uint32_t)entry + (entry < 0 ? -first : first);

		to = mempcpy(to, &moved, sizeof(moved));
	}
	return to;
}

static int sparse_join(struct encode_job *job, const struct payload *pieces, size_t count)
{
	bool bitmap = job->codec == &bitmap_codec, not_finite = false;
	struct sparse_plan plan = { job, bitmap ? SPARSE_BITMAP : SPARSE_THRESHOLD,
				    pieces->threshold, .most_entries = UINT32_MAX };
	struct sparse_layout layout;
	struct shmbuf_buffer *none;
	uint64_t entries = 0, first = 0;
	int err = sparse_check_count(job->count);

	for (size_t i = 0; i < count && !err; i++) {
		if (pieces[i].threshold != plan.threshold)
			err = fail(EBADMSG, "piece %zu has another threshold than the first", i);
		entries += pieces[i].entries;
		not_finite |= pieces[i].has_side_map;
	}
	if (err)
		return err;
	err = sparse_allocate(&plan, entries, not_finite, &layout, &none);
	if (err)
		return err;

	char *to = mempcpy(job->out.data, &layout.header, HEADER_SIZE),
	     *side_map = to + layout.body_size;

	memset(to, 0, layout.size - HEADER_SIZE);
	for (size_t i = 0; i < count; first += pieces[i++].count) {
		uint64_t size = marks_size(pieces[i].count);

		to = bitmap ? mempcpy(to, pieces[i].body, size)
			    : append_entries(to, &pieces[i], first);
		if (pieces[i].has_side_map)
			memcpy(side_map + marks_size(first), side_map_of(&pieces[i]), size);
	}
	return 0;
}

#define THRESHOLD_PARAMETER { "a threshold from 1e-37 to 1e38", 1e-37, 1e38, 1e-3 }

const struct codec threshold_codec = {
	.info = { "threshold", "threshold:T", "the positions that reach T, each sent as T or -T",
		  true },
	.id = SHMBUF_CODEC_THRESHOLD,
	.parameter = THRESHOLD_PARAMETER,
	.on_gpu = true,
	.sparse = true,
	.takes_clip = true,
	.check_count = sparse_check_count,
	.takes_limit = true,
	.encode = encode_with_parameter,
	.open = sparse_open,
	.read_values = threshold_read,
	.join = sparse_join,
};

const struct codec bitmap_codec = {
	.info = { "bitmap", "bitmap:T", "two bits an element, for T, -T, -T/2 or nothing", true },
	.id = SHMBUF_CODEC_BITMAP,
	.parameter = THRESHOLD_PARAMETER,
	.on_gpu = true,
	.takes_clip = true,
	.check_count = sparse_check_count,
	.encode = encode_with_parameter,
	.open = sparse_open,
	.read_values = bitmap_read,
	.join = sparse_join,
};
