/* demo: producers send made-up gradients as bf16, and this process averages them. */
#include "cli/commands/receive.h"

#include <math.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#define DEFAULT_PRODUCERS 4
#define DEFAULT_ROUNDS 16
#define TIMEOUT 120.0
#define CODEC "bf16"

/* Half a unit in the last place: of bfloat16, once for each input, and of each float32 addition. */
#define CODEC_ERROR 0x1p-8
#define ADDITION_ERROR 0x1p-24

static const struct layer {
	const char *name;
	int rank;
	int64_t shape[2];
} layers[] = {
	{ "attention.weight", 2, { 768, 2304 } },
	{ "attention.bias", 1, { 2304 } },
	{ "mlp.weight", 2, { 768, 3072 } },
	{ "mlp.bias", 1, { 3072 } },
	{ "temperature", 0 },
};

struct demo {
	uint64_t producers, rounds;
	struct inbox inbox;
	double seconds;
	uint64_t elements;
	double worst_error; /* as a part of what rounding allows */
};

/* Small and bell-shaped, as gradients are, and a pure function, so that the check can repeat it. */
static float gradient(uint64_t producer, size_t layer, int64_t index)
{
	uint64_t bits = ((producer * ARRAY_SIZE(layers) + layer) << 32 | index) + 1;

	bits *= UINT64_C(0x9e3779b97f4a7c15);
	bits = (bits ^ bits >> 32) * UINT64_C(0xd6e8feb86659fd93);
	return (float)((int16_t)(bits >> 16) + (int16_t)(bits >> 32) + (int16_t)(bits >> 48)) *
	       1e-8F;
}

static int make_gradients(uint64_t producer, struct shmbuf_message *out)
{
	for (size_t layer = 0; layer < ARRAY_SIZE(layers); layer++) {
		struct shmbuf_tensor tensor;
		int err = shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_FLOAT32, layers[layer].rank,
					      layers[layer].shape);

		if (err)
			return err;
		for (int64_t i = 0, count = shmbuf_tensor_count(&tensor); i < count; i++)
			((float *)tensor.data)[i] = gradient(producer, layer, i);
		err = shmbuf_message_add(out, layers[layer].name, &tensor);
		if (err)
			return err;
	}
	return 0;
}

/* Connects once its data is made, and then waits for the start message. */
static int produce(const struct demo *demo, uint64_t producer)
{
	struct shmbuf_send_options options = { .codec = CODEC, .transfer = SHMBUF_KEEP };
	struct shmbuf_message gradients = { 0 }, start;
	struct shmbuf_channel *channel = NULL;
	int made = check(make_gradients(producer, &gradients));
	int err = shmbuf_channel_connect(demo->inbox.name,
					 &(struct shmbuf_channel_options){ .depth = 2 }, TIMEOUT,
					 &channel);

	if (!err)
		err = shmbuf_channel_recv(channel, &start, TIMEOUT);
	for (uint64_t round = 0; round < demo->rounds && !made && !err; round++)
		err = shmbuf_channel_send(channel, &gradients, &options, TIMEOUT);
	if (made || check(err))
		return EXIT_FAILURE;
	shmbuf_channel_close(channel);
	return EXIT_SUCCESS;
}

static pid_t start_producer(const struct demo *demo, uint64_t producer)
{
	pid_t child = fork();

	if (child < 0)
		complain("cannot start a producer: %s", strerror(errno));
	if (child)
		return child;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	shmbuf_set_num_threads(MAX(shmbuf_get_num_threads() / demo->producers, 1));
	_exit(produce(demo, producer));
}

static void verify_layer(struct demo *demo, size_t layer, const struct shmbuf_tensor *mean)
{
	double allowed = CODEC_ERROR + ADDITION_ERROR * (double)(demo->inbox.taken + 1);
	int64_t count = shmbuf_tensor_count(mean);

	for (int64_t i = 0; i < count; i++) {
		double sum = 0, magnitude = 0;

		for (uint64_t producer = 0; producer < demo->producers; producer++) {
			double value = gradient(producer, layer, i);

			sum += value;
			magnitude += fabs(value);
		}

		double error = fabs(((float *)mean->data)[i] * (double)demo->producers - sum);

		if (error != 0 && !(error <= demo->worst_error * allowed * magnitude))
			demo->worst_error = isnan(error) ? INFINITY : error / (allowed * magnitude);
	}
	demo->elements += count;
}

static int verify(struct demo *demo, struct shmbuf_message *result)
{
	if (check(shmbuf_message_decode(result, SHMBUF_CPU, NULL)))
		return -1;
	for (size_t layer = 0; layer < ARRAY_SIZE(layers); layer++)
		verify_layer(demo, layer, shmbuf_message_find(result, layers[layer].name));
	if (demo->worst_error > 1)
		return refuse("the mean is WRONG: an error is %.3g times what rounding allows",
			      demo->worst_error);
	return 0;
}

static int consume(struct demo *demo, int device)
{
	struct reduction reduction = { .op = SHMBUF_MEAN };
	struct shmbuf_channel *channel = demo->inbox.channel;

	if (check(device_pool(device, &reduction.pool)) ||
	    check(shmbuf_channel_wait_peers(channel, demo->producers, TIMEOUT)))
		return -1;

	double start = seconds_now();
	int err = check(shmbuf_channel_send(channel, &(struct shmbuf_message){ 0 }, NULL, TIMEOUT));

	if (!err)
		err = inbox_reduce(&demo->inbox, &reduction);
	if (!err)
		err = reduction_finish(&reduction, NULL);
	if (!err && device != SHMBUF_CPU)
		err = check(shmbuf_cuda_stream_synchronize(device, NULL));
	demo->seconds = seconds_now() - start;
	if (!err)
		err = verify(demo, &reduction.table);
	reduction_release(&reduction);
	return err;
}

static void print_results(const struct demo *demo, int device)
{
	const struct inbox *inbox = &demo->inbox;
	uint64_t saved = inbox->size.decoded - inbox->size.stored;

	progress_clear();
	printf("%s sent %s of float32 gradients as " CODEC ", averaged on %s.\n\n",
	       counted(demo->producers, "producer process").text,
	       counted(inbox->taken, "message").text, device_text(device).text);
	printf("verified    %" PRIu64 " means, each within " CODEC " rounding of the float64 one\n",
	       demo->elements);
	printf("throughput  %.1f GB/s: %s encoded, handed over and added in %.0f ms\n",
	       (double)inbox->size.decoded / demo->seconds / 1e9,
	       size_text(inbox->size.decoded).text, demo->seconds * 1e3);
	printf("saved       %s (%.0f%%)\n\nPaths in use; 'shmbuf doctor' says more\n",
	       size_text(saved).text, 100.0 * (double)saved / (double)inbox->size.decoded);
	print_paths_in_use(device);
}

static int run_demo(const struct request *request)
{
	struct short_text name = short_format("demo-%d", getpid());
	struct demo demo = {
		.producers = request->producers ? request->producers : DEFAULT_PRODUCERS,
		.rounds = request->count ? MIN(request->count, INT32_MAX) : DEFAULT_ROUNDS
	};
	LIST(pid_t) children = { 0 };

	demo.inbox = (struct inbox){ name.text, demo.producers * demo.rounds, .timeout = TIMEOUT };

	int err = inbox_open(&demo.inbox);

	/* Forked before CUDA starts, after which a child could not use it. */
	while (!err && children.count < demo.producers) {
		pid_t child = start_producer(&demo, children.count);

		if (child < 0)
			err = -1;
		else
			APPEND(children, child);
	}
	if (!err)
		err = consume(&demo, request->device);
	FOR_EACH(child, children) {
		if (err)
			kill(*child, SIGKILL);
		waitpid(*child, NULL, 0);
	}
	free(children.items);
	inbox_close(&demo.inbox);
	if (!err)
		print_results(&demo, request->device);
	return err;
}

const struct command demo_command = {
	.name = "demo",
	.operands = "",
	.summary = "run producers and a consumer on built-in data",
	.description = "Starts producer processes that send made-up gradients as bf16, and averages "
		       "them. Checks every element against float64, then prints the throughput, "
		       "the bytes saved and the paths in use.",
	.examples = "shmbuf demo --producers 8 --device 0",
	.options = {
		{ OPTION_PRODUCERS, "start N producers; 4 by default" },
		{ OPTION_COUNT, "have each send N messages; 16 by default" },
		{ OPTION_DEVICE, "average on GPU N" },
	},
	.run = run_demo,
};
