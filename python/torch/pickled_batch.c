/* The PickledBatch type, which collects an object's parts and writes them as a message. */
#include "python/torch/pickled_batch.h"
#include "python/native/tensor/methods.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/cuda.h>

#include <stdio.h>
#include <stdlib.h>

/* Once the meta is this long, small regions travel as large ones do. */
#define LONGEST_META (256 * MIB)

/* A region keeps its gaps as they are, unless that takes over this many times the bytes. */
#define MOST_GROWTH 2

struct part {
	struct shmbuf_tensor view;
	PyObject *object, *owner; /* `owner` keeps the memory alive, and `object` its id */
	uint64_t span;		  /* bytes from the first element to the end of the last */
	uint64_t narrow_span;	  /* the same after narrow_gaps() */
	uint32_t number;
	bool is_tensor;
};

/* A run of parts that are sent as one range of bytes. */
struct region {
	struct part **parts;
	size_t count;
	char *start;
	uint64_t size, narrow_size;
};

struct pickled_batch {
	PyObject ob_base;
	struct shmbuf_message message;
	char *meta; /* the sender's `message.meta` */
	size_t meta_capacity;
	struct part **parts;
	size_t part_count;
	PyObject *numbers;	  /* id(object) -> the number of its part */
	bool for_queue;		  /* which carries GPU tensors too */
	uint64_t smallest_shared; /* from here up, PyTorch's shared tensors are pickled */
	shmbuf_stream stream;	  /* NULL unless all its GPU tensors are on one device */
	int stream_device;
};

static PyTypeObject *batch_type;

/*
 * Shrink each gap between a view's elements to one element. That keeps the order of its axes in
 * memory, which of them are expanded, and which are contiguous with the next.
 */
static void narrow_gaps(struct shmbuf_tensor *view)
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

/* Takes `owner`, also on failure. */
static int add_part(struct pickled_batch *self, const struct shmbuf_tensor *view, PyObject *object,
		    PyObject *owner, bool is_tensor)
{
	size_t count = self->part_count;
	struct part *part = malloc(sizeof(*part)), **parts = self->parts;

	if (part && !(count & (count - 1)))
		parts = reallocarray(parts, MAX(2 * count, 1), sizeof(*parts));
	if (!part || !parts) {
		free(part);
		Py_DECREF(owner);
		return fail_alloc();
	}

	part->view = *view;
	part->object = Py_NewRef(object);
	part->owner = owner;
	part->span = part->narrow_span = tensor_span(view).high;
	part->number = count;
	part->is_tensor = is_tensor;
	if (!shmbuf_tensor_is_contiguous(view)) {
		struct shmbuf_tensor narrow = *view;

		narrow_gaps(&narrow);
		part->narrow_span = MIN((uint64_t)tensor_span(&narrow).high, part->span);
	}
	self->parts = parts;
	parts[self->part_count++] = part;
	return 0;
}

static int add_bytes(struct pickled_batch *self, PyObject *object)
{
	struct shmbuf_tensor bytes;
	Py_buffer view;

	/* The pickle is a bytes object, and a PickleBuffer keeps its memory exported. */
	if (PyObject_GetBuffer(object, &view, PyBUF_ANY_CONTIGUOUS))
		return PY_RAISED;

	int err = shmbuf_tensor_wrap(&bytes, view.buf, SHMBUF_UINT8, 1, &(int64_t){ view.len });

	PyBuffer_Release(&view);
	return err ? err : add_part(self, &bytes, object, Py_NewRef(object), false);
}

static shmbuf_stream stream_on(const struct pickled_batch *self, int device)
{
	return device == self->stream_device ? self->stream : NULL;
}

/* Have the put wait for what is queued on `filler` now. */
static int order_after(struct pickled_batch *self, int device, shmbuf_stream filler)
{
	int first = self->stream_device, err = 0;

	if (first == SHMBUF_CPU) {
		self->stream_device = device;
		self->stream = filler;
	} else if (first != device && self->stream) {
		err = shmbuf_cuda_stream_wait(first, NULL, first, self->stream);
		self->stream = NULL;
	}
	if (err || filler == stream_on(self, device))
		return err;
	return shmbuf_cuda_stream_wait(device, stream_on(self, device), device, filler);
}

static int order_after_torch(struct pickled_batch *self, int device)
{
	PyObject *handle = py_support("torch_stream", "(i)", SHMBUF_CUDA_ORDINAL(device));
	shmbuf_stream stream = NULL;
	int err = handle ? py_to_stream(handle, &stream) : PY_RAISED;

	Py_XDECREF(handle);
	return err ? err : order_after(self, device, stream);
}

/* Adds nothing for one on the host, which is pickled. */
static int add_own_tensor(struct pickled_batch *self, PyObject *object)
{
	struct shmbuf_tensor view;
	struct py_call call;

	if (!self->for_queue || tensor_of(object)->device == SHMBUF_CPU)
		return 0;

	int err = py_begin(&call, NULL);

	if (!err)
		err = py_input(&call, object, &view);
	if (!err)
		err = order_after(self, view.device, call.stream);
	if (!err)
		err = add_part(self, &view, object, Py_NewRef(object), false);
	if (!err) {
		shmbuf_buffer_ref(view.buffer);
		tensor_base(py_as_tensor(object))->sent_as_copy = true;
	}
	return py_end(&call, err);
}

/* Adds nothing for a tensor that is left to the pickler. */
static int add_tensor(struct pickled_batch *self, PyObject *object)
{
	struct shmbuf_tensor view;
	PyObject *owner;
	int found = plain_tensor_describe(object, self->for_queue && shmbuf_cuda_is_built(), &view,
					  &owner);

	if (found <= 0)
		return found;
	if (view.device != SHMBUF_CPU) {
		int err = add_part(self, &view, object, owner, true);

		return err ? err : order_after_torch(self, view.device);
	}
	if (shmbuf_tensor_nbytes(&view) < self->smallest_shared || !torch_is_shared(object))
		return add_part(self, &view, object, owner, true);
	Py_DECREF(owner);
	return PyErr_Occurred() ? PY_RAISED : 0;
}

static PyObject *add_object(struct pickled_batch *self, PyObject *object, PyObject *key)
{
	size_t count = self->part_count;
	int err;

	if ((PyObject *)Py_TYPE(object) == torch_tensor_type)
		err = add_tensor(self, object);
	else if (py_as_tensor(object))
		err = add_own_tensor(self, object);
	else
		err = add_bytes(self, object);
	if (err || self->part_count == count)
		return py_none_or_raise(err);

	PyObject *number = PyLong_FromSize_t(count);

	if (number && PyDict_SetItem(self->numbers, key, number))
		Py_CLEAR(number);
	return number;
}

static PyObject *add(PyObject *batch, PyObject *object)
{
	struct pickled_batch *self = (struct pickled_batch *)batch;
	PyObject *type = (PyObject *)Py_TYPE(object);

	if (type != torch_tensor_type && type != pickle_buffer_type && !py_as_tensor(object))
		Py_RETURN_NONE;

	PyObject *key = PyLong_FromVoidPtr(object);

	if (!key)
		return NULL;

	PyObject *known = PyDict_GetItem(self->numbers, key);
	PyObject *number = known ? Py_NewRef(known) : add_object(self, object, key);

	Py_DECREF(key);
	return number;
}

static int append_meta(struct pickled_batch *self, const void *bytes, size_t size)
{
	size_t start = self->message.meta_size, end = start + round_up(size, 8);

	if (!size)
		return 0;
	if (end > self->meta_capacity) {
		char *grown = realloc(self->meta, 2 * end + KIB);

		if (!grown)
			return fail_alloc();
		self->message.meta = self->meta = grown;
		self->meta_capacity = 2 * end + KIB;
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
	return add_entry(self, bytes);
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

		head.record = (struct record){ region->size,   (char *)view->data - region->start,
					       part->number,   place,
					       view->dtype,    view->rank,
					       part->is_tensor };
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

		if (!next->is_tensor || !next->span || offset >= region.size ||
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

	if (py_as_tensor(first->object)) {
		struct record record = { .number = first->number, .place = REGION_NONE };
		int err = append_meta(self, &record, sizeof(record));

		return err ? err : add_entry(self, first->view);
	}

	bool aligned = region.count == 1 || align_region(&region);
	struct shmbuf_buffer *block = first->is_tensor && region.narrow_size > LARGEST_INLINE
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

/* Tensors with elements come first, by address. Nothing else shares a region. */
static int compare_parts(const void *a, const void *b)
{
	const struct part *left = *(struct part *const *)a, *right = *(struct part *const *)b;
	uintptr_t x = left->is_tensor && left->span ? (uintptr_t)left->view.data : UINTPTR_MAX;
	uintptr_t y = right->is_tensor && right->span ? (uintptr_t)right->view.data : UINTPTR_MAX;

	return (x > y) - (x < y);
}

static PyObject *finish(PyObject *batch, PyObject *pickle)
{
	struct pickled_batch *self = (struct pickled_batch *)batch;
	int err = add_bytes(self, pickle);

	if (!err)
		qsort(self->parts, self->part_count, sizeof(*self->parts), compare_parts);
	for (size_t done = 0; !err && done < self->part_count;) {
		struct region region = find_region(self->parts + done, self->part_count - done);

		err = write_parts(self, region);
		done += region.count;
	}
	return err ? py_raise(err) : PyLong_FromSize_t(self->part_count - 1);
}

static PyObject *read_parts(PyObject *batch, PyObject *copy)
{
	return pickled_batch_read(&((struct pickled_batch *)batch)->message, copy == Py_True);
}

struct shmbuf_message *pickled_batch_message(PyObject *batch)
{
	if (Py_TYPE(batch) == batch_type)
		return &((struct pickled_batch *)batch)->message;
	py_raise_type("batch", "a PickledBatch", batch);
	return NULL;
}

shmbuf_stream pickled_batch_stream(PyObject *batch)
{
	return ((struct pickled_batch *)batch)->stream;
}

static void batch_dealloc(PyObject *batch)
{
	struct pickled_batch *self = (struct pickled_batch *)batch;

	shmbuf_message_release(&self->message);
	for (size_t i = 0; i < self->part_count; i++) {
		shmbuf_tensor_release(&self->parts[i]->view);
		Py_DECREF(self->parts[i]->object);
		Py_DECREF(self->parts[i]->owner);
		free(self->parts[i]);
	}
	free(self->parts);
	free(self->meta);
	Py_XDECREF(self->numbers);
	py_free(self);
}

PyObject *pickled_batch_new(void)
{
	return PyType_GenericAlloc(batch_type, 0);
}

static PyObject *batch_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments,
			   PyObject *Py_UNUSED(keywords))
{
	uint64_t smallest_shared = UINT64_MAX;
	int for_queue;

	if (!PyArg_ParseTuple(arguments, "p|K", &for_queue, &smallest_shared) || load_torch())
		return NULL;

	struct pickled_batch *self = (struct pickled_batch *)pickled_batch_new();

	if (!self)
		return NULL;
	self->for_queue = for_queue;
	self->smallest_shared = smallest_shared;
	self->numbers = PyDict_New();
	if (!self->numbers)
		Py_CLEAR(self);
	return (PyObject *)self;
}

int pickled_batch_init(PyObject *module)
{
	static PyMethodDef methods[] = {
		{ "add", add, METH_O },
		{ "finish", finish, METH_O },
		{ "parts", read_parts, METH_O },
		{ NULL },
	};
	static PyType_Slot slots[] = {
		{ Py_tp_new, batch_new },
		{ Py_tp_dealloc, batch_dealloc },
		{ Py_tp_methods, methods },
		{ 0 },
	};
	static PyType_Spec spec = { "shmbuf.torch._native.PickledBatch",
				    sizeof(struct pickled_batch), 0, Py_TPFLAGS_DEFAULT, slots };

	batch_type = py_add_type(module, &spec);
	if (!batch_type)
		return PY_RAISED;
	return PyModule_AddIntConstant(module, "LARGEST_INLINE", LARGEST_INLINE);
}
