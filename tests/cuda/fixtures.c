/* Running a GPU test in its own process, and the tensors, streams and channels that it uses. */
#include "tests/cuda/fixtures.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define EXIT_SKIPPED 77
#define GATE_SECONDS 10
#define DELAY_US 30000

const struct machine *this_machine;
static const char *socket_path;

static void look_at_driver(void *info)
{
	shmbuf_cuda_describe_driver(info);
}

static void become_machine(void *context)
{
	const struct machine *machine = context;
	char count[16];

	snprintf(count, sizeof(count), "%d", machine->gpus);
	setenv("CUSIM_DEVICES", count, 1);
	setenv("CUSIM_PEERS", machine->peers ? machine->peers : "full", 1);
	if (machine->peers && !is_simulated())
		shmbuf_cuda_allow_peer_access(false);
	this_machine = machine;
	machine->body();
}

bool has_skipped(pid_t child)
{
	int status;

	assert_int_equal(waitpid(child, &status, 0), child);
	if (status && (!WIFEXITED(status) || WEXITSTATUS(status) != EXIT_SKIPPED))
		fail_msg("the test's process ended with the status %#x", status);
	return status;
}

/* On real GPUs, turning peer access off stands in for its absence. */
static bool needs_simulator(const struct machine *machine)
{
	return machine->simulated || (machine->peers && strcmp(machine->peers, "absent") != 0);
}

void run_on_machine(void **state)
{
	static struct shmbuf_cuda_driver_info *driver;
	struct machine *machine = *state;

	if (!driver) {
		socket_path = scratch_path("socket");
		driver = mmap(NULL, sizeof(*driver), PROT_READ | PROT_WRITE,
			      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
		assert_true(driver != MAP_FAILED);
		child_join(child_start(look_at_driver, driver));
		print_message("driver: %s\n", driver->simulated ? "simulated"
					      : driver->devices ? "real"
								: "none");
	}
	if (!driver->simulated && (needs_simulator(machine) || driver->devices < machine->gpus))
		skip();
	if (has_skipped(child_start(become_machine, machine)))
		skip();
}

void skip_from_child(void)
{
	_exit(EXIT_SKIPPED);
}

void join_or_skip(pid_t child)
{
	if (has_skipped(child))
		skip_from_child();
}

void *driver_symbol(const char *name)
{
	return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
}

bool is_simulated(void)
{
	return CUSIM(calls) != NULL;
}

static void queue_host_function(int device, shmbuf_stream stream, CUhostFn function, void *argument)
{
	PFN_cuDevicePrimaryCtxRetain_v7000 retain = driver_symbol("cuDevicePrimaryCtxRetain");
	PFN_cuCtxPushCurrent_v4000 push = driver_symbol("cuCtxPushCurrent_v2");
	PFN_cuCtxPopCurrent_v4000 pop = driver_symbol("cuCtxPopCurrent_v2");
	PFN_cuLaunchHostFunc_v10000 launch = driver_symbol("cuLaunchHostFunc");
	CUcontext context;

	assert_true(shmbuf_cuda_device_count() > 0);
	assert_int_equal(retain(&context, SHMBUF_CUDA_ORDINAL(device)), 0);
	assert_int_equal(push(context), 0);
	assert_int_equal(launch(stream, function, argument), 0);
	assert_int_equal(pop(&context), 0);
}

static void wait_at_gate(void *context)
{
	struct gate *gate = context;

	sem_timedwait(&gate->opened, &(struct timespec){ .tv_sec = time(NULL) + GATE_SECONDS });
	sem_post(&gate->passed);
}

void gate_close(struct gate *gate, int device, shmbuf_stream stream)
{
	sem_init(&gate->opened, 0, 0);
	sem_init(&gate->passed, 0, 0);
	queue_host_function(device, stream, wait_at_gate, gate);
}

void gate_open(struct gate *gate)
{
	if (!sem_trywait(&gate->passed))
		fail_msg("a call blocked until the stream that was held up ran on by itself");
	sem_post(&gate->opened);
	sem_wait(&gate->passed);
}

static void pause_briefly(void *unused)
{
	(void)unused;
	usleep(DELAY_US);
}

void stream_delay(int device, shmbuf_stream stream)
{
	queue_host_function(device, stream, pause_briefly, NULL);
}

shmbuf_stream new_stream(int device)
{
	shmbuf_stream stream;

	assert_ok(shmbuf_cuda_stream_create(device, &stream));
	return stream;
}

struct shmbuf_pool *pool_on(int device)
{
	struct shmbuf_pool *pool;

	assert_ok(shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, &pool));
	return pool;
}

static void fill_ramp(float *values, int64_t count, float seed)
{
	for (int64_t i = 0; i < count; i++)
		values[i] = seed + (float)(i % 1000);
}

void write_ramp(struct shmbuf_tensor *tensor, float seed, shmbuf_stream stream)
{
	float *values = malloc(shmbuf_tensor_nbytes(tensor) + 1);
	struct shmbuf_tensor source;

	assert_non_null(values);
	fill_ramp(values, shmbuf_tensor_count(tensor), seed);
	assert_ok(shmbuf_tensor_wrap(&source, values, SHMBUF_FLOAT32, tensor->rank, tensor->shape));
	assert_ok(shmbuf_tensor_copy(tensor, &source, stream));
	free(values);
}

struct shmbuf_tensor ramp_on(int device, int64_t count, float seed)
{
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_tensor_alloc(&tensor, pool_on(device), SHMBUF_FLOAT32, 1, &count));
	write_ramp(&tensor, seed, NULL);
	if (device != SHMBUF_CPU)
		assert_ok(shmbuf_cuda_stream_synchronize(device, NULL));
	return tensor;
}

void *bytes_of(const struct shmbuf_tensor *tensor, shmbuf_stream stream)
{
	void *bytes = malloc(shmbuf_tensor_nbytes(tensor) + 1);
	struct shmbuf_tensor target;

	assert_ok(shmbuf_tensor_wrap(&target, bytes, tensor->dtype, tensor->rank, tensor->shape));
	target.codec = tensor->codec;
	target.encoded_size = tensor->encoded_size;
	assert_ok(shmbuf_tensor_copy(&target, tensor, stream));
	return bytes;
}

bool holds_ramp(const struct shmbuf_tensor *tensor, float seed, shmbuf_stream stream)
{
	float *values = bytes_of(tensor, stream);
	int64_t count = shmbuf_tensor_count(tensor), i = 0;

	while (i < count && values[i] == seed + (float)(i % 1000))
		i++;
	free(values);
	return i == count;
}

struct shmbuf_channel *listen_here(enum shmbuf_mode mode)
{
	struct shmbuf_channel *channel;

	assert_ok(shmbuf_channel_listen(
		socket_path, &(struct shmbuf_channel_options){ .mode = mode }, &channel));
	return channel;
}

struct shmbuf_channel *connect_here(void)
{
	struct shmbuf_channel *channel;

	assert_ok(shmbuf_channel_connect(socket_path, NULL, PATIENCE, &channel));
	return channel;
}

int send_tensor(struct shmbuf_channel *channel, struct shmbuf_tensor *tensor, shmbuf_stream stream)
{
	struct shmbuf_entry entry = { "x", *tensor };
	int err = shmbuf_channel_send(channel, &(struct shmbuf_message){ &entry, 1 },
				      &(struct shmbuf_send_options){ .stream = stream }, PATIENCE);

	*tensor = entry.tensor;
	return err;
}

int receive_tensor(struct shmbuf_channel *channel, struct shmbuf_tensor *out, double timeout)
{
	struct shmbuf_message message;
	int err = shmbuf_channel_recv(channel, &message, timeout);

	if (err)
		return err;
	assert_int_equal(message.count, 1);
	shmbuf_tensor_share(out, &message.entries->tensor);
	shmbuf_message_release(&message);
	return 0;
}

void trim_all_pools(void)
{
	for (int device = shmbuf_cuda_device_count(); device >= SHMBUF_CPU; device--)
		shmbuf_pool_trim(pool_on(device));
}
