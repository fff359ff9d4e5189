/* Writes the parts of a PickledBatch as a message. */
#include "python/multiprocessing/pickled_batch.h"
#include "python/torch/torch.h"
#include "shmbuf/tensor/tensor.h"

#include <stdio.h>
#include <stdlib.h>

/* Once the meta is this long, small regions travel as large ones do. */
#define LONGEST_META (256 * MIB)

/* A region keeps its gaps as they are, unless that takes over this many times the bytes. */
#define MOST_GROWTH 2

/* A run of parts that are sent as one range of bytes. */
struct region {
	struct part **parts;
	size_t count;
	char *start;
	uint64_t size, narrow_size;
};

/*
 * Shrink each gap between a view's elements to one element. That keeps the order of its axes in
 * memory, which of them are expanded, and which are contiguous with the next.
 */
void narrow_gaps(struct shmbuf_tensor *view)
{
	int order[SHMBUF_MAX_RANK];
	int64_t old_run = 1, new_run = 1;

	for (int axis = view->rank - 1, sorted = 0; axis >= 0; axis--, sorted++) {
		int at = sorted;

		for (; at && view->strides[order[at - 1]] > view->strides[axis]; at--)
			order[at] = order[at - 1];
		order[at] = axis;
	}
	for (int i = 0; i < view->rank; i++) {
		int64_t *stride = &view->strides[order[i]], size = view->shape[order[i]];
		int64_t old = *stride;

		if (old)
			*stride = new_run + (size > 1 && old != old_run);
		if (old && size > 1) {
			old_run = old * size;
			new_run = *stride * size;
		}
	}
}

static int append_meta(struct pickled_batch *self, const void *bytes, size_t size)
{
	size_t start = self->message.meta_size, end = start + round_up(size, 8);

	if (!size)
		return 0;
	if (end > self->meta_capacity) {
		char *grown = realloc(self->meta, end + end / 2 + 256);

		if (!grown)
			return fail_alloc();
		self->message.meta = self->meta = grown;
		self->meta_capacity = end + end / 2 + 256;
	}
	memset(self->meta + end - 8, 0, 8);
	memcpy(self->meta + start, bytes, size);
	self->message.meta_size = end;
	return 0;
}

static int add_entry(struct pickled_batch *self, struct shmbuf_tensor tensor)
{
	char name[24];

	snprintf(name, sizeof(name), "%zu", self->message.count);
	shmbuf_buffer_ref(tensor.buffer);

	int err = shmbuf_message_add(&self->message, name, &tensor);

	shmbuf_tensor_release(&tensor);
	return err;
}

static bool has_entry_at(const struct pickled_batch *self, const void *data)
{
	for (size_t i = 0; i < self->message.count; i++)
		if (self->message.entries[i].tensor.data == data)
			return true;
	return false;
}

/* `buffer` is the one that holds the region, or NULL. */
static int write_bytes(struct pickled_batch *self, const struct region *region,
		       enum region_place place, struct shmbuf_buffer *buffer)
{
	struct shmbuf_tensor bytes;

	if (place != REGION_TENSOR)
		return place == REGION_INLINE ? append_meta(self, region->start, region->size) : 0;

	int err = shmbuf_tensor_wrap(&bytes, region->start, SHMBUF_UINT8, 1,
				     &(int64_t){ (int64_t)region->size });

	if (err)
		return err;
	bytes.device = region->parts[0]->view.device;
	bytes.buffer = buffer;
	if (self->for_queue || region->parts[0]->kind != PART_BUFFER ||
	    !has_entry_at(self, bytes.data))
		return add_entry(self, bytes);

	/* A channel would tie the two, whereas pickled arrays never share their memory. */
	err = tensor_copy_private(&bytes);
	if (!err)
		err = add_entry(self, bytes);
	shmbuf_tensor_release(&bytes);
	return err;
}

static int write_region(struct pickled_batch *self, const struct region *region,
			struct shmbuf_buffer *buffer)
{
	bool large = region->size > (self->message.meta_size > LONGEST_META ? 0 : LARGEST_INLINE) ||
		     region->parts[0]->view.device != SHMBUF_CPU;
	enum region_place place = large ? REGION_TENSOR : REGION_INLINE;
	int err = 0;

	for (size_t i = 0; !err && i < region->count; i++, place = REGION_PREVIOUS) {
		const struct part *part = region->parts[i];
		const struct shmbuf_tensor *view = &part->view;
		struct {
			struct record record;
			int64_t axes[2 * SHMBUF_MAX_RANK];
		} head;
		size_t axes = view->rank * sizeof(int64_t);

		head.record = (struct record){ region->size, (char *)view->data - region->start,
					       part->number, place,
					       view->dtype,  view->rank,
					       part->kind };
		memcpy(head.axes, view->shape, axes);
		memcpy(head.axes + view->rank, view->strides, axes);
		err = append_meta(self, &head, sizeof(head.record) + 2 * axes);
		if (!err)
			err = write_bytes(self, region, place, buffer);
	}
	return err;
}

/* Replace a part's view by a copy with narrow gaps. A worker's or a GPU's then needs no other. */
static int compact(const struct pickled_batch *self, struct part *part)
{
	struct shmbuf_tensor from = part->view;

	narrow_gaps(&part->view);
	part->span = tensor_span(&part->view).high;

	int device = from.device, err;

	if (device != SHMBUF_CPU)
		err = tensor_attach(&part->view, NULL, device, part->span);
	else if (self->for_queue)
		err = tensor_attach_private(&part->view, part->span);
	else
		err = collate_attach(&part->view, part->span);

	struct shmbuf_tensor to = part->view;

	if (err)
		return err;
	for (int axis = 0; axis < to.rank; axis++)
		if (!to.strides[axis])
			to.shape[axis] = from.shape[axis] = 1;
	PY_UNLOCKED_IF(part->span >= PY_SMALL_WORK || device != SHMBUF_CPU,
		       err = shmbuf_tensor_copy(&to, &from, stream_on(self, device)));
	return err;
}

/* The region of parts[0], and of the parts after it that overlap. They are sorted by address. */
static struct region find_region(struct part **parts, size_t available)
{
	struct region region = { parts, 1, parts[0]->view.data, parts[0]->span,
				 parts[0]->narrow_span };

	for (; region.count < available; region.count++) {
		const struct part *next = parts[region.count];
		uint64_t offset = (uintptr_t)next->view.data - (uintptr_t)region.start;

		if (next->kind != PART_TORCH || !next->span || offset >= region.size ||
		    next->view.device != parts[0]->view.device)
			break;
		region.size = MAX(region.size, offset + next->span);
		region.narrow_size += next->narrow_span;
	}
	return region;
}

/*
 * A region arrives aligned, so each part must lie a whole number of elements into it. It may start
 * a few bytes earlier for that, within the same page. @return whether that was possible.
 */
static bool align_region(struct region *region)
{
	for (int pass = 0; pass < 2; pass++) {
		for (size_t i = 1 - pass; i < region->count; i++) {
			const struct shmbuf_tensor *view = &region->parts[i]->view;
			uint64_t lead = (uint64_t)(region->start - (char *)view->data) %
					shmbuf_dtype_size(view->dtype);

			if (lead && (pass || lead > (uintptr_t)region->start % (4 * KIB)))
				return false;
			region->start -= lead;
			region->size += lead;
		}
	}
	return true;
}

static int write_parts(struct pickled_batch *self, struct region region)
{
	struct part *first = region.parts[0];

	if (first->kind == PART_TENSOR) {
		struct record record = { .number = first->number,
					 .place = REGION_NONE,
					 .kind = PART_TENSOR };
		int err = append_meta(self, &record, sizeof(record));

		return err ? err : add_entry(self, first->view);
	}

	bool aligned = region.count == 1 || align_region(&region);
	struct shmbuf_buffer *block =
		first->kind == PART_TORCH && region.narrow_size > LARGEST_INLINE
			? collate_find_block(region.start, region.size)
			: NULL;
	int err = 0;

	if (aligned && (block || region.size <= MOST_GROWTH * region.narrow_size))
		return write_region(self, &region, block);
	if (region.count == 1) {
		err = compact(self, first);
		region = find_region(region.parts, 1);
		return err ? err : write_region(self, &region, first->view.buffer);
	}
	for (size_t i = 0; !err && i < region.count; i++)
		err = write_parts(self, find_region(region.parts + i, 1));
	return err;
}

static uintptr_t address_to_sort_by(const struct part *part)
{
	return part->kind == PART_TORCH && part->span ? (uintptr_t)part->view.data : UINTPTR_MAX;
}

/* PyTorch's tensors with elements come first, by address. Nothing else shares a region. */
static int compare_parts(const void *a, const void *b)
{
	const struct part *left = *(struct part *const *)a, *right = *(struct part *const *)b;
	uintptr_t x = address_to_sort_by(left), y = address_to_sort_by(right);

	return x != y ? (x > y) - (x < y) : (int)(left->number - right->number);
}

int pickled_batch_write(struct pickled_batch *self, const struct batch_header *header,
			const void *plain)
{
	int err = append_meta(self, header, sizeof(*header));

	if (err || plain)
		return err ? err : append_meta(self, plain, header->plain_size);
	qsort(self->parts, self->part_count, sizeof(*self->parts), compare_parts);
	for (size_t done = 0; !err && done < self->part_count;) {
		struct region region = find_region(self->parts + done, self->part_count - done);

		err = write_parts(self, region);
		done += region.count;
	}
	return err;
}
