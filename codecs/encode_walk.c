/* Feeding a lossy codec its input plus the residual, and keeping what it did not send. */
#include "codecs/accumulate/sum.h"
#include "codecs/encode.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

/* Short runs let the several passes over each run overlap with the memory traffic. */
#define SHORT_RUN (2 * CODEC_BLOCK)

double encode_residual_bound(const struct encode_job *job, double clip_at)
{
	double largest = job->residual ? largest_finite(job->residual->dtype) : 0;

	return clip_at > 0 ? MIN(clip_at, largest) : largest;
}

static void load_with_residual(const struct encode_walk *walk, int64_t first, size_t count,
			       void *values)
{
	const struct convert_kernels *kernels = ISA_SELECT(convert_kernels);
	const struct shmbuf_tensor *input = walk->job->input, *residual = walk->job->residual;

	if (residual && residual->dtype == input->dtype && walk->work == SHMBUF_FLOAT32) {
		const char *both[] = { element_at(input, first), element_at(residual, first) };

		kernels->sum(values, input->dtype, both, 2, count, PUT_STORE);
		return;
	}
	kernels->load(walk->work, values, input->dtype, element_at(input, first), count, PUT_STORE);
	if (residual)
		kernels->load(walk->work, values, residual->dtype, element_at(residual, first),
			      count, PUT_ADD);
}

static void walk_run(const struct encode_walk *walk, int64_t first, size_t count)
{
	const struct convert_kernels *kernels = ISA_SELECT(convert_kernels);
	const struct shmbuf_tensor *input = walk->job->input, *residual = walk->job->residual;
	enum shmbuf_dtype work = walk->work;
	_Alignas(CACHE_LINE) double values[SHORT_RUN], sent[SHORT_RUN];
	uint64_t cursor = 0;

	if (!walk->undo)
		load_with_residual(walk, first, count, values);
	if (walk->write)
		walk->write(walk, first, count, values);
	if (!residual || !walk->sent)
		return;

	char *kept = element_at(residual, first);

	payload_put_values(walk->sent, first, count, work, walk->undo ? values : sent, PUT_STORE,
			   &cursor);
	if (walk->undo) {
		kernels->load(work, values, residual->dtype, kept, count, PUT_ADD);
		kernels->load(work, sent, input->dtype, element_at(input, first), count, PUT_STORE);
	}
	kernels->subtract(work, residual->dtype == work ? kept : (char *)values, values, sent,
			  count, encode_residual_bound(walk->job, walk->clip_at));
	if (residual->dtype != work)
		kernels->store(residual->dtype, kept, work, values, count, PUT_STORE);
}

static void walk_chunk(void *context, size_t index)
{
	const struct encode_walk *walk = context;
	const struct shmbuf_tensor *input = walk->job->input;
	int64_t first = (int64_t)index * CODEC_CHUNK,
		end = MIN(first + CODEC_CHUNK, walk->job->count);
	bool direct = input->dtype == walk->work && !walk->job->residual;

	for (; direct && first < end; first += CODEC_TILE)
		walk->write(walk, first, MIN(CODEC_TILE, end - first), element_at(input, first));
	while (first < end) {
		first += walk->fast_path ? (int64_t)walk->fast_path(walk, first, end - first) : 0;

		int64_t count = MIN(SHORT_RUN - first % SHORT_RUN, end - first);

		if (count)
			walk_run(walk, first, count);
		first += count;
	}
	if (walk->put == PUT_STREAM)
		ISA_SELECT(convert_kernels)->stream_end();
}

void encode_walk_run(struct encode_walk *walk)
{
	const struct encode_job *job = walk->job;

	walk->work = walk->takes_halves && !job->residual
			     ? job->input->dtype
			     : shmbuf_accumulator_dtype(job->input->dtype);
	walk->put = job->residual && !walk->fast_path
			    ? PUT_STORE
			    : put_for(job->out.data,
				      shmbuf_tensor_nbytes(job->input) + job->out.encoded_size);
	parallel_for(div_round_up(job->count, CODEC_CHUNK), walk_chunk, walk);
}

int encode_source_on_gpu(struct gpu_call *call, const struct encode_job *job, double clip_at,
			 struct encode_source *source)
{
	struct shmbuf_tensor input, residual = { 0 };
	int err = gpu_operand(call, job->input, GPU_READ, &input);

	if (!err && job->residual)
		err = gpu_operand(call, job->residual, GPU_READ | GPU_WRITE, &residual);
	if (err)
		return err;
	*source = (struct encode_source){
		.input = input.data,
		.residual = residual.data,
		.count = job->count,
		.bound = encode_residual_bound(job, clip_at),
		.dtype = input.dtype,
		.residual_dtype = residual.dtype,
	};
	return 0;
}

static int encode_fixed_on_gpu(const struct encode_job *job, fixed_launch_fn *launch)
{
	struct fixed_args args = { .payload = job->out.data, .codec = job->codec->id };
	struct gpu_call call;
	int err = gpu_begin(&call, job->input->device, job->stream);

	if (err)
		return err;
	err = encode_source_on_gpu(&call, job, 0, &args.source);
	if (!err)
		err = launch(&call, gpu_grid(&call, job->count, CODEC_TILE), 0, args);
	return gpu_end(&call, err);
}

int encode_fixed(struct encode_job *job, encode_write_fn *write, encode_update_fn *update,
		 fixed_launch_fn *launch_f32, fixed_launch_fn *launch_f64)
{
	struct payload sent;
	struct encode_walk walk = {
		.job = job, .write = write, .takes_halves = true, .sent = &sent
	};
	int err = encode_job_allocate(job,
				      job->codec->size(job->codec, job->input->dtype, job->count));

	if (err || !job->count)
		return err;
	if (job->input->device != SHMBUF_CPU)
		return encode_fixed_on_gpu(job, job->input->dtype == SHMBUF_FLOAT64 ? launch_f64
										    : launch_f32);
	if (job->residual && job->residual->dtype == SHMBUF_FLOAT32)
		walk.fast_path = update;
	if (job->residual)
		err = payload_open(&sent, &job->out, 0, job->count);
	if (!err)
		encode_walk_run(&walk);
	return err;
}
