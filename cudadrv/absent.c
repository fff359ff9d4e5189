/* Stands in for this folder in a build without the CUDA toolkit. */
#include "cudadrv/completion.h"
#include "shmbuf/error.h"
#include "shmbuf/gpu_hooks.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static int no_gpu(void)
{
	return fail(ENODEV, "this build of shmbuf has no CUDA support");
}

static int headroom(int device, uint64_t *available, uint64_t *total)
{
	return no_gpu();
}

static int refuse_segment(struct segment *segment)
{
	return no_gpu();
}

static int numa_node(int device, int *node)
{
	return no_gpu();
}

static int copy(struct shmbuf_tensor *to, const struct shmbuf_tensor *from, shmbuf_stream stream)
{
	return no_gpu();
}

const struct gpu_hooks gpu_hooks = {
	.memory = { .headroom = headroom, .import = refuse_segment },
	.numa_node = numa_node,
	.pin = refuse_segment,
	.copy = copy,
};

int completion_area_open(int device, void *pages, size_t size, struct completion_area **out)
{
	return no_gpu();
}

int completion_signal(struct completion_area *area, int device, shmbuf_stream stream,
		      _Atomic uint32_t *word, uint32_t value)
{
	return no_gpu();
}

int completion_health(struct completion_area *area)
{
	return no_gpu();
}

void completion_area_close(struct completion_area *area)
{
}
