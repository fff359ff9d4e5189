/* threshold and bitmap: their specs, reading their payloads, and joining them. */
#include "codecs/sparse/sparse.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"

#include <inttypes.h>

#define HEADER_SIZE sizeof(struct steps_header)

_Static_assert(sizeof(struct opened_steps) <= sizeof(((struct payload *)0)->checked),
	       "it is kept there");

struct opened_steps steps_opened(const struct payload *payload)
{
	struct opened_steps opened;

	memcpy(&opened, payload->checked, sizeof(opened));
	return opened;
}

void steps_set_opened(struct payload *payload, struct opened_steps opened)
{
	memcpy(payload->checked, &opened, sizeof(opened));
}

int steps_check_count(int64_t count)
{
	if (count > SHMBUF_MAX_SPARSE_COUNT)
		return fail(E2BIG,
			    "%" PRId64
			    " elements is past the limit of %d for a threshold or bitmap message",
			    count, SHMBUF_MAX_SPARSE_COUNT);
	return 0;
}

float steps_threshold_within(double threshold, enum shmbuf_dtype dtype)
{
	double least = dtype == SHMBUF_FLOAT16 ? 0x1p-23 : 2 * FLT_MIN;

	return (float)MIN(MAX(threshold, least), MIN(largest_finite(dtype), FLT_MAX));
}

int steps_encode(struct encode_job *job, double threshold, enum steps_form form)
{
	struct steps_plan plan = { job, form,
				   steps_threshold_within(threshold, job->input->dtype) };

	plan.values = mark_values_for(plan.threshold, job->input->dtype);
	if (form != STEPS_BITMAP)
		plan.values.half_step = plan.values.step;
	plan.clip_at = job->clip * plan.values.step;
	plan.most_entries =
		job->limit ? MIN(job->limit, (uint64_t)job->count) : (uint64_t)job->count;
	return job->input->device == SHMBUF_CPU ? steps_encode_on_cpu(&plan)
						: steps_encode_on_gpu(&plan);
}

struct steps_layout steps_lay_out(const struct steps_plan *plan, uint64_t marked, bool not_finite)
{
	struct encode_job *job = plan->job;
	uint32_t sent = MIN(marked, plan->most_entries);
	bool bitmap =
		plan->form == STEPS_BITMAP ||
		(plan->form == STEPS_SMALLER && threshold_size(sent) > bitmap_size(job->count));
	uint64_t size = bitmap ? bitmap_size(job->count) : threshold_size(sent);

	job->codec = bitmap ? &bitmap_codec : &threshold_codec;
	job->state->sent = sent;
	return (struct steps_layout){
		.header = { (int32_t)(bitmap ? job->count : sent), (int32_t)job->count,
			    plan->threshold, bitmap ? ND4J_BITMAP : ND4J_THRESHOLD },
		.body_size = size - HEADER_SIZE,
		.size = size + (not_finite ? marks_size(job->count) : 0),
	};
}

static int threshold_encode(struct encode_job *job)
{
	return steps_encode(job, job->parameter, STEPS_SPARSE);
}

static int bitmap_encode(struct encode_job *job)
{
	return steps_encode(job, job->parameter, STEPS_BITMAP);
}

static int malformed(const struct payload *payload, const char *why)
{
	return fail(EBADMSG, "malformed %s message for %" PRId64 " elements: %s",
		    payload->codec->info.name, payload->count, why);
}

static int open_header(struct payload *payload, bool bitmap)
{
	struct steps_header header;

	if (payload->count > SHMBUF_MAX_SPARSE_COUNT)
		return malformed(payload, "that is more than one can hold");
	if (payload->size < (bitmap ? bitmap_size(payload->count) : HEADER_SIZE))
		return malformed(payload, "it is cut short");
	if (payload->device != SHMBUF_CPU) {
		bool fits =
			!bitmap || payload->size == bitmap_size(payload->count) ||
			payload->size == bitmap_size(payload->count) + marks_size(payload->count);

		return fits ? 0 : malformed(payload, "its size is wrong");
	}
	memcpy(&header, payload->data, sizeof(header));
	/* The copy is what is checked, so the compiler must not read the payload in its place. */
	__asm__ volatile("" : "+m"(header));
	if (header.format != (bitmap ? ND4J_BITMAP : ND4J_THRESHOLD))
		return malformed(payload, "its header names another format");
	if (header.count != payload->count || (uint32_t)header.entries > payload->count ||
	    (bitmap && header.entries != header.count))
		return malformed(payload, "its header has other counts");
	if (!(header.threshold > 0 && header.threshold <= FLT_MAX))
		return malformed(payload, "its threshold is not a positive number");

	uint64_t size = bitmap ? bitmap_size(payload->count) : threshold_size(header.entries);

	if (payload->size != size && payload->size != size + marks_size(payload->count))
		return malformed(payload, "its size does not match its header");
	steps_set_opened(payload, (struct opened_steps){ .threshold = header.threshold,
							 .values = mark_values_for(header.threshold,
										   payload->dtype),
							 .entries = header.entries,
							 .marks = payload->data + HEADER_SIZE,
							 .side_map = payload->size != size });
	return 0;
}

static int bitmap_open(struct payload *payload)
{
	int err = open_header(payload, true);

	payload->groups = !steps_opened(payload).side_map;
	return err;
}

static int threshold_open(struct payload *payload)
{
	int err = open_header(payload, false);

	if (err || payload->device != SHMBUF_CPU)
		return err;

	struct opened_steps opened = steps_opened(payload);
	uint32_t start = entries_before(opened.marks, opened.entries, payload->first);
	uint32_t stop = payload->end == payload->count
				? opened.entries
				: entries_before(opened.marks, opened.entries, payload->end);

	if (start > stop || !ISA_SELECT(steps_kernels)
				     ->in_order(opened.marks + start * 4ULL, stop - start,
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
	struct marks_input input = { side_map_of(payload) + marks_size(first), side_map_values() };

	ISA_SELECT(steps_kernels)->read(&input, 1, count, values, PUT_ADD);
}

static void bitmap_read(const struct payload *payloads, size_t payload_count, int64_t first,
			size_t count, void *values, enum put put,
			__attribute__((unused)) uint64_t *cursor)
{
	bool side_map = steps_opened(payloads).side_map;
	struct marks_input inputs[GROUP_SIZE] = { 0 };

	for (size_t k = 0; k < payload_count; k++) {
		struct opened_steps opened = steps_opened(&payloads[k]);

		inputs[k] = (struct marks_input){ opened.marks + marks_size(first), opened.values };
	}
	if (element_size(payloads->values) == 2)
		ISA_SELECT(steps_kernels)
			->read_halves(inputs[0], count, payloads->values, values, put);
	else
		ISA_SELECT(steps_kernels)
			->read(inputs, payload_count, count, values,
			       side_map && put == PUT_STREAM ? PUT_STORE : put);
	if (side_map)
		add_side_map(payloads, first, count, values);
}

/* The cursor is one more than the index of the next entry. */
static void threshold_read(const struct payload *payload,
			   __attribute__((unused)) size_t payload_count, int64_t first,
			   size_t count, void *values, __attribute__((unused)) enum put put,
			   uint64_t *cursor)
{
	typedef float loose __attribute__((aligned(1), may_alias));
	struct opened_steps opened = steps_opened(payload);
	uint64_t next = *cursor ? *cursor - 1 : entries_before(opened.marks, opened.entries, first);
	const float steps[] = { opened.values.step, -opened.values.step };
	uint32_t first_position = (uint32_t)first + 1;

	for (; next < opened.entries; next++) {
		int32_t entry = entry_at(opened.marks, next);
		uint32_t offset = entry_position(entry) - first_position;

		if (offset >= count)
			break;
		((loose *)values)[offset] += steps[entry < 0];
	}
	*cursor = next + 1;
	if (opened.side_map)
		add_side_map(payload, first, count, values);
}

static char *append_entries(char *to, struct opened_steps piece, uint32_t first)
{
	for (uint32_t i = 0; i < piece.entries; i++) {
		int32_t entry = entry_at(piece.marks, i);
		uint32_t moved = (uint32_t)entry + (entry < 0 ? -first : first);

		to = mempcpy(to, &moved, sizeof(moved));
	}
	return to;
}

static int steps_join(struct encode_job *job, const struct payload *pieces, size_t count)
{
	bool bitmap = job->codec == &bitmap_codec, not_finite = false;
	struct steps_plan plan = { job, bitmap ? STEPS_BITMAP : STEPS_SPARSE,
				   steps_opened(pieces).threshold, .most_entries = UINT32_MAX };
	struct shmbuf_codec_state state;
	uint64_t entries = 0, first = 0;
	int err = steps_check_count(job->count);

	for (size_t i = 0; i < count && !err; i++) {
		if (steps_opened(&pieces[i]).threshold != plan.threshold)
			err = fail(EBADMSG, "piece %zu has another threshold than the first", i);
		entries += steps_opened(&pieces[i]).entries;
		not_finite |= steps_opened(&pieces[i]).side_map;
	}
	job->state = &state;

	struct steps_layout layout = steps_lay_out(&plan, entries, not_finite);

	job->state = NULL;
	if (err || (err = encode_job_allocate(job, layout.size)))
		return err;

	char *to = mempcpy(job->out.data, &layout.header, HEADER_SIZE),
	     *side_map = to + layout.body_size;

	memset(to, 0, layout.size - HEADER_SIZE);
	for (size_t i = 0; i < count; first += pieces[i++].count) {
		struct opened_steps piece = steps_opened(&pieces[i]);
		uint64_t size = marks_size(pieces[i].count);

		to = bitmap ? mempcpy(to, piece.marks, size) : append_entries(to, piece, first);
		if (piece.side_map)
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
	.check_count = steps_check_count,
	.takes_limit = true,
	.encode = threshold_encode,
	.open = threshold_open,
	.read_values = threshold_read,
	.join = steps_join,
};

const struct codec bitmap_codec = {
	.info = { "bitmap", "bitmap:T", "two bits an element, for T, -T, -T/2 or nothing", true },
	.id = SHMBUF_CODEC_BITMAP,
	.parameter = THRESHOLD_PARAMETER,
	.on_gpu = true,
	.takes_clip = true,
	.check_count = steps_check_count,
	.encode = bitmap_encode,
	.open = bitmap_open,
	.read_values = bitmap_read,
	.join = steps_join,
};
