/* Private versions of a tensor: by copy, or by a copy-on-write mapping. */
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/buffer.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Below this, a copy costs less than making and faulting in a mapping. */
#define SMALLEST_MAPPED (256 * KIB)

int shmbuf_tensor_clone(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			struct shmbuf_pool *pool, shmbuf_stream stream)
{
	struct shmbuf_tensor clone;
	int err = shmbuf_tensor_check(tensor);

	if (err || (err = tensor_describe(&clone, tensor->dtype, tensor->rank, tensor->shape)))
		return err;
	clone.codec = tensor->codec;
	clone.encoded_size = tensor->encoded_size;
	err = tensor_attach(&clone, pool, tensor->device, shmbuf_tensor_nbytes(tensor));
	if (err)
		return err;
	err = shmbuf_tensor_copy(&clone, tensor, stream);
	if (err) {
		shmbuf_tensor_release(&clone);
		return err;
	}
	*out = clone;
	return 0;
}

/* Pages that were never written still show the segment, so the view holds the original. */
struct private_view {
	char *pages;
	size_t size;
	struct shmbuf_buffer *original;
};

static void release_view(void *context)
{
	struct private_view *view = context;

	munmap(view->pages, view->size);
	shmbuf_buffer_unref(view->original);
	free(view);
}

static int map_privately(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor)
{
	const struct segment *segment = tensor->buffer->segment;
	struct byte_span span = tensor_span(tensor);
	int64_t offset = (char *)tensor->data - segment->data;
	int64_t start = (offset + span.low) & -(int64_t)getpagesize();
	struct private_view *view = malloc(sizeof(*view));
	struct shmbuf_buffer *buffer;

	if (!view)
		return fail_alloc();
	view->size = offset + span.high - start;
	view->pages = mmap(NULL, view->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
			   segment->fd, start);
	if (view->pages == MAP_FAILED) {
		int err = fail_errno("cannot map %s privately", format_size(view->size).text);

		free(view);
		return err;
	}
	view->original = shmbuf_buffer_ref(tensor->buffer);

	int err = shmbuf_buffer_wrap(view->pages, view->size, SHMBUF_CPU, release_view, view,
				     &buffer);

	if (err) {
		release_view(view);
		return err;
	}
	*out = *tensor;
	out->buffer = buffer;
	out->data = view->pages + (offset - start);
	out->flags &= ~SHMBUF_READ_ONLY;
	return 0;
}

int shmbuf_tensor_writable(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			   shmbuf_stream stream)
{
	const struct shmbuf_buffer *buffer = tensor->buffer;
	int err = shmbuf_tensor_check(tensor);

	if (err)
		return err;
	if (!(tensor->flags & SHMBUF_READ_ONLY)) {
		shmbuf_tensor_share(out, tensor);
		return 0;
	}
	if (tensor->device == SHMBUF_CPU && buffer && buffer->segment && buffer->segment->fd >= 0 &&
	    !is_inherited(buffer->fork_stamp) && shmbuf_tensor_nbytes(tensor) >= SMALLEST_MAPPED)
		return map_privately(out, tensor);
	return shmbuf_tensor_clone(out, tensor, NULL, stream);
}
