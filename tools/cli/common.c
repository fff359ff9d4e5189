/* Error messages, allocation, small files, the clock, and signals. */
#include "cli/render/render.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <time.h>

static volatile sig_atomic_t stop_signal;

void *allocated(void *memory)
{
	if (memory)
		return memory;
	fputs("shmbuf: out of private memory\n", stderr);
	exit(EXIT_FAILURE);
}

char *format_list(const char *format, va_list args)
{
	char *text;

	return allocated(vasprintf(&text, format, args) < 0 ? NULL : text);
}

char *format_text(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	char *text = format_list(format, args);

	va_end(args);
	return text;
}

void say_on_stderr(const char *prefix, const char *format, va_list args)
{
	char *raw = format_list(format, args), *text = printable(raw);

	progress_clear();
	fprintf(stderr, "%s%s\n", prefix, text);
	free(text);
	free(raw);
}

void complain(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	say_on_stderr("shmbuf: ", format, args);
	va_end(args);
}

bool parse_number(const char *text, uint64_t *out)
{
	char *end;

	errno = 0;
	*out = strtoull(text, &end, 10);
	return *text >= '0' && *text <= '9' && !*end && !errno;
}

/* The capacity is the next power of two, so it need not be stored. */
void *make_room(void *items, size_t count, size_t item_size)
{
	if (count & (count - 1))
		return items;
	return allocated(reallocarray(items, MAX(2 * count, 1), item_size));
}

double seconds_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

bool read_text(char *text, size_t size, const char *path_format, ...)
{
	char path[PATH_MAX];
	va_list args;

	va_start(args, path_format);
	vsnprintf(path, sizeof(path), path_format, args);
	va_end(args);

	int fd = open(path, O_RDONLY | O_CLOEXEC);
	ssize_t length = fd < 0 ? -1 : read(fd, text, size - 1);

	if (fd >= 0)
		close(fd);
	text[MAX(length, 0)] = '\0';
	return length >= 0;
}

static void note_stop(int number)
{
	stop_signal = number;
}

bool stop_was_requested(void)
{
	return stop_signal != 0;
}

/* A second signal kills at once. One that the caller ignores, as nohup does, stays ignored. */
void catch_stop_signals(void)
{
	static const int numbers[] = { SIGINT, SIGTERM, SIGHUP };
	const struct sigaction action = { .sa_handler = note_stop, .sa_flags = SA_RESETHAND };
	struct sigaction before;

	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
		if (!sigaction(numbers[i], NULL, &before) && before.sa_handler != SIG_IGN)
			sigaction(numbers[i], &action, NULL);
	shmbuf_set_interrupt_check(stop_was_requested);
}

void pass_on_stop_signal(void)
{
	if (stop_signal)
		raise(stop_signal);
}
