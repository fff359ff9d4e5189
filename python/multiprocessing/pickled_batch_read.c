/* Reads the parts of a PickledBatch out of a received message. */
#include "python/multiprocessing/pickled_batch.h"
#include "python/native/tensor/methods.h"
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

/* A pickle is dropped as soon as it has been loaded. */
static bool is_copied(const struct reader *reader, const struct record *record,
		      const struct shmbuf_tensor *sent)
{
	return reader->copy && sent->device == SHMBUF_CPU && record->kind != PART_PICKLE;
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
		    (sent->device != SHMBUF_CPU && record->kind != PART_TORCH))
			return fail_damaged();
		region->device = sent->device;
		bytes = sent->data;
		if (!is_copied(reader, record, sent))
			region->buffer = shmbuf_buffer_ref(sent->buffer);
	}
	if (!bytes)
		return fail_damaged();
	region->data = (void *)bytes;
	if (region->buffer || (record->place == REGION_INLINE && record->kind != PART_TORCH))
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
	if (record->offset > reader->region_size ||
	    (record->kind == PART_TORCH && !reader->region.buffer))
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

static PyObject *read_own_tensor(struct reader *reader, const struct record *record)
{
	const struct shmbuf_tensor *sent = take_tensor(reader);

	if (!sent || !sent->buffer)
		return py_raise(fail_damaged());

	struct shmbuf_tensor own = *sent;

	if (!is_copied(reader, record, sent))
		shmbuf_buffer_ref(own.buffer);
	else if (py_check(tensor_copy_private(&own)))
		return NULL;
	return py_tensor_new(&own);
}

static PyObject *read_part(struct reader *reader, const struct record *record)
{
	struct shmbuf_tensor view;

	if (record->place == REGION_NONE)
		return read_own_tensor(reader, record);
	if (py_check(read_view(reader, record, &view)))
		return NULL;
	if (record->kind == PART_TORCH)
		return py_to_torch(&view, NULL);
	if (!view.buffer)
		return PyByteArray_FromStringAndSize(view.data, tensor_span(&view).high);
	shmbuf_buffer_ref(view.buffer);
	return py_tensor_new(&view);
}

/* Takes `part`. */
static int store_part(PyObject *parts, const struct record *record, PyObject *part)
{
	PyObject *number = NULL;
	int failed;

	if (record->kind == PART_PICKLE || record->kind == PART_BUFFER) {
		failed = PyList_Append(PyTuple_GetItem(parts, record->kind == PART_BUFFER), part);
	} else {
		number = PyLong_FromUnsignedLong(record->number);
		failed = !number || PyDict_SetItem(PyTuple_GetItem(parts, 2), number, part);
	}
	Py_XDECREF(number);
	Py_DECREF(part);
	return failed ? PY_RAISED : 0;
}

const struct batch_header *pickled_batch_header(const struct shmbuf_message *message)
{
	const struct batch_header *header = message->meta;

	if (message->meta_size >= sizeof(*header) &&
	    header->plain_size <= message->meta_size - sizeof(*header))
		return header;
	py_raise(fail_damaged());
	return NULL;
}

PyObject *pickled_batch_read(const struct shmbuf_message *message, bool copy)
{
	struct reader reader = { message, sizeof(struct batch_header), .copy = copy };
	PyObject *parts = pickled_batch_header(message) ? Py_BuildValue("[][]{}") : NULL;
	int err = parts ? 0 : PY_RAISED;

	while (!err && reader.offset < message->meta_size) {
		const struct record *record = take_meta(&reader, sizeof(*record));
		PyObject *part = record ? read_part(&reader, record) : py_raise(fail_damaged());

		err = part ? store_part(parts, record, part) : PY_RAISED;
	}
	shmbuf_tensor_release(&reader.region);
	if (err)
		Py_CLEAR(parts);
	return parts;
}
