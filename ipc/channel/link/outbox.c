#include "ipc/channel/link/outbox.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/buffer.h"

SLOW_PATH int outbox_pool(struct outbox *outbox, int device, struct shmbuf_pool **out)
{
	if (outbox->given && shmbuf_pool_device(outbox->given) == device) {
		*out = outbox->given;
		return 0;
	}
	if (!outbox->exclusive)
		return shmbuf_pool_default(
			device == SHMBUF_CPU ? NULL
					     : &(struct shmbuf_pool_options){ .device = device },
			out);
	if (device > SHMBUF_CUDA_MAX_DEVICES)
		return fail(ENODEV, "there is no GPU %d", SHMBUF_CUDA_ORDINAL(device));
	if ((*out = outbox->own[device]))
		return 0;

	struct shmbuf_pool_options options = { .label = outbox->label, .device = device };
	struct shmbuf_pool *made;
	int err = shmbuf_pool_create(&options, &made);

	if (err)
		return err;
	if (atomic_compare_exchange_strong(&outbox->own[device], out, made))
		*out = made;
	else
		shmbuf_pool_destroy(made);
	return 0;
}

bool outbox_may_lend(const struct outbox *outbox, const struct shmbuf_tensor *tensor)
{
	const struct shmbuf_pool *pool = shmbuf_buffer_pool(tensor->buffer);

	/* A mirror's view is not in its buffer's segment. */
	if (!pool || tensor->device != tensor->buffer->device)
		return false;
	if (tensor->codec == SHMBUF_RAW &&
	    (uintptr_t)tensor->data & (shmbuf_dtype_size(tensor->dtype) - 1))
		return false;
	return !outbox->exclusive || pool == outbox->given || pool == outbox->own[tensor->device];
}

void outbox_finish(struct outbox *outbox)
{
	for (size_t device = 0; device < ARRAY_SIZE(outbox->own); device++)
		shmbuf_pool_destroy(outbox->own[device]);
}
