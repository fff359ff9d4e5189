#include "tools/bench/bench.h"

#include "shmbuf/base/deadline.h"

#include <err.h>
#include <fnmatch.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_GROUPS 128
#define MAX_ROUNDS 41
#define MIN_ROUNDS 5
#define SECONDS_PER_CASE 0.4
#define SECONDS_PER_SAMPLE 0.001

static struct group {
	const char *name;
	void (*run)(void);
} groups[MAX_GROUPS];
static size_t group_count;

static char pattern[256] = "*";
static bool json;
static char current_case[256];
static cpu_set_t allowed_cpus;

void bench_register(const char *name, void (*run)(void))
{
	if (group_count == MAX_GROUPS)
		errx(1, "too many groups");
	groups[group_count++] = (struct group){ name, run };
}

bool bench_case(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(current_case, sizeof(current_case), format, args);
	va_end(args);
	return fnmatch(pattern, current_case, 0) == 0;
}

static void print_time(double seconds)
{
	if (seconds < 1e-6)
		printf("%8.1f ns", seconds * 1e9);
	else if (seconds < 1e-3)
		printf("%8.2f us", seconds * 1e6);
	else
		printf("%8.2f ms", seconds * 1e3);
}

void bench_report(double seconds, const char *against, double against_seconds)
{
	if (json) {
		printf("{\"case\": \"%s\", \"seconds\": %.6g, \"against\": \"%s\", "
		       "\"against_seconds\": %.6g}\n",
		       current_case, seconds, against, against_seconds);
		return;
	}
	printf("%-44s", current_case);
	print_time(seconds);
	print_time(against_seconds);
	printf("  %6.2f times as fast as %s\n", against_seconds / seconds, against);
}

void bench_report_amount(const char *unit, double amount, const char *against,
			 double against_amount)
{
	if (json)
		printf("{\"case\": \"%s\", \"unit\": \"%s\", \"amount\": %.6g, \"against\": "
		       "\"%s\", "
		       "\"against_amount\": %.6g}\n",
		       current_case, unit, amount, against, against_amount);
	else
		printf("%-44s%11.4g%11.4g  %s, against %s\n", current_case, amount, against_amount,
		       unit, against);
}

void bench_skip(const char *why)
{
	fprintf(stderr, "%-44sskipped: %s\n", current_case, why);
}

double bench_now(void)
{
	return (double)now_ns() / NS_PER_S;
}

static int compare_doubles(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

double bench_median(double *values, size_t count)
{
	qsort(values, count, sizeof(*values), compare_doubles);
	return values[count / 2];
}

static double time_each(void (*run)(void *context), void *context, size_t repeats)
{
	double start = bench_now();

	for (size_t i = 0; i < repeats; i++)
		run(context);
	return (bench_now() - start) / (double)repeats;
}

/* Warms the case up, and finds how many runs make a sample long enough for the clock. */
static size_t choose_repeats(void (*run)(void *context), void *context)
{
	size_t repeats = 1;

	run(context);
	while (time_each(run, context, repeats) * (double)repeats < SECONDS_PER_SAMPLE)
		repeats *= 4;
	return repeats;
}

void bench_compare(void (*ours)(void *context), const char *against, void (*theirs)(void *context),
		   void *context)
{
	double our_times[MAX_ROUNDS], their_times[MAX_ROUNDS];
	size_t our_repeats = choose_repeats(ours, context);
	size_t their_repeats = choose_repeats(theirs, context);
	double end = bench_now() + SECONDS_PER_CASE;
	size_t rounds = 0;

	for (; rounds < MIN_ROUNDS || (rounds < MAX_ROUNDS && bench_now() < end); rounds++) {
		our_times[rounds] = time_each(ours, context, our_repeats);
		their_times[rounds] = time_each(theirs, context, their_repeats);
	}
	bench_report(bench_median(our_times, rounds), against, bench_median(their_times, rounds));
}

void bench_check(int err)
{
	if (err < 0)
		errx(1, "%s: %s", current_case, shmbuf_last_error());
}

pid_t bench_fork(void (*body)(void *context), void *context)
{
	pid_t child = fork();

	if (child < 0)
		err(1, "fork");
	if (child)
		return child;
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	body(context);
	_exit(0);
}

static bool succeeded(pid_t child)
{
	int status;

	return waitpid(child, &status, 0) == child && status == 0;
}

void bench_join(pid_t child)
{
	if (!succeeded(child))
		errx(1, "%s: a child process failed", current_case);
}

void bench_pin(unsigned index)
{
	cpu_set_t one;

	index %= CPU_COUNT(&allowed_cpus);
	CPU_ZERO(&one);
	for (int cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &allowed_cpus) && index-- == 0)
			CPU_SET(cpu, &one);
	sched_setaffinity(0, sizeof(one), &one);
}

void bench_unpin(void)
{
	sched_setaffinity(0, sizeof(allowed_cpus), &allowed_cpus);
}

static void run_group(void *group)
{
	((struct group *)group)->run();
}

int main(int argc, char **argv)
{
	int status = 0;

	for (int i = 1; i < argc; i++) {
		if (!strcmp(argv[i], "--json")) {
			json = true;
		} else if (argv[i][0] == '-') {
			puts("usage: shmbuf-bench [PATTERN] [--json]\n"
			     "Runs the cases whose names contain PATTERN, in which * matches "
			     "anything.");
			return strcmp(argv[i], "--help") ? 2 : 0;
		} else {
			snprintf(pattern, sizeof(pattern), "*%s*", argv[i]);
		}
	}
	setvbuf(stdout, NULL, _IOLBF, 0);
	sched_getaffinity(0, sizeof(allowed_cpus), &allowed_cpus);
	for (size_t i = 0; i < group_count; i++) {
		if (!succeeded(bench_fork(run_group, &groups[i]))) {
			warnx("the %s cases failed", groups[i].name);
			status = 1;
		}
	}
	return status;
}
