/*
 * What AVX2 and AVX-512 do alike. X86() names an intrinsic, and x86_int its integer vector.
 * X86_HALF() and x86_half are those of half the width, and LOAD_BYTES() loads LANES bytes.
 */

VEC vi32 vi32_min(vi32 a, vi32 b)
{
	return (vi32)X86(min_epi32)((x86_int)a, (x86_int)b);
}

VEC vf32 vf32_min(vf32 a, vf32 b)
{
	return X86(min_ps)(a, b);
}

VEC vi32 vi32_max(vi32 a, vi32 b)
{
	return (vi32)X86(max_epi32)((x86_int)a, (x86_int)b);
}

VEC vf32 vf32_max(vf32 a, vf32 b)
{
	return X86(max_ps)(a, b);
}

VEC vi32 vi32_round(vf32 v)
{
	return (vi32)X86(cvtps_epi32)(v);
}

VEC vf32 vf32_add_exact_product(vf32 v, vf32 a, float b)
{
	return X86(fmadd_ps)(a, vf32_all(b), v);
}

/* The low half of each lane times `low`, plus the high half times `high`. Both are signed. */
VEC x86_int weigh_halves(vi32 v, int low, int high)
{
	return X86(madd_epi16)((x86_int)v, (x86_int)vi32_all(high << 16 | low));
}

VEC x86_int pack_signed(vi32 a, vi32 b)
{
	return X86(packs_epi32)((x86_int)a, (x86_int)b);
}

VEC vi32 vi32_pack_within(enum shmbuf_dtype dtype, const vi32 *v)
{
	if (dtype == SHMBUF_INT16)
		return order_two_packed(pack_signed(v[0], v[1]));
	if (dtype == SHMBUF_UINT16)
		return order_two_packed(X86(packus_epi32)((x86_int)v[0], (x86_int)v[1]));

	x86_int low = pack_signed(v[0], v[1]), high = pack_signed(v[2], v[3]);

	return order_four_packed(dtype == SHMBUF_INT8 ? X86(packs_epi16)(low, high)
						      : X86(packus_epi16)(low, high));
}

VEC vi32 vi32_pack_float8(const vi32 *sums, const vf32 *signs, int fraction)
{
	x86_int codes[2], negative[2];

	for (size_t i = 0; i < 2; i++) {
		vi32 a = (vi32)weigh_halves(sums[2 * i], 128 >> fraction, 1);
		vi32 b = (vi32)weigh_halves(sums[2 * i + 1], 128 >> fraction, 1);

		codes[i] = X86(srli_epi16)(pack_signed(a, b), 7 - fraction);
		negative[i] = pack_signed((vi32)signs[2 * i], (vi32)signs[2 * i + 1]);
	}
	return order_four_packed(
		X86(packs_epi16)(codes[0], codes[1]) |
		(X86(packs_epi16)(negative[0], negative[1]) & X86(set1_epi8)(-128)));
}

VEC vi32 vi32_load_u8(const void *from)
{
	return (vi32)X86(cvtepu8_epi32)(LOAD_BYTES(from));
}

VEC vi32 vi32_load_i8(const void *from)
{
	return (vi32)X86(cvtepi8_epi32)(LOAD_BYTES(from));
}

VEC vi32 vi32_load_u16(const void *from)
{
	return (vi32)X86(cvtepu16_epi32)(VEC_AT(x86_half, from));
}

VEC vi32 vi32_load_i16(const void *from)
{
	return (vi32)X86(cvtepi16_epi32)(VEC_AT(x86_half, from));
}

VEC x86_half halves_of(vf32 v)
{
	return X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT);
}

VEC vf32 vf32_round_to_f16(vf32 v)
{
	return X86(cvtph_ps)(halves_of(v));
}

VEC vf32 vf32_load_f16(const void *from)
{
	return X86(cvtph_ps)(VEC_AT(x86_half, from));
}

VEC vf32 vf32_load_e5m2(const void *from)
{
	return X86(cvtph_ps)(X86_HALF(slli_epi16)(X86_HALF(cvtepu8_epi16)(LOAD_BYTES(from)), 8));
}

VEC vf32 vf32_load_e4m3_over_256(const void *from)
{
	typedef uint16_t halves __attribute__((vector_size(VEC_BYTES / 2)));
	halves codes = (halves)X86_HALF(cvtepi8_epi16)(LOAD_BYTES(from)) << 7;

	/* The exponent's top bit holds a copy of the sign. This clears it, but sets it for NaN. */
	return X86(cvtph_ps)((x86_half)(codes ^ ((codes + 0x80) & 0x4000)));
}

VEC void vec_stream_end(void)
{
	_mm_sfence();
}
