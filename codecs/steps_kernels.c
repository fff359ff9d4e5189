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

static void sum_whole_steps(const struct marks_input *inputs, size_t input_count, size_t count,
			    char *values, enum put put)
{
	float choices[GROUP_SIZE][4];

	for (size_t k = 0; k < input_count; k++) {
		struct mark_values by = inputs[k].by;

		memcpy(choices[k], (float[]){ by.none, by.step, -by.half_step, -by.step },
		       sizeof(choices[k]));
		prefetch_ahead(inputs[k].marks, count / 4);
	}
	for (size_t i = 0; i < count; i += SUM_STEP) {
		vf32 sums[SUM_VECTORS], steps[SUM_VECTORS];

		sums_begin(sums, values + i * 4, put);
		for (size_t k = 0; k < input_count; k++) {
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
	size_t rest = count % SUM_STEP, whole = count - rest;

	sum_whole_steps(inputs, input_count, whole, values, put);
	if (!rest)
		return;

	char padded[SUM_STEP / 4] = { 0 }, sums[SUM_STEP * 4] = { 0 },
			       *last = (char *)values + whole * 4;

	if (put == PUT_ADD)
		memcpy(sums, last, rest * 4);
	for (size_t k = 0; k < input_count; k++) {
		memcpy(padded, inputs[k].marks + whole / 4, marks_size(rest));
		sum_whole_steps(&(struct marks_input){ padded, inputs[k].by }, 1, SUM_STEP, sums,
				put_in_turn(put, k));
	}
	memcpy(last, sums, rest * 4);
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
