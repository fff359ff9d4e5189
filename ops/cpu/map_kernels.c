#include "ops/cpu/kernels.h"
#include "ops/cpu/libmvec.h"

#define INPUT(k, inputs) ((inputs) > (k) ? strip##k[lane] : 0)
#define STRIP_OF(k, inputs)                                                                        \
	strip##k = (inputs) > (k) ? (const TYPED(loose) *)feed##k.data + (i & feed##k.mask) : NULL

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DEFINE_LOOP(name, inputs, result, expression)                                              \
	static void TYPED(map_##name)(void *out, const struct feed *in, size_t count)              \
	{                                                                                          \
		struct feed feed0 = in[0], feed1 = in[1 % (inputs)], feed2 = in[2 % (inputs)],     \
			    feed3 = in[3 % (inputs)];                                              \
                                                                                                   \
		for (size_t i = 0; i < count; i += STRIP) {                                        \
			const TYPED(loose) * STRIP_OF(0, inputs), *STRIP_OF(1, inputs),            \
				*STRIP_OF(2, inputs), *STRIP_OF(3, inputs);                        \
			result *results = (result *)out + i;                                       \
                                                                                                   \
			EACH_LANE(lane) {                                                          \
				__attribute__((unused)) T a = INPUT(0, inputs),                    \
							  b = INPUT(1, inputs),                    \
							  c = INPUT(2, inputs),                    \
							  d = INPUT(3, inputs);                    \
                                                                                                   \
				results[lane] = expression;                                        \
			}                                                                          \
		}                                                                                  \
	}
/* NOLINTEND(bugprone-macro-parentheses) */

#define DEFINE_FORMULA(name, inputs, expression) DEFINE_LOOP(name, inputs, TYPED(loose), expression)
#define DEFINE_TEST(name, inputs, expression) DEFINE_LOOP(name, inputs, uint8_t, expression)
#define LIST_LOOP(name, inputs, expression) [F_##name] = TYPED(map_##name),

#define TYPED_CODE "ops/cpu/map_loops.h"
#include "ops/each_type.h"

map_loop_table ISA(map_loops) = LOOP_TABLE(map_loops);
