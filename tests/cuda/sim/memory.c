/* Allocating, registering and sharing memory. A shareable allocation is a memfd. */
#include "tests/cuda/sim/sim.h"

#include "shmbuf/base/util.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define GRANULARITY (2 * MIB)
#define MEMFD_PREFIX "cusim-vram-"

/* Only so much of an allocation starts as junk, to keep large ones cheap. */
#define JUNK_LIMIT (4 * MIB)

struct handle {
	int fd;
	size_t size;
	CUcontext owner;
	bool exportable;
};

static char *map_anonymous(size_t size, int protection)
{
	char *start =
		mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	return start == MAP_FAILED ? NULL : start;
}

static CUresult allocate(CUdeviceptr *out, size_t size, enum region_kind kind, CUcontext owner)
{
	if (!size)
		return CUDA_ERROR_INVALID_VALUE;

	char *start = size > sim.memory - owner->allocated
			      ? NULL
			      : map_anonymous(size + 1, PROT_READ | PROT_WRITE);

	if (!start)
		return CUDA_ERROR_OUT_OF_MEMORY;
	memset(start, JUNK, MIN(size, JUNK_LIMIT));
	mprotect(start, size + 1, PROT_NONE);
	region_add((struct region){ .start = start, .size = size, .kind = kind, .owner = owner });
	owner->allocated += size;
	sim.live_objects++;
	*out = (uintptr_t)start;
	return CUDA_SUCCESS;
}

static struct region *region_starting_at(CUdeviceptr address, enum region_kind kind)
{
	struct region *region = region_at(as_pointer(address));

	return region && region->start == as_pointer(address) && region->kind == kind ? region
										      : NULL;
}

static void free_region(CUcontext context, void *payload)
{
	struct region *region = *(struct region **)payload;

	(void)context;
	munmap(region->start, region->size + 1);
	if (region->kind == REGION_ALLOCATED)
		region->owner->allocated -= region->size;
	region_remove(region);
}

CUresult cuMemGetInfo(size_t *free, size_t *total)
{
	API(NEEDS_CONTEXT);
	*total = sim.memory;
	*free = sim.memory - MIN(sim.memory, current_context()->allocated);
	return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
	API(NEEDS_CONTEXT);
	return allocate(dptr, bytesize, REGION_ALLOCATED, current_context());
}

CUresult cuMemFree(CUdeviceptr dptr)
{
	API_FREEING(NEEDS_CONTEXT);
	struct region *region = region_starting_at(dptr, REGION_ALLOCATED);

	if (!region)
		return CUDA_ERROR_INVALID_VALUE;
	free_region(NULL, &region);
	context_finish(current_context());
	sim.live_objects--;
	return status;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *poolProps)
{
	API(NEEDS_HEALTH);
	*pool = (CUmemoryPool)device_context(poolProps->location.id);
	return *pool && poolProps->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
			       poolProps->location.type == CU_MEM_LOCATION_TYPE_DEVICE
		       ? CUDA_SUCCESS
		       : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attr, void *value)
{
	API(NEEDS_HEALTH);
	return pool && value && attr == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
		       ? CUDA_SUCCESS
		       : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *dptr, size_t bytesize, CUmemoryPool pool,
				 CUstream hStream)
{
	API(NEEDS_CONTEXT);
	CUresult result = stream_queue(hStream, (struct work){ .payload = "" });

	return result ? result : allocate(dptr, bytesize, REGION_POOLED, (CUcontext)pool);
}

/* A real pool would hand the memory to the stream's next allocation, so it stops counting now. */
CUresult cuMemFreeAsync(CUdeviceptr dptr, CUstream hStream)
{
	API_FREEING(NEEDS_CONTEXT);
	struct region *region = region_starting_at(dptr, REGION_POOLED);

	if (!region || !current_context() ||
	    stream_queue(hStream, (struct work){ free_region, &region, sizeof(region), true }))
		return CUDA_ERROR_INVALID_VALUE;
	region->owner->allocated -= region->size;
	sim.live_objects--;
	return status;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags)
{
	API(NEEDS_CONTEXT);
	*pp = map_anonymous(bytesize, PROT_READ | PROT_WRITE);
	if (!*pp)
		return CUDA_ERROR_OUT_OF_MEMORY;
	region_add((struct region){ .start = *pp,
				    .host = *pp,
				    .size = bytesize,
				    .kind = REGION_HOST,
				    .granted = Flags & CU_MEMHOSTALLOC_PORTABLE
						       ? ~0U
						       : 1U << current_context()->ordinal });
	return CUDA_SUCCESS;
}

/* Shared pages get a second mapping, since their device address need not be their host address. */
CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags)
{
	API(NEEDS_CONTEXT);
	if (!bytesize || !(Flags & CU_MEMHOSTREGISTER_DEVICEMAP))
		return CUDA_ERROR_INVALID_VALUE;
	if (region_overlapping_host(p, bytesize))
		return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;

	/* Nothing promises a forked child the pages, by either address. */
	madvise(p, bytesize, MADV_DONTFORK);

	char *alias = mremap(p, 0, bytesize, MREMAP_MAYMOVE);

	region_add((struct region){ .start = alias == MAP_FAILED ? p : alias,
				    .host = p,
				    .size = bytesize,
				    .kind = REGION_HOST,
				    .granted = Flags & CU_MEMHOSTREGISTER_PORTABLE
						       ? ~0U
						       : 1U << current_context()->ordinal });
	sim.live_objects++;
	return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *p)
{
	API_FREEING(NEEDS_CONTEXT);
	struct region *region = region_at(p);

	if (!current_context())
		return CUDA_ERROR_INVALID_CONTEXT;
	if (!region || region->host != p)
		return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
	if (region->start != p)
		munmap(region->start, region->size);
	region_remove(region);
	for (int i = 0; i < sim.device_count; i++)
		context_finish(&sim.devices[i]);
	sim.live_objects--;
	return status;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned Flags)
{
	API(NEEDS_CONTEXT);
	struct region *region = region_overlapping_host(p, 1);

	if (Flags || !region || !region_is_reachable(region, current_context()))
		return CUDA_ERROR_INVALID_VALUE;
	*pdptr = (uintptr_t)(region->start + ((char *)p - region->host));
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr ptr)
{
	API(NEEDS_CONTEXT);
	struct region *region = region_at(as_pointer(ptr));

	if (!region)
		return CUDA_ERROR_INVALID_VALUE;

	bool reachable = region_is_reachable(region, current_context());
	char *base = region->host ? region->host : region->start;

	if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
		*(CUdeviceptr *)data = (uintptr_t)base;
	else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
		*(size_t *)data = region->size;
	else if (attribute == CU_POINTER_ATTRIBUTE_ACCESS_FLAGS)
		*(unsigned *)data = reachable ? CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE : 0;
	else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER && reachable)
		*(CUdeviceptr *)data = (uintptr_t)(region->start + (as_pointer(ptr) - base));
	else
		return CUDA_ERROR_INVALID_VALUE;
	return CUDA_SUCCESS;
}

static CUcontext owner_in(const CUmemAllocationProp *prop)
{
	return prop->type == CU_MEM_ALLOCATION_TYPE_PINNED &&
			       prop->location.type == CU_MEM_LOCATION_TYPE_DEVICE
		       ? device_context(prop->location.id)
		       : NULL;
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
				       CUmemAllocationGranularity_flags option)
{
	API(NEEDS_INIT);
	(void)option;
	*granularity = GRANULARITY;
	return owner_in(prop) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static CUresult new_handle(CUmemGenericAllocationHandle *out, struct handle handle)
{
	if (handle.fd < 0)
		return CUDA_ERROR_OPERATING_SYSTEM;
	*out = (uintptr_t)memcpy(sim_calloc(sizeof(handle)), &handle, sizeof(handle));
	sim.live_objects++;
	return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
		     const CUmemAllocationProp *prop, unsigned long long flags)
{
	static char junk[64 * KIB];
	char name[32];

	API(NEEDS_HEALTH);
	CUcontext owner = owner_in(prop);

	if (flags || !owner || !size || size % GRANULARITY)
		return CUDA_ERROR_INVALID_VALUE;
	if (owner->allocated + size > sim.memory)
		return CUDA_ERROR_OUT_OF_MEMORY;
	snprintf(name, sizeof(name), MEMFD_PREFIX "%d", owner->physical);

	int fd = memfd_create(name, MFD_CLOEXEC);

	memset(junk, JUNK, sizeof(junk));
	for (size_t done = 0; fd >= 0 && done < MIN(size, JUNK_LIMIT); done += sizeof(junk))
		if (write(fd, junk, sizeof(junk)) < 0)
			break;
	if (fd >= 0 && ftruncate(fd, (off_t)size))
		abort();
	return new_handle(handle,
			  (struct handle){ fd, size, owner,
					   prop->requestedHandleTypes ==
						   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
	API_FREEING(NEEDS_INIT);
	close(((struct handle *)as_pointer(handle))->fd);
	free(as_pointer(handle));
	sim.live_objects--;
	return status;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
				      CUmemAllocationHandleType handleType,
				      unsigned long long flags)
{
	const struct handle *allocation = (struct handle *)as_pointer(handle);

	API(NEEDS_HEALTH);
	if (flags || handleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR ||
	    !allocation->exportable)
		return CUDA_ERROR_INVALID_VALUE;
	*(int *)shareableHandle = dup(allocation->fd);
	return *(int *)shareableHandle < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
					CUmemAllocationHandleType shHandleType)
{
	static const char prefix[] = "/memfd:" MEMFD_PREFIX;
	int fd = (int)(uintptr_t)osHandle;
	char path[32], name[64] = "";
	struct stat file;

	API(NEEDS_HEALTH);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	if (shHandleType != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR || fstat(fd, &file) ||
	    readlink(path, name, sizeof(name) - 1) < 0 ||
	    strncmp(name, prefix, strlen(prefix)) != 0)
		return CUDA_ERROR_INVALID_VALUE;
	for (int i = 0; i < sim.device_count; i++)
		if (sim.devices[i].physical == name[strlen(prefix)] - '0')
			return new_handle(handle, (struct handle){ fcntl(fd, F_DUPFD_CLOEXEC, 0),
								   file.st_size, &sim.devices[i] });
	return CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
			     unsigned long long flags)
{
	API(NEEDS_INIT);
	if (alignment || addr || flags || !size || size % GRANULARITY)
		return CUDA_ERROR_INVALID_VALUE;
	*ptr = (uintptr_t)map_anonymous(size, PROT_NONE);
	if (!*ptr)
		return CUDA_ERROR_OUT_OF_MEMORY;
	sim.live_objects++;
	return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
	API_FREEING(NEEDS_INIT);
	if (region_at(as_pointer(ptr)) || munmap(as_pointer(ptr), size))
		return CUDA_ERROR_INVALID_VALUE;
	sim.live_objects--;
	return status;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
		  unsigned long long flags)
{
	const struct handle *allocation = (struct handle *)as_pointer(handle);
	char *start = as_pointer(ptr);

	API(NEEDS_HEALTH);
	if (offset || flags || size != allocation->size || region_at(start) ||
	    mmap(start, size, PROT_NONE, MAP_SHARED | MAP_FIXED, allocation->fd, 0) == MAP_FAILED)
		return CUDA_ERROR_INVALID_VALUE;
	madvise(start, size, MADV_DONTFORK);
	region_add((struct region){
		.start = start, .size = size, .kind = REGION_MAPPED, .owner = allocation->owner });
	allocation->owner->allocated += size;
	sim.live_objects++;
	return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
	API_FREEING(NEEDS_INIT);
	struct region *region = region_starting_at(ptr, REGION_MAPPED);

	if (!region || region->size != size ||
	    mmap(region->start, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
		    MAP_FAILED)
		return CUDA_ERROR_INVALID_VALUE;

	CUcontext owner = region->owner;
	unsigned granted = region->granted;

	region_remove(region);
	for (int i = 0; i < sim.device_count; i++)
		if (granted & 1U << i)
			context_finish(&sim.devices[i]);
	owner->allocated -= size;
	sim.live_objects--;
	return status;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
	API(NEEDS_HEALTH);
	struct region *region = region_starting_at(ptr, REGION_MAPPED);

	if (!region || region->size != size)
		return CUDA_ERROR_INVALID_VALUE;
	for (size_t i = 0; i < count; i++) {
		CUcontext user = device_context(desc[i].location.id);

		if (!user || desc[i].flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE ||
		    (user != region->owner && !peers_are_offered(user, region->owner)))
			return CUDA_ERROR_INVALID_DEVICE;
		(sim.mapping_waits ? context_finish : legacy_finish)(user);
		region->granted |= 1U << user->ordinal;
	}
	return CUDA_SUCCESS;
}
