/* A GPU thread's stack. swapcontext() makes a system call, so x86-64 has a switch of its own. */
#ifndef TESTS_CUDA_FIBER_H
#define TESTS_CUDA_FIBER_H

#include <stddef.h>

#ifdef __x86_64__

struct fiber {
	void **stack_pointer;
};

void fiber_switch(struct fiber *from, const struct fiber *to);

/* clang-format off */
__asm__(".pushsection .text\n"
	"fiber_switch:\n"
	"	push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
	"	mov %rsp, (%rdi)\n"
	"	mov (%rsi), %rsp\n"
	"	pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
	"	ret\n"
	".popsection");
/* clang-format on */

/* Six registers, `body` to return into, and a word that aligns the stack as a call would. */
static inline void fiber_start(struct fiber *fiber, char *stack, size_t size, void (*body)(void))
{
	fiber->stack_pointer = (void **)(stack + size) - 8;
	fiber->stack_pointer[6] = (void *)body;
	fiber->stack_pointer[7] = NULL;
}

#else

#include <ucontext.h>

struct fiber {
	ucontext_t context;
};

static inline void fiber_switch(struct fiber *from, const struct fiber *to)
{
	swapcontext(&from->context, &to->context);
}

static inline void fiber_start(struct fiber *fiber, char *stack, size_t size, void (*body)(void))
{
	getcontext(&fiber->context);
	fiber->context.uc_stack = (stack_t){ .ss_sp = stack, .ss_size = size };
	makecontext(&fiber->context, body, 0);
}

#endif
#endif
