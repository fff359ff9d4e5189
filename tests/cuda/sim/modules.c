/* A module's image is only checked: the code that runs is this library's build of the sources. */
#include "tests/cuda/sim/grid.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct fatbin_header {
	uint32_t magic;
	uint16_t version, header_size;
	uint64_t size;
};

struct CUmod_st {
	const char *image;
	size_t size;
	CUcontext context;
};

/* A CUfunction points at one of these. */
struct function {
	struct CUfunc_st kernel;
	CUcontext context;
	struct function *next;
};

static struct function *functions;

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
	struct fatbin_header header;
	size_t size;

	API(NEEDS_CONTEXT);
	memcpy(&header, image, sizeof(header));
	if (header.magic == 0xba55ed50 && driver_version() / 1000 >= CUDA_VERSION / 1000)
		size = header.header_size + header.size;
	else if (!strncmp(image, ".version 8.0", strlen(".version 8.0")))
		size = strlen(image);
	else
		return CUDA_ERROR_INVALID_IMAGE;
	context_finish(current_context());
	*module = sim_calloc(sizeof(**module));
	**module = (struct CUmod_st){ image, size, current_context() };
	return CUDA_SUCCESS;
}

/* Kernels whose names begin with "test_" are the simulator's own, and need no module. */
CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
	char entry[256], symbol[256];

	snprintf(entry, sizeof(entry), ".entry %s(", name);
	snprintf(symbol, sizeof(symbol), "cusim_kernel_%s", name);

	const struct CUfunc_st *kernel =
		dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), symbol);

	API(NEEDS_CONTEXT);
	if (!kernel || (hmod ? !memmem(hmod->image, hmod->size, entry, strlen(entry))
			     : strncmp(name, "test_", strlen("test_")) != 0))
		return CUDA_ERROR_NOT_FOUND;
	context_finish(current_context());

	struct function *function = sim_calloc(sizeof(*function));

	*function =
		(struct function){ *kernel, hmod ? hmod->context : current_context(), functions };
	functions = function;
	*hfunc = &function->kernel;
	return CUDA_SUCCESS;
}

static const void *find_arguments(CUfunction kernel, void **parameters, void **extra)
{
	if (parameters)
		return extra ? NULL : parameters[0];
	if (!extra || extra[0] != CU_LAUNCH_PARAM_BUFFER_POINTER ||
	    extra[2] != CU_LAUNCH_PARAM_BUFFER_SIZE || extra[4] != CU_LAUNCH_PARAM_END)
		return NULL;
	return *(size_t *)extra[3] == kernel->args_size ? extra[1] : NULL;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
			unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
			unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
			void **extra)
{
	struct grid grid = { f, { gridDimX, gridDimY, 1 }, blockDimX, sharedMemBytes };
	const void *arguments = find_arguments(f, kernelParams, extra);

	API(NEEDS_CONTEXT);
	if (((struct function *)f)->context != current_context())
		return CUDA_ERROR_INVALID_HANDLE;
	if (!arguments || !gridDimX || gridDimX > INT32_MAX || !gridDimY || gridDimY > UINT16_MAX ||
	    gridDimZ != 1 || !blockDimX || blockDimX > f->max_threads || blockDimY != 1 ||
	    blockDimZ != 1 || sharedMemBytes > MAX_SHARED)
		return CUDA_ERROR_INVALID_VALUE;
	memcpy(grid.args, arguments, f->args_size);
	return stream_queue(hStream, (struct work){ grid_run, &grid,
						    offsetof(struct grid, args) + f->args_size });
}
