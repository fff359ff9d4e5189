#include "shmbuf/base/memfd.h"

#include "shmbuf/base/error.h"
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
	int fd = OWNED_FD(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING));

	if (fd >= 0 && !ftruncate(fd, (off_t)size) &&
	    !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
		return fd;

	int err = fail_errno("cannot make %s of shared memory", format_size(size).text);

	fd_close(fd);
	return err;
}

int memfd_map(int fd, uint64_t size, void **data, uint64_t *inode)
{
	return memfd_map_range(fd, 0, size, data, inode);
}

/* After mlockall(), a shortage is EAGAIN, which callers would take for "nothing yet". */
static int cannot_map(uint64_t size)
{
	int err = fail_errno("cannot map %s of shared memory", format_size(size).text);

	return err == -EAGAIN ? -ENOMEM : err;
}

static int map_aligned(int fd, uint64_t offset, uint64_t size, void **data)
{
	uint64_t length = round_up(size, getpagesize());
	char *space = mmap(NULL, length + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (space == MAP_FAILED)
		return cannot_map(size);

	size_t lead = -(uintptr_t)space % HUGE_PAGE;

	if (mmap(space + lead, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
		 (off_t)offset) == MAP_FAILED) {
		int err = cannot_map(size);

		munmap(space, length + HUGE_PAGE);
		return err;
	}
	if (lead)
		munmap(space, lead);
	munmap(space + lead + length, HUGE_PAGE - lead);
	*data = space + lead;
	return 0;
}

int memfd_map_range(int fd, uint64_t offset, uint64_t size, void **data, uint64_t *inode)
{
	int seals = fcntl(fd, F_GET_SEALS);
	struct statfs system;
	struct stat info;

	if (seals < 0 || !(seals & F_SEAL_SHRINK))
		return fail(EPERM, "the shared memory is not sealed, so it could shrink");
	if (fstat(fd, &info) || fstatfs(fd, &system))
		return cannot_map(size);
	/* A hole in it would raise SIGBUS when the machine has no huge page left. */
	if (system.f_type == HUGETLBFS_MAGIC)
		return fail(EPERM, "the shared memory is in hugetlbfs");
	if (!size || (uint64_t)info.st_size < size || (uint64_t)info.st_size - size < offset)
		return fail(EBADMSG, "the shared memory is not of the size announced");

	*inode = info.st_ino;
	if (size >= HUGE_PAGE)
		return map_aligned(fd, offset, size, data);

	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);

	if (pages == MAP_FAILED)
		return cannot_map(size);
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
	return pwrite(fd, "", 1, (off_t)offset) == 1;
}

bool memfd_collapse_huge(char *data)
{
	return !madvise(data, HUGE_PAGE, MADV_COLLAPSE);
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
