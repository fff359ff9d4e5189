/*
 * Selecting among the builds of a kernel for each instruction set, or tier.
 *
 * Files listed in Meson's `isa_sources` are compiled once for each tier, with ISA_SUFFIX and one of
 * BUILD_PORTABLE, BUILD_AVX2 and BUILD_AVX512 defined. Such a file defines `ISA(table)`; its user
 * says `ISA_DECLARE(const struct kernels, table);` once, and `ISA_SELECT(table)->run(...)` to call.
 */
#ifndef SHMBUF_SIMD_ISA_H
#define SHMBUF_SIMD_ISA_H

enum isa {
	ISA_PORTABLE,
	ISA_AVX2,   /* x86-64-v3 */
	ISA_AVX512, /* x86-64-v4: F, BW, CD, DQ and VL */
	ISA_COUNT
};

enum isa isa_current(void);

#define ISA_JOIN_(name, suffix) name##_##suffix
#define ISA_JOIN(name, suffix) ISA_JOIN_(name, suffix)
#define ISA(name) ISA_JOIN(name, ISA_SUFFIX)

#ifdef __x86_64__
#define ISA_DECLARE(type, name) extern type name##_portable, name##_avx2, name##_avx512
#define ISA_SELECT(name)                                                                           \
	((__typeof__(name##_portable) *[]){ &name##_portable, &name##_avx2,                        \
					    &name##_avx512 }[isa_current()])
#else
#define ISA_DECLARE(type, name) extern type name##_portable
#define ISA_SELECT(name) (&name##_portable)
#endif

#endif
