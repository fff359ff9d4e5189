/* `lossless` on one thread beside a memcpy(). bench_lossless.py sets it beside Blosc2 and ZipNN. */
#include "shmbuf/base/util.h"
#include "tools/bench/lossless/weights.h"

#include <string.h>

struct job {
	struct shmbuf_tensor raw, encoded, decoded;
};

static void encode(void *context)
{
	struct job *job = context;

	shmbuf_tensor_release(&job->encoded);
	bench_check(shmbuf_encode(&job->encoded, &job->raw, "lossless", NULL));
}

static void decode(void *context)
{
	struct job *job = context;

	bench_check(shmbuf_decode(&job->decoded, &job->encoded, NULL, NULL));
}

static void copy(void *context)
{
	struct job *job = context;

	memcpy(job->decoded.data, job->raw.data, shmbuf_tensor_nbytes(&job->raw));
}

static void compare(const char *verb, void (*run)(void *context), enum shmbuf_dtype dtype,
		    uint64_t size, const char *size_name)
{
	struct job job = { 0 };

	if (!bench_case("lossless/%s/%s/%s", verb, shmbuf_dtype_name(dtype), size_name) ||
	    !real_weights(&job.raw, dtype, size))
		return;
	encode(&job);
	decode(&job);
	bench_compare(run, "memcpy", copy, &job);
	if (run == encode)
		bench_report_amount("of the size", (double)job.encoded.encoded_size / (double)size,
				    "raw", 1);
	shmbuf_tensor_release(&job.raw);
	shmbuf_tensor_release(&job.encoded);
	shmbuf_tensor_release(&job.decoded);
}

BENCH_GROUP(lossless)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_BFLOAT16, SHMBUF_FLOAT16,
						    SHMBUF_FLOAT32 };

	shmbuf_set_num_threads(1);
	for (size_t i = 0; i < ARRAY_SIZE(dtypes); i++) {
		compare("encode", encode, dtypes[i], MIB, "1MiB");
		compare("decode", decode, dtypes[i], MIB, "1MiB");
		compare("encode", encode, dtypes[i], 64 * MIB, "64MiB");
		compare("decode", decode, dtypes[i], 64 * MIB, "64MiB");
	}
	compare("encode", encode, SHMBUF_BFLOAT16, GIB, "1GiB");
	compare("decode", decode, SHMBUF_BFLOAT16, GIB, "1GiB");
}
