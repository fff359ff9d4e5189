#ifndef SHMBUF_BASE_UTIL_H
#define SHMBUF_BASE_UTIL_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <sys/param.h> /* MIN, MAX */

#define KIB ((uint64_t)1 << 10)
#define MIB ((uint64_t)1 << 20)
#define GIB ((uint64_t)1 << 30)
#define CACHE_LINE 64

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define container_of(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))
#define likely(condition) __builtin_expect(!!(condition), 1)
#define unlikely(condition) __builtin_expect(!!(condition), 0)

/* The message path is compiled as one unit. Its entry points take in all but the slow parts. */
#ifdef __SANITIZE_ADDRESS__
#define MESSAGE_PATH /* instrumented, they would take minutes to compile */
#else
#define MESSAGE_PATH __attribute__((flatten))
#endif
#define SLOW_PATH __attribute__((noinline))

static inline uint64_t div_round_up(uint64_t value, uint64_t unit)
{
	return (value + unit - 1) / unit;
}

static inline uint64_t round_up(uint64_t value, uint64_t unit)
{
	return div_round_up(value, unit) * unit;
}

/* For qsort() and the like, of string pointers or of structs that start with one. */
static inline int compare_strings(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* Compilers make a plain prefetch of __builtin_prefetch(address, 1) for baseline x86-64. */
static inline void prefetch_to_write(const void *address)
{
#if defined(__x86_64__)
	__asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
	__builtin_prefetch(address, 1);
#endif
}

static inline void cpu_relax(void)
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}

#endif
