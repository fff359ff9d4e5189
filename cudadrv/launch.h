/*
 * Declaring a kernel, in a header that both its .cu file and its C callers include:
 *
 *     struct scale_args { float *out; const float *in; uint64_t count; };
 *     DECLARE_KERNEL(scale, struct scale_args, 256)    // name, argument, threads in a block
 *
 * The .cu file then defines it with `DEFINE_KERNEL(scale) { ... }` (see kernel.cuh), and C gets
 *
 *     int launch_scale(struct gpu_call *call, unsigned blocks, unsigned shared_size,
 *                      struct scale_args args);
 *
 * `shared_size` is that of DYNAMIC_SHARED(); with the static part, at most 48 KiB. The argument (at
 * most 4 KiB) goes by value, since C compilers only warn of a pointer to the wrong struct. To
 * choose a kernel at run time, choose among the launch functions.
 */
#ifndef CUDADRV_LAUNCH_H
#define CUDADRV_LAUNCH_H

#ifdef __cplusplus

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DECLARE_KERNEL(name, type, threads)                                                        \
	typedef type name##_kernel_args;                                                           \
	constexpr unsigned name##_kernel_threads = (threads);

#else

#include <stddef.h>

struct gpu_call;

struct gpu_launch {
	const char *kernel;
	unsigned blocks, threads, shared_size;
	const void *args; /* copied before the launch returns */
	size_t args_size;
};

/* Only for DECLARE_KERNEL(). */
int gpu_launch(struct gpu_call *call, const struct gpu_launch *launch);

#define DECLARE_KERNEL(name, type, threads)                                                        \
	static inline int launch_##name(struct gpu_call *call, unsigned blocks,                    \
					unsigned shared_size, type args)                           \
	{                                                                                          \
		return gpu_launch(call, &(struct gpu_launch){ #name, blocks, threads, shared_size, \
							      &args, sizeof(args) });              \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

#endif
#endif
