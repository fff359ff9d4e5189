/*
 * Runs a test on each instruction set and on a GPU, and skips those that the machine lacks. The
 * tensors made here are released when the test ends, or by release_tensors().
 */
#ifndef TESTS_CODECS_FIXTURES_H
#define TESTS_CODECS_FIXTURES_H

#include "shmbuf/base/util.h"
#include "tests/codecs/reference.h"
#include "tests/support/support.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct placed_test {
	const char *where;
	void (*body)(void **state);
};

#define RUN_ON(place, test)                                                                        \
	{                                                                                          \
		.name = #test " (" place ")", .test_func = run_placed_test,                        \
		.initial_state = &(struct placed_test)                                             \
		{                                                                                  \
			place, test                                                                \
		}                                                                                  \
	}
#define ON_EACH_ISA(test) RUN_ON("portable", test), RUN_ON("avx2", test), RUN_ON("avx512", test)
#define EVERYWHERE(test) ON_EACH_ISA(test), RUN_ON("gpu", test)
#define ON_BOTH_DEVICES(test) RUN_ON("cpu", test), RUN_ON("gpu", test)
void run_placed_test(void **state);

#define FOR_EACH(item, array)                                                                      \
	for (const __typeof__(*(array)) *(item) = (array); (item) < (array) + ARRAY_SIZE(array);   \
	     (item)++)

extern const enum shmbuf_dtype lossy_dtypes[4];
extern const char *const lossy_specs[12];

/* Where the running test is to work. */
extern int test_device;

/* The simulated GPU is slow, so it gets the smaller figure unless SHMBUF_TEST_SLOW=1. */
int64_t by_speed(int64_t fast, int64_t slow);

/* Says what is being tried, for the message of a failed comparison. */
__attribute__((format(printf, 1, 2))) void trying(const char *format, ...);
const char *being_tried(void);

struct shmbuf_tensor *unset_tensor(void);
void release_tensors(void);

/* Vectors on the host. */
struct shmbuf_tensor *zeros(enum shmbuf_dtype dtype, int64_t count);
struct shmbuf_tensor *vector_of(enum shmbuf_dtype dtype, const double *values, int64_t count);
#define VECTOR(dtype, ...)                                                                         \
	vector_of(dtype, (const double[]){ __VA_ARGS__ },                                          \
		  ARRAY_SIZE(((const double[]){ __VA_ARGS__ })))
struct shmbuf_tensor *normal_values(enum shmbuf_dtype dtype, int64_t count, double deviation);
struct shmbuf_tensor *random_bits(enum shmbuf_dtype dtype, int64_t count);
struct shmbuf_tensor *repeated(const struct shmbuf_tensor *piece, int64_t count);

/* Overwrite a few elements with NaN and both infinities. */
struct shmbuf_tensor *with_non_finite(struct shmbuf_tensor *tensor);

/* Copies, which stay encoded. */
struct shmbuf_tensor *placed(const struct shmbuf_tensor *tensor);
struct shmbuf_tensor *on_host(const struct shmbuf_tensor *tensor);

/* A view of a vector's elements from `first` on. */
struct shmbuf_tensor *part_of(const struct shmbuf_tensor *vector, int64_t first, int64_t count);

/* A copy on the test's device whose elements lie backwards, with gaps. */
struct shmbuf_tensor *scattered(const struct shmbuf_tensor *vector);

/* An output on the test's device, at a random alignment, among bytes that must not change. */
struct shmbuf_tensor *guarded(enum shmbuf_dtype dtype, int64_t count);
void assert_guards_hold(const struct shmbuf_tensor *tensor);

struct shmbuf_tensor *encoded(const struct shmbuf_tensor *tensor, const char *spec,
			      const struct shmbuf_encode_options *options);

/* Decoded where it lies, and then brought to the host. */
struct shmbuf_tensor *decoded(const struct shmbuf_tensor *tensor);

/*
 * The same dtype and bits, on any devices; any NaN counts as any other. Payloads compare as bytes.
 */
#define assert_same(got, want) check_same(__FILE__, __LINE__, got, want)
void check_same(const char *file, int line, const struct shmbuf_tensor *got,
		const struct shmbuf_tensor *want);

#endif
