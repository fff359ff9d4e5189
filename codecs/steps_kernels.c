#include "codecs/steps.h"
#include "codecs/vec_put.h"

/* A step down is the sign with a hit, so the sign is set from minus the half step down. */
VEC uint32_t mark_word(bool wide, const char *values, struct mark_values by, vi32 *troubled)
{
	uint32_t hits = 0, signs = 0;

	for (size_t i = 0; wide && i < MARKS_PER_WORD; i += LANES64) {
		vf64 v = VEC_AT(vf64, values + i * 8);

		hits |= vf64_bits_ge(vf64_abs(v), vf64_all(by.step)) << i;
		signs |= vf64_bits_ge(vf64_all(-by.half_step), v) << i;
		*troubled |= (vi32)((vu64)vf64_abs(v * 0) >> 32);
	}
	for (size_t i = 0; !wide && i < MARKS_PER_WORD; i += LANES) {
		vf32 v = VEC_AT(vf32, values + i * 4);

		hits |= vf32_bits_ge(vf32_abs(v), vf32_all(by.step)) << i;
		signs |= vf32_bits_ge(vf32_all(-by.half_step), v) << i;
		*troubled = vi32_max(*troubled, (vi32)vf32_abs(v));
	}
	return hits | signs << 16;
}

VEC bool mark_words(bool wide, const char *values, size_t count, struct mark_values by,
		    loose_u32 *marks)
{
	size_t word_size = MARKS_PER_WORD * (wide ? 8 : 4), words = count / MARKS_PER_WORD;
	vi32 troubled = { 0 };

#pragma GCC unroll 2
	for (size_t i = 0; i < words; i++) {
		prefetch_ahead(values + i * word_size, word_size);
		marks[i] = mark_word(wide, values + i * word_size, by, &troubled);
	}
	if (count % MARKS_PER_WORD) {
		char padded[MARKS_PER_WORD * 8] = { 0 };

		memcpy(padded, values + words * word_size, count % MARKS_PER_WORD * (wide ? 8 : 4));
		marks[words] = mark_word(wide, padded, by, &troubled);
	}
	return vi32_largest(troubled) < (int32_t)F32_INFINITY;
}

static bool mark(enum shmbuf_dtype work, const void *values, size_t count, struct mark_values by,
		 void *marks)
{
	return work == SHMBUF_FLOAT64 ? mark_words(true, values, count, by, marks)
				      : mark_words(false, values, count, by, marks);
}

static uint32_t count_marks(const void *marks, size_t words)
{
	uint32_t total = 0;

	for (size_t i = 0; i < words; i++) {
		uint32_t word = ((const loose_u32 *)marks)[i], bits = (word | word >> 16) & 0xffff;

		/* Unlike the instruction that counts bits, this turns into vectors. */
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
		uint64_t busy = 0;

		for (; i + LANES <= some; i += LANES)
			busy |= (uint64_t)vf32_bits_ge(
					vf32_from_i32(VEC_AT(vi32, word_at + start + i) & 0xffff),
					vf32_all(1))
				<< i;
		for (; i < some; i++)
			busy |= (uint64_t)((word_at[start + i] & 0xffff) != 0) << i;
		for (; busy; busy &= busy - 1) {
			size_t index = start + __builtin_ctzll(busy);
			uint32_t word = word_at[index], hits = word & 0xffff;
			uint32_t before = first + (uint32_t)index * MARKS_PER_WORD + 1;

			do {
				for (int turn = 0; turn < 2; turn++) {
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

VEC vf32 values_of(uint32_t word, struct mark_values by)
{
	return vf32_where(word >> 16, vf32_where(word, vf32_all(-by.step), vf32_all(-by.half_step)),
			  vf32_where(word, vf32_all(by.step), vf32_all(by.none)));
}

VEC void read_words(const loose_u32 *marks, size_t count, struct mark_values by, loose_f32 *values,
		    enum put put)
{
	size_t i = 0;

	prefetch_ahead(marks, count / 4);
	for (; i + MARKS_PER_WORD <= count; i += MARKS_PER_WORD) {
		uint32_t word = marks[i / MARKS_PER_WORD];

		for (size_t j = 0; j < MARKS_PER_WORD; j += LANES)
			vf32_put(values + i + j, values_of(word >> j, by), put);
	}
	for (; i < count; i += LANES)
		vf32_put_some(values + i,
			      values_of(marks[i / MARKS_PER_WORD] >> i % MARKS_PER_WORD, by),
			      MIN(LANES, count - i), put);
}

static void read_marks(const void *marks, size_t count, struct mark_values by, void *values,
		       enum put put)
{
	FOR_PUT(put, read_words, marks, count, by, values);
}

static bool in_order(const void *entries, size_t count, uint32_t first, uint32_t end)
{
	const loose_i32 *entry = entries;
	uint32_t wrong = count && (entry_position(entry[0]) <= first ||
				   entry_position(entry[count - 1]) > end);

	for (size_t i = 1; i < count; i++)
		wrong |= entry_position(entry[i]) <= entry_position(entry[i - 1]);
	return !wrong;
}

const struct steps_kernels ISA(steps_kernels) = {
	.mark = mark,
	.count = count_marks,
	.list = list,
	.read = read_marks,
	.in_order = in_order,
};
