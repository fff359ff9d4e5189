/*
 * Loading and launching the embedded kernels. Loading one may wait for all the work on the GPU, so
 * they are all loaded when shmbuf first uses it.
 */
#include "cudadrv/driver.h"
#include "cudadrv/embed/embedded.h"

#include <stdlib.h>
#include <string.h>

static int compare_name(const void *name, const void *kernel)
{
	return strcmp(name, ((const struct embedded_kernel *)kernel)->name);
}

static int load_function(struct gpu *gpu, const struct embedded_kernel *kernel, CUfunction *out)
{
	const struct embedded_module *image = &embedded_modules[kernel->module];

	if (!gpu->modules)
		gpu->modules = calloc(embedded_module_count, sizeof(CUmodule));
	if (!gpu->functions)
		gpu->functions = calloc(embedded_kernel_count, sizeof(CUfunction));
	if (!gpu->modules || !gpu->functions)
		return fail_alloc();

	CUmodule *module = &gpu->modules[kernel->module];
	CUfunction *function = &gpu->functions[kernel - embedded_kernels];
	int err = 0;

	/* A driver cannot read the fatbins of a later major toolkit, but can compile their PTX. */
	if (!*module)
		err = CU(ModuleLoadData, module,
			 cu.version / 1000 < CUDA_VERSION / 1000 ? image->ptx : image->fatbin);
	if (!err && !*function)
		err = CU(ModuleGetFunction, function, *module, kernel->name);
	*out = *function;
	return err;
}

/* cuModuleGetFunction() completes the loading, also where the driver loads lazily. */
void kernels_load(struct gpu *gpu)
{
	CUfunction function;

	pthread_mutex_lock(&gpu->lock);
	for (size_t i = 0; i < embedded_kernel_count && !gpu->kernels_tried; i++)
		if (load_function(gpu, &embedded_kernels[i], &function))
			break;
	gpu->kernels_tried = true;
	pthread_mutex_unlock(&gpu->lock);
}

int gpu_launch(struct gpu_call *call, const struct gpu_launch *launch)
{
	const struct embedded_kernel *kernel =
		bsearch(launch->kernel, embedded_kernels, embedded_kernel_count,
			sizeof(embedded_kernels[0]), compare_name);
	struct gpu *gpu = device_gpu(call->device);
	size_t size = launch->args_size;
	CUfunction function;

	if (!kernel)
		return fail(ENOENT, "this build has no kernel called %s", launch->kernel);
	pthread_mutex_lock(&gpu->lock);
	int err = load_function(gpu, kernel, &function);

	pthread_mutex_unlock(&gpu->lock);

	/* Passed with its size, so that the driver never reads past the caller's struct. */
	void *arguments[] = { CU_LAUNCH_PARAM_BUFFER_POINTER, (void *)launch->args,
			      CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END };

	if (!err)
		err = CU(LaunchKernel, function, launch->blocks, 1, 1, launch->threads, 1, 1,
			 launch->shared_size, call->stream, NULL, arguments);
	return err ? fail_within(err, "cannot run %s on cuda:%d", launch->kernel,
				 SHMBUF_CUDA_ORDINAL(call->device))
		   : 0;
}
