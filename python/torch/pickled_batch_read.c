/* Reads the parts of a PickledBatch out of a received message. */
#include "python/native/tensor/methods.h"
#include "python/torch/pickled_batch.h"
#include "shmbuf/tensor/tensor.h"

/* The receiver's place in a message. The meta is this process's copy, but is not trusted. */
struct reader {
	const struct shmbuf_message *message;
	size_t offset, tensors_used;
	bool copy;		     /* large regions too */
	struct shmbuf_tensor region; /* only `data`, `device` and `buffer` are used */
	uint64_t region_size;
};

static int fail_damaged(void)
{
	return fail(EBADMSG, "the object that was received is damaged");
}

static const void *take_meta(struct reader *reader, uint64_t size)
{
	size_t left = reader->message->meta_size - reader->offset;
	const char *start = (const char *)reader->message->meta + reader->offset;

	if (size > left || round_up(size, 8) > left)
		return NULL;
	reader->offset += round_up(size, 8);
	return start;
}

static const struct shmbuf_tensor *take_tensor(struct reader *reader)
{
	const struct shmbuf_message *message = reader->message;

	return reader->tensors_used < message->count
		       ? &message->entries[reader->tensors_used++].tensor
		       : NULL;
}

/* Inline bytes stay in the meta, without a buffer. */
static int read_region(struct reader *reader, const struct record *record)
{
	struct shmbuf_tensor *region = &reader->region;
	uint64_t size = record->region_size;
	const void *bytes = NULL;

	shmbuf_tensor_release(region);
	reader->region_size = size;
	region->device = SHMBUF_CPU;
	if (record->place == REGION_INLINE) {
		bytes = take_meta(reader, size);
	} else {
		const struct shmbuf_tensor *sent = take_tensor(reader);

		if (!sent || !shmbuf_tensor_is_contiguous(sent) ||
		    shmbuf_tensor_nbytes(sent) != size ||
		    (sent->device != SHMBUF_CPU && (reader->copy || !record->is_tensor)))
			return fail_damaged();
		region->device = sent->device;
		bytes = sent->data;
		region->buffer = reader->copy ? NULL : shmbuf_buffer_ref(sent->buffer);
	}
	if (!bytes)
		return fail_damaged();
	region->data = (void *)bytes;
	if (region->buffer || (record->place == REGION_INLINE && !record->is_tensor))
		return 0;

	int err = tensor_attach_private(region, size);

	if (!err)
		PY_UNLOCKED_IF(size >= PY_SMALL_WORK, memcpy(region->data, bytes, size));
	return err;
}

/* Leaves `out` borrowing the reader's region. */
static int read_view(struct reader *reader, const struct record *record, struct shmbuf_tensor *out)
{
	const int64_t *axes = take_meta(reader, record->rank * sizeof(int64_t) * 2);

	if (!axes || tensor_describe(out, record->dtype, record->rank, axes))
		return fail_damaged();
	memcpy(out->strides, axes + record->rank, record->rank * sizeof(*axes));

	int err = record->place == REGION_PREVIOUS ? 0 : read_region(reader, record);

	if (err)
		return err;
	if (record->offset > reader->region_size || (record->is_tensor && !reader->region.buffer))
		return fail_damaged();
	out->data = (char *)reader->region.data + record->offset;
	out->device = reader->region.device;
	if (shmbuf_tensor_check(out))
		return fail_damaged();

	struct byte_span span = tensor_span(out);

	out->buffer = reader->region.buffer;
	if (span.low < 0 || (uint64_t)span.high > reader->region_size - record->offset)
		return fail_damaged();
	return 0;
}

static int read_own_tensor(struct reader *reader, struct shmbuf_tensor *out)
{
	const struct shmbuf_tensor *sent = take_tensor(reader);

	if (!sent || !sent->buffer)
		return fail_damaged();
	*out = *sent;
	return 0;
}

static int read_part(struct reader *reader, PyObject *parts)
{
	const struct record *record = take_meta(reader, sizeof(*record));
	struct shmbuf_tensor view;
	PyObject *part;

	if (!record)
		return fail_damaged();

	int err = record->place == REGION_NONE ? read_own_tensor(reader, &view)
					       : read_view(reader, record, &view);

	if (err)
		return err;
	if (record->is_tensor) {
		part = py_to_torch(&view, NULL);
	} else if (view.buffer) {
		shmbuf_buffer_ref(view.buffer);
		part = py_tensor_new(&view);
	} else {
		part = PyByteArray_FromStringAndSize(view.data, tensor_span(&view).high);
	}

	PyObject *number = part ? PyLong_FromUnsignedLong(record->number) : NULL;

	err = number && !PyDict_SetItem(parts, number, part) ? 0 : PY_RAISED;
	Py_XDECREF(number);
	Py_XDECREF(part);
	return err;
}

PyObject *pickled_batch_read(const struct shmbuf_message *message, bool copy)
{
	struct reader reader = { message, .copy = copy };
	PyObject *parts = PyDict_New();
	int err = parts ? read_part(&reader, parts) : PY_RAISED;

	while (!err && reader.offset < reader.message->meta_size)
		err = read_part(&reader, parts);
	shmbuf_tensor_release(&reader.region);
	if (!err)
		return parts;
	Py_XDECREF(parts);
	return py_raise(err);
}
