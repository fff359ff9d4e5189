/* The simulator has to catch the mistakes that the other tests rely on it to catch. */
#include "cudadrv/copy/transfer.h"
#include "cudadrv/driver.h"

#include "tests/cuda/fixtures.h"

#include "tests/cuda/sim/faulty_kernels.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define BLOCKS 4
#define WORDS (BLOCKS * REVERSE_THREADS)

/* Returns the error of the launch, or 1 if it ran and gave wrong values. */
static int reverse_blocks(enum mistake mistake)
{
	uint32_t words[WORDS];
	struct reverse_args args = { .mistake = mistake };
	struct gpu_call call;
	CUfunction kernel;

	for (uint32_t i = 0; i < WORDS; i++)
		words[i] = i;
	assert_ok(gpu_begin(&call, GPU0, NULL));
	assert_ok(gpu_scratch(&call, sizeof(words), (void **)&args.data));
	assert_ok(gpu_write(&call, args.data, words, sizeof(words)));
	assert_ok(CU(ModuleGetFunction, &kernel, NULL, "test_reverse"));
	assert_ok(CU(LaunchKernel, kernel, BLOCKS, 1, 1, REVERSE_THREADS, 1, 1, 0, NULL,
		     (void *[]){ &args }, NULL));

	int err = gpu_end(&call, gpu_read(&call, words, args.data, sizeof(words)));

	for (uint32_t i = 0; !err && i < WORDS; i++)
		err = words[i] != (i ^ (REVERSE_THREADS - 1));
	return err;
}

static void a_removed_barrier_gives_wrong_values(void)
{
	assert_int_equal(reverse_blocks(MISTAKE_NONE), 0);
	assert_int_equal(reverse_blocks(MISTAKE_NO_BARRIER), 1);
}

static void a_divergent_barrier_is_a_fault(void)
{
	assert_fails(reverse_blocks(MISTAKE_DIVERGENT_BARRIER), EIO, "ILLEGAL_INSTRUCTION");
}

static void one_word_past_the_end_is_a_fault(void)
{
	assert_fails(reverse_blocks(MISTAKE_OVERRUN), EIO, "ILLEGAL_ADDRESS");
}

static void a_misaligned_load_is_a_fault(void)
{
	assert_fails(reverse_blocks(MISTAKE_MISALIGNED), EIO, "MISALIGNED_ADDRESS");
}

static void expect_fault_reading(const struct shmbuf_tensor *source)
{
	struct shmbuf_tensor target = ramp_on(GPU0, source->shape[0], 0);
	struct gpu_call call;

	assert_ok(gpu_begin(&call, GPU0, NULL));
	assert_ok(strided_copy(&call, &target, source));
	assert_fails(gpu_end(&call, gpu_wait(&call)), EIO, "ILLEGAL_ADDRESS");
}

static void a_peers_memory_needs_to_be_granted(void)
{
	struct shmbuf_tensor source = ramp_on(GPU1, 100, 1);

	expect_fault_reading(&source);
}

static void host_memory_needs_to_be_registered(void)
{
	struct shmbuf_tensor source = ramp_on(SHMBUF_CPU, 100, 1);

	expect_fault_reading(&source);
}

static void touch_device_memory(void *unused)
{
	struct shmbuf_tensor tensor = ramp_on(GPU0, 100, 1);

	(void)unused;
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
	*(volatile float *)tensor.data = 0;
}

static void the_host_faults_on_device_memory(void)
{
	int status;

	assert_true(waitpid(child_start(touch_device_memory, NULL), &status, 0) > 0);
	assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

static void a_call_needs_its_own_context(void)
{
	shmbuf_stream stream = new_stream(GPU0);

	assert_int_equal(cu.StreamSynchronize(stream), CUDA_ERROR_INVALID_CONTEXT);
	assert_ok(device_enter(GPU1, NULL));
	assert_int_equal(cu.StreamSynchronize(stream), CUDA_ERROR_INVALID_HANDLE);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(a_removed_barrier_gives_wrong_values, .gpus = 1, .simulated = true),
		ON_MACHINE(a_divergent_barrier_is_a_fault, .gpus = 1, .simulated = true),
		ON_MACHINE(one_word_past_the_end_is_a_fault, .gpus = 1, .simulated = true),
		ON_MACHINE(a_misaligned_load_is_a_fault, .gpus = 1, .simulated = true),
		ON_MACHINE(a_peers_memory_needs_to_be_granted, .gpus = 2, .simulated = true),
		ON_MACHINE(host_memory_needs_to_be_registered, .gpus = 1, .simulated = true),
		ON_MACHINE(the_host_faults_on_device_memory, .gpus = 1, .simulated = true),
		ON_MACHINE(a_call_needs_its_own_context, .gpus = 2, .simulated = true),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
