/* What it costs to get data into a pool, and whether a pool stays its size. */
#include "shmbuf/base/util.h"
#include "tools/bench/core/ping_pong.h"

#include <dirent.h>
#include <err.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define ARRAY_BYTES (64 * MIB)
#define GROWTH_ROUNDS 5
#define MIXED_MESSAGES 1000000
#define MIXED_HELD 32

struct outside_send {
	struct shmbuf_channel *channel;
	char *array, *warm;
};

static void release_and_answer(void *context)
{
	struct shmbuf_channel *channel = bench_channel(1, NULL);
	struct shmbuf_message message;

	(void)context;
	while (!shmbuf_channel_recv(channel, &message, 30)) {
		shmbuf_message_release(&message);
		bench_check(shmbuf_channel_send(channel, &message, NULL, 30));
	}
}

static void send_array(void *context)
{
	struct outside_send *send = context;
	struct shmbuf_entry entry = { "x" };
	struct shmbuf_message answer;

	bench_check(shmbuf_tensor_wrap(&entry.tensor, send->array, SHMBUF_UINT8, 1,
				       &(int64_t){ ARRAY_BYTES }));
	bench_check(shmbuf_channel_send(send->channel, &(struct shmbuf_message){ &entry, 1 }, NULL,
					30));
	bench_check(shmbuf_channel_recv(send->channel, &answer, 30));
	shmbuf_message_release(&answer);
}

static void copy_array(void *context)
{
	struct outside_send *send = context;

	memcpy(send->warm, send->array, ARRAY_BYTES);
}

static void compare_outside_send(unsigned threads)
{
	struct outside_send send = { .channel = bench_channel(0, NULL) };
	pid_t receiver = bench_fork(release_and_answer, NULL);

	send.array = malloc(ARRAY_BYTES);
	send.warm = malloc(ARRAY_BYTES);
	if (!send.array || !send.warm)
		err(1, "malloc");
	memset(send.array, 1, ARRAY_BYTES);
	shmbuf_set_num_threads(threads);
	bench_compare(send_array, "memcpy into warm memory", copy_array, &send);
	shmbuf_channel_close(send.channel);
	bench_join(receiver);
	free(send.array);
	free(send.warm);
}

static double time_pool_growth(void)
{
	struct shmbuf_buffer *buffer;
	struct shmbuf_pool *pool;

	bench_check(shmbuf_pool_create(NULL, &pool));

	double start = bench_now();

	bench_check(shmbuf_pool_alloc(pool, GIB, &buffer));

	double seconds = bench_now() - start;

	shmbuf_buffer_unref(buffer);
	shmbuf_pool_destroy(pool);
	return seconds;
}

static double time_plain_memfd(void)
{
	double start = bench_now();
	int fd = memfd_create("plain", MFD_CLOEXEC);
	void *data = fd < 0 || ftruncate(fd, GIB) ? MAP_FAILED
						  : mmap(NULL, GIB, PROT_READ | PROT_WRITE,
							 MAP_SHARED | MAP_POPULATE, fd, 0);
	double seconds = bench_now() - start;

	if (data == MAP_FAILED)
		err(1, "cannot make a plain memfd");
	munmap(data, GIB);
	close(fd);
	return seconds;
}

static void compare_growth(void)
{
	double ours[GROWTH_ROUNDS], theirs[GROWTH_ROUNDS];

	for (int round = 0; round < GROWTH_ROUNDS; round++) {
		ours[round] = time_pool_growth();
		theirs[round] = time_plain_memfd();
	}
	bench_report(bench_median(ours, GROWTH_ROUNDS), "a populated memfd",
		     bench_median(theirs, GROWTH_ROUNDS));
}

static void hold_and_release_at_random(void *context)
{
	struct shmbuf_channel *channel = bench_channel(1, NULL);
	struct shmbuf_message held[MIXED_HELD] = { 0 }, *place = held;

	(void)context;
	while (!shmbuf_channel_recv(channel, place, 30))
		shmbuf_message_release(place = &held[lrand48() % MIXED_HELD]);
}

static double count_fds_and_mappings(void)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	DIR *fds = opendir("/proc/self/fd");
	int count = 0;

	if (!maps || !fds)
		err(1, "/proc/self");
	for (int byte; (byte = fgetc(maps)) != EOF;)
		count += byte == '\n';
	while (readdir(fds))
		count++;
	fclose(maps);
	closedir(fds);
	return count;
}

/* Sizes are spread evenly over the powers of two from 64 B to 32 MiB. */
static struct shmbuf_pool_stats send_mixed(struct shmbuf_channel *channel, struct shmbuf_pool *pool)
{
	struct shmbuf_pool_stats stats;

	for (int i = 0; i < MIXED_MESSAGES / 2; i++) {
		struct shmbuf_entry entry = { "x" };
		int64_t size = (int64_t)exp2(6 + 19 * drand48());

		bench_check(shmbuf_tensor_alloc(&entry.tensor, pool, SHMBUF_UINT8, 1, &size));
		bench_check(shmbuf_channel_send(channel, &(struct shmbuf_message){ &entry, 1 },
						NULL, 30));
	}
	bench_check(shmbuf_pool_get_stats(pool, &stats));
	return stats;
}

static void measure_mixed_sizes(void)
{
	struct shmbuf_channel *channel = bench_channel(0, NULL);
	pid_t receiver = bench_fork(hold_and_release_at_random, NULL);
	struct shmbuf_pool *pool;

	bench_check(shmbuf_pool_create(NULL, &pool));

	struct shmbuf_pool_stats half = send_mixed(channel, pool);
	double handles = count_fds_and_mappings();
	struct shmbuf_pool_stats all = send_mixed(channel, pool);

	bench_report_amount("MiB", (double)all.size / MIB, "1.5 times the live peak plus a segment",
			    (1.5 * (double)all.peak_live + (double)all.largest_segment) / MIB);
	bench_report_amount("MiB", (double)all.size / MIB, "half-way", (double)half.size / MIB);
	bench_report_amount("fds and mappings", count_fds_and_mappings(), "half-way", handles);
	shmbuf_channel_close(channel);
	bench_join(receiver);
	shmbuf_pool_destroy(pool);
}

BENCH_GROUP(memory)
{
	if (bench_case("send/outside/64MiB/1-thread"))
		compare_outside_send(1);
	if (bench_case("send/outside/64MiB/all-threads"))
		compare_outside_send(0);
	if (bench_case("pool/grow/1GiB"))
		compare_growth();
	if (bench_case("pool/million-mixed"))
		measure_mixed_sizes();
}
