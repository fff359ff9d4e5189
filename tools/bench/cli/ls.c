/* `shmbuf ls` over many processes, beside the least that finding them could cost. */
#include "tools/bench/bench.h"

#include <dirent.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_PROCESSES 200

struct workers {
	int processes, buffers_each;
	int ready[2], finish[2];
	pid_t pids[MAX_PROCESSES];
	char command[PATH_MAX];
};

/* A worker as pipelines have them: a channel, a pool, and buffers in hand. */
static void hold_buffers(void *context)
{
	struct workers *workers = context;
	struct shmbuf_channel *channel;
	struct shmbuf_tensor tensor;
	char name[64], byte = 0;

	close(workers->finish[1]);
	snprintf(name, sizeof(name), "bench-ls-%d", getpid());
	bench_check(shmbuf_channel_listen(name, NULL, &channel));
	for (int i = 0; i < workers->buffers_each; i++)
		bench_check(
			shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_FLOAT32, 1, &(int64_t){ 256 }));
	if (write(workers->ready[1], &byte, 1) != 1 || read(workers->finish[0], &byte, 1))
		abort();
}

static void scan_descriptors(void *context)
{
	const struct workers *workers = context;

	for (int i = 0; i < workers->processes; i++) {
		char text[PATH_MAX];

		snprintf(text, sizeof(text), "/proc/%d/fd", workers->pids[i]);

		DIR *folder = opendir(text);
		int fd = folder ? dirfd(folder) : -1;

		if (fd < 0)
			abort();
		for (const struct dirent *entry; (entry = readdir(folder));)
			if (entry->d_name[0] != '.' &&
			    readlinkat(fd, entry->d_name, text, sizeof(text)) < 0)
				abort();
		closedir(folder);
	}
}

static void run_ls(void *context)
{
	struct workers *workers = context;
	posix_spawn_file_actions_t actions;
	pid_t child;

	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
	if (posix_spawn(&child, workers->command, &actions, NULL,
			(char *[]){ "shmbuf", "ls", NULL }, environ))
		abort();
	posix_spawn_file_actions_destroy(&actions);
	bench_join(child);
}

/* SHMBUF_COMMAND, else the one beside this program, or in a build the one in the folder above. */
static bool find_command(char command[PATH_MAX])
{
	char own[PATH_MAX / 2] = "";
	const char *given = getenv("SHMBUF_COMMAND");
	const char *folder =
		readlink("/proc/self/exe", own, sizeof(own) - 1) > 0 ? dirname(own) : ".";

	snprintf(command, PATH_MAX, given ? "%s" : "%s/shmbuf", given ? given : folder);
	if (!given && access(command, X_OK))
		snprintf(command, PATH_MAX, "%s/../shmbuf", folder);
	return !access(command, X_OK);
}

static void compare_on(int processes, int buffers)
{
	struct workers workers = { processes, buffers / processes };
	char byte;

	if (!bench_case("ls/%d-processes/%d-buffers", processes, buffers))
		return;
	if (!find_command(workers.command)) {
		bench_skip("the command was not found; set SHMBUF_COMMAND");
		return;
	}
	if (pipe2(workers.ready, O_CLOEXEC) || pipe2(workers.finish, O_CLOEXEC))
		abort();
	for (int i = 0; i < processes; i++)
		workers.pids[i] = bench_fork(hold_buffers, &workers);
	close(workers.ready[1]);
	for (int i = 0; i < processes; i++)
		if (read(workers.ready[0], &byte, 1) != 1)
			abort();
	bench_compare(run_ls, "a bare scan of their fds", scan_descriptors, &workers);
	close(workers.finish[1]);
	for (int i = 0; i < processes; i++)
		bench_join(workers.pids[i]);
	close(workers.finish[0]);
	close(workers.ready[0]);
}

BENCH_GROUP(ls)
{
	compare_on(MAX_PROCESSES, 10000);
}
