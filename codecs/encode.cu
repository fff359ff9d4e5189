#include "cudadrv/kernel.cuh"

#include "codecs/cast/half.cuh"
#include "codecs/scaled/scaled.cuh"
#include "codecs/sparse/sparse.cuh"

/* The pair that encode_launch() chooses from. */
#define ENCODING_KERNELS(name, type)                                                               \
	KERNEL(name##_f32, type, TILE_THREADS)                                                     \
	{                                                                                          \
		name<float>(args);                                                                 \
	}                                                                                          \
	KERNEL(name##_f64, type, TILE_THREADS)                                                     \
	{                                                                                          \
		name<double>(args);                                                                \
	}

ENCODING_KERNELS(encode_half, struct fixed_args)
ENCODING_KERNELS(encode_scaled, struct fixed_args)
ENCODING_KERNELS(scan_steps, struct steps_args)
ENCODING_KERNELS(find_peak, struct steps_args)

KERNEL(list_steps, struct steps_args, TILE_THREADS)
{
	list_marks(args);
}
