/* Converting a file of 1 GiB in the temporary directory, beside `cp`, and the memory it takes. */
#include "shmbuf/base/util.h"
#include "tools/bench/lossless/weights.h"

#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define TENSORS 16
#define ROUNDS 3
#define MEMORY_TARGET_MIB 256

static const struct conversion {
	const char *name;
	const char *from, *from_codec;
	const char *to, *codec;
	bool piped;
} conversions[] = {
	{ "raw/safetensors-to-shmbuf", "in.safetensors", "raw", "out.shmbuf", "raw" },
	{ "raw/shmbuf-to-safetensors", "in.shmbuf", "raw", "out.safetensors", "raw" },
	{ "lossless/encode", "in.safetensors", "raw", "out.shmbuf", "lossless" },
	{ "lossless/decode", "in.shmbuf", "lossless", "out.safetensors", "raw" },
	{ "lossless/through-a-pipe", "in.safetensors", "raw", "out.safetensors", "lossless", true },
};

struct job {
	const struct conversion *conversion;
	struct shmbuf_file_end from, to;
	struct shmbuf_save_options options;
	uint64_t peak_kib;
};

static bool make_input(const struct conversion *conversion)
{
	struct shmbuf_entry entries[TENSORS];
	struct shmbuf_tensor weights;
	char names[TENSORS][16];

	if (!real_weights(&weights, SHMBUF_BFLOAT16, GIB / TENSORS))
		return false;
	for (int i = 0; i < TENSORS; i++) {
		snprintf(names[i], sizeof(names[i]), "w%d", i);
		/* Copies, since one tensor under many names would be stored once. */
		entries[i].name = names[i];
		bench_check(shmbuf_tensor_clone(&entries[i].tensor, &weights, NULL, NULL));
	}
	bench_check(
		shmbuf_file_save(conversion->from, &(struct shmbuf_message){ entries, TENSORS },
				 &(struct shmbuf_save_options){ .codec = conversion->from_codec }));
	for (int i = 0; i < TENSORS; i++)
		shmbuf_tensor_release(&entries[i].tensor);
	shmbuf_tensor_release(&weights);
	shmbuf_pool_trim(NULL);
	return true;
}

static void convert_once(void *context)
{
	struct job *job = context;

	bench_check(shmbuf_file_convert(job->from, job->to, &job->options, SHMBUF_FOREVER, NULL));
}

static void convert(void *context)
{
	struct job *job = context, sender = *job;
	int ends[2];

	if (!job->conversion->piped) {
		convert_once(job);
		return;
	}
	if (pipe(ends))
		err(1, "pipe");
	sender.to = (struct shmbuf_file_end){ .fd = ends[1] };
	job->from = (struct shmbuf_file_end){ .fd = ends[0] };
	job->options.codec = "raw";

	pid_t child = bench_fork(convert_once, &sender);

	close(ends[1]);
	convert_once(job);
	bench_join(child);
}

static void run_cp(void *context)
{
	const struct job *job = context;

	execlp("cp", "cp", "--reflink=never", job->conversion->from, job->conversion->to, NULL);
	err(1, "cp");
}

/* Pools count too: they are shared memory that no one else has. */
static void note_memory(void *context, uint64_t done, uint64_t total)
{
	FILE *status = fopen("/proc/self/status", "r");
	struct job *job = context;
	uint64_t kib = 0;
	char line[256];

	(void)done, (void)total;
	if (!status)
		err(1, "/proc/self/status");
	while (fgets(line, sizeof(line), status))
		if (!strncmp(line, "RssAnon:", 8) || !strncmp(line, "RssShmem:", 9))
			kib += strtoull(strchr(line, ':') + 1, NULL, 10);
	fclose(status);
	job->peak_kib = MAX(job->peak_kib, kib);
}

static void measure_memory(void *context)
{
	struct job *job = context;

	job->options.progress = note_memory;
	job->options.progress_context = job;
	convert(job);
	bench_report_amount("MiB", (double)job->peak_kib / KIB, "the target", MEMORY_TARGET_MIB);
	fflush(stdout);
}

/* Each run is a new process, as a command is, and writes a new file. */
static double time_process(void (*body)(void *context), struct job *job)
{
	double start = bench_now();

	bench_join(bench_fork(body, job));

	double seconds = bench_now() - start;

	unlink(job->conversion->to);
	return seconds;
}

static void compare(const struct conversion *conversion)
{
	struct job job = {
		conversion, { conversion->from }, { conversion->to }, { .codec = conversion->codec }
	};
	double ours[ROUNDS], theirs[ROUNDS];

	if (!bench_case("convert/1GiB/%s", conversion->name) || !make_input(conversion))
		return;

	/* Or else the input would be written back during the runs. */
	int fd = open(conversion->from, O_RDONLY);

	if (fd < 0 || fsync(fd) || close(fd))
		err(1, "%s", conversion->from);
	time_process(measure_memory, &job);
	for (int i = 0; i < ROUNDS; i++) {
		ours[i] = time_process(convert, &job);
		theirs[i] = time_process(run_cp, &job);
	}
	bench_report(bench_median(ours, ROUNDS), "cp of the input", bench_median(theirs, ROUNDS));
	unlink(conversion->from);
}

BENCH_GROUP(convert_files)
{
	const char *parent = getenv("TMPDIR"), *named = getenv("SHMBUF_BENCH_DATA");
	char folder[PATH_MAX], data[PATH_MAX];

	if (realpath(named ? named : "build/data", data))
		setenv("SHMBUF_BENCH_DATA", data, 1);
	snprintf(folder, sizeof(folder), "%s/shmbuf-bench-XXXXXX", parent ? parent : P_tmpdir);
	if (!mkdtemp(folder) || chdir(folder))
		err(1, "%s", folder);
	for (size_t i = 0; i < ARRAY_SIZE(conversions); i++)
		compare(&conversions[i]);
	rmdir(folder);
}
