/* What every command needs: error messages, allocation, lists, the clock, and signals. */
#ifndef CLI_COMMON_H
#define CLI_COMMON_H

#include <shmbuf/shmbuf.h>

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h> /* MIN, MAX */
#include <unistd.h>

#define EXIT_USAGE 2

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define FORMATS(index) __attribute__((format(printf, (index), (index) + 1)))

/* A line on standard error, behind the program's name. */
FORMATS(1) void complain(const char *format, ...);
void say_on_stderr(const char *prefix, const char *format, va_list args);

/* Commands return 0, or -1 once they have said why. */
#define refuse(...) (complain(__VA_ARGS__), -1)

/* Turns the result of a library call into 0 or -1 in that way. */
static inline int check(int err)
{
	if (err < 0 && err != -EINTR)
		complain("%s", shmbuf_last_error());
	return err < 0 ? -1 : 0;
}

static inline int device_pool(int device, struct shmbuf_pool **out)
{
	return shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, out);
}

/* Exits if an allocation gave NULL. */
__attribute__((returns_nonnull)) void *allocated(void *memory);

#define NEW_ARRAY(type, count) ((type *)allocated(calloc((count) + 1, sizeof(type))))

/* A new string, for free(). */
FORMATS(1) char *format_text(const char *format, ...);
char *format_list(const char *format, va_list args);

#define LIST(type) SHMBUF_STATUS_LIST(type)

/* Appending may move the items. */
#define APPEND(list, ...)                                                                          \
	do {                                                                                       \
		(list).items = make_room((list).items, (list).count, sizeof(*(list).items));       \
		(list).items[(list).count++] = (__VA_ARGS__);                                      \
	} while (0)
void *make_room(void *items, size_t count, size_t item_size);

#define FOR_EACH(item, list)                                                                       \
	for (__typeof__ (&*(list).items)(item) = (list).items;                                     \
	     (item) && (item) < (list).items + (list).count; (item)++)

#define SORT(list, compare)                                                                        \
	((list).count ? qsort((list).items, (list).count, sizeof(*(list).items), compare) : (void)0)

/* In a sorted list. NULL if it is not there. */
#define FIND(list, key, compare)                                                                   \
	((list).count ? bsearch(key, (list).items, (list).count, sizeof(*(list).items), compare)   \
		      : NULL)

#define ORDER(left, right) (((left) > (right)) - ((left) < (right)))

static inline bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

/* Decimal digits and nothing else. */
bool parse_number(const char *text, uint64_t *out);

/* CLOCK_MONOTONIC. */
double seconds_now(void);

/* Reads the start of a small file as a string. False, with errno, if it cannot. */
FORMATS(3) bool read_text(char *text, size_t size, const char *path_format, ...);

/* From here on SIGINT, SIGTERM and SIGHUP end waits, so that the command can close in order. */
void catch_stop_signals(void);
bool stop_was_requested(void);

/* Die of the signal that was caught, if one was, so that the calling shell stops too. */
void pass_on_stop_signal(void);

#endif
