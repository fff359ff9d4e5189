/* Ways for a test's child to give up what a container does not have. */
#ifndef TESTS_SANDBOX_H
#define TESTS_SANDBOX_H

#include <linux/seccomp.h>
#include <sys/syscall.h>
#include <sys/types.h>

/* Have the kernel answer this process's `call` with `action`, if its third argument has `bits`. */
void intercept(unsigned call, unsigned bits, unsigned action);

/* What Docker's default profile refuses, of the calls that shmbuf makes. */
void deny_as_a_container_does(void);

/* Skips the test visibly. */
void require_root(void);
void become_user(uid_t uid);

#endif
