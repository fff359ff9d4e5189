/* The GPU kernels of the lossy encoders. */
#include "cudadrv/kernel.cuh"

#include "codecs/scaled/scaled.cuh"
#include "codecs/sparse/sparse.cuh"

template <typename T> DEVICE void encode_half(const struct fixed_args &args)
{
	enum shmbuf_dtype half = half_dtype_of(args.codec);
	T limit = args.source.residual ? (T)half_limit(half, args.source.dtype) : (T)INFINITY;

	EACH_TILE(first, args.source.count) {
		unsigned count = tile_count(first, args.source.count);
		T values[SHARE], sent[SHARE];
		float narrow[SHARE];

		load_source(args.source, first, count, values);
		EACH(i, SHARE) {
			T value = is_finite(values[i]) ? fmin(fmax(values[i], -limit), limit)
						       : values[i];

			narrow[i] = sizeof(T) == 8 ? f32_odd_from_f64(value) : (float)value;
		}
		store_floats<HALVES, SHARE>(half, args.payload + first * 2, share_of(count),
					    narrow);
		if (!args.source.residual)
			continue;
		round_share(half, narrow);
		round_share(args.source.dtype, narrow);
		EACH(i, SHARE)
			sent[i] = narrow[i];
		store_residual(args.source, first, count, values, sent);
	}
}

#define DEFINE_F32_AND_F64(name)                                                                   \
	DEFINE_KERNEL(name##_f32)                                                                  \
	{                                                                                          \
		name<float>(args);                                                                 \
	}                                                                                          \
	DEFINE_KERNEL(name##_f64)                                                                  \
	{                                                                                          \
		name<double>(args);                                                                \
	}

DEFINE_F32_AND_F64(encode_half)
DEFINE_F32_AND_F64(encode_scaled)
DEFINE_F32_AND_F64(encode_int4)
DEFINE_F32_AND_F64(scan_sparse)
DEFINE_F32_AND_F64(find_peak)

DEFINE_KERNEL(list_entries)
{
	list_marks(args);
}
