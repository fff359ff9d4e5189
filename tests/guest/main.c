/* The only program of the guest. It refuses to run elsewhere, since it changes sysctls. */
#include "tests/guest/guest.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/reboot.h>

void write_text(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY);

	assert_int_equal(write(fd, text, strlen(text)), strlen(text));
	close(fd);
}

int main(int argc, char **argv)
{
	if (getpid() != 1 || !getenv("SHMBUF_GUEST")) {
		fprintf(stderr, "run this through tests/guest/boot\n");
		return 2;
	}
	if (argc > 1) {
		write_text("/sys/fs/cgroup/cgroup.subtree_control", "+memory +cpu +cpuset");

		int failures = run_numa_tests();

		printf("guest: %d failed\n", failures + run_limit_tests());
		fflush(stdout);
		return reboot(RB_POWER_OFF);
	}
	mount("proc", "/proc", "proc", 0, NULL);
	mount("sysfs", "/sys", "sysfs", 0, NULL);
	mount("cgroup2", "/sys/fs/cgroup", "cgroup2", 0, NULL);
	mount("shm", "/dev/shm", "tmpfs", 0, NULL);
	/* libnuma reads the topology when it is loaded. */
	return execl(argv[0], argv[0], "mounted", NULL);
}
