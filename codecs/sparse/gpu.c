/*
 * Encoding steps on a GPU. Marking, counting and listing are queued together, into scratch memory
 * that holds the worst case. The host then reads the count, and keeps a payload of the right size.
 */
#include "codecs/sparse/sparse.h"
#include "shmbuf/base/util.h"

struct scan {
	struct gpu_call call;
	struct steps_args args;
	unsigned blocks;
};

static int prepare(struct scan *scan, const struct encode_job *job, double clip_at)
{
	uint64_t tiles = MAX(div_round_up(job->count, CODEC_TILE), 1);
	struct steps_args *args = &scan->args;
	void *totals;

	args->tiles_per_block = div_round_up(tiles, gpu_grid(&scan->call, tiles, 1));
	scan->blocks = div_round_up(tiles, args->tiles_per_block);

	int err = encode_source_on_gpu(&scan->call, job, clip_at, &args->source);

	if (err ||
	    (err = gpu_scratch(&scan->call, sizeof(*args->totals) + scan->blocks * sizeof(uint32_t),
			       &totals)))
		return err;
	args->totals = totals;
	args->block_counts = (uint32_t *)(args->totals + 1);
	return gpu_fill(&scan->call, totals, 0, sizeof(*args->totals));
}

static int launch_scan(struct scan *scan, unsigned mode)
{
	scan->args.mode = mode;
	return encode_launch(&scan->call, "scan_steps", scan->blocks, &scan->args.source,
			     sizeof(scan->args));
}

static int find_memory(struct scan *scan, const struct steps_plan *plan)
{
	struct encode_job *job = plan->job;
	struct steps_args *args = &scan->args;
	uint64_t words = marks_size(job->count) / 4;
	bool in_payload = plan->form == STEPS_BITMAP;
	void *scratch;

	args->most_entries = in_payload			   ? 0
			     : plan->form == STEPS_SMALLER ? words + 1
							   : plan->most_entries;

	int err = gpu_scratch(
		&scan->call, (words * (in_payload ? 1 : 2) + args->most_entries + 1) * 4, &scratch);

	if (err)
		return err;
	args->side_map = scratch;
	args->marks = args->side_map + words;
	if (!in_payload)
		args->entries = (int32_t *)(args->marks + words);
	else if (!(err = encode_job_allocate(job, bitmap_size(job->count))))
		args->marks = (uint32_t *)((struct steps_header *)job->out.data + 1);
	return err;
}

static int mark_and_list(struct scan *scan, const struct steps_plan *plan)
{
	bool limited = plan->most_entries < plan->job->count;
	int err = launch_scan(scan, limited ? SCAN_MARK : SCAN_MARK | SCAN_SETTLE);

	scan->args.drop_rest = limited;
	if (!err && scan->args.entries)
		err = GPU_LAUNCH(&scan->call, "list_steps", scan->blocks, TILE_THREADS,
				 &scan->args);
	return !err && limited && plan->job->residual ? launch_scan(scan, SCAN_SETTLE) : err;
}

static int fill_message(struct scan *scan, const struct steps_layout *layout, char *message)
{
	struct gpu_call *call = &scan->call;
	bool bitmap = layout->header.format == ND4J_BITMAP;
	const void *from = bitmap ? (void *)scan->args.marks : scan->args.entries;
	uint64_t size = bitmap ? marks_size(layout->header.count) : layout->body_size;
	char *body = message + sizeof(layout->header), *side_map = body + layout->body_size;
	int err = gpu_write(call, message, &layout->header, sizeof(layout->header));

	if (!err && size && from != body)
		err = gpu_copy(call, body, from, size);
	if (!err && size < layout->body_size)
		err = gpu_fill(call, body + size, 0, layout->body_size - size);
	if (!err && side_map < message + layout->size)
		err = gpu_copy(call, side_map, scan->args.side_map,
			       message + layout->size - side_map);
	return err;
}

static int finish(struct scan *scan, const struct steps_plan *plan)
{
	struct encode_job *job = plan->job;
	struct steps_totals totals;
	int err = gpu_read(&scan->call, &totals, scan->args.totals, sizeof(totals));

	if (err)
		return err;

	struct steps_layout layout = steps_lay_out(plan, totals.marked, totals.not_finite);
	struct shmbuf_buffer *outgrown =
		layout.size != job->out.encoded_size ? job->out.buffer : NULL;

	if (layout.size != job->out.encoded_size)
		err = encode_job_allocate(job, layout.size);
	if (!err) {
		err = fill_message(scan, &layout, job->out.data);
	} else if (job->residual) {
		scan->args.source.bound = largest_finite(job->residual->dtype);
		launch_scan(scan, SCAN_UNDO);
	}
	shmbuf_buffer_unref(outgrown);
	return err;
}

int steps_encode_on_gpu(const struct steps_plan *plan)
{
	const struct encode_job *job = plan->job;
	struct scan scan = { .args.values = plan->values };
	int err = gpu_begin(&scan.call, job->input->device, job->stream);

	if (err)
		return err;
	if (!(err = prepare(&scan, job, plan->clip_at)) && !(err = find_memory(&scan, plan)) &&
	    !(err = mark_and_list(&scan, plan)))
		err = finish(&scan, plan);
	return gpu_end(&scan.call, err);
}

int steps_peak_on_gpu(const struct encode_job *job, double *peak)
{
	struct scan scan = { 0 };
	int err = gpu_begin(&scan.call, job->input->device, job->stream);

	if (err)
		return err;
	if (!(err = prepare(&scan, job, 0)) &&
	    !(err = encode_launch(&scan.call, "find_peak", scan.blocks, &scan.args.source,
				  sizeof(scan.args))))
		err = gpu_read(&scan.call, peak, &scan.args.totals->peak_bits, sizeof(*peak));
	return gpu_end(&scan.call, err);
}
