/* Copies between any two layouts, and private versions of a tensor: clones and copy-on-write maps.
 */
#include "shmbuf/base/error.h"
#include "shmbuf/memory/gpu_hooks.h"
#include "shmbuf/tensor/block.h"
#include "shmbuf/tensor/layout.h"
#include "shmbuf/tensor/walk.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define TASK_BYTES ((int64_t)256 << 10)
#define TILE_BYTES ((int64_t)16 << 10)

/* A transposed tile spans this many bytes of each row that it writes. */
#define TRANSPOSED_ROW_BYTES 256

/* Below this, a copy costs less than making and faulting in a mapping. */
#define SMALLEST_MAPPED (256 * KIB)

enum {
	TO,
	FROM
};

struct copy {
	const struct block_kernels *kernels;
	char *to, *from;
	int64_t size; /* of an element */
	bool streamed;
	struct tiling tiling;
	struct walk walk;
};

/* Non-temporal stores need whole cache lines in order, so a strided source is packed first. */
static void stream_tile(const struct copy *copy, struct grid to, struct grid from, int64_t width,
			int64_t height)
{
	_Alignas(CACHE_LINE) char rows[TILE_BYTES];
	int64_t bytes = width * copy->size;

	if (from.stride != copy->size) {
		struct grid packed = { rows, copy->size, bytes };

		copy->kernels->copy(packed, from, width, height, copy->size);
		from = packed;
	}
	for (int64_t y = 0; y < height; y++)
		copy->kernels->stream(to.data + y * to.row_stride, from.data + y * from.row_stride,
				      bytes);
}

static struct grid grid_of(const struct copy *copy, int operand, char *start)
{
	const struct walk_axis *axes = copy->walk.axes;

	return (struct grid){ start, axes[0].strides[operand], axes[1].strides[operand] };
}

static void copy_tiles(void *context, size_t task)
{
	const struct copy *copy = context;
	struct tile_cursor at;

	for (tile_begin(&at, &copy->tiling, task); at.left; tile_next(&at)) {
		struct grid to = grid_of(copy, TO, copy->to + at.offsets[TO]);
		struct grid from = grid_of(copy, FROM, copy->from + at.offsets[FROM]);

		if (copy->streamed)
			stream_tile(copy, to, from, at.width, at.height);
		else
			copy->kernels->copy(to, from, at.width, at.height, copy->size);
	}
	if (copy->streamed)
		copy->kernels->stream_end();
}

static bool writes_whole_lines(const struct copy *copy)
{
	uint64_t bits = (uintptr_t)copy->to;

	for (int axis = 1; axis < copy->walk.rank; axis++)
		bits |= (uint64_t)copy->walk.axes[axis].strides[TO];
	return bits % CACHE_LINE == 0;
}

static void run_copy(struct copy *copy)
{
	const struct walk_axis *axes = copy->walk.axes;
	int64_t size = copy->size;

	copy->kernels = ISA_SELECT(block_kernels);
	/* Planning the tiles would take longer than copying the only one. */
	if (copy->walk.rank <= 2 && copy->walk.count * size <= TILE_BYTES) {
		copy->kernels->copy(grid_of(copy, TO, copy->to), grid_of(copy, FROM, copy->from),
				    axes[0].size, axes[1].size, size);
		return;
	}

	int finest = walk_finest_axis(&copy->walk, FROM);
	int64_t width = TILE_BYTES / size;

	if (finest && axes[0].strides[FROM]) {
		walk_raise_axis(&copy->walk, finest);
		width = MAX(TRANSPOSED_ROW_BYTES / size, width / axes[1].size & -CACHE_LINE);
	} else if (axes[0].strides[FROM] == size && axes[0].strides[TO] == size) {
		width = TASK_BYTES / size;
	}
	width = MIN(width, axes[0].size);
	copy->tiling = walk_tiling(&copy->walk, width, TILE_BYTES / (width * size));
	copy->streamed = copy->walk.count * size >= (int64_t)SMALLEST_STREAMED &&
			 axes[0].strides[TO] == size &&
			 width * size >= (writes_whole_lines(copy) ? CACHE_LINE : TILE_BYTES / 8);
	tiling_run(&copy->tiling, TASK_BYTES / size, copy_tiles, copy);
}

void parallel_memcpy(void *to, const void *from, int64_t size)
{
	struct copy copy = { .to = to, .from = (char *)from, .size = 1 };

	copy.walk = (struct walk){ size, 1, { { size, { 1, 1 } }, { 1 } } };
	run_copy(&copy);
}

static void copy_strided(struct shmbuf_tensor *to, const struct shmbuf_tensor *from)
{
	struct copy copy;

	copy.to = to->data;
	copy.from = from->data;
	copy.size = (int64_t)shmbuf_dtype_size(to->dtype);
	walk_plan(&copy.walk, to, ~0U, (const struct shmbuf_tensor *[]){ to, from }, 2, TO);
	run_copy(&copy);
}

static int copy_through_clone(struct shmbuf_tensor *to, const struct shmbuf_tensor *from,
			      shmbuf_stream stream)
{
	struct shmbuf_tensor clone;
	int err = shmbuf_tensor_clone(&clone, from, NULL, stream);

	if (err)
		return err;
	err = shmbuf_tensor_copy(to, &clone, stream);
	shmbuf_tensor_release(&clone);
	return err;
}

static int check_copy(const struct shmbuf_tensor *to, const struct shmbuf_tensor *from)
{
	int err = shmbuf_tensor_check(from);

	if (!err)
		err = tensor_check_writable(to);
	if (err)
		return err;
	if (to->dtype != from->dtype || !tensor_same_shape(to, from))
		return fail(EINVAL, "cannot copy %s %s into %s %s", shmbuf_dtype_name(from->dtype),
			    format_shape(from).text, shmbuf_dtype_name(to->dtype),
			    format_shape(to).text);
	if (to->codec != from->codec ||
	    (to->codec != SHMBUF_RAW && to->encoded_size != from->encoded_size))
		return fail(EINVAL, "cannot copy between tensors that are encoded differently");
	return 0;
}

int shmbuf_tensor_copy(struct shmbuf_tensor *to, const struct shmbuf_tensor *from,
		       shmbuf_stream stream)
{
	int err = check_copy(to, from);
	int64_t size = err ? 0 : (int64_t)shmbuf_tensor_nbytes(from);

	if (!size)
		return err;

	bool on_host = to->device == SHMBUF_CPU && from->device == SHMBUF_CPU;
	bool flat = shmbuf_tensor_is_contiguous(to) && shmbuf_tensor_is_contiguous(from);

	if (on_host && flat && (size <= 2 * TASK_BYTES || tensors_may_overlap(to, from))) {
		status_count_copy(COPY_HOST_TO_HOST, size);
		memmove(to->data, from->data, size);
		return 0;
	}
	err = tensor_check_distinct(to);
	if (err)
		return err;
	if (tensors_may_overlap(to, from))
		return tensors_coincide(to, from) ? 0 : copy_through_clone(to, from, stream);
	if (!on_host)
		return gpu_hooks.copy(to, from, stream);
	status_count_copy(COPY_HOST_TO_HOST, size);
	if (flat)
		parallel_memcpy(to->data, from->data, size);
	else
		copy_strided(to, from);
	return 0;
}

int shmbuf_tensor_clone(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			struct shmbuf_pool *pool, shmbuf_stream stream)
{
	struct shmbuf_tensor clone;
	int err = shmbuf_tensor_check(tensor);

	if (!err)
		err = tensor_describe(&clone, tensor->dtype, tensor->rank, tensor->shape);
	if (err)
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
