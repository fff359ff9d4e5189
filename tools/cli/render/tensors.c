#include "tools/cli/render/tensors.h"

#include "tools/cli/files.h"

json_t *json_ratio(uint64_t decoded, uint64_t stored)
{
	return stored ? json_real((double)decoded / (double)stored) : json_null();
}

json_t *describe_tensor(const char *name, const struct shmbuf_tensor *tensor, const char *codec,
			uint64_t stored_size)
{
	json_t *shape = json_array();

	for (int axis = 0; axis < tensor->rank; axis++)
		json_array_append_new(shape, json_integer(tensor->shape[axis]));
	return allocated(json_pack("{so ss so ss so so so}", "name", json_text(name), "dtype",
				   shmbuf_dtype_name(tensor->dtype), "shape", shape, "codec", codec,
				   "bytes", json_amount(stored_size), "decoded_bytes",
				   json_amount(decoded_size(tensor)), "ratio",
				   json_ratio(decoded_size(tensor), stored_size)));
}

json_t *describe_tensors(const struct shmbuf_message *message)
{
	json_t *rows = json_array();

	for (size_t i = 0; i < message->count; i++) {
		const struct shmbuf_tensor *tensor = &message->entries[i].tensor;

		json_array_append_new(rows, describe_tensor(message->entries[i].name, tensor,
							    shmbuf_codec_name(tensor->codec),
							    shmbuf_tensor_nbytes(tensor)));
	}
	return rows;
}

void print_tensors(const json_t *rows)
{
	static const struct column columns[] = {
		{ "NAME", "name" },
		{ "DTYPE", "dtype" },
		{ "SHAPE", "shape", CELL_SHAPE },
		{ "CODEC", "codec" },
		{ "SIZE", "bytes", CELL_BYTES },
		{ "RATIO", "ratio", CELL_FIGURE },
		{ "HELD BY", "holders", CELL_PROCESSES },
		{ "STATE", "state" },
		{ "FOR", "seconds", CELL_SECONDS },
		{ "ID", "id" },
		{ 0 },
	};

	print_table(stdout, "Tensors", columns, rows, 0);
}
