/* The part of vec.h for any little-endian CPU. The compiler turns it into SSE2 or NEON. */
typedef uint8_t narrow_u8 __attribute__((vector_size(LANES)));
typedef int8_t narrow_i8 __attribute__((vector_size(LANES)));
typedef uint16_t narrow_u16 __attribute__((vector_size(2 * LANES)));
typedef int16_t narrow_i16 __attribute__((vector_size(2 * LANES)));

VEC vi32 vi32_min(vi32 a, vi32 b)
{
	return vi32_select(a < b, a, b);
}

VEC vf32 vf32_min(vf32 a, vf32 b)
{
	return vf32_select(a < b, a, b);
}

VEC vi32 vi32_max(vi32 a, vi32 b)
{
	return vi32_select(a > b, a, b);
}

VEC vf32 vf32_max(vf32 a, vf32 b)
{
	return vf32_select(a > b, a, b);
}

VEC int32_t vi32_largest(vi32 v)
{
	v = vi32_max(v, __builtin_shufflevector(v, v, 2, 3, 0, 1));
	return v[0] > v[1] ? v[0] : v[1];
}

VEC vi32 vi32_round(vf32 v)
{
	/* From 2^23 up, a float has no fraction. */
	vf32 unit = (vf32)(((vu32)v & F32_SIGN) | f32_bits(0x1p23F));

	return __builtin_convertvector(vf32_select(vf32_abs(v) < 0x1p23F, v + unit - unit, v),
				       vi32);
}

VEC vi32 vi32_load_u8(const void *from)
{
	return __builtin_convertvector(VEC_AT(narrow_u8, from), vi32);
}

VEC vi32 vi32_load_i8(const void *from)
{
	return __builtin_convertvector(VEC_AT(narrow_i8, from), vi32);
}

VEC vi32 vi32_load_u16(const void *from)
{
	return __builtin_convertvector(VEC_AT(narrow_u16, from), vi32);
}

VEC vi32 vi32_load_i16(const void *from)
{
	return __builtin_convertvector(VEC_AT(narrow_i16, from), vi32);
}

VEC vf32 vf32_add_exact_product(vf32 v, vf32 a, float b)
{
	return v + a * b;
}

VEC vi32 pack_low_halves(vi32 a, vi32 b)
{
	typedef uint16_t halves __attribute__((vector_size(VEC_BYTES)));

	return (vi32)__builtin_shufflevector((halves)a, (halves)b, 0, 2, 4, 6, 8, 10, 12, 14);
}

VEC vi32 vi32_pack_within(enum shmbuf_dtype dtype, const vi32 *v)
{
	typedef uint8_t bytes __attribute__((vector_size(VEC_BYTES)));
	vi32 low = pack_low_halves(v[0], v[1]);

	if (element_size(dtype) == 2)
		return low;
	return (vi32)__builtin_shufflevector((bytes)low, (bytes)pack_low_halves(v[2], v[3]), 0, 2,
					     4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}

VEC vi32 vi32_pack_float8(const vi32 *sums, const vf32 *signs, int fraction)
{
	vi32 codes[4];

	for (size_t i = 0; i < 4; i++)
		codes[i] = (sums[i] + (sums[i] >> (23 - fraction))) | ((vi32)signs[i] >> 24 & 0x80);
	return vi32_pack_within(SHMBUF_UINT8, codes);
}

VEC vi32 vf32_small_float_sum(vf32 magnitude, int fraction, int bias);

/* A code in the low half of each lane. */
VEC vi32 vf32_to_f16(vf32 v)
{
	vi32 magnitude = (vi32)vf32_abs(v);
	vi32 sum = vf32_small_float_sum((vf32)vi32_min(magnitude, (vi32)vf32_all(65536)), 10, 15);

	return (((sum + (sum >> 13)) | (magnitude > (int32_t)F32_INFINITY)) & 0x7fff) |
	       ((vi32)v >> 16 & 0x8000);
}

VEC vf32 from_halves(vi32 codes)
{
	vi32 magnitude = codes & 0x7fff;
	vi32 normal =
		((magnitude << 13) + (112 << 23)) | ((magnitude >= 0x7c00) & (int32_t)F32_INFINITY);
	vi32 subnormal = (vi32)(vf32_from_i32(magnitude) * 0x1p-24F);

	return (vf32)((vu32)vi32_select(magnitude < 0x400, subnormal, normal) |
		      (vu32)(codes & 0x8000) << 16);
}

VEC vf32 vf32_round_to_f16(vf32 v)
{
	return from_halves(vf32_to_f16(v));
}

VEC vf32 vf32_load_f16(const void *from)
{
	return from_halves(vi32_load_u16(from));
}

VEC vi32 vf32_pack_f16(vf32 a, vf32 b)
{
	return pack_low_halves(vf32_to_f16(a), vf32_to_f16(b));
}

VEC vf32 vf32_load_e5m2(const void *from)
{
	return from_halves(vi32_load_u8(from) << 8);
}

VEC vf32 vf32_load_e4m3_over_256(const void *from)
{
	vi32 codes = (vi32)((vu32)vi32_load_i8(from) << 7) & 0xbf80;

	/* Only the code of NaN carries into the exponent's top bit. */
	return from_halves(codes | ((codes + 0x80) & 0x4000));
}

VEC uint32_t vf32_bits_ge(vf32 a, vf32 b)
{
	vi32 bits = (a >= b) & (vi32){ 1, 2, 4, 8 };

	return bits[0] | bits[1] | bits[2] | bits[3];
}

VEC uint32_t vi16_bits_gt(vi16 a, vi16 b)
{
	vu64 bits = (vu64)((a > b) & (vi16){ 1, 2, 4, 8, 16, 32, 64, 128 });

	return (bits[0] | bits[1]) * 0x0001000100010001 >> 48;
}

VEC uint32_t vf64_bits_ge(vf64 a, vf64 b)
{
	return (uint32_t)(a[0] >= b[0]) | (uint32_t)(a[1] >= b[1]) << 1;
}

VEC vi32 vf32_nan_in_either(vf32 a, vf32 b)
{
	return vi32_max((vi32)vf32_abs(a), (vi32)vf32_abs(b)) > (int32_t)F32_INFINITY;
}

VEC bool vi32_any(vi32 mask)
{
	return ((vi64)mask)[0] | ((vi64)mask)[1];
}

VEC void vf32_by_marks(vf32 *out, const void *word, const float *choices)
{
	vu32 bits = (vu32)vi32_all(VEC_AT(int32_t, word)), lanes = { 1, 2, 4, 8 };

	for (size_t i = 0; i < 4; i++, lanes <<= 4) {
		vi32 low = (bits & lanes) == lanes, high = (bits >> 16 & lanes) == lanes;

		out[i] = vf32_select(high,
				     vf32_select(low, vf32_all(choices[3]), vf32_all(choices[2])),
				     vf32_select(low, vf32_all(choices[1]), vf32_all(choices[0])));
	}
}

VEC void vec_stream(void *to, vi32 v)
{
	VEC_AT(vi32, to) = v;
}

VEC void vec_stream_end(void)
{
	/* Ordinary stores need no fence of their own. */
}
