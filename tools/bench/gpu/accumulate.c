/* Accumulate on a GPU, beside a plain copy that moves as many bytes over the same path. */
#include "tools/bench/gpu/rig.h"

#define MAX_INPUTS 8

/* Small sums are queued in runs, so that the wait at the end is not what is timed. */
#define SMALL_RUN 100

struct job {
	int count;
	uint64_t size;
	enum shmbuf_dtype dtype;
	int place; /* of the inputs; the sum is on GPU0 */
	const char *codec;
	bool without_peer_access;

	struct shmbuf_tensor inputs[MAX_INPUTS], out;
	int run;
	CUdeviceptr to, from;
	uint64_t copy_size;
};

static void accumulate(void *context)
{
	struct job *job = context;

	for (int i = 0; i < job->run; i++)
		bench_check(shmbuf_accumulate(&job->out, job->inputs, job->count, NULL));
	rig_finish();
}

static void copy(void *context)
{
	const struct job *job = context;

	for (int i = 0; i < job->run; i++)
		bench_check(CU(MemcpyAsync, job->to, job->from, job->copy_size, NULL));
	rig_finish();
}

/* Returns the bytes of all the inputs. */
static uint64_t make_operands(struct job *job)
{
	uint64_t size = rig_size(job->size), total = 0;

	for (int i = 0; i < job->count; i++) {
		struct shmbuf_tensor raw = rig_vector(job->place, job->dtype, size);

		job->inputs[i] = raw;
		if (job->codec) {
			bench_check(shmbuf_encode(&job->inputs[i], &raw, job->codec, NULL));
			shmbuf_tensor_release(&raw);
		}
		total += shmbuf_tensor_nbytes(&job->inputs[i]);
	}
	job->out = rig_vector(GPU0, job->dtype, size);
	job->run = job->size < MIB && !rig_is_simulated() ? SMALL_RUN : 1;
	return total;
}

/* A copy reads and writes each of its bytes, so half of the sum's traffic is as much work. */
static void on_one_gpu(void *context)
{
	struct job *job = context;

	job->copy_size = make_operands(job);
	job->copy_size = round_up((job->copy_size + shmbuf_tensor_nbytes(&job->out)) / 2, 256);
	job->from = rig_device_memory(job->copy_size);
	job->to = rig_device_memory(job->copy_size);
	bench_compare(accumulate, "a device copy", copy, job);
}

static void over_the_host_link(void *context)
{
	struct job *job = context;

	shmbuf_cuda_allow_peer_access(!job->without_peer_access);
	job->copy_size = make_operands(job);
	job->from = device_address(rig_pinned_memory(job->copy_size));
	job->to = rig_device_memory(job->copy_size);
	bench_compare(accumulate, "an upload from cuMemHostAlloc", copy, job);
}

static void over_the_peer_link(void *context)
{
	struct job *job = context;
	int access = shmbuf_cuda_peer_access(GPU0, job->place);
	CUdeviceptr from;

	bench_check(access);
	if (access != SHMBUF_PEER_DIRECT) {
		bench_skip("cuda:0 has no direct access to cuda:1");
		return;
	}
	job->copy_size = make_operands(job);
	bench_check(device_enter(job->place, NULL));
	bench_check(CU(MemAlloc, &from, job->copy_size));
	job->from = from;
	job->to = rig_device_memory(job->copy_size);
	bench_compare(accumulate, "a peer copy", copy, job);
}

BENCH_GROUP(gpu_accumulate)
{
	static const struct {
		const char *name;
		void (*body)(void *context);
		struct job job;
	} cases[] = {
		{ "8x256MiB/float32", on_one_gpu, { 8, 256 * MIB, SHMBUF_FLOAT32, GPU0 } },
		{ "8x256MiB/bfloat16", on_one_gpu, { 8, 256 * MIB, SHMBUF_BFLOAT16, GPU0 } },
		{ "8x256MiB/from-bf16",
		  on_one_gpu,
		  { 8, 256 * MIB, SHMBUF_FLOAT32, GPU0, "bf16" } },
		{ "3x100MB/float16", on_one_gpu, { 3, 100000006, SHMBUF_FLOAT16, GPU0 } },
		{ "8x4KiB/100-calls", on_one_gpu, { 8, 4 * KIB, SHMBUF_FLOAT32, GPU0 } },
		{ "host-pool", over_the_host_link, { 8, 256 * MIB, SHMBUF_FLOAT32, SHMBUF_CPU } },
		{ "staged/pageable",
		  over_the_host_link,
		  { 8, 256 * MIB, SHMBUF_FLOAT32, PAGEABLE } },
		{ "staged/other-gpu",
		  over_the_host_link,
		  { 8, 256 * MIB, SHMBUF_FLOAT32, SHMBUF_CUDA(1), .without_peer_access = true } },
		{ "peer", over_the_peer_link, { 8, 256 * MIB, SHMBUF_FLOAT32, SHMBUF_CUDA(1) } },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct job job = cases[i].job;

		gpu_case(MAX(job.place, 1), cases[i].body, &job, "accumulate/%s", cases[i].name);
	}
}
