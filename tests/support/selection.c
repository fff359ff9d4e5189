/*
 * Linked into every test program, to choose its cases and to keep GPU tests in the suite "gpu".
 *
 *   SHMBUF_TEST_ONLY, SHMBUF_TEST_EXCEPT   a pattern of case names, in which * matches anything
 *   SHMBUF_TEST_GPU=none                   loading the CUDA driver ends the program
 */
#include "tests/support/support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void choose_cases(void)
{
	cmocka_set_test_filter(getenv("SHMBUF_TEST_ONLY"));
	cmocka_set_skip_filter(getenv("SHMBUF_TEST_EXCEPT"));
}

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker chooses these names */
void *__real_dlopen(const char *file, int mode);

void *__wrap_dlopen(const char *file, int mode)
{
	const char *gpu = getenv("SHMBUF_TEST_GPU");

	if (gpu && !strcmp(gpu, "none") && file && strstr(file, "libcuda.so")) {
		fputs("this test uses a GPU outside the suite 'gpu'; see tests/cuda/meson.build\n",
		      stderr);
		abort();
	}
	return __real_dlopen(file, mode);
}
/* NOLINTEND(bugprone-reserved-identifier) */
