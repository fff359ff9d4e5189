/*
 * The sparse encoder on a GPU. Marking, counting and listing are queued together, into scratch
 * memory that holds the worst case. The host then reads the count, and keeps a payload of the right
 * size.
 */
#include "codecs/sparse/sparse.h"
#include "shmbuf/base/util.h"

struct scan {
	struct gpu_call call;
	struct sparse_args args;
	unsigned blocks;
};

static int prepare(struct scan *scan, const struct encode_job *job, double clip_at)
{
	uint64_t tiles = MAX(div_round_up(job->count, CODEC_TILE), 1);
	struct sparse_args *args = &scan->args;
	void *totals;

	args->tiles_per_block = div_round_up(tiles, gpu_grid(&scan->call, tiles, 1));
	scan->blocks = div_round_up(tiles, args->tiles_per_block);

	int err = encode_source_on_gpu(&scan->call, job, clip_at, &args->source);

	if (err)
		return err;
	err = gpu_scratch_zeroed(&scan->call,
				 sizeof(*args->totals) + scan->blocks * sizeof(uint32_t), &totals);
	if (err)
		return err;
	args->totals = totals;
	args->block_counts = (uint32_t *)(args->totals + 1);
	return 0;
}

static int launch_scan(struct scan *scan, unsigned mode)
{
	bool wide = scan->args.source.dtype == SHMBUF_FLOAT64;

	scan->args.mode = mode;
	return (wide ? launch_scan_sparse_f64 : launch_scan_sparse_f32)(&scan->call, scan->blocks,
									0, scan->args);
}

static int allocate_marks(struct scan *scan, const struct sparse_plan *plan)
{
	struct encode_job *job = plan->job;
	struct sparse_args *args = &scan->args;
	uint64_t words = marks_size(job->count) / 4;
	bool in_payload = plan->form == SPARSE_BITMAP;
	void *scratch;

	args->most_entries = in_payload			    ? 0
			     : plan->form == SPARSE_SMALLER ? words + 1
							    : plan->most_entries;

	int err = gpu_scratch(
		&scan->call, (words * (in_payload ? 1 : 2) + args->most_entries + 1) * 4, &scratch);

	if (err)
		return err;
	args->side_map = scratch;
	args->marks = args->side_map + words;
	if (!in_payload) {
		args->entries = (int32_t *)(args->marks + words);
		return 0;
	}
	err = encode_job_allocate(job, bitmap_size(job->count));
	if (!err)
		args->marks = (uint32_t *)((struct sparse_header *)job->out.data + 1);
	return err;
}

static int fill_message(struct scan *scan, const struct sparse_layout *layout, char *message)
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

static int list_and_fill(struct scan *scan, const struct sparse_plan *plan,
			 struct shmbuf_buffer **replaced)
{
	struct sparse_totals totals;
	struct sparse_layout layout;
	int err = scan->args.entries ? launch_list_entries(&scan->call, scan->blocks, 0, scan->args)
				     : 0;

	if (err)
		return err;
	err = gpu_read(&scan->call, &totals, scan->args.totals, sizeof(totals));
	if (err)
		return err;
	err = sparse_allocate(plan, totals.marked, totals.not_finite, &layout, replaced);
	return err ? err : fill_message(scan, &layout, plan->job->out.data);
}

/* With a limit, the residual is updated last, once listing has removed the marks past it. */
static int scan_and_fill(struct scan *scan, const struct sparse_plan *plan)
{
	bool limited = plan->most_entries < plan->job->count;
	struct shmbuf_buffer *replaced = NULL;
	int err = launch_scan(scan, limited ? SCAN_MARK : SCAN_MARK | SCAN_UPDATE);

	if (err)
		return err;
	scan->args.drop_rest = limited;
	err = list_and_fill(scan, plan, &replaced);
	if (plan->job->residual && limited && !err)
		err = launch_scan(scan, SCAN_UPDATE);
	else if (plan->job->residual && !limited && err)
		launch_scan(scan, SCAN_UNDO);
	shmbuf_buffer_unref(replaced);
	return err;
}

int sparse_encode_on_gpu(const struct sparse_plan *plan)
{
	const struct encode_job *job = plan->job;
	struct scan scan = { .args.values = plan->values };
	int err = gpu_begin(&scan.call, job->input->device, job->stream);

	if (err)
		return err;
	err = prepare(&scan, job, plan->clip_at);
	if (!err)
		err = allocate_marks(&scan, plan);
	if (!err)
		err = scan_and_fill(&scan, plan);
	return gpu_end(&scan.call, err);
}

int sparse_peak_on_gpu(const struct encode_job *job, double *peak)
{
	bool wide = job->input->dtype == SHMBUF_FLOAT64;
	struct scan scan = { 0 };
	int err = gpu_begin(&scan.call, job->input->device, job->stream);

	if (err)
		return err;
	err = prepare(&scan, job, 0);
	if (!err)
		err = (wide ? launch_find_peak_f64 : launch_find_peak_f32)(&scan.call, scan.blocks,
									   0, scan.args);
	if (!err)
		err = gpu_read(&scan.call, peak, &scan.args.totals->peak_bits, sizeof(*peak));
	return gpu_end(&scan.call, err);
}
