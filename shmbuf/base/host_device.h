/* Marks a function in a header that both C files and kernels include. */
#ifndef SHMBUF_BASE_HOST_DEVICE_H
#define SHMBUF_BASE_HOST_DEVICE_H

#ifdef __CUDACC__
#define HOST_DEVICE static __device__ __forceinline__
#else
#define HOST_DEVICE static inline
#endif

#endif
