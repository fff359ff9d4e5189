#include "shmbuf/memory/buffer.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/fence.h"
#include "shmbuf/memory/forks.h"

#include <stdlib.h>

struct wrapped {
	struct shmbuf_buffer buffer;
	void (*release)(void *context);
	void *context;
};

static void finish_wrapped(struct shmbuf_buffer *buffer, bool in_doubt)
{
	struct wrapped *wrapped = (struct wrapped *)buffer;

	(void)in_doubt;
	if (wrapped->release)
		wrapped->release(wrapped->context);
	free(wrapped);
}

int shmbuf_buffer_wrap(void *data, uint64_t size, int device, void (*release)(void *context),
		       void *context, struct shmbuf_buffer **out)
{
	struct wrapped *wrapped = malloc(sizeof(*wrapped));

	if (!wrapped)
		return fail_alloc();
	*wrapped = (struct wrapped){
		.buffer = { .refs = 1,
			    .fork_stamp = fork_stamp(),
			    .device = device,
			    .data = data,
			    .size = size,
			    .finish = finish_wrapped },
		.release = release,
		.context = context,
	};
	*out = &wrapped->buffer;
	return 0;
}

struct shmbuf_buffer *shmbuf_buffer_ref(struct shmbuf_buffer *buffer)
{
	if (buffer)
		atomic_fetch_add_explicit(&buffer->refs, 1, memory_order_relaxed);
	return buffer;
}

/* With a count of 1 no other thread has a handle, so the usual case needs no locked instruction. */
static bool drop_reference(struct shmbuf_buffer *buffer)
{
	return atomic_load_explicit(&buffer->refs, memory_order_acquire) == 1 ||
	       atomic_fetch_sub_explicit(&buffer->refs, 1, memory_order_acq_rel) == 1;
}

void buffer_finish(struct shmbuf_buffer *buffer, bool gpu_work_is_ordered)
{
	if (buffer->mirror ||
	    (!gpu_work_is_ordered && buffer->segment && segment_gpu_visible(buffer->segment)))
		fence_defer_buffer(buffer);
	else
		buffer->finish(buffer, buffer->in_doubt);
}

static void unref(struct shmbuf_buffer *buffer, bool gpu_work_is_ordered)
{
	if (!buffer || !drop_reference(buffer))
		return;

	bool forked = has_forked_since(buffer->fork_stamp);

	/* A shared block is the parent's to release. Wrapped memory is the child's own copy. */
	if (unlikely(forked && is_inherited(buffer->fork_stamp))) {
		if (!buffer->segment)
			buffer->finish(buffer, false);
		return;
	}
	if (buffer->record && buffer->pool)
		__atomic_store_n(&buffer->record->buffer.role, ROLE_LENT, __ATOMIC_RELAXED);
	if (unlikely(forked) && buffer->segment && forks_defer(buffer))
		return;
	buffer_finish(buffer, gpu_work_is_ordered);
}

void shmbuf_buffer_unref(struct shmbuf_buffer *buffer)
{
	unref(buffer, false);
}

void buffer_unref_ordered(struct shmbuf_buffer *buffer)
{
	unref(buffer, true);
}

void *shmbuf_buffer_data(const struct shmbuf_buffer *buffer)
{
	return buffer->data;
}

uint64_t shmbuf_buffer_size(const struct shmbuf_buffer *buffer)
{
	return buffer->size;
}

struct shmbuf_pool *shmbuf_buffer_pool(const struct shmbuf_buffer *buffer)
{
	return buffer && !is_inherited(buffer->fork_stamp) ? buffer->pool : NULL;
}
