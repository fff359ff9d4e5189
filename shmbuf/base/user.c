/* Reading the user namespace's map, and proving that a file is this user's. */
#include "shmbuf/base/user.h"

#include "shmbuf/base/host.h"
#include "shmbuf/base/process.h"

#include <fcntl.h>
#include <linux/nsfs.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEFAULT_OVERFLOW_UID 65534

struct uid_map {
	uint32_t mapped; /* how many users have a number */
	uid_t outer;	 /* this user's in the parent namespace, if it is known; else its own */
};

static struct uid_map parse_uid_map(char *at)
{
	uid_t own = geteuid();
	struct uid_map map = { .outer = own };

	for (;;) {
		uint64_t inner = strtoull(at, &at, 10), outer = strtoull(at, &at, 10);
		uint64_t count = strtoull(at, &at, 10);

		if (!count)
			return map;
		map.mapped += count;
		if (own - inner < count)
			map.outer = outer + (own - inner);
	}
}

/* It is read each time, since unshare() and setns() change it. */
static struct uid_map read_uid_map(void)
{
	static _Atomic uint32_t last_mapped;
	struct kernel_file file;

	errno = 0;
	kernel_file_read(&file, PROC_SELF, "uid_map");

	int code = errno;
	struct uid_map map = parse_uid_map(file.text);

	/* A kernel without user namespaces has the folder, and no map in it. */
	if (code == ENOENT && !access(PROC_SELF, F_OK))
		map.mapped = UINT32_MAX;
	/* A shortage of descriptors must not turn a peer away. */
	else if (code && code != ENOENT)
		map.mapped = last_mapped;
	last_mapped = map.mapped;
	return map;
}

bool uid_is_ambiguous(uid_t uid)
{
	static _Atomic uid_t overflow = -1;

	if (overflow == (uid_t)-1)
		overflow = kernel_number("/proc/sys/kernel", "overflowuid", DEFAULT_OVERFLOW_UID);
	return uid == overflow && read_uid_map().mapped < UINT32_MAX;
}

/* The kernel refuses to show an owner that lies above the caller's user namespace. */
static bool network_is_outer(void)
{
	int network = open(PROC_SELF "/ns/net", O_RDONLY | O_CLOEXEC);
	int owner = network < 0 ? -1 : ioctl(network, NS_GET_USERNS);
	bool refused = owner < 0 && errno != EMFILE;

	if (network >= 0)
		close(network);
	if (owner >= 0)
		close(owner);
	return refused;
}

uid_t uid_for_network(void)
{
	uid_t own = geteuid(), outer = read_uid_map().outer;

	return outer != own && network_is_outer() ? outer : own;
}

/* A shared folder belongs to the root of the namespace that made it. */
uid_t uid_for_folder(const char *folder)
{
	struct stat info;

	return stat(folder, &info) || !info.st_uid ? geteuid() : read_uid_map().outer;
}

const char *user_shared_folder(void)
{
	return access("/dev/shm", W_OK) ? "/tmp" : "/dev/shm";
}

/* Linux gives no pid for the peer of a socket that has none. */
int socket_names_peer(int socket)
{
	struct ucred peer;

	if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }))
		return -1;
	return !peer.pid;
}

/* Where numbers prove nothing, the kernel's own check does: only an owner may set the mode. */
bool file_is_own(int fd)
{
	struct stat info;

	if (fstat(fd, &info) || info.st_uid != geteuid())
		return false;
	return !uid_is_ambiguous(info.st_uid) || !chmod(fd_path(fd).text, info.st_mode & ALLPERMS);
}
