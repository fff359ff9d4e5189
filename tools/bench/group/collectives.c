/* Collectives between two ranks, beside Open MPI. beside_mpi.c does the timing. */
#include "shmbuf/base/util.h"
#include "tools/bench/bench.h"

#include <err.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct job {
	char program[PATH_MAX + 32], bytes[24];
	const char *call, *memory;
	int output;
};

static void become_mpirun(void *context)
{
	const struct job *job = context;

	dup2(job->output, STDOUT_FILENO);
	execlp("mpirun", "mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2",
	       "--bind-to", "core", "--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca",
	       "oob_tcp_if_include", "lo", job->program, job->call, job->memory, job->bytes, NULL);
	err(1, "mpirun");
}

static void run_job(const char *call, const char *memory, uint64_t bytes)
{
	struct job job = { .call = call, .memory = memory };
	char self[PATH_MAX] = "", line[64] = "", *rest;
	int ends[2];

	if (readlink("/proc/self/exe", self, sizeof(self) - 1) < 0)
		err(1, "/proc/self/exe");
	snprintf(job.program, sizeof(job.program), "%s/group/beside-mpi", dirname(self));
	snprintf(job.bytes, sizeof(job.bytes), "%zu", (size_t)bytes);
	if (access(job.program, X_OK)) {
		bench_skip("this build has no Open MPI");
		return;
	}
	if (pipe(ends))
		err(1, "pipe");
	job.output = ends[1];
	bench_join(bench_fork(become_mpirun, &job));
	close(ends[1]);
	if (read(ends[0], line, sizeof(line) - 1) <= 0)
		errx(1, "%s printed nothing", job.program);
	close(ends[0]);

	double seconds = strtod(line, &rest);

	bench_report(seconds, "Open MPI", strtod(rest, NULL));
}

BENCH_GROUP(collectives)
{
	static const struct {
		const char *name;
		uint64_t bytes;
		bool for_all_calls;
	} sizes[] = {
		{ "4KiB", 4 * KIB, true }, { "24KiB", 24 * KIB }, { "128KiB", 128 * KIB },
		{ "1MiB", MIB, true },	   { "6MiB", 6 * MIB },	  { "64MiB", 64 * MIB, true }
	};
	static const char *const memories[] = { "pool", "pool_refilled", "ordinary" };
	static const char *const others[] = { "all_gather", "reduce_scatter" };

	for (size_t kind = 0; kind < ARRAY_SIZE(memories); kind++)
		for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
			if (bench_case("all_reduce/%s/%s", memories[kind], sizes[i].name))
				run_job("all_reduce", memories[kind], sizes[i].bytes);
	for (size_t call = 0; call < ARRAY_SIZE(others); call++)
		for (size_t i = 0; i < ARRAY_SIZE(sizes); i++)
			if (sizes[i].for_all_calls &&
			    bench_case("%s/ordinary/%s", others[call], sizes[i].name))
				run_job(others[call], "ordinary", sizes[i].bytes);
}
