/* Tries the kernel features that the library's speed depends on. */
#include "shmbuf/base/host.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/uring.h"
#include "shmbuf/base/user.h"
#include "shmbuf/memory/headroom.h"
#include "shmbuf/memory/segment.h"

#include <shmbuf/status.h>

#include <errno.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static int try_huge_page(void)
{
	uint64_t size = host_huge_page_size(), inode;
	int fd = host_check_headroom(size) ? -ENOMEM : memfd_create_sealed("probe", size);
	void *data;

	if (fd < 0)
		return size > host_file_size_limit() ? EFBIG : -fd;

	int code = -memfd_map(fd, size, &data, &inode);

	if (!code) {
		code = memfd_seed_huge(fd, 0) && memfd_collapse_huge(data) ? 0 : errno;
		munmap(data, size);
	}
	fd_close(fd);
	return code;
}

static int try_peer_identity(void)
{
	int fd = OWNED_FD(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
	bool names_none = !socket_names_peer(fd);

	fd_close(fd);
	if (names_none)
		return ENOTSUP;
	return uid_is_ambiguous(geteuid()) ? EOVERFLOW : 0;
}

struct shmbuf_host_info shmbuf_probe_host(void)
{
	struct headroom room = headroom_read();
	struct io_uring ring;
	int err = uring_open(&ring, 2);

	if (!err)
		uring_close(&ring);
	return (struct shmbuf_host_info){
		.memory = room.total,
		.available_memory = room.available,
		.limited_by_cgroup =
			room.tightest & (SHMBUF_LIMIT_CGROUP_MAX | SHMBUF_LIMIT_CGROUP_HIGH),
		.io_uring_error = -err,
		.huge_page_error = try_huge_page(),
		.huge_page_size = host_huge_page_size(),
		.cpu_quota = host_cpu_quota(),
		.memory_limits = room.limits,
		.tightest_limit = room.tightest,
		.peer_identity_error = try_peer_identity(),
	};
}
