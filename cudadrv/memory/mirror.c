/* Coherence between a host buffer and its copies on GPUs. */
#include "cudadrv/copy/transfer.h"
#include "cudadrv/driver.h"
#include "cudadrv/memory/memory.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>

struct side {
	struct shmbuf_buffer *memory; /* NULL until the side is first acquired */
	bool fresh;
};

/*
 * A buffer's `mirror`. The caller queues its work after acquire returns, so no event can mark that
 * work, and its stream is kept instead. Each stream waits for the last, which thus covers them all.
 *
 * Another library may destroy its stream at any time. So that handle is used only in a call that is
 * given the same stream again, and any other call waits for the stream's whole context.
 */
struct mirror {
	pthread_mutex_t lock;
	int last_device; /* SHMBUF_CPU if no stream is using the buffer */
	shmbuf_stream last_stream;
	bool last_is_foreign;
	unsigned long long last_id; /* of a foreign stream */
	LIST_ENTRY(mirror) all;
	struct side sides[]; /* by device; the buffer itself is one of them */
};

/* Taken before a mirror's own lock. */
static pthread_mutex_t mirrors_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, mirror) mirrors;

/* Pairs with the release in attach_mirror(), so that the mirror is seen initialised. */
static struct mirror *mirror_of(const struct shmbuf_buffer *buffer)
{
	return buffer ? __atomic_load_n(&buffer->mirror, __ATOMIC_ACQUIRE) : NULL;
}

static int attach_mirror(struct shmbuf_buffer *buffer)
{
	pthread_mutex_lock(&mirrors_lock);
	struct mirror *mirror = buffer->mirror;

	if (!mirror)
		mirror = calloc(1, sizeof(*mirror) + (cu.device_count + 1) * sizeof(struct side));
	if (mirror && !buffer->mirror) {
		pthread_mutex_init(&mirror->lock, NULL);
		mirror->sides[buffer->device] = (struct side){ buffer, true };
		mirror->last_device = buffer->device;
		LIST_INSERT_HEAD(&mirrors, mirror, all);
		live_mirrors++;
		__atomic_store_n(&buffer->mirror, mirror, __ATOMIC_RELEASE); /* to mirror_of() */
	}
	pthread_mutex_unlock(&mirrors_lock);
	return mirror ? 0 : fail_alloc();
}

void mirror_drop(struct shmbuf_buffer *buffer)
{
	struct mirror *mirror = buffer->mirror;

	pthread_mutex_lock(&mirrors_lock);
	LIST_REMOVE(mirror, all);
	live_mirrors--;
	pthread_mutex_unlock(&mirrors_lock);
	for (int device = 0; device <= cu.device_count; device++)
		if (device != buffer->device)
			buffer_unref_ordered(mirror->sides[device].memory);
	free(mirror);
}

/* A pool may drop other mirrors while it allocates, so no lock is held meanwhile. */
static int add_side(struct shmbuf_buffer *buffer, int device)
{
	struct mirror *mirror = mirror_of(buffer);
	struct side *side = &mirror->sides[device];
	struct shmbuf_buffer *memory;
	struct shmbuf_pool *pool;

	pthread_mutex_lock(&mirror->lock);
	bool exists = side->memory;

	pthread_mutex_unlock(&mirror->lock);
	if (exists)
		return 0;

	int err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, &pool);

	if (!err)
		err = shmbuf_pool_alloc(pool, buffer->size, &memory);
	if (err)
		return err;
	pthread_mutex_lock(&mirror->lock);
	exists = side->memory;
	if (!exists)
		side->memory = memory;
	pthread_mutex_unlock(&mirror->lock);
	if (exists)
		buffer_unref_ordered(memory);
	return 0;
}

/* Have a stream of `device` wait for the last use, or for SHMBUF_CPU the caller, who has `stream`.
 */
static int wait_for_last_use(const struct mirror *mirror, int device, shmbuf_stream stream)
{
	int last_device = mirror->last_device, err = 0;
	unsigned long long id;

	if (last_device == SHMBUF_CPU)
		return 0;
	if (mirror->last_is_foreign) {
		bool same_handle = stream == mirror->last_stream;

		err = same_handle ? stream_identify(&(int){ last_device }, stream, &id) : 0;
		if (!err && (!same_handle || id != mirror->last_id))
			return context_wait(device, stream, last_device);
	}
	if (err)
		return err;
	if (device == SHMBUF_CPU)
		return shmbuf_cuda_stream_synchronize(last_device, mirror->last_stream);
	return shmbuf_cuda_stream_wait(device, stream, last_device, mirror->last_stream);
}

static int move_to_stream(struct mirror *mirror, int device, shmbuf_stream stream)
{
	bool foreign = stream_is_foreign(stream);
	unsigned long long id = 0;
	int err = wait_for_last_use(mirror, device, stream);

	if (!err && foreign)
		err = stream_identify(&device, stream, &id);
	if (err)
		return err;
	mirror->last_device = device;
	mirror->last_is_foreign = foreign;
	mirror->last_id = id;

	/* Another thread cannot name this stream, but the default stream waits for it. */
	mirror->last_stream = stream == SHMBUF_STREAM_PER_THREAD ? NULL : stream;
	return 0;
}

int mirrors_leave_stream(shmbuf_stream stream)
{
	struct mirror *mirror;
	int err = 0;

	pthread_mutex_lock(&mirrors_lock);
	LIST_FOREACH(mirror, &mirrors, all) {
		pthread_mutex_lock(&mirror->lock);
		if (!err && mirror->last_device != SHMBUF_CPU && !mirror->last_is_foreign &&
		    mirror->last_stream == stream)
			err = move_to_stream(mirror, mirror->last_device, NULL);
		pthread_mutex_unlock(&mirror->lock);
	}
	pthread_mutex_unlock(&mirrors_lock);
	return err;
}

static struct shmbuf_tensor whole_side(const struct mirror *mirror, int device)
{
	struct shmbuf_buffer *memory = mirror->sides[device].memory;
	struct shmbuf_tensor tensor = bytes_as_tensor(memory->data, memory->size, device);

	tensor.buffer = memory;
	return tensor;
}

/* `stream`, or for the host the caller, has waited for the last use. */
static int refresh(struct mirror *mirror, int device, shmbuf_stream stream)
{
	struct gpu_call call;
	int source = 0;

	while (!mirror->sides[source].fresh)
		source++;

	struct shmbuf_tensor to = whole_side(mirror, device), from = whole_side(mirror, source);

	if (!to.shape[0])
		return 0;

	/* Without direct access, the source is read on its own GPU's default stream. */
	int err = device == SHMBUF_CPU || source == SHMBUF_CPU
			  ? 0
			  : shmbuf_cuda_stream_wait(source, NULL, device, stream);

	if (!err)
		err = device == SHMBUF_CPU
			      ? gpu_begin(&call, source, device_gpu(source)->own_stream)
			      : gpu_begin(&call, device, stream);
	if (err)
		return err;

	/* No need to wait for an upload: acquiring the host for writing will. */
	from.flags = SHMBUF_READ_ONLY;
	return gpu_end(&call, transfer(&call, &to, &from));
}

static int acquire_locked(struct mirror *mirror, int device, enum shmbuf_access access,
			  shmbuf_stream stream)
{
	struct side *side = &mirror->sides[device];
	bool writes = access & SHMBUF_ACCESS_WRITE;
	bool copies = !side->fresh && access & SHMBUF_ACCESS_READ;
	int err = 0;

	if (device != SHMBUF_CPU)
		err = move_to_stream(mirror, device, stream);
	else if (copies || writes)
		err = wait_for_last_use(mirror, SHMBUF_CPU, stream);
	if (!err && copies)
		err = refresh(mirror, device, stream);
	if (err)
		return err;
	if (device == SHMBUF_CPU && writes)
		mirror->last_device = SHMBUF_CPU;
	for (int other = 0; writes && other <= cu.device_count; other++)
		mirror->sides[other].fresh = false;
	side->fresh = true;
	return 0;
}

static int acquire(const struct shmbuf_tensor *tensor, int device, enum shmbuf_access access,
		   shmbuf_stream stream)
{
	struct mirror *mirror = mirror_of(tensor->buffer);

	/* The rest of the buffer has to survive a write to part of it. */
	if (!shmbuf_tensor_is_contiguous(tensor) ||
	    shmbuf_tensor_nbytes(tensor) != tensor->buffer->size)
		access |= SHMBUF_ACCESS_READ;
	pthread_mutex_lock(&mirror->lock);
	int err = acquire_locked(mirror, device, access, stream);

	pthread_mutex_unlock(&mirror->lock);
	return err;
}

int mirror_update_host(const struct shmbuf_tensor *tensor, bool writes)
{
	struct shmbuf_buffer *buffer = tensor->buffer;
	struct mirror *mirror = mirror_of(buffer);
	struct side *host = &mirror->sides[SHMBUF_CPU];

	if (tensor->device != SHMBUF_CPU || buffer->device != SHMBUF_CPU)
		return 0;
	if (is_inherited(buffer->fork_stamp))
		return host->fresh ? 0
				   : fail(EBADF,
					  "the tensor's newest values are on a GPU of the parent "
					  "process; acquire it for the host before forking");
	pthread_mutex_lock(&mirror->lock);
	bool was_fresh = host->fresh;
	int err = acquire_locked(mirror, SHMBUF_CPU,
				 writes ? SHMBUF_ACCESS_READ_WRITE : SHMBUF_ACCESS_READ, NULL);

	/* Another handle may be the writable one on the GPU, through which the program writes on.
	 */
	if (!writes && buffer->refs > 1)
		host->fresh = was_fresh;
	pthread_mutex_unlock(&mirror->lock);
	return err;
}

int mirror_prepare(struct gpu_call *call, const struct shmbuf_tensor *tensor,
		   enum shmbuf_access access)
{
	if (!mirror_of(tensor->buffer))
		return 0;

	/* Another GPU's side is used on, or ordered with, that GPU's default stream. */
	return acquire(tensor, tensor->device, access | SHMBUF_ACCESS_READ,
		       tensor->device == call->device || tensor->device == SHMBUF_CPU ? call->stream
										      : NULL);
}

static int check_acquire(const struct shmbuf_tensor *tensor, int device, enum shmbuf_access access)
{
	const struct shmbuf_buffer *buffer = tensor->buffer;
	CUdevice handle;
	int err = tensor_check_fields(tensor);

	if (err)
		return err;
	if (access < SHMBUF_ACCESS_READ || access > SHMBUF_ACCESS_READ_WRITE)
		return fail(EINVAL, "%d is not a kind of access", access);
	if (access & SHMBUF_ACCESS_WRITE && tensor->flags & SHMBUF_READ_ONLY)
		return fail(EINVAL, "the tensor is read-only");
	if (!buffer)
		return fail(EINVAL,
			    "a tensor needs a buffer to be acquired; see shmbuf_buffer_wrap()");
	if (is_inherited(buffer->fork_stamp))
		return fail(EBADF, "a tensor from before a fork cannot be acquired");
	if (buffer->device != SHMBUF_CPU && device != buffer->device)
		return fail(EINVAL, "a tensor in the memory of cuda:%d has no mirrors; copy it",
			    SHMBUF_CUDA_ORDINAL(buffer->device));
	if (tensor->device != buffer->device && !mirror_of(buffer))
		return fail(EINVAL, "the tensor is on another device than its buffer");
	return device == SHMBUF_CPU ? 0 : device_handle(device, &handle);
}

int shmbuf_tensor_acquire(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int device,
			  enum shmbuf_access access, shmbuf_stream stream)
{
	struct shmbuf_buffer *buffer = tensor->buffer;
	struct shmbuf_tensor view = *tensor;
	int err = check_acquire(tensor, device, access);

	if (err)
		return err;
	if (device != SHMBUF_CPU || mirror_of(buffer)) {
		err = attach_mirror(buffer);
		if (!err)
			err = add_side(buffer, device);
		if (!err)
			err = acquire(tensor, device, access, stream);
		if (err)
			return err;

		const struct side *sides = mirror_of(buffer)->sides;

		if (view.data)
			view.data = sides[device].memory->data +
				    ((char *)tensor->data - sides[tensor->device].memory->data);
		view.device = device;
	}
	if (!(access & SHMBUF_ACCESS_WRITE))
		view.flags |= SHMBUF_READ_ONLY;
	shmbuf_tensor_share(out, &view);
	return 0;
}
