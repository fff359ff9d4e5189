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

/* Calls that came later fail with `unknown_call`, and later advice and flags as unknown ones do. */
void deny_as_linux_4_18_does(int unknown_call);

/* These skip the test visibly. `flags` are those of unshare(). */
void require_root(void);
void require_namespaces(int flags);

void become_user(uid_t uid);
void enter_mount_namespace(void);

/* One in which this user is `seen`, and no other has a number. */
#define UNMAPPED ((uid_t) - 1)
void enter_user_namespace(uid_t seen);

#endif
