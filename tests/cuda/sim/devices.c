/* Entering the driver, its start, its devices and contexts, and the tests' controls. */
#include "tests/cuda/sim/sim.h"

#include "shmbuf/base/util.h"

#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct sim sim = { .lock = PTHREAD_MUTEX_INITIALIZER };

static bool initialised, forked;
static __thread CUcontext context_stack[32];
static __thread unsigned context_depth;

static struct {
	const char *name;
	long count;
} counters[128];
static long calls_until_failure;
static CUresult injected_error;

static void count_call(const char *name)
{
	size_t i = 0;

	while (counters[i].name && counters[i].name != name)
		i++;
	counters[i].name = name;
	counters[i].count++;
}

/* Any call may block, and every channel of the process would then stall. */
static void refuse_progress_thread(const char *call)
{
	static __thread bool checked;
	char thread[16];

	/* A thread that it starts has its name for a moment. */
	for (int tries = 0; !checked; tries++) {
		checked = pthread_getname_np(pthread_self(), thread, sizeof(thread)) ||
			  strcmp(thread, "shmbuf-progress") != 0;
		if (!checked && tries == 5000) {
			fprintf(stderr, "simulated GPU: the progress thread calls %s\n", call);
			abort();
		}
		if (!checked)
			usleep(1000);
	}
}

CUresult api_enter(const char *name, enum needs needs)
{
	refuse_progress_thread(name);
	pthread_mutex_lock(&sim.lock);
	count_call(name);

	bool fails = calls_until_failure == 1;

	calls_until_failure -= calls_until_failure > 0;
	if (fails)
		return injected_error;
	if (forked || (needs >= NEEDS_INIT && !initialised))
		return CUDA_ERROR_NOT_INITIALIZED;
	if (needs >= NEEDS_CONTEXT && !context_depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	if (capture_forbids(name))
		return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
	return needs >= NEEDS_HEALTH ? sim.sticky : CUDA_SUCCESS;
}

void api_leave(const CUresult *status)
{
	(void)status;
	pthread_mutex_unlock(&sim.lock);
}

void sim_fault(CUresult error, const char *format, ...)
{
	char text[512];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	fprintf(stderr, "simulated GPU: %s\n", text);
	if (!sim.sticky)
		sim.sticky = error;
}

void *sim_calloc(size_t size)
{
	void *memory = calloc(1, size);

	if (!memory)
		abort();
	return memory;
}

long cusim_calls(const char *prefix)
{
	long sum = 0;

	pthread_mutex_lock(&sim.lock);
	for (size_t i = 0; counters[i].name; i++)
		sum += strncmp(counters[i].name, prefix, strlen(prefix)) ? 0 : counters[i].count;
	pthread_mutex_unlock(&sim.lock);
	return sum;
}

int cusim_fail_call(long nth, int error)
{
	pthread_mutex_lock(&sim.lock);
	bool was_pending = calls_until_failure;

	calls_until_failure = nth;
	injected_error = error;
	pthread_mutex_unlock(&sim.lock);
	return was_pending;
}

void cusim_break(int error)
{
	pthread_mutex_lock(&sim.lock);
	sim.sticky = error;
	pthread_mutex_unlock(&sim.lock);
}

long cusim_live_objects(void)
{
	pthread_mutex_lock(&sim.lock);
	long count = sim.live_objects;

	pthread_mutex_unlock(&sim.lock);
	return count;
}

long cusim_pageable_bytes(void)
{
	pthread_mutex_lock(&sim.lock);
	long bytes = sim.pageable_bytes;

	pthread_mutex_unlock(&sim.lock);
	return bytes;
}

static long setting(const char *name, long otherwise)
{
	const char *text = getenv(name);

	return text && *text ? strtol(text, NULL, 10) : otherwise;
}

int driver_version(void)
{
	return (int)setting("CUSIM_DRIVER_VERSION", CUDA_VERSION);
}

static void add_device(long physical)
{
	sim.devices[sim.device_count] =
		(struct CUctx_st){ .ordinal = sim.device_count, .physical = (int)physical };
	sim.device_count++;
}

/* As in the real driver, the list ends at the first entry that names no device. */
static void find_devices(void)
{
	long count = MIN(setting("CUSIM_DEVICES", 2), MAX_DEVICES);
	char *list = getenv("CUDA_VISIBLE_DEVICES");

	for (long i = 0; !list && i < count; i++)
		add_device(i);
	while (list && *list >= '0' && *list < '0' + count && sim.device_count < MAX_DEVICES) {
		add_device(strtol(list, &list, 10));
		list += *list == ',';
	}
}

static void become_forked(void)
{
	sim.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	forked = true;
}

CUresult cuInit(unsigned Flags)
{
	static const char *const modes[] = { "full", "partial", "absent", "lying" };
	const char *mode = getenv("CUSIM_PEERS");

	API(NEEDS_NOTHING);
	if (Flags || initialised)
		return Flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
	for (sim.peers = 0; mode && strcmp(mode, modes[sim.peers]) != 0;)
		if (++sim.peers == ARRAY_SIZE(modes))
			return CUDA_ERROR_INVALID_VALUE;
	find_devices();
	if (!sim.device_count)
		return CUDA_ERROR_NO_DEVICE;
	sim.memory = setting("CUSIM_MEMORY_MIB", 4096) * MIB;
	sim.mapping_waits = setting("CUSIM_MAPPING_WAITS", 0);
	pthread_atfork(NULL, NULL, become_forked);
	initialised = true;
	return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *driverVersion)
{
	*driverVersion = driver_version();
	return CUDA_SUCCESS;
}

/* Each function here has one ABI: the one that cuda.h gives its plain name. */
CUresult cuGetProcAddress(const char *symbol, void **pfn, int cudaVersion, cuuint64_t flags,
			  CUdriverProcAddressQueryResult *symbolStatus)
{
	void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
	char renamed[128];

	if (cudaVersion > driver_version() ||
	    flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM)
		return CUDA_ERROR_INVALID_VALUE;
	snprintf(renamed, sizeof(renamed), "%s_v2", symbol);
	*pfn = dlsym(self, symbol);
	if (!*pfn)
		*pfn = dlsym(self, renamed);
	if (symbolStatus)
		*symbolStatus =
			*pfn ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
	return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **pStr)
{
#define NAMED(name) { CUDA_ERROR_##name, "CUDA_ERROR_" #name }
	static const struct {
		CUresult error;
		const char *name;
	} names[] = {
		NAMED(INVALID_VALUE),	    NAMED(OUT_OF_MEMORY),   NAMED(NOT_INITIALIZED),
		NAMED(NO_DEVICE),	    NAMED(INVALID_DEVICE),  NAMED(INVALID_IMAGE),
		NAMED(INVALID_CONTEXT),	    NAMED(INVALID_HANDLE),  NAMED(NOT_FOUND),
		NAMED(NOT_READY),	    NAMED(ILLEGAL_ADDRESS), NAMED(MISALIGNED_ADDRESS),
		NAMED(ILLEGAL_INSTRUCTION), NAMED(LAUNCH_FAILED),   NAMED(UNKNOWN),
	};

	*pStr = NULL;
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (names[i].error == error)
			*pStr = names[i].name;
	return *pStr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **pStr)
{
	*pStr = error == CUDA_ERROR_NO_DEVICE ? "no device is visible" : "simulated";
	return CUDA_SUCCESS;
}

CUcontext current_context(void)
{
	return context_depth ? context_stack[context_depth - 1] : NULL;
}

CUcontext device_context(int ordinal)
{
	return ordinal >= 0 && ordinal < sim.device_count ? &sim.devices[ordinal] : NULL;
}

#define API_ON_DEVICE(ordinal)                                                                     \
	API(NEEDS_INIT);                                                                           \
	if (!device_context(ordinal))                                                              \
	return CUDA_ERROR_INVALID_DEVICE

CUresult cuDeviceGetCount(int *count)
{
	API(NEEDS_INIT);
	*count = sim.device_count;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
	API_ON_DEVICE(ordinal);
	*device = ordinal;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
	API_ON_DEVICE(dev);
	snprintf(name, len, "Simulated GPU");
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice dev)
{
	API_ON_DEVICE(dev);
	memset(uuid->bytes, 0x5e, sizeof(uuid->bytes));
	uuid->bytes[15] = (char)sim.devices[dev].physical;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *pciBusId, int len, CUdevice dev)
{
	API_ON_DEVICE(dev);
	snprintf(pciBusId, len, "FFFF:%02X:00.0", sim.devices[dev].physical);
	return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice dev)
{
	API_ON_DEVICE(dev);
	*bytes = sim.memory;
	return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
	API_ON_DEVICE(dev);
	switch (attrib) {
	/* Few, so that small inputs already go round a grid-stride loop. */
	case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
	case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
	case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
		*pi = 1;
		return CUDA_SUCCESS;
	case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
		*pi = 7;
		return CUDA_SUCCESS;
	case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
		*pi = 5;
		return CUDA_SUCCESS;
	default:
		return CUDA_ERROR_INVALID_VALUE;
	}
}

bool peers_are_offered(CUcontext reader, CUcontext owner)
{
	return reader != owner && sim.peers != PEERS_ABSENT &&
	       (sim.peers != PEERS_PARTIAL || reader->physical / 2 == owner->physical / 2);
}

CUresult cuDeviceCanAccessPeer(int *canAccessPeer, CUdevice dev, CUdevice peerDev)
{
	API_ON_DEVICE(dev);
	if (!device_context(peerDev))
		return CUDA_ERROR_INVALID_DEVICE;
	*canAccessPeer = peers_are_offered(&sim.devices[dev], &sim.devices[peerDev]);
	return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned Flags)
{
	CUcontext context = current_context();

	API(NEEDS_CONTEXT);
	if (Flags || peerContext == context)
		return Flags ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_INVALID_CONTEXT;
	if (!peers_are_offered(context, peerContext))
		return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
	if (context->peers_enabled & 1U << peerContext->ordinal)
		return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
	context->peers_enabled |= 1U << peerContext->ordinal;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
	API_ON_DEVICE(dev);
	*pctx = &sim.devices[dev];
	sim.devices[dev].active = true;
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active)
{
	API_ON_DEVICE(dev);
	*flags = 0;
	*active = sim.devices[dev].active;
	return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext ctx)
{
	API(NEEDS_INIT);
	if (!ctx || context_depth == ARRAY_SIZE(context_stack))
		return CUDA_ERROR_INVALID_CONTEXT;
	context_stack[context_depth++] = ctx;
	sim.live_objects++;
	return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
	API_FREEING(NEEDS_INIT);
	if (!context_depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	*pctx = context_stack[--context_depth];
	sim.live_objects--;
	return status;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
	API(NEEDS_CONTEXT);
	*device = current_context()->ordinal;
	return CUDA_SUCCESS;
}
