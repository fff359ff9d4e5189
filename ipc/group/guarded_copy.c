#include "ipc/group/guarded_copy.h"

#if defined(__x86_64__) && __has_include(<sys/rseq.h>)

#include <sys/rseq.h>

bool guarded_copy_works(void)
{
	return __rseq_size > 0;
}

/*
 * The registers always say how far the copy has come, so a restart repeats one cache line at most.
 */
bool guarded_copy(void *to, const void *from, size_t size, const _Atomic uint32_t *stop)
{
	size_t done = 0;

	__asm__ volatile(
		".pushsection __rseq_cs, \"aw\"\n"
		".balign 32\n"
		"0:	.long 0, 0\n"
		"	.quad 2f, 6f - 2f, 5f\n"
		".popsection\n"
		"1:	lea 0b(%%rip), %%rax\n"
		"	mov %%rax, %%fs:%c[current](%[area])\n"
		"2:	cmpl $0, (%[stop])\n"
		"	jne 6f\n"
		".balign 32\n"
		"3:	cmp %[whole], %[done]\n"
		"	jae 4f\n"
		".irp at, 0, 16, 32, 48\n"
		"	movups \\at(%[from], %[done]), %%xmm0\n"
		"	movups %%xmm0, \\at(%[to], %[done])\n"
		".endr\n"
		"	add $64, %[done]\n"
		"	jmp 3b\n"
		"4:	cmp %[size], %[done]\n"
		"	jae 6f\n"
		"	mov (%[from], %[done]), %%al\n"
		"	mov %%al, (%[to], %[done])\n"
		"	inc %[done]\n"
		"	jmp 4b\n"
		"6:	jmp 7f\n"
		"	.byte 0x0f, 0xb9, 0x3d\n"
		"	.long %c[signature]\n"
		"5:	jmp 1b\n"
		"7:	movq $0, %%fs:%c[current](%[area])\n"
		: [done] "+&r"(done)
		: [to] "r"(to), [from] "r"(from), [size] "r"(size), [whole] "r"(size - size % 64),
		  [stop] "r"(stop), [area] "r"(__rseq_offset),
		  [current] "i"(offsetof(struct rseq, rseq_cs)), [signature] "i"(RSEQ_SIG)
		: "rax", "xmm0", "cc", "memory");
	return done == size;
}

#else

bool guarded_copy_works(void)
{
	return false;
}

bool guarded_copy(void *to, const void *from, size_t size, const _Atomic uint32_t *stop)
{
	(void)to, (void)from, (void)size, (void)stop;
	return false;
}

#endif
