/* shmbuf_tensor_copy() on one thread, beside a memcpy() of as many bytes. */
#include "tools/bench/bench.h"

#include <string.h>

struct pair {
	struct shmbuf_tensor to, from;
	size_t size;
};

static void ours(void *context)
{
	struct pair *pair = context;

	bench_check(shmbuf_tensor_copy(&pair->to, &pair->from, NULL));
}

static void plain(void *context)
{
	struct pair *pair = context;

	memcpy(pair->to.data, pair->from.data, pair->size);
}

static void compare(const char *name, enum shmbuf_dtype dtype, int rank, const int64_t *shape,
		    const int *axes)
{
	struct pair pair;

	if (!bench_case("copy/%s", name))
		return;
	bench_check(shmbuf_tensor_zeros(&pair.from, NULL, dtype, rank, shape));
	bench_check(shmbuf_tensor_permute(&pair.from, &pair.from, axes));
	bench_check(shmbuf_tensor_zeros(&pair.to, NULL, dtype, rank, pair.from.shape));
	pair.size = shmbuf_tensor_nbytes(&pair.to);
	bench_compare(ours, "memcpy", plain, &pair);
	shmbuf_tensor_release(&pair.to);
	shmbuf_tensor_release(&pair.from);
}

BENCH_GROUP(copy)
{
	shmbuf_set_num_threads(1);
	compare("64B", SHMBUF_UINT8, 1, (int64_t[]){ 64 }, NULL);
	compare("1MiB", SHMBUF_UINT8, 1, (int64_t[]){ 1 << 20 }, NULL);
	compare("16MiB", SHMBUF_UINT8, 1, (int64_t[]){ 16 << 20 }, NULL);
	compare("64MiB", SHMBUF_UINT8, 1, (int64_t[]){ 64 << 20 }, NULL);
	compare("transpose/float32/512x512", SHMBUF_FLOAT32, 2, (int64_t[]){ 512, 512 }, NULL);
	compare("transpose/float32/4096x4096", SHMBUF_FLOAT32, 2, (int64_t[]){ 4096, 4096 }, NULL);
	compare("transpose/float32/3001x5003", SHMBUF_FLOAT32, 2, (int64_t[]){ 3001, 5003 }, NULL);
	compare("transpose/bfloat16/768x3072", SHMBUF_BFLOAT16, 2, (int64_t[]){ 768, 3072 }, NULL);
	compare("hwc-to-chw/uint8", SHMBUF_UINT8, 3, (int64_t[]){ 224, 224, 3 },
		(int[]){ 2, 0, 1 });
	compare("chw-to-hwc/float32", SHMBUF_FLOAT32, 3, (int64_t[]){ 3, 224, 224 },
		(int[]){ 1, 2, 0 });
}
