/* The CPU kernels of threshold and bitmap, compiled once for each instruction set. */
#include "codecs/cast/vec_put.h"
#include "codecs/sparse/sparse.h"

/* The sign bit is set for values at or below minus the half step, with a hit or without. */
VEC uint32_t mark_word(bool wide, const char *values, struct mark_values by, vi32 *not_finite)
{
	uint32_t hits = 0, signs = 0;

	for (size_t i = 0; wide && i < MARKS_PER_WORD; i += LANES64) {
		vf64 v = VEC_AT(vf64, values + i * 8);

		hits |= vf64_bits_ge(vf64_abs(v), vf64_all(by.step)) << i;
		signs |= vf64_bits_ge(vf64_all(-by.half_step), v) << i;
		*not_finite |= (vi32)((vu64)vf64_abs(v * 0) >> 32);
	}
	for (size_t i = 0; !wide && i < MARKS_PER_WORD; i += LANES) {
		vf32 v = VEC_AT(vf32, values + i * 4);

		hits |= vf32_bits_ge(vf32_abs(v), vf32_all(by.step)) << i;
		signs |= vf32_bits_ge(vf32_all(-by.half_step), v) << i;
		*not_finite = vi32_max(*not_finite, (vi32)vf32_abs(v));
	}
	return hits | signs << 16;
}

VEC bool mark_words(bool wide, const char *values, size_t count, struct mark_values by,
		    loose_u32 *marks)
{
	size_t word_size = MARKS_PER_WORD * (wide ? 8 : 4), words = count / MARKS_PER_WORD;
	vi32 not_finite = { 0 };

#pragma GCC unroll 2
	for (size_t i = 0; i < words; i++) {
		prefetch_one_of(1, values + i * word_size, word_size);
		marks[i] = mark_word(wide, values + i * word_size, by, &not_finite);
	}
	if (count % MARKS_PER_WORD) {
		char padded[MARKS_PER_WORD * 8] = { 0 };

		memcpy(padded, values + words * word_size, count % MARKS_PER_WORD * (wide ? 8 : 4));
		marks[words] = mark_word(wide, padded, by, &not_finite);
	}
	return vi32_largest(not_finite) < (int32_t)F32_INFINITY;
}

/* Each limit as the bits of a 16-bit float, minus 1, so that `>` on integers means `>=`. */
struct half_limits {
	vi16 step, half_step, infinity;
};

/* Magnitudes compare as their bits do, so these need not be widened. */
VEC uint64_t mark_two_words(const char *values, struct half_limits limits, vi16 *not_finite)
{
	uint64_t hits = 0, signs = 0;

	for (size_t i = 0; i < 2 * MARKS_PER_WORD; i += VEC_BYTES / 2) {
		vi16 v = VEC_AT(vi16, values + i * 2), magnitude = v & INT16_MAX;

		hits |= (uint64_t)vi16_bits_gt(magnitude, limits.step) << (i + (i & 16));
		signs |= (uint64_t)vi16_bits_gt(v ^ INT16_MIN, limits.half_step) << (i + (i & 16));
		*not_finite |= limits.infinity - magnitude;
	}
	if (VEC_BYTES == 64) {
		hits = (hits | hits << 16) & 0xffff0000ffff;
		signs = (signs | signs << 16) & 0xffff0000ffff;
	}
	return hits | signs << 16;
}

VEC uint16_t half_code(enum shmbuf_dtype dtype, float value)
{
	return dtype == SHMBUF_FLOAT16 ? f16_from_f32(value) : bf16_from_f32(value);
}

VEC vi16 code_below(enum shmbuf_dtype dtype, float value)
{
	return (int16_t)(half_code(dtype, value) - 1) - (vi16){ 0 };
}

static bool mark_halves(enum shmbuf_dtype dtype, const char *values, size_t count,
			struct mark_values by, char *marks)
{
	struct half_limits limits = { code_below(dtype, by.step), code_below(dtype, by.half_step),
				      code_below(dtype, INFINITY) };
	size_t rest = count % (2 * MARKS_PER_WORD), whole = count - rest;
	vi16 not_finite = { 0 };

	for (size_t i = 0; i < whole; i += 2 * MARKS_PER_WORD) {
		prefetch_one_of(1, values + i * 2, 4 * MARKS_PER_WORD);
		VEC_AT(uint64_t, marks + i / 4) =
			mark_two_words(values + i * 2, limits, &not_finite);
	}
	if (rest) {
		char padded[4 * MARKS_PER_WORD] = { 0 };
		uint64_t words = mark_two_words(memcpy(padded, values + whole * 2, rest * 2),
						limits, &not_finite);

		memcpy(marks + whole / 4, &words, marks_size(rest));
	}
	return !vi16_bits_gt((vi16){ 0 }, not_finite);
}

static bool mark(enum shmbuf_dtype dtype, const void *values, size_t count, struct mark_values by,
		 void *marks)
{
	if (element_size(dtype) == 2)
		return mark_halves(dtype, values, count, by, marks);
	return dtype == SHMBUF_FLOAT64 ? mark_words(true, values, count, by, marks)
				       : mark_words(false, values, count, by, marks);
}

VEC size_t update_words(enum shmbuf_dtype dtype, const char *input, char *residual, size_t count,
			struct mark_values by, float bound, loose_u32 *marks)
{
	const float choices[] = { by.none, by.step, -by.half_step, -by.step };
	size_t size = element_size(dtype), i = 0;

	for (; i + MARKS_PER_WORD <= count; i += MARKS_PER_WORD) {
		vf32 values[MARKS_PER_WORD / LANES], sent[MARKS_PER_WORD / LANES];
		vi32 not_finite = { 0 };

		prefetch_one_of(2, input + i * size, MARKS_PER_WORD * size);
		prefetch_one_of(2, residual + i * 4, MARKS_PER_WORD * 4);
		for (size_t j = 0; j < ARRAY_SIZE(values); j++)
			values[j] = vf32_load_as(dtype, input + (i + j * LANES) * size) +
				    VEC_AT(vf32, residual + i * 4 + j * VEC_BYTES);

		uint32_t word = mark_word(false, (const char *)values, by, &not_finite);

		if (unlikely(vi32_any(not_finite >= (int32_t)F32_INFINITY)))
			break;
		marks[i / MARKS_PER_WORD] = word;
		vf32_by_marks(sent, &word, choices);
		for (size_t j = 0; j < ARRAY_SIZE(values); j++)
			VEC_AT(vf32, residual + i * 4 + j * VEC_BYTES) = vf32_min(
				vf32_max(values[j] - sent[j], vf32_all(-bound)), vf32_all(bound));
	}
	return i;
}

static size_t mark_and_update(enum shmbuf_dtype dtype, const void *input, void *residual,
			      size_t count, struct mark_values by, float bound, void *marks)
{
	if (dtype == SHMBUF_FLOAT16)
		return update_words(SHMBUF_FLOAT16, input, residual, count, by, bound, marks);
	if (dtype == SHMBUF_BFLOAT16)
		return update_words(SHMBUF_BFLOAT16, input, residual, count, by, bound, marks);
	return update_words(SHMBUF_FLOAT32, input, residual, count, by, bound, marks);
}

static uint32_t count_marks(const void *marks, size_t words)
{
	uint32_t total = 0;

	for (size_t i = 0; i < words; i++) {
		uint32_t word = ((const loose_u32 *)marks)[i], bits = (word | word >> 16) & 0xffff;

		/* The compiler vectorises this, but not a popcount instruction. */
		bits -= bits >> 1 & 0x5555;
		bits = (bits & 0x3333) + (bits >> 2 & 0x3333);
		bits = (bits + (bits >> 4)) & 0x0f0f;
		total += (bits + (bits >> 8)) & 0x1f;
	}
	return total;
}

/*
 * Most words have no hit and most others have one, at random, so a branch on either would often be
 * mispredicted. The words with hits are therefore picked out first, 64 at a time.
 */
static size_t list(const void *marks, size_t words, uint32_t first, int32_t *entries)
{
	const loose_u32 *word_at = marks;
	size_t count = 0;

	for (size_t start = 0; start < words; start += 64) {
		size_t some = MIN(64, words - start), i = 0;
		uint64_t with_hits = 0;

		for (; i + LANES <= some; i += LANES)
			with_hits |=
				(uint64_t)vf32_bits_ge(
					vf32_from_i32(VEC_AT(vi32, word_at + start + i) & 0xffff),
					vf32_all(1))
				<< i;
		for (; i < some; i++)
			with_hits |= (uint64_t)((word_at[start + i] & 0xffff) != 0) << i;
		for (; with_hits; with_hits &= with_hits - 1) {
			size_t index = start + __builtin_ctzll(with_hits);
			uint32_t word = word_at[index], hits = word & 0xffff;
			uint32_t before = first + (uint32_t)index * MARKS_PER_WORD + 1;

			do {
				for (int unrolled = 0; unrolled < 2; unrolled++) {
					unsigned bit = __builtin_ctz(hits | 0x8000);
					uint32_t down = -(word >> 16 >> bit & 1);

					entries[count] = (int32_t)(((before + bit) ^ down) - down);
					count += hits != 0;
					hits &= hits - 1;
				}
			} while (hits);
		}
	}
	return count;
}

#if LANES == 16
#define PAIRED_STRIDE (LANES * MARKS_PER_WORD)

/*
 * Several inputs, 16 words at a time. Once bits are swapped so that each 4 hold the marks of two
 * neighbours, one shift of two words serves two lookups: of the even elements, and of the odd ones.
 */
VEC void sum_paired(const struct marks_input *inputs, size_t input_count, const vf32 (*tables)[2],
		    size_t first, char *values, enum put put)
{
	const vi32 evens = { 0, 16, 4, 20, 8, 24, 12, 28, 2, 18, 6, 22, 10, 26, 14, 30 };
	const vi32 in_order = { 0, 16, 8, 24, 2, 18, 10, 26, 4, 20, 12, 28, 6, 22, 14, 30 };
	const vu32 shifts = { 0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28 };
	vu64 swapped[GROUP_SIZE];
	vf32 sums[LANES];

	for (size_t k = 0; k < input_count; k++) {
		vu32 words = VEC_AT(vu32, inputs[k].marks + first / 4),
		     differ = (words ^ words >> 14) & 0xcccc;

		prefetch_ahead(inputs[k].marks + first / 4, VEC_BYTES);
		swapped[k] = (vu64)(words ^ differ ^ differ << 14);
	}
#pragma GCC unroll 16
	for (size_t j = 0; j < LANES; j++)
		sums[j] = put != PUT_ADD ? vf32_all(-0.0F)
					 : (vf32)_mm512_permutex2var_ps(
						   VEC_AT(vf32, values + j / 2 * 2 * VEC_BYTES),
						   (__m512i)(evens + (int)j % 2),
						   VEC_AT(vf32, values + (j | 1) * VEC_BYTES));
	for (size_t k = 0; k < input_count; k++) {
#pragma GCC unroll 16
		for (size_t j = 0; j < LANES; j++) {
			vu32 marks = (vu32)(swapped[k][j / 2] - (vu64){ 0 }) >> shifts;

			sums[j] += _mm512_permutexvar_ps((__m512i)marks, tables[k][j % 2]);
		}
	}
#pragma GCC unroll 16
	for (size_t j = 0; j < LANES; j++)
		vec_store(values + j * VEC_BYTES,
			  (vi32)_mm512_permutex2var_ps(
				  sums[j / 2 * 2], (__m512i)(in_order + (int)j % 2), sums[j | 1]),
			  put);
}

/* Returns how many elements it took. */
VEC size_t sum_in_pairs(const struct marks_input *inputs, size_t input_count, float (*choices)[4],
			size_t count, char *values, enum put put)
{
	vf32 tables[GROUP_SIZE][2];
	size_t i = 0;

	for (size_t k = 0; k < input_count; k++) {
		vf32 four = _mm512_broadcast_f32x4(_mm_loadu_ps(choices[k]));

		tables[k][0] = __builtin_shufflevector(four, four, 0, 1, 0, 1, 2, 3, 2, 3, 0, 1, 0,
						       1, 2, 3, 2, 3);
		tables[k][1] = __builtin_shufflevector(four, four, 0, 0, 1, 1, 0, 0, 1, 1, 2, 2, 3,
						       3, 2, 2, 3, 3);
	}
	for (; i + PAIRED_STRIDE <= count; i += PAIRED_STRIDE)
		sum_paired(inputs, input_count, tables, i, values + i * 4, put);
	return i;
}
#else
#define sum_in_pairs(...) 0
#endif

static void sum_whole(const struct marks_input *inputs, size_t input_count, size_t count,
		      char *values, enum put put)
{
	float choices[GROUP_SIZE][4];

	for (size_t k = 0; k < input_count; k++) {
		struct mark_values by = inputs[k].by;

		memcpy(choices[k], (float[]){ by.none, by.step, -by.half_step, -by.step },
		       sizeof(choices[k]));
	}
	for (size_t i = sum_in_pairs(inputs, input_count, choices, count, values, put); i < count;
	     i += SUM_STRIDE) {
		vf32 sums[SUM_VECTORS], steps[SUM_VECTORS];

		sums_begin(sums, values + i * 4, put);
		for (size_t k = 0; k < input_count; k++) {
			prefetch_ahead(inputs[k].marks + i / 4, 1);
			EACH_SUM(j) {
				if (j * LANES % MARKS_PER_WORD == 0)
					vf32_by_marks(steps + j,
						      inputs[k].marks + i / 4 + j * LANES / 4,
						      choices[k]);
				sums[j] += steps[j];
			}
		}
		sums_end(sums, values + i * 4, put);
	}
}

static void read_marks(const struct marks_input *inputs, size_t input_count, size_t count,
		       void *values, enum put put)
{
	size_t rest = count % SUM_STRIDE, whole = count - rest;

	sum_whole(inputs, input_count, whole, values, put);
	if (!rest)
		return;

	char padded[SUM_STRIDE / 4] = { 0 }, sums[SUM_STRIDE * 4] = { 0 },
				 *last = (char *)values + whole * 4;

	if (put == PUT_ADD)
		memcpy(sums, last, rest * 4);
	for (size_t k = 0; k < input_count; k++) {
		memcpy(padded, inputs[k].marks + whole / 4, marks_size(rest));
		sum_whole(&(struct marks_input){ padded, inputs[k].by }, 1, SUM_STRIDE, sums,
			  put_in_turn(put, k));
	}
	memcpy(last, sums, rest * 4);
}

/* `choices` hold the 16-bit codes of the steps, so the selected values need no conversion. */
VEC void store_halves(const char *marks, const float *choices, char *to, enum put put)
{
	vf32 codes[SUM_VECTORS];

	EACH_SUM(j) {
		if (j * LANES % MARKS_PER_WORD == 0)
			vf32_by_marks(codes + j, marks + j * LANES / 4, choices);
		if (j % 2)
			vec_store(to + j / 2 * VEC_BYTES,
				  vi32_pack_within(SHMBUF_UINT16,
						   (vi32[]){ (vi32)codes[j - 1], (vi32)codes[j] }),
				  put);
	}
}

static void read_halves(struct marks_input input, size_t count, enum shmbuf_dtype dtype, void *to,
			enum put put)
{
	uint32_t step = half_code(dtype, input.by.step),
		 half_step = half_code(dtype, input.by.half_step);
	const float choices[] = { 0, f32_from_bits(step), f32_from_bits(half_step | 0x8000),
				  f32_from_bits(step | 0x8000) };
	size_t rest = count % SUM_STRIDE, whole = count - rest;

	prefetch_ahead(input.marks, count / 4);
	for (size_t i = 0; i < whole; i += SUM_STRIDE)
		store_halves(input.marks + i / 4, choices, (char *)to + i * 2, put);
	if (rest) {
		char padded[SUM_STRIDE / 4] = { 0 }, last[SUM_STRIDE * 2];

		store_halves(memcpy(padded, input.marks + whole / 4, marks_size(rest)), choices,
			     last, PUT_STORE);
		memcpy((char *)to + whole * 2, last, rest * 2);
	}
}

VEC vi32 positions_at(const loose_i32 *entries)
{
	vi32 v = VEC_AT(vi32, entries);

	return vi32_max(v, (vi32)(0 - (vu32)v));
}

/* The position of INT32_MIN comes out negative, and so below the one before it. */
static bool in_order(const void *entries, size_t count, uint32_t first, uint32_t end)
{
	const loose_i32 *entry = entries;
	bool valid =
		!count || (entry_position(entry[0]) > first && entry_position(entry[0]) <= end &&
			   entry_position(entry[count - 1]) <= end);
	vi32 rising = vi32_all(-1);
	size_t i = 1;

	for (; i + LANES <= count; i += LANES) {
		prefetch_ahead(entry + i, VEC_BYTES);
		rising &= positions_at(entry + i) > positions_at(entry + i - 1);
	}
	for (; i < count; i++)
		valid &= entry_position(entry[i]) > entry_position(entry[i - 1]);
	return valid && !vi32_any(~rising);
}

const struct sparse_kernels ISA(sparse_kernels) = {
	.mark = mark,
	.mark_and_update = mark_and_update,
	.count = count_marks,
	.list = list,
	.read = read_marks,
	.read_halves = read_halves,
	.in_order = in_order,
};
