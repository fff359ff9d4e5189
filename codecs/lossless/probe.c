/* The search for runs and repeats, compiled once for each instruction set. */
#include "codecs/lossless/probe.h"

#include "codecs/lossless/format.h"
#include "shmbuf/base/util.h"
#include "shmbuf/simd/isa.h"
#include "shmbuf/simd/vec.h"

#include <shmbuf/tensor.h>

#include <string.h>

/* The searches that fail read this share of a tensor that may be weights. */
#define SEARCH_SHARE 32

/* Bytes may be weights or text, which repeats within this many. */
#define TEXT_REACH 4096

/* Integers that take this many bits in blocks are unlikely to recur in the window by chance. */
#define REPEAT_BITS 26

/* Blocks take a 64th of a run of zeros, which matters only if they are this small in all. */
#define SPARSE_RATIO 12

typedef uint8_t vu8 __attribute__((vector_size(VEC_BYTES)));
typedef uint16_t vu16 __attribute__((vector_size(VEC_BYTES)));

VEC uint64_t word_at(const uint8_t *words, size_t index, uint32_t word_size)
{
	uint64_t word = 0;

	memcpy(&word, words + index * word_size, word_size);
	return word;
}

VEC vi32 words_equal(const uint8_t *words, uint64_t word, uint32_t word_size)
{
	return word_size == 1	? (vi32)(VEC_AT(vu8, words) == (uint8_t)word)
	       : word_size == 2 ? (vi32)(VEC_AT(vu16, words) == (uint16_t)word)
	       : word_size == 4 ? (vi32)(VEC_AT(vu32, words) == (uint32_t)word)
				: (vi32)(VEC_AT(vu64, words) == word);
}

/* Whether `length` words of the sample also occur up to `size` bytes, whole vectors, before. */
VEC bool occurs_before(const uint8_t *sample, uint32_t length, size_t size, uint32_t word_size)
{
	uint32_t first = 0;

	/* Zeros would match nearly everywhere in a sparse tensor, so the search starts past them.
	 */
	while (!word_at(sample, first, word_size) && first + 2 < PROBE_WORDS)
		first++;

	uint64_t a = word_at(sample, first, word_size), b = word_at(sample, first + 1, word_size);
	uint32_t start = MIN(first, PROBE_WORDS - length);

	for (const uint8_t *at = sample - VEC_BYTES; size; at -= VEC_BYTES, size -= VEC_BYTES) {
		vi32 matches = words_equal(at + first * word_size, a, word_size) &
			       words_equal(at + (first + 1) * word_size, b, word_size);

		for (size_t i = start; vi32_any(matches != 0); i++) {
			if (i == start + length)
				return true;
			matches &= words_equal(at + i * word_size, word_at(sample, i, word_size),
					       word_size);
		}
	}
	return false;
}

/* Whether it is also one step back along some axis, as in an expanded tensor. */
VEC bool repeats_a_row(const struct shmbuf_tensor *tensor, uint64_t offset, uint32_t word_size)
{
	const uint8_t *sample = (const uint8_t *)tensor->data + offset;
	uint64_t distance = shmbuf_dtype_size(tensor->dtype);

	for (int axis = tensor->rank - 1; axis > 0; axis--) {
		distance *= tensor->shape[axis];
		if (distance <= MIN(offset, PROBE_WINDOW * word_size) &&
		    !memcmp(sample, sample - distance, PROBE_WORDS * word_size))
			return true;
	}
	return false;
}

struct sample_counts {
	uint32_t nonzero;
	uint32_t regular; /* those of them that go on with a run, or with a constant step */
};

/* Reads the two words before the sample too. The narrow type lets the compiler vectorise it. */
#define DEFINE_COUNT(bits)                                                                         \
	VEC struct sample_counts count##bits(const uint8_t *sample)                                \
	{                                                                                          \
		uint##bits##_t words[PROBE_WORDS + 2], nonzero = 0, regular = 0;                   \
                                                                                                   \
		memcpy(words, sample - 2 * sizeof(*words), sizeof(words));                         \
		for (size_t i = 0; i < PROBE_WORDS; i++) {                                         \
			uint##bits##_t word = words[i + 2], next = 2 * words[i + 1] - words[i];    \
                                                                                                   \
			nonzero += word != 0;                                                      \
			regular += (word != 0) & ((word == words[i + 1]) | (word == next));        \
		}                                                                                  \
		return (struct sample_counts){ nonzero, regular };                                 \
	}
DEFINE_COUNT(8)
DEFINE_COUNT(16)
DEFINE_COUNT(32)
DEFINE_COUNT(64)

/* Floats, int8, and integers that hardly shrink may be weights, which must not be slowed. */
static struct probe_plan make_plan(const struct shmbuf_tensor *tensor, uint64_t coded)
{
	uint32_t word_size = lossless_layout_of(tensor->dtype).planes;
	uint64_t size = shmbuf_tensor_nbytes(tensor);
	enum shmbuf_dtype_kind kind = shmbuf_dtype_kind(tensor->dtype);
	bool is_bool = tensor->dtype == SHMBUF_BOOL;
	struct probe_plan plan = { 8,
				   PROBE_WORDS,
				   2,
				   coded < size / SPARSE_RATIO,
				   PROBE_WINDOW * word_size,
				   size / SEARCH_SHARE };

	if (!is_bool && kind != SHMBUF_KIND_INT && kind != SHMBUF_KIND_UINT)
		return plan;

	uint64_t bits = is_bool ? 1 : 8 * word_size;

	if (coded)
		bits = MIN(bits, div_round_up(coded * 8, size / word_size));
	plan.samples = 16;
	plan.length = MAX(div_round_up(REPEAT_BITS, bits), 2);
	plan.few = 0;
	if (tensor->dtype == SHMBUF_INT8 || coded >= size - (word_size > 2 ? size / 8 : 0))
		return plan;
	plan.budget = UINT64_MAX;
	if (tensor->dtype == SHMBUF_UINT8)
		plan.reach = MIN(TEXT_REACH, size / SEARCH_SHARE / 2);
	return plan;
}

VEC int64_t probe_as(const struct shmbuf_tensor *tensor, uint64_t size, struct probe_plan plan,
		     uint32_t word_size)
{
	uint64_t found = 0;
	uint32_t missing = plan.samples / PROBE_SHARE;

	for (uint32_t i = plan.samples; i-- >= missing;) {
		uint64_t offset = probe_place(size / word_size, plan.samples, i) * word_size;
		const uint8_t *sample = (const uint8_t *)tensor->data + offset;
		uint64_t reach = MIN(MIN(offset, plan.budget), plan.reach) / 64 * 64;
		struct sample_counts counts = word_size == 1   ? count8(sample)
					      : word_size == 2 ? count16(sample)
					      : word_size == 4 ? count32(sample)
							       : count64(sample);
		bool hit = counts.regular > PROBE_WORDS / 2;

		if (counts.nonzero <= plan.few) {
			hit = plan.zeros;
		} else if (!hit) {
			hit = repeats_a_row(tensor, offset, word_size) ||
			      (reach && occurs_before(sample, plan.length, reach, word_size));
			plan.budget -= hit ? 0 : reach;
		}
		found = hit && !found ? offset : found;
		missing -= hit;
		if (!missing)
			return (int64_t)found;
	}
	return -1;
}

static int64_t probe(const struct shmbuf_tensor *tensor, uint64_t coded)
{
	uint32_t word_size = lossless_layout_of(tensor->dtype).planes;
	uint64_t size = shmbuf_tensor_nbytes(tensor);

	if (size / word_size < PROBE_FEWEST_WORDS)
		return -1;

	struct probe_plan plan = make_plan(tensor, coded);

	return word_size == 1	? probe_as(tensor, size, plan, 1)
	       : word_size == 2 ? probe_as(tensor, size, plan, 2)
	       : word_size == 4 ? probe_as(tensor, size, plan, 4)
				: probe_as(tensor, size, plan, 8);
}

const struct probe_kernels ISA(probe_kernels) = { probe, make_plan };
