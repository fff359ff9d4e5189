/* Copies, fills and single writes. Each is checked when it is queued, and again when it runs. */
#include "tests/cuda/sim/sim.h"

#include <string.h>

struct end {
	char *address; /* as kernels would address it */
	bool pageable;
};

/* A fill has no source. */
struct copy {
	struct end to, from;
	size_t size;
	uint32_t value;
};

static bool open_end(CUcontext context, struct end end, size_t size)
{
	return end.pageable || region_open(context, end.address, size, "a copy");
}

static void run_copy(CUcontext context, void *payload)
{
	const struct copy *copy = payload;

	if (open_end(context, copy->to, copy->size) && open_end(context, copy->from, copy->size))
		memcpy(copy->to.address, copy->from.address, copy->size);
}

static void run_fill(CUcontext context, void *payload)
{
	const struct copy *fill = payload;

	if (open_end(context, fill->to, fill->size))
		memset(fill->to.address, (int)fill->value, fill->size);
}

static void run_write(CUcontext context, void *payload)
{
	const struct copy *write = payload;

	if (open_end(context, write->to, write->size))
		__atomic_store_n((uint32_t *)write->to.address, write->value, __ATOMIC_RELEASE);
}

enum side {
	EITHER,
	HOST,
	DEVICE
};

static bool resolve(const void *address, size_t size, enum side side, struct end *out)
{
	struct region *region = region_at(address);

	*out = (struct end){ (char *)address, !region };
	if (!region)
		return side != DEVICE && !region_overlapping_host(address, size);
	if (region_overlapping_host(address, 1)) {
		out->address = region->start + (out->address - region->host);
		if (side == DEVICE && out->address != address)
			return false;
	}
	return (side != HOST || region->host) && region_holds(region, address, size) &&
	       region_is_reachable(region, current_context());
}

/* The driver may finish with pageable memory at any time, so this one finishes with it late. */
static CUresult queue_copy(const void *to, enum side to_side, const void *from, enum side from_side,
			   size_t size, CUstream stream)
{
	struct copy copy = { .size = size };

	if (!resolve(to, size, to_side, &copy.to) || !resolve(from, size, from_side, &copy.from) ||
	    (copy.to.address < copy.from.address + size &&
	     copy.from.address < copy.to.address + size))
		return CUDA_ERROR_INVALID_VALUE;
	if (copy.to.pageable || copy.from.pageable)
		sim.pageable_bytes += (long)size;
	return stream_queue(stream, (struct work){ run_copy, &copy, sizeof(copy) });
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream)
{
	API(NEEDS_CONTEXT);
	return queue_copy(as_pointer(dst), EITHER, as_pointer(src), EITHER, ByteCount, hStream);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount,
			   CUstream hStream)
{
	API(NEEDS_CONTEXT);
	return queue_copy(as_pointer(dstDevice), DEVICE, srcHost, HOST, ByteCount, hStream);
}

CUresult cuMemcpyDtoHAsync(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount, CUstream hStream)
{
	API(NEEDS_CONTEXT);
	return queue_copy(dstHost, HOST, as_pointer(srcDevice), DEVICE, ByteCount, hStream);
}

CUresult cuMemsetD8Async(CUdeviceptr dstDevice, unsigned char uc, size_t N, CUstream hStream)
{
	struct copy fill = { .size = N, .value = uc };

	API(NEEDS_CONTEXT);
	if (!resolve(as_pointer(dstDevice), N, DEVICE, &fill.to))
		return CUDA_ERROR_INVALID_VALUE;
	return stream_queue(hStream, (struct work){ run_fill, &fill, sizeof(fill) });
}

CUresult cuStreamWriteValue32(CUstream stream, CUdeviceptr addr, cuuint32_t value, unsigned flags)
{
	struct copy write = { .size = sizeof(value), .value = value };

	API(NEEDS_CONTEXT);
	if (flags || addr % sizeof(value) ||
	    !resolve(as_pointer(addr), write.size, DEVICE, &write.to))
		return CUDA_ERROR_INVALID_VALUE;
	return stream_queue(stream, (struct work){ run_write, &write, sizeof(write) });
}
