/* Listening on a name or a socket path, and connecting to one. */
#include "ipc/common/rendezvous.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"

#include <shmbuf/channel.h>

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>
#include <xxhash.h>

/* Longer names do not fit a socket address, and end in their hash. */
#define LONGEST_PLAIN_NAME 80

/* The kernel frees a killed listener's name a little after the process has gone. */
#define NAME_RELEASE_SECONDS 0.25

#define FIRST_PAUSE_NS (100 * NS_PER_US)
#define LONGEST_PAUSE_NS (10 * NS_PER_MS)

struct address {
	struct sockaddr_un un;
	socklen_t size;
};

static int address_of(const char *name, struct address *out)
{
	size_t length = name ? strlen(name) : 0;
	char *text = out->un.sun_path;
	size_t room = sizeof(out->un.sun_path);

	if (!length)
		return fail(EINVAL, "a channel needs a name");

	size_t limit = name_is_path(name) ? room - 1 : SHMBUF_MAX_CHANNEL_NAME;

	if (length > limit)
		return fail(E2BIG, "the %s '%.40s...' is past the limit of %zu bytes",
			    name_is_path(name) ? "socket path" : "channel name", name, limit);
	out->un.sun_family = AF_UNIX;
	if (name_is_path(name))
		length = snprintf(text, room, "%s", name) + 1;
	else if (length <= LONGEST_PLAIN_NAME)
		length = snprintf(text, room, "%cshmbuf/%u/%s", 0, geteuid(), name);
	else
		length = snprintf(text, room, "%cshmbuf/%u/%.64s/%016" PRIx64, 0, geteuid(), name,
				  (uint64_t)XXH3_64bits(name, length));
	out->size = offsetof(struct sockaddr_un, sun_path) + length;
	return 0;
}

static int new_socket(void)
{
	int fd = OWNED_FD(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));

	return fd < 0 ? fail_errno("cannot make a socket") : fd;
}

/* Returns false, without a pause, once the time is up. */
static bool pause_before_retry(struct deadline *deadline, int64_t *pause_ns)
{
	int64_t left = deadline_slice_ns(deadline);
	struct timespec pause = timespec_from_ns(MIN(left, *pause_ns));

	if (left)
		nanosleep(&pause, NULL);
	*pause_ns = MIN(*pause_ns * 3 / 2, LONGEST_PAUSE_NS);
	return left > 0;
}

static const char *file_of(const char *path)
{
	return strrchr(path, '/') + 1;
}

static int remove_if_stale(const struct address *address)
{
	const char *path = address->un.sun_path;
	struct stat info;

	if (lstat(path, &info))
		return 0;
	if (!S_ISSOCK(info.st_mode))
		return fail(EEXIST, "cannot listen on '%s': it exists, and is not a socket", path);

	int probe = new_socket();

	if (probe < 0)
		return probe;
	if (connect(probe, (const struct sockaddr *)&address->un, address->size) &&
	    errno == ECONNREFUSED)
		unlink(path);
	fd_close(probe);
	return 0;
}

static int bind_and_listen(struct listener *listener, const struct address *address,
			   const char *name, bool other_users)
{
	struct stat info = { 0 };

	if (bind(listener->fd, (const struct sockaddr *)&address->un, address->size))
		return errno == EADDRINUSE
			       ? fail(EADDRINUSE,
				      "the name '%s' is in use: a process is listening on it", name)
			       : fail_errno("cannot listen on '%s'", name);

	bool failed = name_is_path(name) &&
		      (lstat(name, &info) || chmod(name, other_users ? 0666 : 0600));

	listener->inode = info.st_ino;
	if (failed)
		return fail_errno("cannot set the permissions of '%s'", name);
	return listen(listener->fd, SHMBUF_MAX_PEERS) ? fail_errno("cannot listen on '%s'", name)
						      : 0;
}

/* The folder's lock stops another listener from removing the socket between bind() and listen(). */
static int try_listen(struct listener *listener, const struct address *address, const char *name,
		      bool other_users)
{
	if (!name_is_path(name))
		return bind_and_listen(listener, address, name, other_users);
	if (flock(listener->folder, LOCK_EX | LOCK_NB) && errno == EWOULDBLOCK)
		return fail(EADDRINUSE, "cannot listen on '%s': its folder is locked", name);

	int err = remove_if_stale(address);

	if (!err)
		err = bind_and_listen(listener, address, name, other_users);
	flock(listener->folder, LOCK_UN);
	return err;
}

static int open_folder(const char *path)
{
	char folder[sizeof(struct sockaddr_un)];

	snprintf(folder, sizeof(folder), "%.*s", (int)(file_of(path) - path), path);

	int fd = OWNED_FD(open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC));

	return fd < 0 ? fail_errno("cannot listen on '%s'", path) : fd;
}

int listener_open(struct listener *listener, const char *name, bool other_users)
{
	struct deadline deadline = { .timeout = NAME_RELEASE_SECONDS };
	int64_t pause_ns = FIRST_PAUSE_NS;
	struct address address;
	int err = address_of(name, &address);

	*listener = (struct listener){ .fd = -1, .folder = -1, .put_back = -1 };
	if (err)
		return err;
	if (name_is_path(name)) {
		listener->folder = open_folder(name);
		if (listener->folder < 0)
			return listener->folder;
	}
	err = listener->fd = new_socket();
	if (listener->fd >= 0) {
		do
			err = try_listen(listener, &address, name, other_users);
		while (err == -EADDRINUSE && pause_before_retry(&deadline, &pause_ns));
	}
	if (err)
		listener_close(listener, name);
	return err;
}

void listener_close(struct listener *listener, const char *name)
{
	struct stat info;

	if (listener->folder >= 0 &&
	    !fstatat(listener->folder, file_of(name), &info, AT_SYMLINK_NOFOLLOW) &&
	    info.st_ino == listener->inode)
		unlinkat(listener->folder, file_of(name), 0);
	fd_close(listener->folder);
	fd_close(listener->fd);
	fd_close(listener->put_back);
	listener->fd = listener->folder = listener->put_back = -1;
}

int listener_accept(struct listener *listener)
{
	int fd = listener->put_back;

	listener->put_back = -1;
	if (fd < 0)
		fd = OWNED_FD(accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
	if (fd >= 0)
		return fd;
	return errno == EAGAIN ? -EAGAIN : fail_errno("cannot accept a peer");
}

int rendezvous_connect(const char *name, struct deadline *deadline)
{
	int64_t pause_ns = FIRST_PAUSE_NS;
	struct address address;
	int err = address_of(name, &address);
	int fd = err ? err : new_socket();

	if (fd < 0)
		return fd;
	while (!err && connect(fd, (const struct sockaddr *)&address.un, address.size)) {
		if (errno != ECONNREFUSED && errno != ENOENT && errno != EAGAIN)
			err = fail_errno("cannot connect to '%s'", name);
		else if (!pause_before_retry(deadline, &pause_ns))
			err = fail(ETIMEDOUT, "timed out after %g s: no one is listening on '%s'",
				   deadline->timeout, name);
		else
			err = check_interrupt();
	}
	if (err)
		fd_close(fd);
	return err ? err : fd;
}
