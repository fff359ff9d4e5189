/* The CUDA driver, opened at run time, and its devices and events. Private to this folder. */
#ifndef CUDADRV_DRIVER_H
#define CUDADRV_DRIVER_H

#include "cudadrv/gpu.h"
#include "shmbuf/base/error.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <pthread.h>
#include <stdatomic.h>

#if CUDA_VERSION < 12050
typedef CUresult (*PFN_cuCtxRecordEvent_v12050)(CUcontext context, CUevent event);
#endif

#define OLDEST_DRIVER 12000

/*
 * The version picks a call's ABI, so it is fixed here, and the pointer has that version's type.
 * A call that is newer than OLDEST_DRIVER may be NULL.
 */
#define DRIVER_CALLS(X)                                                                            \
	X(CtxEnablePeerAccess, 4000)                                                               \
	X(CtxGetDevice, 2000)                                                                      \
	X(CtxPopCurrent, 4000)                                                                     \
	X(CtxPushCurrent, 4000)                                                                    \
	X(CtxRecordEvent, 12050)                                                                   \
	X(CtxSynchronize, 2000)                                                                    \
	X(DeviceCanAccessPeer, 4000)                                                               \
	X(DeviceGet, 2000)                                                                         \
	X(DeviceGetAttribute, 2000)                                                                \
	X(DeviceGetCount, 2000)                                                                    \
	X(DeviceGetName, 2000)                                                                     \
	X(DeviceGetPCIBusId, 4010)                                                                 \
	X(DeviceGetUuid, 11040)                                                                    \
	X(DevicePrimaryCtxGetState, 7000)                                                          \
	X(DevicePrimaryCtxRetain, 7000)                                                            \
	X(DeviceTotalMem, 3020)                                                                    \
	X(EventCreate, 2000)                                                                       \
	X(EventQuery, 2000)                                                                        \
	X(EventRecord, 2000)                                                                       \
	X(EventSynchronize, 2000)                                                                  \
	X(GetErrorName, 6000)                                                                      \
	X(GetErrorString, 6000)                                                                    \
	X(Init, 2000)                                                                              \
	X(LaunchKernel, 4000)                                                                      \
	X(MemAddressFree, 10020)                                                                   \
	X(MemAddressReserve, 10020)                                                                \
	X(MemAlloc, 3020)                                                                          \
	X(MemAllocFromPoolAsync, 11020)                                                            \
	X(MemCreate, 10020)                                                                        \
	X(MemExportToShareableHandle, 10020)                                                       \
	X(MemFree, 3020)                                                                           \
	X(MemFreeAsync, 11020)                                                                     \
	X(MemGetAllocationGranularity, 10020)                                                      \
	X(MemGetInfo, 3020)                                                                        \
	X(MemHostAlloc, 2020)                                                                      \
	X(MemHostGetDevicePointer, 3020)                                                           \
	X(MemHostRegister, 6050)                                                                   \
	X(MemHostUnregister, 4000)                                                                 \
	X(MemImportFromShareableHandle, 10020)                                                     \
	X(MemMap, 10020)                                                                           \
	X(MemPoolCreate, 11020)                                                                    \
	X(MemPoolSetAttribute, 11020)                                                              \
	X(MemRelease, 10020)                                                                       \
	X(MemSetAccess, 10020)                                                                     \
	X(MemUnmap, 10020)                                                                         \
	X(MemcpyAsync, 4000)                                                                       \
	X(MemcpyDtoHAsync, 3020)                                                                   \
	X(MemcpyHtoDAsync, 3020)                                                                   \
	X(MemsetD8Async, 3020)                                                                     \
	X(ModuleGetFunction, 2000)                                                                 \
	X(ModuleLoadData, 2000)                                                                    \
	X(PointerGetAttribute, 4000)                                                               \
	X(StreamCreate, 2000)                                                                      \
	X(StreamDestroy, 4000)                                                                     \
	X(StreamGetCtx, 9020)                                                                      \
	X(StreamGetId, 12000)                                                                      \
	X(StreamSynchronize, 2000)                                                                 \
	X(StreamWaitEvent, 3020)                                                                   \
	X(StreamWriteValue32, 11070)                                                               \
	X(ThreadExchangeStreamCaptureMode, 10010)

struct driver {
	int version;
	int device_count;
#define DECLARE_CALL(name, version) PFN_cu##name##_v##version name;
	DRIVER_CALLS(DECLARE_CALL)
#undef DECLARE_CALL
};

/* Filled in once driver_start() has returned 0. Calls that only clean up use it directly. */
extern struct driver cu;

int driver_start(void);

/* Record why `call` failed, and remember an error that outlasts it. Returns the negative errno. */
int driver_fail(CUresult result, const char *call);

static inline int driver_check(CUresult result, const char *call)
{
	return result == CUDA_SUCCESS ? 0 : error_negative(-driver_fail(result, call));
}

/* `err = CU(MemGetInfo, &free, &total);` */
#define CU(name, ...) driver_check(cu.name(__VA_ARGS__), "cu" #name)

/* Whether the context is lost, so that no queued work will run. */
bool result_is_sticky(CUresult result);

/* 0, or the first sticky error again. */
int driver_health(void);

static inline CUdeviceptr device_address(const void *pointer)
{
	return (CUdeviceptr)(uintptr_t)pointer;
}

static inline void *device_pointer(CUdeviceptr address)
{
	return (void *)(uintptr_t)address;
}

/* A GPU whose primary context this process has retained, for good. */
struct gpu {
	int device;
	CUdevice handle;
	CUcontext context;
	unsigned multiprocessors;
	size_t memory;
	CUstream own_stream; /* for work that must not queue behind the program's */
	_Atomic bool is_open;
	_Atomic bool kernels_tried;
	pthread_mutex_t lock; /* for making what is made on first use */
	_Atomic(CUmemoryPool) scratch_pool;
	CUmodule *modules;
	CUfunction *functions;
};

static inline uint64_t device_bit(int device)
{
	return (uint64_t)1 << SHMBUF_CUDA_ORDINAL(device);
}

/* Start the driver, and check that there is such a GPU. Makes no context. */
int device_handle(int device, CUdevice *out);
int device_uuid(int device, uint8_t uuid[16]);
int device_by_uuid(const uint8_t uuid[16], int *device);
int device_numa_node(int device, int *node);

/* Whether anything in this process, PyTorch for one, has made the device's primary context. */
int device_in_use(int device, bool *in_use);

/* Open the GPU and load the kernels if need be, and push its context. `out` may be NULL. */
int device_enter(int device, struct gpu **out);
void device_leave(void);

/* The same without the kernels, for a GPU that the program may never give shmbuf any work on. */
int device_enter_context(int device, struct gpu **out);

/* With its context current. A kernel that fails to load says so when it is launched. */
void kernels_load(struct gpu *gpu);

/* One that has been entered before. */
struct gpu *device_gpu(int device);

/* Events are recycled, and never destroyed. */
struct shmbuf_cuda_event {
	CUevent handle;
	int device;
	struct shmbuf_cuda_event *next; /* among the spare ones, or in a fence */
};

/* An event of `device`, whose context is current. */
int event_take(int device, struct shmbuf_cuda_event **out);

/* Block until the event has passed, or only ask. Returns the driver's answer. */
CUresult event_status(const struct shmbuf_cuda_event *event, bool wait);

/* Whether its work is over, by success or failure. */
bool event_has_passed(const struct shmbuf_cuda_event *event);

/* Wait for the event on the host. A failed wait is tried once more. */
int event_wait(const struct shmbuf_cuda_event *event);

/* Whether another library made the stream, and so may destroy it without notice. */
bool stream_is_foreign(shmbuf_stream stream);

/* The GPU that it belongs to, and a number that no other stream ever has, unlike its handle. */
int stream_identify(int *device, shmbuf_stream stream, unsigned long long *id);

/* The GPU that a stream belongs to; `device`, whose context is current, for a default stream. */
int stream_device(int device, shmbuf_stream stream, int *out);

/* See gpu_hooks.h. */
int gpu_fence_record(void **fence);
bool gpu_fence_passed(void *fence);

/*
 * Have a stream of `device`, or for SHMBUF_CPU the caller, wait for all the work that is now queued
 * on `other`. That spoils a graph capture there. The caller gives up after a minute.
 */
int context_wait(int device, shmbuf_stream stream, int other);

#endif
