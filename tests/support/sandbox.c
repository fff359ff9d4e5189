#include "tests/support/sandbox.h"

#include "shmbuf/base/util.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <grp.h>
#include <linux/filter.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))

static void install(struct sock_filter *steps, size_t count)
{
	assert_int_equal(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
	assert_int_equal(
		prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){ count, steps }),
		0);
}

void intercept(unsigned call, unsigned bits, unsigned action)
{
	struct sock_filter steps[] = {
		LOAD(nr),
		BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 4),
		LOAD(args[2]),
		BPF_STMT(BPF_ALU | BPF_AND, bits),
		BPF_JUMP(BPF_JMP | BPF_JEQ, bits, 0, 1),
		BPF_STMT(BPF_RET, action),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};

	install(steps, ARRAY_SIZE(steps));
}

/* Fail `call` with `code` if an argument lies between `least` and `most`. */
static void deny_range(unsigned call, unsigned argument, unsigned least, unsigned most, int code)
{
	struct sock_filter steps[] = {
		LOAD(nr),
		BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 4),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS,
			 offsetof(struct seccomp_data, args) + argument * sizeof(uint64_t)),
		BPF_JUMP(BPF_JMP | BPF_JGE, least, 0, 2),
		BPF_JUMP(BPF_JMP | BPF_JGT, most, 1, 0),
		BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | code),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};

	install(steps, ARRAY_SIZE(steps));
}

/* The numbers are those of the first additions after 4.18, on x86-64 and on AArch64. */
void deny_as_linux_4_18_does(int unknown_call)
{
	const unsigned pidfd_send_signal = 424, clone3 = 435;
	struct sock_filter steps[] = {
		LOAD(nr),
		/* glibc could start no thread otherwise. */
		BPF_JUMP(BPF_JMP | BPF_JEQ, clone3, 0, 1),
		BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS),
		BPF_JUMP(BPF_JMP | BPF_JGE, pidfd_send_signal, 0, 1),
		BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | unknown_call),
		BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
	};

	install(steps, ARRAY_SIZE(steps));
	deny_range(SYS_madvise, 2, 20, ~0U, EINVAL);	     /* MADV_COLD */
	deny_range(SYS_memfd_create, 1, 8, ~0U, EINVAL);     /* MFD_NOEXEC_SEAL */
	deny_range(SYS_membarrier, 0, 128, ~0U, EINVAL);     /* ..._EXPEDITED_RSEQ */
	deny_range(SYS_mremap, 3, 4, ~0U, EINVAL);	     /* MREMAP_DONTUNMAP */
	deny_range(SYS_mbind, 2, 5, 0xff, EINVAL);	     /* MPOL_PREFERRED_MANY */
	deny_range(SYS_getsockopt, 2, 61, ~0U, ENOPROTOOPT); /* SO_TXTIME */
	deny_range(SYS_pwritev2, 5, 8, ~0U, EOPNOTSUPP);     /* RWF_NOWAIT, which pipes lacked */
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

void require_namespaces(int flags)
{
	int status;

	require_root();

	pid_t child = fork();

	if (!child)
		_exit(unshare(flags) != 0);
	assert_int_equal(waitpid(child, &status, 0), child);
	if (status) {
		print_message("skipped: namespaces are denied\n");
		skip();
	}
}

void enter_mount_namespace(void)
{
	assert_int_equal(unshare(CLONE_NEWNS), 0);
	assert_int_equal(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), 0);
}

void enter_user_namespace(uid_t seen)
{
	uid_t real = geteuid();

	assert_int_equal(unshare(CLONE_NEWUSER), 0);
	if (seen == UNMAPPED)
		return;

	int map = open("/proc/self/uid_map", O_WRONLY | O_CLOEXEC);

	assert_true(dprintf(map, "%u %u 1", seen, real) > 0);
	close(map);
}
