/* Tries the kernel features that the library's speed depends on. */
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/uring.h"
#include "shmbuf/memory/headroom.h"

#include <shmbuf/status.h>

#include <errno.h>
#include <sys/mman.h>

static int try_huge_page(void)
{
	int fd = memfd_create_sealed("probe", HUGE_PAGE);
	uint64_t inode;
	void *data;

	if (fd < 0)
		return -fd;

	int code = -memfd_map(fd, HUGE_PAGE, &data, &inode);

	if (!code) {
		code = memfd_commit_huge(fd, 0, data) ? 0 : errno;
		munmap(data, HUGE_PAGE);
	}
	fd_close(fd);
	return code;
}

struct shmbuf_host_info shmbuf_probe_host(void)
{
	struct headroom room = headroom_read();
	struct io_uring ring;
	int err = uring_open(&ring, 2);

	if (!err)
		uring_close(&ring);
	return (struct shmbuf_host_info){ room.total, room.available, room.set_by_cgroup, -err,
					  try_huge_page() };
}
