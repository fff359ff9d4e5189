/* Measures tensors, and describes them as rows of a report. */
#include "cli/render/render.h"

uint64_t decoded_size(const struct shmbuf_tensor *tensor)
{
	return shmbuf_tensor_count(tensor) * shmbuf_dtype_size(tensor->dtype);
}

bool same_shape(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b)
{
	return a->rank == b->rank && !memcmp(a->shape, b->shape, a->rank * sizeof(*a->shape));
}

json_t *index_by_name(const struct shmbuf_message *message)
{
	json_t *positions = allocated(json_object());

	for (size_t i = 0; i < message->count; i++)
		put(positions, message->entries[i].name, json_amount(i));
	return positions;
}

struct message_size measure_message(const struct shmbuf_message *message)
{
	size_t *ties = NEW_ARRAY(size_t, message->count);
	struct message_size size = { 0 };

	if (shmbuf_file_find_ties(message, ties))
		allocated(NULL);
	for (size_t i = 0; i < message->count; i++) {
		if (ties[i] != i)
			continue;
		size.stored += shmbuf_tensor_nbytes(&message->entries[i].tensor);
		size.decoded += decoded_size(&message->entries[i].tensor);
	}
	free(ties);
	return size;
}

json_t *json_ratio(uint64_t decoded, uint64_t stored)
{
	return stored ? json_real((double)decoded / (double)stored) : json_null();
}

json_t *describe_tensor(const char *name, const struct shmbuf_tensor *tensor, const char *codec,
			uint64_t stored_size)
{
	json_t *shape = json_array();

	for (int axis = 0; axis < tensor->rank; axis++)
		append(shape, json_integer(tensor->shape[axis]));
	return allocated(json_pack("{so ss so ss so so so}", "name", json_text(name), "dtype",
				   shmbuf_dtype_name(tensor->dtype), "shape", shape, "codec", codec,
				   "bytes", json_amount(stored_size), "decoded_bytes",
				   json_amount(decoded_size(tensor)), "ratio",
				   json_ratio(decoded_size(tensor), stored_size)));
}

void add_statistics(json_t *row, const struct shmbuf_tensor *tensor)
{
	struct shmbuf_summary summary;

	if (!shmbuf_dtype_is_computable(tensor->dtype)) {
		put(row, "stats_error",
		    json_format("no statistics for %s", shmbuf_dtype_name(tensor->dtype)));
		return;
	}
	if (shmbuf_tensor_summarize(&summary, tensor)) {
		put(row, "stats_error", json_text(shmbuf_last_error()));
		return;
	}
	put(row, "nan", json_amount(summary.nan));
	put(row, "inf", json_amount(summary.infinite));
	if (!summary.finite)
		return;

	json_t *histogram = json_array();

	for (int bin = 0; bin < SHMBUF_SUMMARY_BINS; bin++)
		append(histogram, json_amount(summary.histogram[bin]));
	put(row, "min", json_figure(summary.min));
	put(row, "max", json_figure(summary.max));
	put(row, "mean", json_figure(summary.mean));
	put(row, "histogram", histogram);
}
