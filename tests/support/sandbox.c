#include "tests/support/sandbox.h"

#include "shmbuf/base/util.h"
#include "tests/support/support.h"

#include <grp.h>
#include <linux/filter.h>
#include <signal.h>
#include <sys/prctl.h>
#include <unistd.h>

void intercept(unsigned call, unsigned bits, unsigned action)
{
	struct sock_filter steps[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 4),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
		BPF_STMT(BPF_ALU | BPF_AND, bits),
		BPF_JUMP(BPF_JMP | BPF_JEQ, bits, 0, 1),
		BPF_STMT(BPF_RET, action),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};

	assert_int_equal(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
	assert_int_equal(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
			       &(struct sock_fprog){ ARRAY_SIZE(steps), steps }),
			 0);
}

void deny_as_a_container_does(void)
{
	static const unsigned denied[] = {
		SYS_io_uring_setup, SYS_io_uring_enter, SYS_io_uring_register, SYS_mbind,
		SYS_set_mempolicy,  SYS_get_mempolicy,	SYS_move_pages,	       SYS_pidfd_getfd,
	};

	for (size_t i = 0; i < ARRAY_SIZE(denied); i++)
		intercept(denied[i], 0, SECCOMP_RET_ERRNO | EPERM);
}

void require_root(void)
{
	if (geteuid()) {
		print_message("skipped: this needs root\n");
		skip();
	}
}

void become_user(uid_t uid)
{
	assert_int_equal(setgroups(0, NULL), 0);
	assert_int_equal(setgid(uid), 0);
	assert_int_equal(setuid(uid), 0);
	/* A change of user resets both. */
	prctl(PR_SET_DUMPABLE, 1);
	prctl(PR_SET_PDEATHSIG, SIGKILL);
}
