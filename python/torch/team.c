/*
 * PyTorch's OpenMP threads spin for milliseconds after each of its calls, on the cores that
 * shmbuf's workers would need. So the main thread's calls on torch tensors run on those threads
 * instead.
 *
 * OpenMP hangs in a forked child whose parent had started its threads. So they are never used in a
 * forked child, and never left running unless PyTorch had started them.
 */
#include "python/native/native.h"
#include "shmbuf/base/deadline.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/threads.h"

#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#define FORKED_WITHOUT_EXEC 0x40 /* among the flags of /proc/PID/stat */
#define OMP_PAUSE_HARD 2
#define PROBE_EVERY_NS NS_PER_S

static struct {
	enum {
		UNKNOWN,
		UNUSABLE,
		NOT_STARTED,
		STARTED
	} state;
	pthread_t main_thread;
	int64_t next_probe_ns;
	void (*parallel)(void (*body)(void *), void *context, unsigned threads, unsigned flags);
	int (*max_threads)(void);
	int (*stop)(int kind);
	struct team team;
} openmp;

ON_FORK_CHILD(forget_team)
{
	openmp.state = UNUSABLE;
}

static bool may_be_forked(void)
{
	struct kernel_file stat;
	const char *fields =
		kernel_file_read(&stat, PROC_SELF, "stat") ? strrchr(stat.text, ')') : NULL;
	unsigned flags;

	return !fields || sscanf(fields, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1 || !flags ||
	       flags & FORKED_WITHOUT_EXEC;
}

static void run_on_team(void (*body)(void *))
{
	openmp.parallel(body, NULL, 0, 0);
}

static bool find_openmp(void)
{
	void *torch = may_be_forked() ? NULL : dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);

	if (!torch)
		return false;
	openmp.main_thread = pthread_self();
	openmp.parallel = dlsym(torch, "GOMP_parallel");
	openmp.max_threads = dlsym(torch, "omp_get_max_threads");
	openmp.stop = dlsym(torch, "omp_pause_resource_all");
	openmp.team = (struct team){ run_on_team, dlsym(torch, "omp_get_thread_num") };
	return openmp.parallel && openmp.max_threads && openmp.stop && openmp.team.member;
}

static uint64_t count_threads(void)
{
	struct kernel_file status;

	kernel_file_read(&status, PROC_SELF, "status");
	return kernel_file_number(&status, "Threads:", 0);
}

static void do_nothing(void *unused)
{
	(void)unused;
}

/* OpenMP cannot be asked. An empty job shows it, by starting no thread. */
static bool has_started(void)
{
	uint64_t before = count_threads();

	run_on_team(do_nothing);
	if (before && count_threads() == before)
		return true;
	openmp.stop(OMP_PAUSE_HARD);
	openmp.next_probe_ns = now_ns() + PROBE_EVERY_NS;
	return false;
}

const struct team *py_torch_team(void)
{
	if (openmp.state == UNKNOWN && gettid() == getpid())
		openmp.state = find_openmp() ? NOT_STARTED : UNUSABLE;
	if (openmp.state < NOT_STARTED || !pthread_equal(pthread_self(), openmp.main_thread))
		return NULL;
	openmp.team.size = openmp.max_threads();
	if (openmp.team.size < 2 || shmbuf_get_num_threads() < 2)
		return NULL;
	if (openmp.state == NOT_STARTED && now_ns() >= openmp.next_probe_ns && has_started())
		openmp.state = STARTED;
	return openmp.state == STARTED ? &openmp.team : NULL;
}
