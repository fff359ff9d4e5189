/* Device segments: creating, exporting, importing and mapping GPU memory. */
#include "cudadrv/driver.h"
#include "cudadrv/memory/memory.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/random.h>

/* A device segment's `gpu_state`. It is listed, to be found by address for tensors without a
 * buffer. */
struct mapping {
	CUdeviceptr address;
	size_t size;
	int device; /* whose context mapped it; not always the one that has the memory */
	_Atomic uint64_t granted; /* device_bit()s */
	LIST_ENTRY(mapping) all;
};

static LIST_HEAD(, mapping) mappings;
static pthread_mutex_t mappings_lock = PTHREAD_MUTEX_INITIALIZER;

int device_memory_headroom(int device, uint64_t *available, uint64_t *total)
{
	size_t free_bytes = 0, all_bytes = 0;
	int err = device_enter_context(device, NULL);

	if (err)
		return err;
	err = CU(MemGetInfo, &free_bytes, &all_bytes);
	device_leave();
	*available = free_bytes;
	*total = all_bytes;
	return err;
}

static int grant(struct mapping *mapping, int device)
{
	CUmemAccessDesc access = {
		.location = { .type = CU_MEM_LOCATION_TYPE_DEVICE,
			      .id = SHMBUF_CUDA_ORDINAL(device) },
		.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
	};

	if (mapping->granted & device_bit(device))
		return 0;

	int err = CU(MemSetAccess, mapping->address, mapping->size, &access, 1);

	if (!err)
		mapping->granted |= device_bit(device);
	return err;
}

int device_memory_grant(const void *address, int device)
{
	struct mapping *mapping;

	pthread_mutex_lock(&mappings_lock);
	LIST_FOREACH(mapping, &mappings, all)
		if (device_address(address) - mapping->address < mapping->size)
			break;
	pthread_mutex_unlock(&mappings_lock);
	if (!mapping)
		return -ENOENT;

	/* The caller's tensor keeps the mapping alive. */
	return grant(mapping, device);
}

/* The mapping keeps the memory, so the caller may release `handle` whatever the outcome. */
static int map(struct segment *segment, CUmemGenericAllocationHandle handle, int device)
{
	struct mapping *mapping = calloc(1, sizeof(*mapping));

	if (!mapping)
		return fail_alloc();
	mapping->size = segment->identity.size;
	mapping->device = device;

	int err = CU(MemAddressReserve, &mapping->address, mapping->size, 0, 0, 0);

	if (err)
		goto free_mapping;
	err = CU(MemMap, mapping->address, mapping->size, 0, handle, 0);
	if (err)
		goto free_address;
	err = grant(mapping, device);
	if (err)
		goto unmap;
	segment->data = device_pointer(mapping->address);
	segment->gpu_state = mapping;
	pthread_mutex_lock(&mappings_lock);
	LIST_INSERT_HEAD(&mappings, mapping, all);
	pthread_mutex_unlock(&mappings_lock);
	return 0;
unmap:
	cu.MemUnmap(mapping->address, mapping->size);
free_address:
	cu.MemAddressFree(mapping->address, mapping->size);
free_mapping:
	free(mapping);
	return err;
}

void device_memory_destroy(struct segment *segment)
{
	struct mapping *mapping = segment->gpu_state;
	bool entered = !device_enter(mapping->device, NULL);

	pthread_mutex_lock(&mappings_lock);
	LIST_REMOVE(mapping, all);
	pthread_mutex_unlock(&mappings_lock);
	cu.MemUnmap(mapping->address, mapping->size);
	cu.MemAddressFree(mapping->address, mapping->size);
	if (entered)
		device_leave();
	free(mapping);
}

/* A forked child must not inherit the descriptor, which would keep the memory allocated. */
static int export_fd(CUmemGenericAllocationHandle handle, int *out)
{
	int fd = -1;

	fork_block();
	int err = CU(MemExportToShareableHandle, &fd, handle,
		     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);

	if (!err) {
		fcntl(fd, F_SETFD, FD_CLOEXEC);
		*out = fd_own(fd);
		err = *out < 0 ? fail_alloc() : 0;
	}
	fork_unblock();
	return err;
}

static int allocate(struct segment *segment, CUmemGenericAllocationHandle *handle)
{
	CUmemAllocationProp properties = {
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
		.location = { .type = CU_MEM_LOCATION_TYPE_DEVICE,
			      .id = SHMBUF_CUDA_ORDINAL(segment->device) },
	};
	size_t granularity, available, total;
	int err = CU(MemGetAllocationGranularity, &granularity, &properties,
		     CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);

	if (!err) {
		segment->identity.size = round_up(segment->identity.size, granularity);
		err = CU(MemCreate, handle, segment->identity.size, &properties, 0);
	}
	if (err == -ENOMEM && !cu.MemGetInfo(&available, &total))
		return fail(ENOMEM, "%s more is needed, but cuda:%d has only %s free, of %s",
			    format_size(segment->identity.size).text, properties.location.id,
			    format_size(available).text, format_size(total).text);
	return err ? fail_within(err, "cannot make shareable memory on cuda:%d",
				 properties.location.id)
		   : 0;
}

int device_memory_create(struct segment *segment, const struct shmbuf_pool_options *options)
{
	struct segment_identity *identity = &segment->identity;
	CUmemGenericAllocationHandle handle;
	int err = device_uuid(segment->device, identity->device_uuid);

	(void)options;
	if (!err)
		err = driver_health();
	if (err)
		return err;
	if (getrandom(&identity->id, sizeof(identity->id), 0) < 0)
		return fail_errno("cannot draw a segment's id");

	/* Within the 53 bits that any reader of JSON keeps. */
	identity->id >>= 11;
	err = device_enter(segment->device, NULL);
	if (err)
		return err;
	err = allocate(segment, &handle);
	if (err)
		goto leave;
	err = export_fd(handle, &segment->fd);
	if (err)
		goto release;
	err = map(segment, handle, segment->device);
	if (err)
		fd_close(segment->fd);
release:
	cu.MemRelease(handle);
leave:
	device_leave();
	return err;
}

int device_memory_create_for(struct segment *segment, int device)
{
	CUmemGenericAllocationHandle handle;
	int err = device_enter(device, NULL);

	if (err)
		return err;
	err = allocate(segment, &handle);
	if (!err) {
		err = map(segment, handle, device);
		cu.MemRelease(handle);
	}
	device_leave();
	return err;
}

static int import(struct segment *segment, int device)
{
	CUmemGenericAllocationHandle handle;
	int err = device_enter(device, NULL);

	if (err)
		return err;
	if (segment->gpu_state) {
		err = grant(segment->gpu_state, device);
	} else {
		err = CU(MemImportFromShareableHandle, &handle, (void *)(uintptr_t)segment->fd,
			 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
		if (!err) {
			err = map(segment, handle, device);
			cu.MemRelease(handle);
		}
	}
	device_leave();
	return err ? fail_within(err, "cannot map a peer's memory on cuda:%d",
				 SHMBUF_CUDA_ORDINAL(segment->device))
		   : 0;
}

int device_memory_import(struct segment *segment)
{
	int err = device_by_uuid(segment->identity.device_uuid, &segment->device);

	return err ? err : import(segment, segment->device);
}

int device_memory_map_for(struct segment *segment, int device)
{
	const struct mapping *mapping = segment->gpu_state;
	int err = mapping ? 0 : device_by_uuid(segment->identity.device_uuid, &segment->device);
	int access = err ? err : peer_access_by_mapping(device, segment->device);

	if (access < 0)
		return access;
	if (access > SHMBUF_PEER_DIRECT)
		return fail(ENODEV, "direct access from cuda:%d to cuda:%d is %s",
			    SHMBUF_CUDA_ORDINAL(device), SHMBUF_CUDA_ORDINAL(segment->device),
			    shmbuf_peer_access_name(access));
	return mapping && mapping->granted & device_bit(device) ? 0 : import(segment, device);
}
