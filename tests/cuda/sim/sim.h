/* What the simulator's files share. One lock guards all of it. */
#ifndef TESTS_CUDA_SIM_H
#define TESTS_CUDA_SIM_H

#pragma GCC visibility push(default)
#include "tests/cuda/sim/cusim.h"

#include <cuda.h>
#pragma GCC visibility pop

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

#define MAX_DEVICES 8
#define JUNK 0xcb

/* A device and its primary context. */
struct CUctx_st {
	int ordinal;
	int physical;
	bool active;
	unsigned peers_enabled; /* a bit for each ordinal */
	size_t allocated;
	CUstream legacy;
	CUstream capturing; /* one at a time, in the global mode */
	bool capture_invalidated;
};

enum peer_mode {
	PEERS_FULL,
	PEERS_PARTIAL,
	PEERS_ABSENT,
	PEERS_LYING
};

extern struct sim {
	pthread_mutex_t lock;
	int device_count;
	struct CUctx_st devices[MAX_DEVICES];
	enum peer_mode peers;
	size_t memory;
	bool mapping_waits;
	CUresult sticky;
	long live_objects, pageable_bytes;
} sim;

enum needs {
	NEEDS_NOTHING,
	NEEDS_INIT,
	NEEDS_HEALTH,  /* and no sticky error */
	NEEDS_CONTEXT, /* and a current context */
};

CUresult api_enter(const char *name, enum needs needs);
void api_leave(const CUresult *status);

/* Holds the lock to the end of the function, counts the call, and sets `status`. */
#define API_FREEING(needs)                                                                         \
	__attribute__((cleanup(api_leave))) const CUresult status = api_enter(__func__, needs)

/* The same, but returns at once if `status` is an error. */
#define API(needs)                                                                                 \
	API_FREEING(needs);                                                                        \
	if (status)                                                                                \
	return status

int driver_version(void);
CUcontext current_context(void);
CUcontext device_context(int ordinal); /* NULL if there is none */
bool peers_are_offered(CUcontext reader, CUcontext owner);

/* Say what went wrong on stderr, and end every context. */
__attribute__((format(printf, 2, 3))) void sim_fault(CUresult error, const char *format, ...);

/* The simulator has no use for a failed allocation of its own. */
void *sim_calloc(size_t size);

/* streams.c. Queue `run` with a copy of `payload`; it is skipped after a fault unless `always`. */
struct work {
	void (*run)(CUcontext context, void *payload);
	const void *payload;
	size_t size;
	bool always;
};
CUresult stream_queue(CUstream stream, struct work work);
CUresult stream_finish(CUstream stream);
void context_finish(CUcontext context);
void legacy_finish(CUcontext context);
bool stream_exists(CUstream stream);

/* capture.c. Whether this call conflicts with a capture, which it then invalidates. */
bool capture_forbids(const char *call);

/* regions.c: the address ranges that the driver knows. */
enum region_kind {
	REGION_ALLOCATED, /* cuMemAlloc: open to the peers that are enabled */
	REGION_POOLED,	  /* stream-ordered: open to its own device */
	REGION_MAPPED,	  /* cuMemMap: open to those that cuMemSetAccess named */
	REGION_HOST,
};

struct region {
	char *start; /* as kernels address it */
	char *host;  /* as the host does; NULL for device memory */
	size_t size;
	enum region_kind kind;
	CUcontext owner;
	unsigned granted;
	char *true_bytes; /* while a lying peer has it open */
	LIST_ENTRY(region) all;
	struct region *next_open;
};

struct region *region_add(struct region region);
void region_remove(struct region *region);
struct region *region_at(const void *address);
struct region *region_overlapping_host(const char *start, size_t size);
bool region_holds(const struct region *region, const void *address, size_t size);
bool region_is_reachable(const struct region *region, CUcontext context);

/*
 * Let queued work touch the range, until regions_close(). Faults and returns false if it may not.
 */
bool region_open(CUcontext context, const void *address, size_t size, const char *user);
void regions_close(void);

static inline char *as_pointer(CUdeviceptr address)
{
	return (char *)(uintptr_t)address;
}

#endif
