#include "shmbuf/base/error.h"

#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"

#include <shmbuf/base.h>

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define ERROR_SIZE 1024

static _Thread_local char last_error[ERROR_SIZE];

int shmbuf_version_number(void)
{
	return SHMBUF_VERSION_NUMBER;
}

const char *shmbuf_version(void)
{
	return SHMBUF_VERSION;
}

const char *shmbuf_last_error(void)
{
	return last_error;
}

/* Built aside, because an argument may be the previous error. */
static void record(const char *format, va_list args, const char *cause)
{
	char text[ERROR_SIZE];
	size_t room = sizeof(text) - (cause ? MIN(strlen(cause) + 2, sizeof(text) / 2) : 0);
	locale_t locale = uselocale(c_locale());

	/* A long name in front must not push the cause out. */
	vsnprintf(text, room, format, args);
	uselocale(locale);
	if (cause)
		snprintf(text + strlen(text), sizeof(text) - strlen(text), ": %.1000s", cause);
	memcpy(last_error, text, strlen(text) + 1);
}

void error_record(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	record(format, args, NULL);
	va_end(args);
}

int error_record_errno(const char *format, ...)
{
	int code = errno;
	va_list args;

	va_start(args, format);
	record(format, args, strerror(code));
	va_end(args);
	return code;
}

void error_prefix(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	record(format, args, last_error);
	va_end(args);
}

struct size_text format_size(uint64_t bytes)
{
	static const char *const units[] = { "B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB" };
	struct size_text out;
	double amount = (double)bytes;
	size_t unit = 0;
	locale_t locale = uselocale(c_locale());

	for (; amount >= 1024; unit++)
		amount /= 1024;
	snprintf(out.text, sizeof(out.text), "%.4g %s", amount, units[unit]);
	uselocale(locale);
	return out;
}
