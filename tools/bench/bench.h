/* shmbuf-bench: each case times shmbuf beside a peer or a hardware limit, in the same run. */
#ifndef TOOLS_BENCH_H
#define TOOLS_BENCH_H

#include <shmbuf/shmbuf.h>

#include <sys/types.h>

/* Defines a group of cases. Each group runs in a process of its own. */
#define BENCH_GROUP(name)                                                                          \
	static void name(void);                                                                    \
	__attribute__((constructor)) static void name##_register(void)                             \
	{                                                                                          \
		bench_register(#name, name);                                                       \
	}                                                                                          \
	static void name(void)
void bench_register(const char *name, void (*run)(void));

/* Start a case. False if the command line's pattern leaves it out: then set nothing up for it. */
__attribute__((format(printf, 1, 2))) bool bench_case(const char *format, ...);

/* Print a line for the current case. It may have several, one for each peer. */
void bench_report(double seconds, const char *against, double against_seconds);

/* The same for a figure that is not a time; `unit` names it. */
void bench_report_amount(const char *unit, double amount, const char *against,
			 double against_amount);

void bench_skip(const char *why);

/* Run the two by turns, after a warm-up, and report the median time of each. */
void bench_compare(void (*ours)(void *context), const char *against, void (*theirs)(void *context),
		   void *context);

double bench_now(void);
double bench_median(double *values, size_t count);

/* Exit with shmbuf_last_error() if `err` is negative. */
void bench_check(int err);

pid_t bench_fork(void (*body)(void *context), void *context);
void bench_join(pid_t child);

/* Pin this thread to the index-th of the CPUs that the benchmark was started on. */
void bench_pin(unsigned index);
void bench_unpin(void);

#endif
