#ifndef CODECS_CAST_HALF_CUH
#define CODECS_CAST_HALF_CUH

#include "codecs/tile.cuh"

DEVICE enum shmbuf_dtype half_dtype_of(int codec)
{
	return codec == SHMBUF_CODEC_FP16 ? SHMBUF_FLOAT16 : SHMBUF_BFLOAT16;
}

template <typename T> DEVICE void encode_half(const struct fixed_args &args)
{
	enum shmbuf_dtype half = half_dtype_of(args.codec);

	EACH_TILE(first, args.source.count) {
		unsigned count = tile_count(first, args.source.count);
		T values[SHARE], sent[SHARE];
		float narrow[SHARE];

		load_source(args.source, first, count, values);
		EACH(i, SHARE)
			narrow[i] = sizeof(T) == 8 ? f32_odd_from_f64(values[i]) : (float)values[i];
		store_floats<HALVES>(half, args.payload + first * 2, count, narrow);
		if (!args.source.residual)
			continue;
		round_share(half, narrow);
		round_share(args.source.dtype, narrow);
		EACH(i, SHARE)
			sent[i] = narrow[i];
		store_residual(args.source, first, count, values, sent);
	}
}

#endif
