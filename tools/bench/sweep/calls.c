/* Messages of odd sizes through a queue, a file and the codecs, beside what a C program would do.
 */
#include "shmbuf/base/util.h"
#include "tools/bench/bench.h"

#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <zstd.h>

struct rig {
	struct shmbuf_message message;
	float *values, *scratch; /* the same elements, end to end */
	size_t size;
	struct shmbuf_queue *there, *back;
	int pipe_there[2], pipe_back[2];
	char path[PATH_MAX];
};

static void write_all(int fd, const void *data, size_t size)
{
	if (write(fd, data, size) != (ssize_t)size)
		err(1, "write");
}

static void read_all(int fd, void *data, size_t size)
{
	for (size_t done = 0; done < size;) {
		ssize_t got = read(fd, (char *)data + done, size - done);

		if (got <= 0)
			err(1, "read");
		done += got;
	}
}

static void get_and_drop(struct shmbuf_queue *queue)
{
	struct shmbuf_message message;

	bench_check(shmbuf_queue_get(queue, &message, 60));
	shmbuf_message_release(&message);
}

static void answer_queue(void *context)
{
	for (struct rig *rig = context;;) {
		get_and_drop(rig->there);
		bench_check(shmbuf_queue_put(rig->back, &(struct shmbuf_message){ 0 }, 60));
	}
}

static void answer_pipe(void *context)
{
	struct rig *rig = context;

	close(rig->pipe_there[1]);
	for (;;) {
		read_all(rig->pipe_there[0], rig->scratch, rig->size);
		write_all(rig->pipe_back[1], "", 1);
	}
}

static void trip_by_queue(void *context)
{
	struct rig *rig = context;

	bench_check(shmbuf_queue_put(rig->there, &rig->message, 60));
	get_and_drop(rig->back);
}

static void trip_by_pipe(void *context)
{
	struct rig *rig = context;

	write_all(rig->pipe_there[1], rig->values, rig->size);
	read_all(rig->pipe_back[0], rig->scratch, 1);
}

static void compare_queue(struct rig *rig)
{
	bench_check(shmbuf_queue_create(NULL, &rig->there));
	bench_check(shmbuf_queue_create(NULL, &rig->back));
	if (pipe(rig->pipe_there) || pipe(rig->pipe_back))
		err(1, "pipe");

	pid_t children[] = { bench_fork(answer_queue, rig), bench_fork(answer_pipe, rig) };

	bench_compare(trip_by_queue, "a pipe", trip_by_pipe, rig);
	for (int i = 0; i < 2; i++) {
		kill(children[i], SIGKILL);
		waitpid(children[i], NULL, 0);
	}
	for (int i = 0; i < 2; i++) {
		close(rig->pipe_there[i]);
		close(rig->pipe_back[i]);
	}
	shmbuf_queue_close(rig->there);
	shmbuf_queue_close(rig->back);
}

static void save_and_load(void *context)
{
	struct rig *rig = context;
	struct shmbuf_message loaded;

	bench_check(shmbuf_file_save(rig->path, &rig->message, NULL));
	bench_check(shmbuf_file_load(rig->path, NULL, &loaded));
	shmbuf_message_release(&loaded);
	unlink(rig->path);
}

static void write_and_read(void *context)
{
	struct rig *rig = context;
	int fd = open(rig->path, O_WRONLY | O_CREAT | O_EXCL, 0600);
	void *loaded = malloc(rig->size);

	write_all(fd, rig->values, rig->size);
	close(fd);
	fd = open(rig->path, O_RDONLY);
	read_all(fd, loaded, rig->size);
	close(fd);
	free(loaded);
	unlink(rig->path);
}

static void compare_file(struct rig *rig)
{
	const char *folder = getenv("TMPDIR");

	snprintf(rig->path, sizeof(rig->path), "%s/shmbuf-bench-%d.safetensors",
		 folder ? folder : P_tmpdir, getpid());
	bench_compare(save_and_load, "write() and read()", write_and_read, rig);
}

static void encode_and_decode(void *context)
{
	struct rig *rig = context;
	struct shmbuf_message encoded = { 0 };

	bench_check(shmbuf_message_encode(&encoded, &rig->message, "lossless", NULL, NULL));
	bench_check(shmbuf_message_decode(&encoded, SHMBUF_CPU, NULL));
	shmbuf_message_release(&encoded);
}

static void compress_and_expand(void *context)
{
	struct rig *rig = context;
	size_t room = ZSTD_compressBound(rig->size);
	void *packed = malloc(room);
	size_t size = ZSTD_compress(packed, room, rig->values, rig->size, 1);

	if (ZSTD_isError(size) ||
	    ZSTD_decompress(rig->scratch, rig->size, packed, size) != rig->size)
		errx(1, "zstd failed");
	free(packed);
}

static void compare_codec(struct rig *rig)
{
	bench_compare(encode_and_decode, "zstd", compress_and_expand, rig);
}

static void run(const char *name, void (*compare)(struct rig *rig), int count, int64_t length)
{
	struct rig rig = { .size = count * length * sizeof(float) };

	if (!bench_case("sweep/c/%s-%dx%ld", name, count, (long)length))
		return;
	rig.values = malloc(rig.size);
	rig.scratch = malloc(rig.size);
	if (!rig.values || !rig.scratch)
		err(1, "malloc");
	for (int64_t i = 0; i < count * length; i++)
		rig.values[i] = (float)(drand48() - 0.5);
	for (int i = 0; i < count; i++) {
		struct shmbuf_tensor tensor;
		char key[16];

		snprintf(key, sizeof(key), "w%d", i);
		bench_check(shmbuf_tensor_wrap(&tensor, rig.values + i * length, SHMBUF_FLOAT32, 1,
					       &length));
		bench_check(shmbuf_message_add(&rig.message, key, &tensor));
	}
	compare(&rig);
	shmbuf_message_release(&rig.message);
	free(rig.values);
	free(rig.scratch);
}

BENCH_GROUP(sweep_calls)
{
	static const int shapes[][2] = { { 1, 75 }, { 7, 3001 }, { 190, 1111 }, { 3, 700001 } };

	for (size_t i = 0; i < ARRAY_SIZE(shapes); i++) {
		run("queue", compare_queue, shapes[i][0], shapes[i][1]);
		run("file", compare_file, shapes[i][0], shapes[i][1]);
		run("lossless", compare_codec, shapes[i][0], shapes[i][1]);
	}
}
