/* Where a failure is first seen, one of these records the sentence and yields the negative code. */
#ifndef SHMBUF_BASE_ERROR_H
#define SHMBUF_BASE_ERROR_H

#include <errno.h>
#include <stdint.h>

#define PRINTF_LIKE(index) __attribute__((format(printf, (index), (index) + 1)))

__attribute__((cold)) PRINTF_LIKE(1) void error_record(const char *format, ...);
__attribute__((cold)) PRINTF_LIKE(1) int error_record_errno(const char *format, ...);
__attribute__((cold)) PRINTF_LIKE(1) void error_prefix(const char *format, ...);

/* Lets the compiler and the analyser see that a failure is never 0. */
static inline int error_negative(int code)
{
	return code > 0 ? -code : -EIO;
}

/* `return fail(EINVAL, "axis %d is out of range", axis);` */
#define fail(code, ...) (error_record(__VA_ARGS__), error_negative(code))

/* After a failed system call: appends strerror(errno). */
#define fail_errno(...) error_negative(error_record_errno(__VA_ARGS__))

/* Puts "context: " before the recorded sentence, and passes the negative `err` on. */
#define fail_within(err, ...) (error_prefix(__VA_ARGS__), (err))

#define fail_alloc() fail(ENOMEM, "out of private memory")

/* Refuses an option of a later release. `options` is a public struct with `reserved` words. */
#define check_reserved(options)                                                                    \
	check_reserved_words((options)->reserved, sizeof((options)->reserved) / sizeof(uint64_t))

static inline int check_reserved_words(const uint64_t *words, unsigned count)
{
	uint64_t bits = 0;

	for (unsigned i = 0; i < count; i++)
		bits |= words[i];
	if (bits)
		return fail(ENOTSUP, "an option is set that shmbuf " SHMBUF_VERSION
				     " does not know; a struct's reserved words must be zero");
	return 0;
}

/* `format_size(n).text` is "1.5 GiB", and lives until the end of the statement. */
struct size_text {
	char text[24];
};
struct size_text format_size(uint64_t bytes);

#endif
