/* Feeding a lossy codec its input plus the residual, and keeping what it did not send. */
#include "codecs/accumulate/sum.h"
#include "codecs/encode.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

#include <stdio.h>

/* Where values take several steps, short runs let those overlap with the memory traffic. */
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
	_Alignas(CACHE_LINE) double owed[SHORT_RUN], paid[SHORT_RUN];
	uint64_t cursor = 0;

	if (!walk->undo)
		load_with_residual(walk, first, count, owed);
	if (walk->write)
		walk->write(walk, first, count, owed);
	if (!residual || !walk->sent)
		return;

	char *kept = element_at(residual, first);

	payload_put_values(walk->sent, first, count, work, walk->undo ? owed : paid, PUT_STORE,
			   &cursor);
	if (walk->undo) {
		kernels->load(work, owed, residual->dtype, kept, count, PUT_ADD);
		kernels->load(work, paid, input->dtype, element_at(input, first), count, PUT_STORE);
	}
	kernels->subtract(work, residual->dtype == work ? kept : (char *)owed, owed, paid, count,
			  encode_residual_bound(walk->job, walk->clip_at));
	if (residual->dtype != work)
		kernels->store(residual->dtype, kept, work, owed, count, PUT_STORE);
}

static void walk_chunk(void *context, size_t index)
{
	const struct encode_walk *walk = context;
	const struct shmbuf_tensor *input = walk->job->input;
	int64_t first = (int64_t)index * CODEC_CHUNK,
		end = MIN(first + CODEC_CHUNK, walk->job->count);
	bool straight = input->dtype == walk->work && !walk->job->residual;

	for (; straight && first < end; first += CODEC_TILE)
		walk->write(walk, first, MIN(CODEC_TILE, end - first), element_at(input, first));
	while (first < end) {
		first += walk->shortcut ? (int64_t)walk->shortcut(walk, first, end - first) : 0;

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
	walk->put = job->residual ? PUT_STORE
				  : put_for(job->out.data, shmbuf_tensor_nbytes(job->input) +
								   job->out.encoded_size);
	parallel_for(div_round_up(job->count, CODEC_CHUNK), walk_chunk, walk);
}

int encode_source_on_gpu(struct gpu_call *call, const struct encode_job *job, double clip_at,
			 struct encode_source *source)
{
	struct shmbuf_tensor input, residual = { 0 };
	int err = gpu_operand(call, job->input, GPU_READ, &input);

	if (err || (job->residual &&
		    (err = gpu_operand(call, job->residual, GPU_READ | GPU_WRITE, &residual))))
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

int encode_launch(struct gpu_call *call, const char *kernel, unsigned blocks,
		  const struct encode_source *args, size_t args_size)
{
	bool wide = args->dtype == SHMBUF_FLOAT64;
	char name[64];

	snprintf(name, sizeof(name), "%s_f%d", kernel, wide ? 64 : 32);
	return gpu_launch(call, &(struct gpu_launch){ .kernel = name,
						      .blocks = blocks,
						      .threads = TILE_THREADS,
						      .args = args,
						      .args_size = args_size });
}

static int encode_fixed_on_gpu(const struct encode_job *job, const char *kernel)
{
	struct fixed_args args = { .codec = job->codec->id };
	struct shmbuf_tensor payload;
	struct gpu_call call;
	int err = gpu_begin(&call, job->input->device, job->stream);

	if (err)
		return err;
	if (!(err = encode_source_on_gpu(&call, job, 0, &args.source)) &&
	    !(err = gpu_operand(&call, &job->out, GPU_WRITE, &payload))) {
		args.payload = payload.data;
		err = encode_launch(&call, kernel, gpu_grid(&call, job->count, CODEC_TILE),
				    &args.source, sizeof(args));
	}
	return gpu_end(&call, err);
}

int encode_fixed(struct encode_job *job, encode_write_fn *write, const char *kernel)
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
		return encode_fixed_on_gpu(job, kernel);
	if (job->residual && (err = payload_open(&sent, &job->out, 0, job->count)))
		return err;
	encode_walk_run(&walk);
	return 0;
}
