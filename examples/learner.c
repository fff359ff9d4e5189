/*
 * A learner publishes weights from a GPU in `latest` mode. Workers join at any time, get the newest
 * weights at once, and send their results back on the same channel.
 *
 *     cc learner.c $(pkg-config --cflags --libs shmbuf) && ./a.out
 *
 * The model is a toy: a worker's result is the weights plus one, and becomes the next weights.
 */
#include <shmbuf/shmbuf.h>

#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define WORKERS 3
#define STEPS_PER_WORKER 4
#define COUNT 20000
#define TIMEOUT 60.0

static const int64_t shape[] = { COUNT };
static char name[32];

static void check(int result)
{
	if (result < 0)
		errx(1, "%s", shmbuf_last_error());
}

static struct shmbuf_tensor filled_on_gpu(float value)
{
	static float values[COUNT];
	struct shmbuf_pool_options options = { .device = SHMBUF_CUDA(0) };
	struct shmbuf_tensor on_host, on_gpu;
	struct shmbuf_pool *pool;

	for (int i = 0; i < COUNT; i++)
		values[i] = value;
	check(shmbuf_tensor_wrap(&on_host, values, SHMBUF_FLOAT32, 1, shape));
	check(shmbuf_pool_default(&options, &pool));
	check(shmbuf_tensor_clone(&on_gpu, &on_host, pool, NULL));
	return on_gpu;
}

static void check_all_equal(const struct shmbuf_tensor *tensor, float value)
{
	static float values[COUNT];
	struct shmbuf_tensor on_host;

	check(shmbuf_tensor_wrap(&on_host, values, SHMBUF_FLOAT32, 1, shape));
	check(shmbuf_tensor_copy(&on_host, tensor, NULL));
	for (int i = 0; i < COUNT; i++)
		if (values[i] != value)
			errx(1, "element %d is %g, not %g", i, values[i], value);
}

/* Hands a tensor of this process over, and copies any other. */
static int send_versioned(struct shmbuf_channel *channel, struct shmbuf_tensor *tensor, int version)
{
	struct shmbuf_entry entry = { .name = "weights", .tensor = *tensor };
	struct shmbuf_message message = {
		.entries = &entry, .count = 1, .meta = &version, .meta_size = sizeof(version)
	};
	int result = shmbuf_channel_send(channel, &message, NULL, TIMEOUT);

	*tensor = entry.tensor;
	return result;
}

static int version_of(const struct shmbuf_message *message)
{
	int version;

	memcpy(&version, message->meta, sizeof(version));
	return version;
}

static void work(void)
{
	struct shmbuf_tensor ones = filled_on_gpu(1);
	struct shmbuf_channel *channel;
	struct shmbuf_message message;
	int result;

	check(shmbuf_channel_connect(name, NULL, TIMEOUT, &channel));
	while (!(result = shmbuf_channel_recv(channel, &message, TIMEOUT))) {
		struct shmbuf_tensor terms[] = { *shmbuf_message_find(&message, "weights"), ones };
		struct shmbuf_tensor improved = { 0 };
		int version = version_of(&message);

		check_all_equal(&terms[0], (float)version);
		check(shmbuf_accumulate(&improved, terms, 2, NULL));
		shmbuf_message_release(&message);
		result = send_versioned(channel, &improved, version + 1);
		shmbuf_tensor_release(&improved);
		if (result)
			break;
	}

	/* The learner has closed. */
	if (result != -EPIPE)
		check(result);
	shmbuf_tensor_release(&ones);
	shmbuf_channel_close(channel);
}

/* Waits for every worker's result for `version`, and publishes their mean. */
static void learn_one_step(struct shmbuf_channel *channel, int workers, int version)
{
	struct shmbuf_accumulate_options mean = { .op = SHMBUF_MEAN };
	struct shmbuf_message results[WORKERS];
	struct shmbuf_tensor proposals[WORKERS], weights = { 0 };

	for (int i = 0; i < workers; i++) {
		check(shmbuf_channel_recv(channel, &results[i], TIMEOUT));
		if (version_of(&results[i]) != version)
			errx(1, "a worker began from old weights");
		proposals[i] = *shmbuf_message_find(&results[i], "weights");
	}
	check(shmbuf_accumulate(&weights, proposals, workers, &mean));
	for (int i = 0; i < workers; i++)
		shmbuf_message_release(&results[i]);
	check(send_versioned(channel, &weights, version));
}

/* The learner has started CUDA, so a worker needs a fresh program and not only a fork. */
static void start_worker(void)
{
	pid_t child = fork();

	if (!child)
		execl("/proc/self/exe", "worker", name, (char *)NULL);
	if (child <= 0)
		err(1, "cannot start a worker");
}

static void learn(void)
{
	struct shmbuf_channel_options options = { .mode = SHMBUF_LATEST };
	struct shmbuf_tensor weights = filled_on_gpu(0);
	struct shmbuf_channel *channel;
	int version = 0, status;

	check(shmbuf_channel_listen(name, &options, &channel));
	check(send_versioned(channel, &weights, version));
	for (int workers = 1; workers <= WORKERS; workers++) {
		printf("worker %d joins at version %d\n", workers, version);
		start_worker();
		for (int step = 0; step < STEPS_PER_WORKER; step++)
			learn_one_step(channel, workers, ++version);
	}
	shmbuf_channel_close(channel);
	while (wait(&status) > 0)
		if (status)
			errx(1, "a worker failed");
	printf("published %d versions\n", version);
}

int main(int argc, char **argv)
{
	if (argc > 1) {
		snprintf(name, sizeof(name), "%s", argv[1]);
		work();
	} else {
		snprintf(name, sizeof(name), "learner-%d", getpid());
		learn();
	}
	return 0;
}
