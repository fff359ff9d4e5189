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

VEC void vi32_store_8(void *to, vi32 v)
{
	VEC_AT(narrow_u8, to) = __builtin_convertvector(v, narrow_u8);
}

VEC void vi32_store_16(void *to, vi32 v)
{
	VEC_AT(narrow_u16, to) = __builtin_convertvector(v, narrow_u16);
}

VEC vi32 vi32_pack_16(vi32 a, vi32 b)
{
	typedef uint16_t halves __attribute__((vector_size(VEC_BYTES)));

	return (vi32)__builtin_shufflevector((halves)a, (halves)b, 0, 2, 4, 6, 8, 10, 12, 14);
}

VEC vi32 vi32_pack_8(vi32 a, vi32 b, vi32 c, vi32 d)
{
	typedef uint8_t bytes __attribute__((vector_size(VEC_BYTES)));

	return (vi32)__builtin_shufflevector((bytes)vi32_pack_16(a, b), (bytes)vi32_pack_16(c, d),
					     0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28,
					     30);
}

VEC vi32 vf32_to_small_float(vf32 v, int width, int fraction, int bias, float largest);

VEC vi32 vf32_to_f16(vf32 v)
{
	return vf32_to_small_float(v, 16, 10, 15, 65536);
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

VEC void vf32_store_f16(void *to, vf32 v)
{
	vi32_store_16(to, vf32_to_f16(v));
}

VEC vi32 vf32_pack_f16(vf32 a, vf32 b)
{
	return vi32_pack_16(vf32_to_f16(a), vf32_to_f16(b));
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

VEC uint32_t vf64_bits_ge(vf64 a, vf64 b)
{
	return (uint32_t)(a[0] >= b[0]) | (uint32_t)(a[1] >= b[1]) << 1;
}

VEC vf32 vf32_where(uint32_t bits, vf32 yes, vf32 no)
{
	return vf32_select((vi32_all((int32_t)bits) & (vi32){ 1, 2, 4, 8 }) != 0, yes, no);
}

VEC void vec_stream(void *to, vi32 v)
{
	VEC_AT(vi32, to) = v;
}

VEC void vec_stream_end(void)
{
	/* Ordinary stores need no fence of their own. */
}
