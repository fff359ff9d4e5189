#include "shmbuf/base/memfd.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/futex.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25 /* Linux 6.1; glibc names it from 2.37 */
#endif

int memfd_create_sealed(const char *name, uint64_t size)
{
	int err = host_check_memfd_size(size);

	if (err)
		return err;

	int fd = OWNED_FD(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));

	if (fd >= 0 && !ftruncate(fd, (off_t)size) &&
	    !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
		return fd;
	err = fail_errno("cannot make %s of shared memory", format_size(size).text);
	fd_close(fd);
	return err;
}

int memfd_map(int fd, uint64_t size, void **data, uint64_t *inode)
{
	return memfd_map_range(fd, 0, size, data, inode);
}

static uint64_t count_mappings(void)
{
	int fd = open(PROC_SELF "/maps", O_RDONLY | O_CLOEXEC);
	uint64_t lines = 0;
	char text[4096];

	if (fd < 0)
		return 0;
	for (ssize_t got; (got = read(fd, text, sizeof(text))) > 0;)
		while (got--)
			lines += text[got] == '\n';
	close(fd);
	return lines;
}

/* After mlockall(), a shortage is EAGAIN, which callers would take for "nothing yet". */
int fail_to_map(uint64_t size)
{
	int err = fail_errno("cannot map %s of shared memory", format_size(size).text);

	/* Aligning a mapping takes two more for a moment. */
	if (err == -ENOMEM && count_mappings() + 2 >= host_mapping_limit())
		error_prefix("this process has all the mappings that vm.max_map_count allows");
	return err == -EAGAIN ? -ENOMEM : err;
}

void *mmap_aligned(uint64_t size, int flags, int fd, uint64_t offset)
{
	uint64_t length = round_up(size, getpagesize());

	if (size < HUGE_PAGE)
		return mmap(NULL, length, PROT_READ | PROT_WRITE, flags, fd, (off_t)offset);

	uint64_t unit = size < host_huge_page_size() ? HUGE_PAGE : host_huge_page_size();
	char *space = mmap(NULL, length + unit, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (space == MAP_FAILED)
		return MAP_FAILED;

	size_t lead = -(uintptr_t)space % unit;

	if (mmap(space + lead, length, PROT_READ | PROT_WRITE, flags | MAP_FIXED, fd,
		 (off_t)offset) == MAP_FAILED) {
		munmap(space, length + unit);
		return MAP_FAILED;
	}
	if (lead)
		munmap(space, lead);
	munmap(space + lead + length, unit - lead);
	return space + lead;
}

int memfd_map_range(int fd, uint64_t offset, uint64_t size, void **data, uint64_t *inode)
{
	int seals = fcntl(fd, F_GET_SEALS);
	struct statfs system;
	struct stat info;

	if (seals < 0 || !(seals & F_SEAL_SHRINK))
		return fail(EPERM, "the shared memory is not sealed, so it could shrink");
	if (fstat(fd, &info) || fstatfs(fd, &system))
		return fail_to_map(size);
	/* A hole in it would raise SIGBUS when the machine has no huge page left. */
	if (system.f_type == HUGETLBFS_MAGIC)
		return fail(EPERM, "the shared memory is in hugetlbfs");
	if (!size || (uint64_t)info.st_size < size || (uint64_t)info.st_size - size < offset)
		return fail(EBADMSG, "the shared memory is not of the size announced");

	*inode = info.st_ino;

	void *pages = mmap_aligned(size, MAP_SHARED, fd, offset);

	if (pages == MAP_FAILED)
		return fail_to_map(size);
	*data = pages;
	return 0;
}

int memfd_map_unforked(int fd, uint64_t size, void **data, uint64_t *inode)
{
	fork_block();
	int err = memfd_map(fd, size, data, inode);

	if (!err)
		madvise(*data, size, MADV_DONTFORK);
	fork_unblock();
	return err;
}

/* MADV_COLLAPSE needs one small page in the range. It would only have to copy any more. */
bool memfd_seed_huge(int fd, uint64_t offset)
{
	return offset < host_file_size_limit() && pwrite(fd, "", 1, (off_t)offset) == 1;
}

bool memfd_collapse_huge(char *data)
{
	return !madvise(data, host_huge_page_size(), MADV_COLLAPSE);
}

/* On a range that holds no whole huge page, MADV_COLLAPSE can succeed and commit nothing. */
bool memfd_commit_huge(int fd, uint64_t offset, char *data)
{
	errno = ENOTSUP;
	return host_huge_page_size() == HUGE_PAGE && memfd_seed_huge(fd, offset) &&
	       memfd_collapse_huge(data);
}

/* fallocate() reports a shortage as an error, where touching the pages would raise SIGBUS. */
int memfd_commit(int fd, uint64_t offset, char *data, uint64_t size)
{
	if (TEMP_FAILURE_RETRY(fallocate(fd, 0, (off_t)offset, (off_t)size))) {
		error_record_errno("cannot commit %s of shared memory", format_size(size).text);
		return -ENOMEM;
	}
	if (data)
		madvise(data, size, MADV_POPULATE_WRITE);
	return 0;
}

/* A system call that faults a page in fails where a store would raise SIGBUS. */
int memfd_commit_mapped(void *data, uint64_t size)
{
	bool failed = madvise(data, size, MADV_POPULATE_WRITE);

	/* Before Linux 5.14, a wake on each page does it. */
	if (failed && errno != EFAULT && errno != ENOMEM) {
		failed = false;
		for (uint64_t at = 0; at < size && !failed; at += getpagesize())
			failed = syscall(SYS_futex, (char *)data + at, FUTEX_WAKE, 1, NULL, NULL,
					 0) < 0;
	}
	return failed ? fail(ENOMEM, "cannot commit %s of shared memory", format_size(size).text)
		      : 0;
}
