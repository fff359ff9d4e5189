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

/* Such strips go two at a time. */
#define FILLS_HALF_A_VECTOR (STRIP * sizeof(T) < VEC_BYTES)

#define INPUT(k, inputs) ((inputs) > (k) ? strip##k[lane] : 0)
#define STRIP_OF(k, inputs) strip##k = (inputs) > (k) ? strip_at(in[k], i, sizeof(T)) : NULL

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DEFINE_LOOP(name, inputs, is_test, expression)                                             \
	SCALAR void TYPED(lanes_##name)(void *out, const struct loop_input *in, size_t i,          \
					int lanes)                                                 \
	{                                                                                          \
		const TYPED(unaligned) * STRIP_OF(0, inputs), *STRIP_OF(1, inputs),                \
			*STRIP_OF(2, inputs), *STRIP_OF(3, inputs);                                \
		int32_t truths[STRIP];                                                             \
                                                                                                   \
		LANES_ARE_INDEPENDENT for (int lane = 0; lane < lanes; lane++)                     \
		{                                                                                  \
			__attribute__((unused)) T a = INPUT(0, inputs), b = INPUT(1, inputs),      \
						  c = INPUT(2, inputs), d = INPUT(3, inputs);      \
                                                                                                   \
			if (!(is_test))                                                            \
				((TYPED(unaligned) *)out)[i + lane] = expression;                  \
			else if (PACKS_TRUTHS)                                                     \
				truths[lane] = -(int32_t)(expression);                             \
			else                                                                       \
				((uint8_t *)out)[i + lane] = expression;                           \
		}                                                                                  \
		if ((is_test) && PACKS_TRUTHS)                                                     \
			pack_truths((uint8_t *)out + i, truths);                                   \
	}                                                                                          \
	static void TYPED(map_##name)(void *out, const struct loop_input *in, size_t count)        \
	{                                                                                          \
		const struct loop_input own[] = { in[0], in[1 % (inputs)], in[2 % (inputs)],       \
						  in[3 % (inputs)] };                              \
		size_t i = 0;                                                                      \
                                                                                                   \
		for (; FILLS_HALF_A_VECTOR && i + 2 * STRIP <= count; i += 2 * STRIP)              \
			TYPED(lanes_##name)(out, own, i, 2 * STRIP);                               \
		for (; i < count; i += STRIP)                                                      \
			TYPED(lanes_##name)(out, own, i, STRIP);                                   \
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
VEC void map_halves(map_loop *loop, int inputs, enum shmbuf_dtype dtype, char *out,
		    const struct loop_input *in, size_t count)
{
	const struct loop_input operands[] = { in[0], in[inputs - 1] };

	for (size_t at = 0; at < count * sizeof(uint16_t); at += STRIP * sizeof(uint16_t)) {
		vf32 strips[2][STRIP / LANES], results[STRIP / LANES];

		for (int i = 0; i < inputs; i++) {
			const char *data = operands[i].data;

			if (operands[i].mask)
				for (size_t k = 0; k < STRIP / LANES; k++)
					strips[i][k] =
						vf32_load_as(dtype, data + at + k * VEC_BYTES / 2);
			else
				for (size_t k = 0; k < STRIP / LANES; k++)
					strips[i][k] = VEC_AT(vf32, data);
		}
		loop(results,
		     (struct loop_input[]){ { (const char *)strips[0] },
					    { (const char *)strips[1] } },
		     STRIP);
		for (size_t k = 0; k < STRIP / LANES; k += 2)
			VEC_AT(vi32, out + at + k * VEC_BYTES / 2) =
				vf32_pack_as(dtype, results + k);
	}
}

/* These only change the sign bit. */
VEC void map_signs(int formula, char *out, const char *x, size_t count)
{
	for (size_t at = 0; at < count * sizeof(uint16_t); at += VEC_BYTES)
		VEC_AT(vi16, out + at) = formula == F_ABS ? VEC_AT(vi16, x + at) & INT16_MAX
							  : VEC_AT(vi16, x + at) ^ INT16_MIN;
}

#define DEFINE_HALF_LOOP(name, inputs, dtype)                                                      \
	__attribute__((flatten)) static void map_##name##_##dtype(                                 \
		void *out, const struct loop_input *in, size_t count)                              \
	{                                                                                          \
		if ((F_##name == F_ABS || F_##name == F_NEGATIVE) && in->mask)                     \
			map_signs(F_##name, out, in->data, count);                                 \
		else                                                                               \
			map_halves(map_##name##_f32, inputs, SHMBUF_##dtype, out, in, count);      \
	}
#define LIST_HALF_LOOP(name, inputs, dtype) [F_##name] = map_##name##_##dtype,

/* clang-format off */
#define HALF_FORMULAS(X, dtype)                                                                    \
	X(ADD, 2, dtype) X(SUBTRACT, 2, dtype) X(MULTIPLY, 2, dtype) X(DIVIDE, 2, dtype)           \
	X(MINIMUM, 2, dtype) X(MAXIMUM, 2, dtype) X(NEGATIVE, 1, dtype) X(ABS, 1, dtype)           \
	X(SIGN, 1, dtype) X(SQUARE, 1, dtype) X(RELU, 1, dtype) X(FLOOR, 1, dtype)                 \
	X(CEIL, 1, dtype) X(TRUNC, 1, dtype) X(ROUND, 1, dtype) X(SQRT, 1, dtype)                  \
	X(EXP, 1, dtype) X(SIGMOID, 1, dtype)
/* clang-format on */

HALF_FORMULAS(DEFINE_HALF_LOOP, FLOAT16)
HALF_FORMULAS(DEFINE_HALF_LOOP, BFLOAT16)

half_loop_table ISA(half_loops) = { { HALF_FORMULAS(LIST_HALF_LOOP, FLOAT16) },
				    { HALF_FORMULAS(LIST_HALF_LOOP, BFLOAT16) } };
