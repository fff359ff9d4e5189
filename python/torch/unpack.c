/* Turns a received parcel into its parts. The meta is this process's copy, but is not trusted. */
#include "python/torch/parcel.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

struct reader {
	const struct shmbuf_message *message;
	size_t offset;	    /* in the meta */
	size_t large_count; /* of the tensors used so far */
};

int tensor_attach_private(struct shmbuf_tensor *tensor, uint64_t size)
{
	/* PyTorch aligns its own tensors so. aligned_alloc() takes several times as long. */
	char *memory = malloc(size + CACHE_LINE);

	if (!memory)
		return fail_alloc();
	tensor->data = memory + -(uintptr_t)memory % CACHE_LINE;

	int err = shmbuf_buffer_wrap(tensor->data, size, SHMBUF_CPU, free, memory, &tensor->buffer);

	if (err)
		free(memory);
	return err;
}

static int fail_damaged(void)
{
	return fail(EBADMSG, "the object that was received is damaged");
}

static const char *take(struct reader *reader, uint64_t size)
{
	size_t left = reader->message->meta_size - reader->offset;
	const char *start = (const char *)reader->message->meta + reader->offset;

	if (size > left || round_up(size, 8) > left)
		return NULL;
	reader->offset += round_up(size, 8);
	return start;
}

static int read_layout(struct reader *reader, struct part_record *record, struct shmbuf_tensor *out)
{
	const char *start = take(reader, sizeof(*record));
	int64_t shape[SHMBUF_MAX_RANK];

	if (!start)
		return fail_damaged();
	memcpy(record, start, sizeof(*record));

	size_t axes = record->rank * sizeof(int64_t);

	if (record->rank > SHMBUF_MAX_RANK || !(start = take(reader, 2 * axes)))
		return fail_damaged();
	memcpy(shape, start, axes);
	if (tensor_describe(out, record->dtype, record->rank, shape))
		return fail_damaged();
	memcpy(out->strides, start + axes, axes);
	return 0;
}

/* Leaves `out` borrowing the message's memory, with a buffer if the part is a large one. */
static int read_part(struct reader *reader, struct part_record *record, struct shmbuf_tensor *out)
{
	int err = read_layout(reader, record, out);

	if (err)
		return err;
	if (!record->is_large) {
		out->data = (char *)take(reader, record->size);
	} else if (reader->large_count < reader->message->count) {
		const struct shmbuf_tensor *payload =
			&reader->message->entries[reader->large_count++].tensor;

		if (payload->device != SHMBUF_CPU || !shmbuf_tensor_is_contiguous(payload) ||
		    shmbuf_tensor_nbytes(payload) != record->size)
			return fail_damaged();
		out->data = payload->data;
		out->buffer = payload->buffer;
	}

	/* The meta aligns its parts to 8 bytes only, so the check is made on a better address. */
	struct shmbuf_tensor probe = *out;

	probe.data = (void *)CACHE_LINE;
	probe.buffer = NULL;
	if (!out->data || shmbuf_tensor_check(&probe))
		return fail_damaged();

	struct byte_span span = tensor_span(out);

	return span.low < 0 || (uint64_t)span.high > record->size ? fail_damaged() : 0;
}

static PyObject *unpack_part(struct reader *reader, bool copy)
{
	struct part_record record;
	struct shmbuf_tensor tensor;
	int err = read_part(reader, &record, &tensor);

	if (err)
		return py_raise(err);

	const void *bytes = tensor.data;

	if (!record.is_large && !record.is_tensor)
		return PyByteArray_FromStringAndSize(bytes, (Py_ssize_t)record.size);
	if (record.is_large && !copy)
		shmbuf_buffer_ref(tensor.buffer);
	else if (!(err = tensor_attach_private(&tensor, record.size)))
		PY_UNLOCKED_IF(record.is_large, memcpy(tensor.data, bytes, record.size));
	if (err)
		return py_raise(err);
	if (!record.is_tensor)
		return py_tensor_new(&tensor);

	PyObject *result = py_to_torch(&tensor, NULL);

	shmbuf_tensor_release(&tensor);
	return result;
}

PyObject *parcel_unpack(const struct shmbuf_message *message, bool copy)
{
	struct reader reader = { .message = message };
	PyObject *parts = message->meta_size ? PyList_New(0) : py_raise(fail_damaged());

	while (parts && reader.offset < message->meta_size) {
		PyObject *part = unpack_part(&reader, copy);

		if (!part || PyList_Append(parts, part))
			Py_CLEAR(parts);
		Py_XDECREF(part);
	}
	return parts;
}
