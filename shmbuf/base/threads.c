/* Starting the library's threads, and the workers behind parallel_for(). */
#include "shmbuf/base/threads.h"

#include "shmbuf/base/futex.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"

#include <shmbuf/base.h>

#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#define MAX_THREADS 256
#define MAX_DEFAULT_THREADS 32 /* memory is saturated long before */
#define SPIN_NS (50 * NS_PER_US)
#define LAST_THREAD_POLL_US 50000

/*
 * A thread's part of the indices. It does its own first, whose data its cache may hold from the
 * last call, and then steals from the others.
 */
struct range {
	_Alignas(CACHE_LINE) _Atomic size_t next;
	size_t end;
};

static struct workers {
	_Atomic bool taken;
	unsigned started;
	void (*task)(void *context, size_t index);
	void *context;
	const struct team *team;
	unsigned range_count;

	_Alignas(CACHE_LINE) _Atomic uint32_t round;
	_Atomic bool open; /* whether workers may still join this round */
	_Atomic uint32_t sleepers;
	_Alignas(CACHE_LINE) _Atomic uint32_t working;
	_Atomic bool caller_sleeps;
	struct range ranges[MAX_THREADS];
} workers;

static _Atomic unsigned thread_count;
static _Thread_local const struct team *thread_team;

ON_FORK_CHILD(forget_workers)
{
	workers.taken = workers.open = workers.caller_sleeps = false;
	workers.started = 0;
	workers.sleepers = 0;
	workers.working = 0;
}

#if defined(__x86_64__)
#define IEEE_FLOAT_MODE 0x1f80U
#define FLOAT_STATUS_BITS 0x3fU
#define read_float_mode __builtin_ia32_stmxcsr
#define write_float_mode __builtin_ia32_ldmxcsr
#elif defined(__aarch64__)
#define IEEE_FLOAT_MODE 0U
#define FLOAT_STATUS_BITS 0U
static unsigned read_float_mode(void)
{
	uint64_t mode;

	__asm__ volatile("mrs %0, fpcr" : "=r"(mode));
	return mode;
}

static void write_float_mode(uint64_t mode)
{
	__asm__ volatile("msr fpcr, %0" : : "r"(mode));
}
#else
#error "shmbuf runs on x86-64 and AArch64"
#endif

static unsigned default_thread_count(void)
{
	const char *asked = getenv("SHMBUF_NUM_THREADS");
	long count = asked ? strtol(asked, NULL, 10) : 0;
	cpu_set_t cpus;

	if (count > 0)
		return MIN(count, MAX_THREADS);

	unsigned quota = div_round_up(host_cpu_quota(), 1000);
	unsigned most = quota ? MIN(quota, MAX_DEFAULT_THREADS) : MAX_DEFAULT_THREADS;

	if (sched_getaffinity(0, sizeof(cpus), &cpus))
		return most; /* more CPUs than the set holds */
	return MIN((unsigned)CPU_COUNT(&cpus), most);
}

void shmbuf_set_num_threads(unsigned count)
{
	thread_count = MIN(count, MAX_THREADS);
}

unsigned shmbuf_get_num_threads(void)
{
	unsigned count = atomic_load_explicit(&thread_count, memory_order_relaxed);

	if (!count) {
		count = default_thread_count();
		thread_count = count;
	}
	return count;
}

static void run_ranges(unsigned first)
{
	for (unsigned turn = 0; turn < workers.range_count; turn++) {
		struct range *range = &workers.ranges[(first + turn) % workers.range_count];

		for (size_t index; (index = range->next++) < range->end;)
			workers.task(workers.context, index);
	}
}

/* Returns whether the word changed within the time that a wake-up would cost. */
static bool spin_while_equal(_Atomic uint32_t *word, uint32_t seen)
{
	int64_t end = now_ns() + SPIN_NS;

	do {
		for (int i = 0; i < 16; i++) {
			if (*word != seen)
				return true;
			cpu_relax();
		}
	} while (now_ns() < end);
	return false;
}

static void *work(void *own_range)
{
	unsigned number = (struct range *)own_range - workers.ranges;

	write_float_mode(IEEE_FLOAT_MODE);
	for (;;) {
		uint32_t round = workers.round;

		/* Pairs with run_on_workers(): it sees us working, or we see the round closed. */
		workers.working++;
		if (workers.open && number < workers.range_count)
			run_ranges(number);
		if (--workers.working == 0 && workers.caller_sleeps)
			futex_wake_all(&workers.working);

		if (number < shmbuf_get_num_threads() && spin_while_equal(&workers.round, round))
			continue;
		workers.sleepers++;
		futex_wait(&workers.round, round, -1);
		workers.sleepers--;
	}
	return NULL;
}

/* Under the lock, `count` is never more than the threads of the library that exist. */
static struct own_threads {
	pthread_mutex_t lock;
	uint64_t count;
} own_threads = { PTHREAD_MUTEX_INITIALIZER };

static void count_own_thread(int change)
{
	pthread_mutex_lock(&own_threads.lock);
	own_threads.count += change;
	pthread_mutex_unlock(&own_threads.lock);
}

struct start {
	void *(*body)(void *context);
	void *context;
	sem_t begun;
};

static void *run_counted(void *argument)
{
	struct start *start = argument;
	void *(*body)(void *context) = start->body;
	void *context = start->context;

	count_own_thread(1);
	sem_post(&start->begun);
	body(context);
	count_own_thread(-1);
	return NULL;
}

bool thread_start(const char *name, void *(*body)(void *context), void *context)
{
	struct start start = { body, context };
	sigset_t all, previous;
	pthread_t thread;

	sem_init(&start.begun, 0, 0);
	sigfillset(&all);
	/* A fault in a task belongs to the program's handler. */
	sigdelset(&all, SIGSEGV);
	sigdelset(&all, SIGBUS);
	pthread_sigmask(SIG_SETMASK, &all, &previous);

	bool started = !pthread_create(&thread, NULL, run_counted, &start);

	/* A thread that is starting may hold an allocator's lock, which a fork would leave held. */
	while (started && sem_wait(&start.begun))
		continue;
	pthread_sigmask(SIG_SETMASK, &previous, NULL);
	sem_destroy(&start.begun);
	if (!started)
		return false;
	pthread_setname_np(thread, name);
	pthread_detach(thread);
	return true;
}

/*
 * After main() has called pthread_exit(), the process ends with its last thread. The library's
 * never end, so this does it for them. The kernel goes on counting the main thread.
 */
static void *exit_with_last_thread(void *unused)
{
	for (struct kernel_file status;; usleep(LAST_THREAD_POLL_US)) {
		pthread_mutex_lock(&own_threads.lock);
		kernel_file_read(&status, PROC_SELF, "status");

		bool alone = kernel_file_number(&status, "Threads:", 0) == own_threads.count + 1;

		pthread_mutex_unlock(&own_threads.lock);
		if (alone)
			exit(0);
	}
	return unused;
}

static void main_thread_ends(void *unused)
{
	if (!access(PROC_SELF "/status", R_OK))
		thread_start("shmbuf-exit", exit_with_last_thread, unused);
}

static pthread_key_t main_thread_key;

static void mark_main_thread(void)
{
	own_threads = (struct own_threads){ PTHREAD_MUTEX_INITIALIZER };
	if (gettid() == getpid())
		pthread_setspecific(main_thread_key, &main_thread_key);
}

__attribute__((constructor)) static void follow_main_thread(void)
{
	if (pthread_key_create(&main_thread_key, main_thread_ends))
		return;
	mark_main_thread();
	pthread_atfork(NULL, NULL, mark_main_thread);
}

/* A worker that cannot be started is no error: the others take its range. */
static void start_workers(unsigned count)
{
	while (workers.started < count &&
	       thread_start("shmbuf-worker", work, &workers.ranges[workers.started + 1]))
		workers.started++;
}

static void cut_into_ranges(size_t count, unsigned threads)
{
	workers.range_count = threads;
	for (unsigned i = 0; i < threads; i++) {
		atomic_store_explicit(&workers.ranges[i].next, count * i / threads,
				      memory_order_relaxed);
		workers.ranges[i].end = count * (i + 1) / threads;
	}
}

static void work_in_team(void *unused)
{
	unsigned number = workers.team->member(), mode = read_float_mode();

	(void)unused;
	write_float_mode(IEEE_FLOAT_MODE);
	if (number < workers.range_count)
		run_ranges(number);
	write_float_mode(mode);
}

void parallel_use_team(const struct team *team)
{
	thread_team = team;
}

static void run_on_workers(unsigned threads)
{
	workers.open = true;
	workers.round++;
	if (workers.started < threads - 1)
		start_workers(threads - 1);
	if (workers.sleepers)
		futex_wake_all(&workers.round);

	run_ranges(0);

	workers.open = false;
	for (uint32_t working; (working = workers.working);) {
		if (spin_while_equal(&workers.working, working))
			continue;
		workers.caller_sleeps = true;
		futex_wait(&workers.working, working, -1);
		workers.caller_sleeps = false;
	}
}

void parallel_for(size_t count, void (*task)(void *context, size_t index), void *context)
{
	unsigned threads = count > 1 ? MIN(count, shmbuf_get_num_threads()) : 1;
	unsigned mode = read_float_mode();
	bool unusual_mode = (mode & ~FLOAT_STATUS_BITS) != IEEE_FLOAT_MODE;

	if (unusual_mode)
		write_float_mode(IEEE_FLOAT_MODE);
	if (threads > 1 && !atomic_exchange(&workers.taken, true)) {
		workers.task = task;
		workers.context = context;
		workers.team = thread_team;
		cut_into_ranges(count, workers.team ? MIN(threads, workers.team->size) : threads);
		if (workers.team)
			workers.team->run(work_in_team);
		else
			run_on_workers(threads);
		atomic_store_explicit(&workers.taken, false, memory_order_release);
	} else {
		for (size_t index = 0; index < count; index++)
			task(context, index);
	}
	if (unusual_mode)
		write_float_mode(mode);
}
