/* The kernels, as embed.py lays them out. */
#ifndef CUDADRV_EMBEDDED_H
#define CUDADRV_EMBEDDED_H

#include <stddef.h>

struct embedded_module {
	const char *fatbin;
	const char *ptx; /* the text inside it */
};

struct embedded_kernel {
	const char *name;
	size_t module;
};

extern const struct embedded_module embedded_modules[];
extern const size_t embedded_module_count;

/* Sorted by name. */
extern const struct embedded_kernel embedded_kernels[];
extern const size_t embedded_kernel_count;

#endif
