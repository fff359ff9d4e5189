/*
 * GPUs: devices, streams, pinning, mirrors and peer access. Every `device` is a SHMBUF_CUDA()
 * value.
 *
 * The driver is loaded by the first call that needs it, and a child forked after that cannot use a
 * GPU. Without a driver, a GPU or CUDA support in the build, calls give -ENODEV and say which it
 * is. -EIO is an error of the driver's; after one that ends the GPU's context, every call repeats
 * it.
 *
 * Work is queued on the stream that a call is given. Operands on another GPU than that stream's are
 * ordered with their own GPU's default stream, before and after. A call that writes host memory, or
 * reads host memory that is not SHMBUF_READ_ONLY, has finished with it on return.
 *
 * Released memory is reused only after a release fence: an event behind all the work that is queued
 * on the GPU. Recording it invalidates any thread's graph capture, so only these calls do: a
 * receive, poll, collective, close or trim, and an allocation that finds its pool full. The next
 * such call returns the blocks to their pool or sender, or else a cleanup thread does, at most 0.2
 * s after the fence has passed. That thread also unmaps a GPU segment, or unregisters a pinned one,
 * once its owner has dropped it. It runs only while it has work, in CUDA's relaxed capture mode,
 * which leaves other threads' captures alone.
 *
 * A segment that CUDA knows goes back only whole. A dropped GPU segment counts in its pool's budget
 * until every process has unmapped it, a stopped one too. A peer that is short of descriptors
 * closes the segment's early, and then goes uncounted.
 *
 * Host memory from outside a pool is copied through pinned slots, unless another library has pinned
 * it.
 */
#ifndef SHMBUF_CUDA_H
#define SHMBUF_CUDA_H

#include <shmbuf/message.h>

#define SHMBUF_CUDA_MAX_DEVICES 64

/** The streams that DLPack numbers 1 and 2. NULL is the same as the first. */
#define SHMBUF_STREAM_LEGACY ((shmbuf_stream)1)
#define SHMBUF_STREAM_PER_THREAD ((shmbuf_stream)2)

struct shmbuf_cuda_driver_info {
	int version;	/* 12040 is CUDA 12.4 */
	int devices;	/* visible to this process */
	bool simulated; /* the test suite's driver */
	uint64_t reserved[4];
};

struct shmbuf_cuda_device_info {
	char name[128];
	char uuid[48]; /* "GPU-...", as nvidia-smi prints it */
	char pci_address[16];
	uint64_t memory;
	int numa_node; /* -1 if unknown */
	int major, minor;
	int multiprocessors;
	bool shareable; /* its memory can be pooled, and sent to other processes */
	uint64_t reserved[4];
};

/** Whether this build has CUDA support. Loads nothing. */
SHMBUF_API bool shmbuf_cuda_is_built(void);

/** Whether the library has started CUDA in this process. Loads nothing. */
SHMBUF_API bool shmbuf_cuda_is_started(void);

/** @return how many GPUs this process sees, at least 1; or -ENODEV. */
SHMBUF_API int shmbuf_cuda_device_count(void);

SHMBUF_API int shmbuf_cuda_describe_driver(struct shmbuf_cuda_driver_info *out);
SHMBUF_API int shmbuf_cuda_describe_device(int device, struct shmbuf_cuda_device_info *out);

/**
 * A stream that does not wait for the default one. Only shmbuf_cuda_stream_destroy() may end it,
 * and its queued work outlives that.
 */
SHMBUF_API int shmbuf_cuda_stream_create(int device, shmbuf_stream *out);
SHMBUF_API void shmbuf_cuda_stream_destroy(int device, shmbuf_stream stream);
SHMBUF_API int shmbuf_cuda_stream_synchronize(int device, shmbuf_stream stream);

/**
 * Make later work on `stream` wait for what is queued on `other` now, without blocking the caller.
 * This is what DLPack asks of a producer, with the consumer's stream as `stream`.
 */
SHMBUF_API int shmbuf_cuda_stream_wait(int device, shmbuf_stream stream, int other_device,
				       shmbuf_stream other);

/** An event marks the work that was queued on a stream when it was made. */
struct shmbuf_cuda_event;

SHMBUF_API int shmbuf_cuda_event_record(int device, shmbuf_stream stream,
					struct shmbuf_cuda_event **out);

/** @return 0 once that work is done, -ETIMEDOUT, -EINTR, or -EIO. */
SHMBUF_API int shmbuf_cuda_event_wait(struct shmbuf_cuda_event *event, double timeout);
SHMBUF_API int shmbuf_cuda_stream_wait_event(int device, shmbuf_stream stream,
					     struct shmbuf_cuda_event *event);

/** Calls no CUDA: safe in any deleter. */
SHMBUF_API void shmbuf_cuda_event_release(struct shmbuf_cuda_event *event);

/**
 * Register the segment of a pool's or a peer's host tensor with CUDA, once, for every GPU. `device`
 * lends its context; SHMBUF_CPU takes one that the process uses already, else the first GPU's.
 * @return 0, -EINVAL for memory from elsewhere, or -ENOMEM.
 */
SHMBUF_API int shmbuf_tensor_pin(const struct shmbuf_tensor *tensor, int device);

/** Loads nothing. */
SHMBUF_API bool shmbuf_tensor_is_pinned(const struct shmbuf_tensor *tensor);

enum shmbuf_access {
	SHMBUF_ACCESS_READ = 1,
	SHMBUF_ACCESS_WRITE = 2, /* every element is overwritten, so none need be brought over */
	SHMBUF_ACCESS_READ_WRITE = 3,
};

/**
 * Get a handle to `tensor` on one side: SHMBUF_CPU, or a GPU, where a host buffer gets a mirror.
 * The buffer is copied only if that side is stale, and `stream`, or for the host the caller, waits
 * for the earlier uses that conflict. Acquire again whenever you change side, stream or access.
 * A library call that reads or writes a handle's elements acquires its side by itself.
 *
 * `tensor` needs a buffer, and may itself be an acquired handle. One in GPU memory can be acquired
 * for its own GPU, which only orders the streams.
 *
 * `stream` may be destroyed at any time. So after a use on a stream that another library made, the
 * next use waits for all the work on that GPU, unless it is given the same stream, as an acquire
 * for the host may be. That wait invalidates a graph capture, and a caller that has to wait so gets
 * -ETIMEDOUT after a minute.
 *
 * While another handle to the buffer exists, your kernels may still be writing through it, so each
 * call that reads the host tensor downloads it again. Acquire the host side to download only once.
 * In a forked child whose parent left newer values on a GPU, such a call gives -EBADF.
 * @param out  Read-only unless `access` writes. Release with shmbuf_tensor_release().
 */
SHMBUF_API int shmbuf_tensor_acquire(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
				     int device, enum shmbuf_access access, shmbuf_stream stream);

/** Bytes that the library has copied in this process. */
struct shmbuf_copy_counters {
	uint64_t host_to_host;
	uint64_t host_to_device;
	uint64_t device_to_host;
	uint64_t device_to_device;
	uint64_t reserved[4];
};

SHMBUF_API struct shmbuf_copy_counters shmbuf_get_copy_counters(void);

/** How one GPU reaches another's memory. All but the first two go through pinned host memory. */
enum shmbuf_peer_access {
	SHMBUF_PEER_SELF = 0,
	SHMBUF_PEER_DIRECT = 1,	     /* enabled, and verified with real data */
	SHMBUF_PEER_UNSUPPORTED = 2, /* the driver says no */
	SHMBUF_PEER_BROKEN = 3,	     /* the driver says yes, but the data did not arrive */
	SHMBUF_PEER_OFF = 4,	     /* turned off by the user */
};

/**
 * Enables and verifies the pair on first use. @return a shmbuf_peer_access, or a negative errno.
 */
SHMBUF_API int shmbuf_cuda_peer_access(int device, int peer);

/** "self", "direct", "unsupported", "broken" or "off". */
SHMBUF_API const char *shmbuf_peer_access_name(enum shmbuf_peer_access access);

/** Allow or forbid direct access from now on. It starts allowed, unless SHMBUF_PEER_ACCESS=0. */
SHMBUF_API void shmbuf_cuda_allow_peer_access(bool allow);

#endif
