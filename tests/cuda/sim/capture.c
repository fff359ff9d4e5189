/* Graph capture, as far as other calls can spoil one. No graph is made. */
#include "tests/cuda/sim/sim.h"

#include "shmbuf/base/util.h"

#include <string.h>

static __thread CUstreamCaptureMode thread_mode;

static bool begins_with_any(const char *call, const char *const *prefixes, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (!strncmp(call, prefixes[i], strlen(prefixes[i])))
			return true;
	return false;
}

bool capture_forbids(const char *call)
{
	/* These cover the capturing stream, so no mode allows them. */
	static const char *const conflicting[] = { "cuCtxRecordEvent", "cuCtxSynchronize" };
	static const char *const unsafe[] = {
		"cuEventQuery",	  "cuEventSynchronize", "cuStreamSynchronize", "cuMemAddress",
		"cuMemAlloc_v2",  "cuMemFree_v2",	"cuMemCreate",	       "cuMemMap",
		"cuMemUnmap",	  "cuMemSetAccess",	"cuMemHostAlloc",      "cuMemHostRegister",
		"cuMemHostUnreg", "cuModule",
	};
	bool forbidden = false;

	for (CUcontext context = sim.devices; context < sim.devices + sim.device_count; context++) {
		if (!context->capturing)
			continue;
		if ((context == current_context() &&
		     begins_with_any(call, conflicting, ARRAY_SIZE(conflicting))) ||
		    (thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
		     begins_with_any(call, unsafe, ARRAY_SIZE(unsafe))))
			forbidden = context->capture_invalidated = true;
	}
	return forbidden;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	CUstreamCaptureMode before = thread_mode;

	API(NEEDS_INIT);
	thread_mode = *mode;
	*mode = before;
	return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
	CUcontext context = current_context();

	API(NEEDS_CONTEXT);
	if (!hStream || !stream_exists(hStream))
		return CUDA_ERROR_INVALID_HANDLE;
	if (mode != CU_STREAM_CAPTURE_MODE_GLOBAL || context->capturing)
		return CUDA_ERROR_NOT_SUPPORTED;
	context->capturing = hStream;
	context->capture_invalidated = false;
	return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
	CUcontext context = current_context();

	API(NEEDS_CONTEXT);
	if (!hStream || hStream != context->capturing)
		return CUDA_ERROR_ILLEGAL_STATE;
	context->capturing = NULL;
	*phGraph = NULL;
	return context->capture_invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}
