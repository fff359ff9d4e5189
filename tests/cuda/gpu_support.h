/*
 * For tests of GPU code, which run unchanged on the simulated driver and on a real one.
 * A child forked after the first GPU call cannot use a GPU, so fork first.
 */
#ifndef TESTS_CUDA_GPU_SUPPORT_H
#define TESTS_CUDA_GPU_SUPPORT_H

#include "tests/support/support.h"

/* Skip the test, visibly, unless there are `count` GPUs. The simulator has 2 unless told. */
static inline void require_gpus(int count)
{
	if (shmbuf_cuda_device_count() < count)
		skip();
}

/* A contiguous copy of `tensor` on `device`, which may be SHMBUF_CPU. */
static inline struct shmbuf_tensor copy_on(int device, const struct shmbuf_tensor *tensor)
{
	struct shmbuf_pool *pool;
	struct shmbuf_tensor copy;

	assert_ok(shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = device }, &pool));
	assert_ok(shmbuf_tensor_clone(&copy, tensor, pool, NULL));
	return copy;
}

#endif
