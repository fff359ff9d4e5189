/* The vector loop of each formula, compiled for each instruction set. */
#include "ops/cpu/loops.h"
#include "ops/cpu/vec_math.h"

/* With AVX2, the compiler's own narrowing of a test takes three times the instructions. */
#ifdef BUILD_AVX2
#define PACKS_TRUTHS (T_BITS == 32)

VEC void pack_truths(uint8_t *to, const int32_t *masks)
{
	__m256i low = _mm256_packs_epi32(VEC_AT(__m256i, masks), VEC_AT(__m256i, masks + 8));
	__m256i high = _mm256_packs_epi32(VEC_AT(__m256i, masks + 16), VEC_AT(__m256i, masks + 24));
	__m256i bytes = _mm256_abs_epi8(_mm256_packs_epi16(low, high));

	VEC_AT(__m256i, to) =
		_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}
#else
#define PACKS_TRUTHS false
#define pack_truths(to, masks) (void)(masks)
#endif

#define INPUT(k, inputs) ((inputs) > (k) ? strip##k[lane] : 0)
#define STRIP_OF(k, inputs)                                                                        \
	strip##k = (inputs) > (k) ? (const TYPED(unaligned) *)input##k.data + (i & input##k.mask)  \
				  : NULL

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DEFINE_LOOP(name, inputs, is_test, expression)                                             \
	static void TYPED(map_##name)(void *out, const struct loop_input *in, size_t count)        \
	{                                                                                          \
		struct loop_input input0 = in[0], input1 = in[1 % (inputs)],                       \
				  input2 = in[2 % (inputs)], input3 = in[3 % (inputs)];            \
                                                                                                   \
		for (size_t i = 0; i < count; i += STRIP) {                                        \
			const TYPED(unaligned) * STRIP_OF(0, inputs), *STRIP_OF(1, inputs),        \
				*STRIP_OF(2, inputs), *STRIP_OF(3, inputs);                        \
			int32_t truths[STRIP];                                                     \
                                                                                                   \
			EACH_LANE(lane) {                                                          \
				__attribute__((unused)) T a = INPUT(0, inputs),                    \
							  b = INPUT(1, inputs),                    \
							  c = INPUT(2, inputs),                    \
							  d = INPUT(3, inputs);                    \
                                                                                                   \
				if (!(is_test))                                                    \
					((TYPED(unaligned) *)out)[i + lane] = expression;          \
				else if (PACKS_TRUTHS)                                             \
					truths[lane] = -(int32_t)(expression);                     \
				else                                                               \
					((uint8_t *)out)[i + lane] = expression;                   \
			}                                                                          \
			if ((is_test) && PACKS_TRUTHS)                                             \
				pack_truths((uint8_t *)out + i, truths);                           \
		}                                                                                  \
	}

/* No compiler vectorises a call to a library, so here the expression works on whole vectors. */
#define VECTOR(name) PASTE(PASTE(v, SUFFIX), _##name)
#define VECTOR_INPUT(k)                                                                            \
	VEC_AT(vector, input##k.data + (i & (input##k.mask | (STRIP - 1))) * sizeof(T))
#define DEFINE_VECTOR_FORMULA(name, inputs, expression)                                            \
	static void TYPED(map_##name)(void *out, const struct loop_input *in, size_t count)        \
	{                                                                                          \
		typedef PASTE(v, SUFFIX) vector;                                                   \
		struct loop_input input0 = in[0], input1 = in[1 % (inputs)],                       \
				  input2 = in[2 % (inputs)];                                       \
                                                                                                   \
		for (size_t i = 0; i < count; i += VEC_BYTES / sizeof(T)) {                        \
			__attribute__((unused)) vector a = VECTOR_INPUT(0), b = VECTOR_INPUT(1),   \
						       c = VECTOR_INPUT(2);                        \
                                                                                                   \
			VEC_AT(vector, (char *)out + i * sizeof(T)) = expression;                  \
		}                                                                                  \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

#define DEFINE_FORMULA(name, inputs, expression) DEFINE_LOOP(name, inputs, false, expression)
#define DEFINE_TEST(name, inputs, expression) DEFINE_LOOP(name, inputs, true, expression)
#define LIST_LOOP(name, inputs, expression) [F_##name] = TYPED(map_##name),

#define TYPED_CODE "ops/cpu/map_typed.h"
#include "ops/kernel/each_type.h"

map_loop_table ISA(map_loops) = LOOP_TABLE(map_loops);

/* The float32 loop is inlined between the conversions, so that its strips stay in registers. */
VEC void map_halves(map_loop *loop, enum shmbuf_dtype dtype, char *out, const struct loop_input *in,
		    size_t count)
{
	const char *x = in[0].data, *y = in[1].data;

	for (size_t at = 0; at < count * sizeof(uint16_t); at += STRIP * sizeof(uint16_t)) {
		vf32 a[STRIP / LANES], b[STRIP / LANES], results[STRIP / LANES];

		for (size_t k = 0; k < STRIP / LANES; k++) {
			a[k] = vf32_load_as(dtype, x + at + k * VEC_BYTES / 2);
			b[k] = vf32_load_as(dtype, y + at + k * VEC_BYTES / 2);
		}
		loop(results, (struct loop_input[]){ { (const char *)a }, { (const char *)b } },
		     STRIP);
		for (size_t k = 0; k < STRIP / LANES; k += 2)
			VEC_AT(vi32, out + at + k * VEC_BYTES / 2) =
				vf32_pack_as(dtype, results + k);
	}
}

#define DEFINE_HALF_LOOP(name, dtype)                                                              \
	__attribute__((flatten)) static void map_##name##_##dtype(                                 \
		void *out, const struct loop_input *in, size_t count)                              \
	{                                                                                          \
		map_halves(map_##name##_f32, SHMBUF_##dtype, out, in, count);                      \
	}
#define LIST_HALF_LOOP(name, dtype) [F_##name] = map_##name##_##dtype,
#define HALF_FORMULAS(X, dtype) X(ADD, dtype) X(SUBTRACT, dtype) X(MULTIPLY, dtype) X(DIVIDE, dtype)

HALF_FORMULAS(DEFINE_HALF_LOOP, FLOAT16)
HALF_FORMULAS(DEFINE_HALF_LOOP, BFLOAT16)

half_loop_table ISA(half_loops) = { { HALF_FORMULAS(LIST_HALF_LOOP, FLOAT16) },
				    { HALF_FORMULAS(LIST_HALF_LOOP, BFLOAT16) } };
