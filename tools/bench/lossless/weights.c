/* Model weights, real or made up, for the benchmarks of the exact codecs. */
#include "tools/bench/lossless/weights.h"

#include "shmbuf/base/util.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ROW 768

static bool is_layer_matrix(const struct shmbuf_entry *entry)
{
	return entry->tensor.rank == 2 && strstr(entry->name, ".h.");
}

static const char *model_path(void)
{
	static char path[PATH_MAX];
	const char *folder = getenv("SHMBUF_BENCH_DATA");

	snprintf(path, sizeof(path), "%s/gpt2.safetensors", folder ? folder : "build/data");
	return path;
}

bool has_real_weights(void)
{
	return !access(model_path(), R_OK);
}

static double normal(unsigned short seed[3])
{
	double radius = sqrt(-2 * log(1 - erand48(seed)));

	return radius * cos(2 * M_PI * erand48(seed));
}

void made_up_weights(struct shmbuf_tensor *out, enum shmbuf_dtype dtype, uint64_t size)
{
	int64_t count = (int64_t)(size / shmbuf_dtype_size(dtype));
	unsigned short seed[3] = { 1, 2, 3 };
	struct shmbuf_tensor values;
	double deviation = 0;

	bench_check(shmbuf_tensor_alloc(&values, NULL, SHMBUF_FLOAT32, 1, &count));
	for (int64_t i = 0; i < count; i++) {
		if (i % ROW == 0)
			deviation = 0.1 * exp(0.3 * normal(seed));
		((float *)values.data)[i] = (float)(deviation * normal(seed));
	}
	*out = (struct shmbuf_tensor){ 0 };
	bench_check(shmbuf_cast(out, &values, dtype, NULL, NULL));
	shmbuf_tensor_release(&values);
}

bool real_weights(struct shmbuf_tensor *out, enum shmbuf_dtype dtype, uint64_t size)
{
	int64_t element_size = (int64_t)shmbuf_dtype_size(dtype),
		count = (int64_t)size / element_size;
	struct shmbuf_message model;

	if (shmbuf_file_load(model_path(), NULL, &model)) {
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
