/*
 * Lets the compiler call glibc's vector functions, which <math.h> declares only under -ffast-math.
 * Elsewhere the same loops call the scalar ones.
 */
#ifndef OPS_CPU_LIBMVEC_H
#define OPS_CPU_LIBMVEC_H

#include <math.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)

#define VECTOR_FUNCTION(name)                                                                      \
	__attribute__((simd("notinbranch"))) __typeof__(name) name;                                \
	__attribute__((simd("notinbranch"))) __typeof__(name##f) name##f

VECTOR_FUNCTION(exp);
VECTOR_FUNCTION(log);
VECTOR_FUNCTION(sin);
VECTOR_FUNCTION(cos);
VECTOR_FUNCTION(pow);

#if __GLIBC_PREREQ(2, 35)
VECTOR_FUNCTION(expm1);
VECTOR_FUNCTION(log1p);
VECTOR_FUNCTION(tanh);
#endif

#endif
#endif
