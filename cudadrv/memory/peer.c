/* Direct access from one GPU to another's memory, enabled and verified once for each pair. */
#include "cudadrv/copy/transfer.h"
#include "cudadrv/driver.h"
#include "cudadrv/memory/memory.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"

#include <stdlib.h>
#include <string.h>

#define PROBE_SIZE (64 * KIB)

/* [by mapping][reader][owner]. No two GPUs are SHMBUF_PEER_SELF, so that stands for "not tried". */
static _Atomic uint8_t pairs[2][SHMBUF_CUDA_MAX_DEVICES][SHMBUF_CUDA_MAX_DEVICES];
static pthread_mutex_t probe_lock = PTHREAD_MUTEX_INITIALIZER;

static _Atomic enum {
	BY_ENVIRONMENT,
	ALLOWED,
	FORBIDDEN
} policy;

void shmbuf_cuda_allow_peer_access(bool allow)
{
	policy = allow ? ALLOWED : FORBIDDEN;
}

static bool is_allowed(void)
{
	if (policy == BY_ENVIRONMENT) {
		const char *setting = getenv("SHMBUF_PEER_ACCESS");

		shmbuf_cuda_allow_peer_access(!setting || strcmp(setting, "0") != 0);
	}
	return policy == ALLOWED;
}

/* A kernel, not the copy engine, since that is how accumulate reaches its peers. */
static int copy_first_half_to_second(struct gpu *reader, char *memory)
{
	struct shmbuf_tensor from = bytes_as_tensor(memory, PROBE_SIZE, reader->device);
	struct shmbuf_tensor to = bytes_as_tensor(memory + PROBE_SIZE, PROBE_SIZE, reader->device);
	struct gpu_call call;
	int err = gpu_begin(&call, reader->device, reader->own_stream);

	if (err)
		return err;
	call.must_wait = true;
	return gpu_end(&call, strided_copy(&call, &to, &from));
}

/* `writer` writes a pattern, `reader` copies it within that memory, and `writer` checks it. */
static int round_trip(int reader, int writer, char *memory, bool *works)
{
	uint32_t *words = calloc(2, PROBE_SIZE);
	size_t count = PROBE_SIZE / sizeof(*words);
	struct gpu_call call;

	if (!words)
		return fail_alloc();
	for (size_t i = 0; i < count; i++)
		words[i] = (uint32_t)(i + 1) * 2654435761U;

	int err = gpu_begin(&call, writer, device_gpu(writer)->own_stream);

	if (err)
		goto free_words;
	err = CU(MemcpyHtoDAsync, device_address(memory), words, 2 * PROBE_SIZE, call.stream);
	if (!err)
		err = gpu_wait(&call);
	if (!err)
		err = copy_first_half_to_second(device_gpu(reader), memory);
	if (!err)
		err = gpu_read(&call, words + count, memory + PROBE_SIZE, PROBE_SIZE);
	*works = !memcmp(words, words + count, PROBE_SIZE);
	err = gpu_end(&call, err);
free_words:
	free(words);
	return err;
}

/* Without a `gpu_state`, the segment only describes memory from cuMemAlloc(). */
struct probe_memory {
	struct cleanup cleanup;
	struct segment segment;
};

static bool free_probe_memory(struct cleanup *cleanup)
{
	struct probe_memory *memory = container_of(cleanup, struct probe_memory, cleanup);

	if (memory->segment.gpu_state) {
		device_memory_destroy(&memory->segment);
	} else {
		if (device_enter(memory->segment.device, NULL))
			return false;
		cu.MemFree(device_address(memory->segment.data));
		device_leave();
	}
	free(memory);
	return true;
}

static int allocate_in_context(struct segment *segment)
{
	CUdeviceptr address = 0;
	int err = device_enter(segment->device, NULL);

	if (err)
		return err;
	err = CU(MemAlloc, &address, segment->identity.size);
	device_leave();
	segment->data = device_pointer(address);
	return err;
}

static int verify(int device, int peer, bool by_mapping, bool *works)
{
	struct probe_memory *memory = malloc(sizeof(*memory));

	if (!memory)
		return fail_alloc();
	*memory = (struct probe_memory){ { free_probe_memory },
					 { .device = peer, .identity.size = 2 * PROBE_SIZE } };

	int err = by_mapping ? device_memory_create_for(&memory->segment, device)
			     : allocate_in_context(&memory->segment);

	if (err) {
		free(memory);
		return err;
	}
	err = round_trip(device, by_mapping ? device : peer, memory->segment.data, works);
	fence_defer_cleanup(&memory->cleanup);
	return err;
}

static int enable(int device, int peer, bool *enabled)
{
	struct gpu *owner;
	int err = device_enter(peer, &owner);

	if (err)
		return err;
	device_leave();
	err = device_enter(device, NULL);
	if (err)
		return err;

	CUresult result = cu.CtxEnablePeerAccess(owner->context, 0);

	device_leave();
	*enabled = !result || result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
	if (*enabled || result == CUDA_ERROR_TOO_MANY_PEERS ||
	    result == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED)
		return 0;
	return driver_check(result, "cuCtxEnablePeerAccess");
}

static int probe(int device, CUdevice reader, int peer, CUdevice owner, bool by_mapping)
{
	bool works = false;
	int offered = 0, err = CU(DeviceCanAccessPeer, &offered, reader, owner);
	bool enabled = offered;

	if (!err && offered && !by_mapping)
		err = enable(device, peer, &enabled);
	if (!err && enabled)
		err = verify(device, peer, by_mapping, &works);
	if (err)
		return err;
	return works ? SHMBUF_PEER_DIRECT : enabled ? SHMBUF_PEER_BROKEN : SHMBUF_PEER_UNSUPPORTED;
}

static int find_access(int device, int peer, bool by_mapping)
{
	CUdevice reader, owner;
	int err = device_handle(device, &reader);

	if (!err)
		err = device_handle(peer, &owner);
	if (err)
		return err;
	if (device == peer)
		return SHMBUF_PEER_SELF;
	if (!is_allowed())
		return SHMBUF_PEER_OFF;

	_Atomic uint8_t *pair =
		&pairs[by_mapping][SHMBUF_CUDA_ORDINAL(device)][SHMBUF_CUDA_ORDINAL(peer)];
	int access = *pair;

	if (access)
		return access;
	pthread_mutex_lock(&probe_lock);
	access = *pair ? *pair : probe(device, reader, peer, owner, by_mapping);
	if (access > 0)
		*pair = access;
	pthread_mutex_unlock(&probe_lock);
	return access;
}

int shmbuf_cuda_peer_access(int device, int peer)
{
	return find_access(device, peer, false);
}

int peer_access_by_mapping(int device, int peer)
{
	return find_access(device, peer, true);
}

/* Enabling a pair opens what cuMemAlloc() made, but not PyTorch's expandable segments. */
static bool foreign_memory_is_open(const void *data)
{
	CUdeviceptr address = 0;
	uint64_t flags = 0;

	return !cu.PointerGetAttribute(&address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
				       device_address(data)) &&
	       address == device_address(data) &&
	       !cu.PointerGetAttribute(&flags, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS, address) &&
	       flags == CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE;
}

int peer_can_reach(struct gpu_call *call, const struct shmbuf_tensor *tensor)
{
	if (tensor->device == call->device)
		return 1;

	int access = shmbuf_cuda_peer_access(call->device, tensor->device);

	if (access != SHMBUF_PEER_DIRECT)
		return MIN(access, 0);

	int err = device_memory_grant(tensor->data, call->device);

	return err == -ENOENT ? foreign_memory_is_open(tensor->data) : !err;
}

int peer_join(struct gpu_call *call, int device)
{
	if (device == call->device || call->other_devices & device_bit(device))
		return 0;

	int err = shmbuf_cuda_stream_wait(call->device, call->stream, device, NULL);

	if (!err)
		call->other_devices |= device_bit(device);
	return err;
}
