/* The calls that need no driver. */
#include "cudadrv/memory/memory.h"

_Atomic size_t live_mirrors;

bool shmbuf_tensor_is_pinned(const struct shmbuf_tensor *tensor)
{
	const struct shmbuf_buffer *buffer = tensor->buffer;

	return tensor->device == SHMBUF_CPU && buffer && buffer->segment &&
	       !is_inherited(buffer->fork_stamp) && buffer->segment->pinned;
}

struct shmbuf_copy_counters shmbuf_get_copy_counters(void)
{
	return (struct shmbuf_copy_counters){
		.host_to_host = status_copied(COPY_HOST_TO_HOST),
		.host_to_device = status_copied(COPY_HOST_TO_DEVICE),
		.device_to_host = status_copied(COPY_DEVICE_TO_HOST),
		.device_to_device = status_copied(COPY_DEVICE_TO_DEVICE),
	};
}

const char *shmbuf_peer_access_name(enum shmbuf_peer_access access)
{
	static const char *const names[] = { "self", "direct", "unsupported", "broken", "off" };

	return (unsigned)access <= SHMBUF_PEER_OFF ? names[access] : "unknown";
}
