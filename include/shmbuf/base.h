/*
 * Conventions of the whole library.
 *
 * A call that can fail returns 0 or a negative errno, and leaves a sentence for
 * shmbuf_last_error(). The codes worth branching on:
 *
 *   -EINVAL      a bad argument                    -ETIMEDOUT   the timeout ran out
 *   -E2BIG       past a stated limit               -EINTR       the interrupt check said to stop
 *   -ENOMEM      over budget, or no headroom       -EPIPE       every peer has closed
 *   -EBADMSG     a malformed file or message       -EOWNERDEAD  a peer died
 *   -ENODEV      no such GPU                       -EBADF       a spent or inherited handle
 *
 * An options struct is zeroed for the defaults, and NULL stands for a zeroed one. Releasing NULL
 * does nothing. Any thread may make any call, unless its comment says otherwise.
 *
 * Structs keep their size, and grow into their `reserved` words. In a struct that the caller fills,
 * a reserved word that is not zero is an option of a later release, and is refused with -ENOTSUP.
 * In one that the library fills, they are zero.
 */
#ifndef SHMBUF_BASE_H
#define SHMBUF_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/** Of these headers. shmbuf_version_number() gives that of the library which is running. */
#define SHMBUF_VERSION_MAJOR 0
#define SHMBUF_VERSION_MINOR 2
#define SHMBUF_VERSION_PATCH 0
#define SHMBUF_MAKE_VERSION(major, minor, patch) ((major) * 1000000 + (minor) * 1000 + (patch))
#define SHMBUF_VERSION_NUMBER                                                                      \
	SHMBUF_MAKE_VERSION(SHMBUF_VERSION_MAJOR, SHMBUF_VERSION_MINOR, SHMBUF_VERSION_PATCH)

#ifdef __cplusplus
#define SHMBUF_API extern "C" __attribute__((visibility("default")))
#else
#define SHMBUF_API __attribute__((visibility("default")))
#endif

/** Timeouts are in seconds. 0 never waits, and a negative one has no end. */
#define SHMBUF_FOREVER (-1.0)

/** Where memory lies: SHMBUF_CPU, or SHMBUF_CUDA(ordinal). */
#define SHMBUF_CPU 0
#define SHMBUF_CUDA(ordinal) ((ordinal) + 1)
#define SHMBUF_CUDA_ORDINAL(device) ((device) - 1)

/** A CUstream or cudaStream_t. NULL is the legacy default stream. */
typedef void *shmbuf_stream;

/** The running library's version, as "MAJOR.MINOR.PATCH" and as SHMBUF_MAKE_VERSION() of it. */
SHMBUF_API const char *shmbuf_version(void);
SHMBUF_API int shmbuf_version_number(void);

/** Why this thread's last failed call failed. Valid until its next failure. */
SHMBUF_API const char *shmbuf_last_error(void);

/**
 * Threads that large copies, codecs and operations use, the caller included. 0 restores the
 * default: SHMBUF_NUM_THREADS, else the CPUs that this process may use. Results never depend on it.
 */
SHMBUF_API void shmbuf_set_num_threads(unsigned count);
SHMBUF_API unsigned shmbuf_get_num_threads(void);

/**
 * Choose the kernels: "avx512", "avx2" or "portable". NULL restores the default: SHMBUF_ISA, else
 * the best that this CPU has. Casts, codecs and accumulate give the same bits with each.
 * @return 0, -EINVAL for an unknown name, or -ENOTSUP if this CPU lacks it.
 */
SHMBUF_API int shmbuf_set_isa(const char *name);
SHMBUF_API const char *shmbuf_get_isa(void);

/**
 * Let waits be cut short. A waiting thread calls `check` after a signal and ten times a second,
 * with no lock held; when it returns true, the wait fails with -EINTR. With none set, waits go on.
 */
SHMBUF_API void shmbuf_set_interrupt_check(bool (*check)(void));

#endif
