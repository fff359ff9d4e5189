/* Each driver call of a job fails in turn. The job says so or is right, and leaks nothing. */
#include "tests/cuda/fixtures.h"

#include "shmbuf/base/util.h"

#include <cuda.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define COUNT 600

/* What a job holds, so that it can return at its first error. */
static struct held {
	struct shmbuf_tensor tensors[8];
	struct shmbuf_channel *listener, *sender;
	shmbuf_stream stream;
} held;

static float ramp[COUNT], result[COUNT];

static struct shmbuf_tensor wrapped(float *values)
{
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_tensor_wrap(&tensor, values, SHMBUF_FLOAT32, 1, &(int64_t){ COUNT }));
	return tensor;
}

static int place_ramp(struct shmbuf_tensor *out, int device)
{
	struct shmbuf_tensor source = wrapped(ramp);
	struct shmbuf_pool *pool;
	int err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, &pool);

	return err ? err : shmbuf_tensor_clone(out, &source, pool, held.stream);
}

static int fetch_result(const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor target = wrapped(result);

	return shmbuf_tensor_copy(&target, tensor, held.stream);
}

/* The host, the GPU itself, a peer, and a GPU that has to be staged. */
static int average_across_devices(void)
{
	struct shmbuf_tensor *tensors = held.tensors;
	int err = shmbuf_cuda_stream_create(GPU0, &held.stream);

	for (int device = SHMBUF_CPU; device < 4 && !err; device++)
		err = place_ramp(&tensors[device], device);
	if (!err)
		err = shmbuf_accumulate(&tensors[1], tensors, 4,
					&(struct shmbuf_accumulate_options){
						.op = SHMBUF_MEAN, .stream = held.stream });
	return err ? err : fetch_result(&tensors[1]);
}

static int write_through_a_mirror(void)
{
	struct shmbuf_tensor *tensors = held.tensors, source = wrapped(ramp);
	int err = shmbuf_cuda_stream_create(GPU0, &held.stream);

	if (!err)
		err = shmbuf_tensor_zeros(tensors, NULL, SHMBUF_FLOAT32, 1, source.shape);
	if (!err)
		err = shmbuf_tensor_acquire(&tensors[1], tensors, GPU0, SHMBUF_ACCESS_READ_WRITE,
					    held.stream);
	if (!err)
		err = shmbuf_tensor_copy(&tensors[1], &source, held.stream);
	if (!err)
		err = shmbuf_tensor_acquire(&tensors[2], tensors, SHMBUF_CPU, SHMBUF_ACCESS_READ,
					    NULL);
	return err ? err : fetch_result(&tensors[2]);
}

/* A process is its own peer here, so that the receiver's calls fail in their turn too. */
static int send_through_a_channel(void)
{
	held.listener = listen_here(SHMBUF_BROADCAST);
	held.sender = connect_here();

	int err = place_ramp(&held.tensors[0], GPU0);

	if (!err)
		err = send_tensor(held.sender, &held.tensors[0], NULL);
	if (!err)
		err = receive_tensor(held.listener, &held.tensors[1], PATIENCE);
	return err ? err : fetch_result(&held.tensors[1]);
}

static void release_all(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(held.tensors); i++)
		shmbuf_tensor_release(&held.tensors[i]);
	shmbuf_channel_close(held.sender);
	shmbuf_channel_close(held.listener);
	shmbuf_cuda_stream_destroy(GPU0, held.stream);
	held = (struct held){ 0 };
	shmbuf_pool_trim(NULL);
}

static bool holds_device_memory_fd(void)
{
	char path[32], target[64];

	for (int fd = 0; fd < 64; fd++) {
		snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);

		ssize_t length = readlink(path, target, sizeof(target));

		if (length > 0 && memmem(target, length, "cusim-vram", strlen("cusim-vram")))
			return true;
	}
	return false;
}

struct trial {
	int (*job)(void);
	long failing_call;
	int error;
};

static int run_job(const struct trial *trial)
{
	memset(result, 0, sizeof(result));

	int err = trial->job();

	if (!err)
		assert_memory_equal(result, ramp, sizeof(ramp));
	else if (!strstr(shmbuf_last_error(), "CUDA_ERROR") && !strstr(shmbuf_last_error(), "free"))
		fail_msg("call %ld gave '%s'", trial->failing_call, shmbuf_last_error());
	release_all();
	return err;
}

static void run_trial(void *context)
{
	const struct trial *trial = context;

	shmbuf_pool_trim(NULL);
	CUSIM(fail_call)(trial->failing_call, trial->error);
	run_job(trial);

	bool finished_first = CUSIM(fail_call)(0, 0);

	if (run_job(trial))
		fail_msg("after call %ld failed: %s", trial->failing_call, shmbuf_last_error());
	trim_all_pools();
	if (CUSIM(live_objects)() || count_mappings("cusim-vram") || holds_device_memory_fd() ||
	    count_mappings("shmbuf-segment"))
		fail_msg("the failure of call %ld leaked", trial->failing_call);
	if (finished_first)
		skip_from_child();
}

/* Each trial is a new process, so that the calls which are made only once fail too. */
static void fail_each_call(int (*job)(void))
{
	struct trial trial = { job };

	for (int i = 0; i < COUNT; i++)
		ramp[i] = (float)i;
	assert_true(is_simulated());
	do
		trial.error =
			++trial.failing_call % 2 ? CUDA_ERROR_UNKNOWN : CUDA_ERROR_OUT_OF_MEMORY;
	while (!has_skipped(child_start(run_trial, &trial)));
	assert_true(trial.failing_call > 50);
	print_message("%ld calls failed in turn\n", trial.failing_call - 1);
}

static void accumulate_survives_each_failure(void)
{
	fail_each_call(average_across_devices);
}

static void mirrors_survive_each_failure(void)
{
	fail_each_call(write_through_a_mirror);
}

static void channels_survive_each_failure(void)
{
	fail_each_call(send_through_a_channel);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(accumulate_survives_each_failure, .gpus = 3, .peers = "partial"),
		ON_MACHINE(mirrors_survive_each_failure, .gpus = 1, .simulated = true),
		ON_MACHINE(channels_survive_each_failure, .gpus = 1, .simulated = true),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
