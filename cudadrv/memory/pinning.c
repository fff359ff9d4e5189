/* Registering host memory with CUDA, so that GPUs can address it. */
#include "cudadrv/driver.h"
#include "cudadrv/memory/memory.h"
#include "shmbuf/tensor/tensor.h"

#include <sys/mman.h>

/* A host segment's `gpu_state` is the GPU whose context registered it. */
static pthread_mutex_t pin_lock = PTHREAD_MUTEX_INITIALIZER;

int pages_register(int device, void *pages, size_t size)
{
	int err = device_enter(device, NULL);

	if (err)
		return err;
	err = CU(MemHostRegister, pages, size,
		 CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
	device_leave();
	return err ? fail_within(err, "cannot pin %s", format_size(size).text) : 0;
}

void pages_unregister(int device, void *pages)
{
	bool entered = !device_enter(device, NULL);

	/* Retry: a registration that outlived this mapping would give the next one old pages. */
	entered = entered || !device_enter(device, NULL);
	cu.MemHostUnregister(pages);
	if (entered)
		device_leave();
}

/* A context costs hundreds of megabytes, so none is made on a GPU that the program leaves alone. */
static int pick_device(int *device)
{
	bool in_use = false;
	int err = 0;

	for (int i = 0; !err && !in_use && i < cu.device_count; i++) {
		*device = SHMBUF_CUDA(i);
		err = device_in_use(*device, &in_use);
	}
	if (!in_use)
		*device = SHMBUF_CUDA(0);
	return err;
}

int segment_pin(struct segment *segment, int device)
{
	int err = driver_start();

	if (err || segment->pinned)
		return err;
	err = device == SHMBUF_CPU ? pick_device(&device) : 0;
	pthread_mutex_lock(&pin_lock);
	if (!err && !segment->pinned)
		err = pages_register(device, segment->data, segment->identity.size);
	if (!err && !segment->pinned) {
		/* A driver may mark pinned pages DONTFORK, but children may read shared ones. */
		madvise(segment->data, segment->identity.size, MADV_DOFORK);
		segment->gpu_state = device_gpu(device);
		segment->record->segment.pinned = true;
		segment->pinned = true;
	}
	pthread_mutex_unlock(&pin_lock);
	return err;
}

void segment_unpin(struct segment *segment)
{
	const struct gpu *gpu = segment->gpu_state;

	pages_unregister(gpu->device, segment->data);
}

static struct segment *pinnable_segment(const struct shmbuf_tensor *tensor)
{
	const struct shmbuf_buffer *buffer = tensor->buffer;

	return tensor->device == SHMBUF_CPU && buffer && !is_inherited(buffer->fork_stamp)
		       ? buffer->segment
		       : NULL;
}

bool tensor_try_pin(const struct shmbuf_tensor *tensor, int device)
{
	struct segment *segment = pinnable_segment(tensor);

	return segment && !segment_pin(segment, device);
}

int shmbuf_tensor_pin(const struct shmbuf_tensor *tensor, int device)
{
	int err = tensor_check_fields(tensor);

	if (err)
		return err;
	if (!pinnable_segment(tensor))
		return fail(EINVAL, "only a host tensor from a pool or a peer can be pinned");
	return segment_pin(pinnable_segment(tensor), device);
}
