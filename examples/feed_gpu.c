/*
 * Several producers feed one consumer, which averages their gradients on a GPU.
 *
 *     cc feed_gpu.c $(pkg-config --cflags --libs shmbuf) && ./a.out
 *
 * Half of the producers have no GPU: they send bf16 from host memory, which the consumer's kernel
 * reads where it lies. The others send GPU memory, by reference.
 */
#include <shmbuf/shmbuf.h>

#include <err.h>
#include <errno.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#define PRODUCERS 4
#define STEPS 8
#define COUNT 20000
#define TIMEOUT 60.0

static const int64_t shape[] = { COUNT };
static char name[32];

static void check(int result)
{
	if (result < 0)
		errx(1, "%s", shmbuf_last_error());
}

static struct shmbuf_pool *pool_on(int device)
{
	struct shmbuf_pool *pool;

	check(shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, &pool));
	return pool;
}

/* Small whole numbers, which bf16 holds exactly. */
static float gradient(int producer, int step, int index)
{
	return (float)(producer + step + index % 100);
}

static void produce(int producer)
{
	bool has_gpu = producer % 2;
	struct shmbuf_send_options options = { .codec = has_gpu ? NULL : "bf16" };
	struct shmbuf_channel *channel;

	check(shmbuf_channel_connect(name, NULL, TIMEOUT, &channel));

	int device = has_gpu ? SHMBUF_CUDA(producer / 2 % shmbuf_cuda_device_count()) : SHMBUF_CPU;

	for (int step = 0; step < STEPS; step++) {
		static float values[COUNT];
		struct shmbuf_entry entry = { .name = "gradient" };
		struct shmbuf_message message = { .entries = &entry, .count = 1 };
		struct shmbuf_tensor computed;

		for (int i = 0; i < COUNT; i++)
			values[i] = gradient(producer, step, i);
		check(shmbuf_tensor_wrap(&computed, values, SHMBUF_FLOAT32, 1, shape));
		check(shmbuf_tensor_clone(&entry.tensor, &computed, pool_on(device), NULL));

		/* The upload may still be under way. The consumer sees the message after it. */
		check(shmbuf_channel_send(channel, &message, &options, TIMEOUT));
		shmbuf_tensor_release(&entry.tensor);
	}
	shmbuf_channel_close(channel);
}

/* Returns how many gradients there were. */
static uint64_t add_all(struct shmbuf_channel *channel, struct shmbuf_tensor *sum)
{
	struct shmbuf_accumulate_options add = { .add = true };
	struct shmbuf_message message;
	uint64_t count = 0;
	int result;

	for (; !(result = shmbuf_channel_recv(channel, &message, TIMEOUT)); count++) {
		check(shmbuf_accumulate(sum, shmbuf_message_find(&message, "gradient"), 1, &add));

		/* The producer gets its memory back only when the kernel has run. */
		shmbuf_message_release(&message);
	}
	if (result != -EPIPE)
		check(result);
	return count;
}

static void consume(void)
{
	struct shmbuf_channel_options options = { .peers = PRODUCERS };
	struct shmbuf_accumulate_options divide = { .op = SHMBUF_MEAN };
	struct shmbuf_tensor sum, mean;
	struct shmbuf_channel *channel;

	check(shmbuf_channel_listen(name, &options, &channel));
	check(shmbuf_tensor_zeros(&sum, pool_on(SHMBUF_CUDA(0)), SHMBUF_FLOAT32, 1, shape));
	divide.mean_of = add_all(channel, &sum);
	check(shmbuf_accumulate(&sum, &sum, 1, &divide));
	check(shmbuf_tensor_clone(&mean, &sum, pool_on(SHMBUF_CPU), NULL));

	const float *values = mean.data;

	for (int i = 0; i < COUNT; i++)
		if (values[i] != (gradient(0, 0, i) + gradient(PRODUCERS - 1, STEPS - 1, i)) / 2)
			errx(1, "element %d of the mean is wrong: %g", i, values[i]);
	printf("averaged %d gradients from %d producers on cuda:0\n", (int)divide.mean_of,
	       PRODUCERS);
	shmbuf_tensor_release(&mean);
	shmbuf_tensor_release(&sum);
	shmbuf_channel_close(channel);
}

int main(void)
{
	int status;

	snprintf(name, sizeof(name), "feed-gpu-%d", getpid());

	/* A child that is forked after the first use of a GPU cannot use one. */
	for (int producer = 0; producer < PRODUCERS; producer++) {
		pid_t child = fork();

		if (child < 0)
			err(1, "fork");
		if (!child) {
			produce(producer);
			return 0;
		}
	}
	consume();
	while (wait(&status) > 0)
		if (status)
			errx(1, "a producer failed");
	return 0;
}
