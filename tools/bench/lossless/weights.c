/* Loading real model weights for the benchmarks of the exact codecs. */
#include "tools/bench/lossless/weights.h"

#include "shmbuf/base/util.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_layer_matrix(const struct shmbuf_entry *entry)
{
	return entry->tensor.rank == 2 && strstr(entry->name, ".h.");
}

bool real_weights(struct shmbuf_tensor *out, enum shmbuf_dtype dtype, uint64_t size)
{
	const char *folder = getenv("SHMBUF_BENCH_DATA");
	int64_t element_size = (int64_t)shmbuf_dtype_size(dtype),
		count = (int64_t)size / element_size;
	struct shmbuf_message model;
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/gpt2.safetensors", folder ? folder : "build/data");
	if (shmbuf_file_load(path, NULL, &model)) {
		bench_skip(shmbuf_last_error());
		return false;
	}
	bench_check(shmbuf_tensor_alloc(out, NULL, dtype, 1, &count));
	for (int64_t done = 0, i = 0; done < count; i++) {
		const struct shmbuf_entry *entry = &model.entries[i % model.count];
		int64_t step = MIN(shmbuf_tensor_count(&entry->tensor), count - done);
		struct shmbuf_tensor from, to;

		if (!is_layer_matrix(entry))
			continue;
		bench_check(shmbuf_tensor_wrap(&from, entry->tensor.data, entry->tensor.dtype, 1,
					       &step));
		bench_check(shmbuf_tensor_wrap(&to, (char *)out->data + done * element_size, dtype,
					       1, &step));
		bench_check(shmbuf_decode(&to, &from, NULL, NULL));
		done += step;
	}
	shmbuf_message_release(&model);
	return true;
}
