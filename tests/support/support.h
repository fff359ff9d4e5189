/*
 * What every test program needs: cmocka, error checks, seeded numbers, children and scratch files.
 */
#ifndef TESTS_SUPPORT_H
#define TESTS_SUPPORT_H

#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>
#include <unistd.h>

#include <cmocka.h>
#include <shmbuf/shmbuf.h>

/* The library has a macro of this name; tests fail through fail_msg(). */
#undef fail
#undef fail_msg
#define fail_msg(...) test_failed(__FILE__, __LINE__, __VA_ARGS__)
_Noreturn __attribute__((format(printf, 3, 4))) void test_failed(const char *file, int line,
								 const char *format, ...);

#define assert_ok(call) check_result(__FILE__, __LINE__, #call, (call), 0, NULL)

/* The call must return -code, with `text` somewhere in shmbuf_last_error(). */
#define assert_fails(call, code, text)                                                             \
	check_result(__FILE__, __LINE__, #call, (call), -(code), text)
void check_result(const char *file, int line, const char *call, int got, int want,
		  const char *text);

/* For what the progress thread does. It gives up after half a minute. */
#define assert_eventually(condition)                                                               \
	for (int tries_ = 0; !(condition); usleep(1000))                                           \
		if (++tries_ == 30000)                                                             \
	fail_msg("never true: %s", #condition)

#define TEST(name) static void name(__attribute__((unused)) void **state)

/* Seeded from SHMBUF_TEST_SEED, else 1. */
uint64_t random_u64(void);
uint64_t random_below(uint64_t limit);
double random_normal(void);

/* Run `body` in a forked child, which exits 0 if it returns and aborts on a failed assertion. */
pid_t child_start(void (*body)(void *context), void *context);
void child_join(pid_t child);
void child_kill(pid_t child);

/* A path in a folder that goes when the program ends. The string lives as long. */
const char *scratch_path(const char *name);

/* A path under the source tree. */
const char *source_path(const char *relative);

/* A path under the reference data (SHMBUF_TEST_DATA), or a visible skip if that is absent. */
const char *data_path(const char *relative);

int count_open_fds(void);

/* Mappings of this process whose line in /proc/self/maps contains `text`. */
int count_mappings(const char *text);

#endif
