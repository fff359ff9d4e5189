/* Listening on a name or a socket path, and connecting to one. */
#include "ipc/common/rendezvous.h"

#include "ipc/common/control.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/user.h"
#include "shmbuf/base/util.h"

#include <shmbuf/channel.h>

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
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

#define NO_CREDENTIALS "this kernel does not say who a peer is"
#define OPEN_TO_OTHERS (S_IWGRP | S_IWOTH)

struct address {
	struct sockaddr_un un;
	socklen_t size;
};

/* Whether SO_PEERCRED is about the peer. new_socket() finds out. */
static _Atomic bool kernel_names_peers;

static int new_socket(void)
{
	int fd = OWNED_FD(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
	int names_peer = fd < 0 ? -1 : socket_names_peer(fd);

	if (names_peer >= 0) {
		kernel_names_peers = names_peer;
		return fd;
	}

	int err = fail_errno("cannot make a socket");

	fd_close(fd);
	return err;
}

int rendezvous_peer(int socket, struct ucred *out)
{
	if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, out, &(socklen_t){ sizeof(*out) }))
		return fail_errno("cannot tell who a peer is");
	if (!kernel_names_peers)
		out->pid = 0;
	return 0;
}

static bool uid_proves_nothing(uid_t uid)
{
	return !kernel_names_peers || uid_is_ambiguous(uid);
}

static int check_name(const char *name)
{
	if (!name || !*name)
		return fail(EINVAL, "a channel needs a name");

	size_t limit = name_is_path(name) ? sizeof((struct sockaddr_un){ 0 }.sun_path) - 1
					  : SHMBUF_MAX_CHANNEL_NAME;

	if (strlen(name) > limit)
		return fail(E2BIG, "the %s '%.40s...' is past the limit of %zu bytes",
			    name_is_path(name) ? "socket path" : "channel name", name, limit);
	return 0;
}

static struct address address_of(const char *name, uid_t network_user, bool as_file)
{
	struct address address = { { AF_UNIX } };
	char *text = address.un.sun_path;
	size_t room = sizeof(address.un.sun_path), length = strlen(name);
	const char *folder = as_file ? user_shared_folder() : NULL;
	uint64_t hash = XXH3_64bits(name, length);

	if (name_is_path(name))
		length = snprintf(text, room, "%s", name) + 1;
	else if (as_file)
		length = snprintf(text, room, "%s/.shmbuf-%u-%.48s-%016" PRIx64, folder,
				  uid_for_folder(folder), name, hash) +
			 1;
	else if (length <= LONGEST_PLAIN_NAME)
		length = snprintf(text, room, "%cshmbuf/%u/%s", 0, network_user, name);
	else
		length = snprintf(text, room, "%cshmbuf/%u/%.64s/%016" PRIx64, 0, network_user,
				  name, hash);
	address.size = offsetof(struct sockaddr_un, sun_path) + length;
	return address;
}

static bool is_file(const struct address *address)
{
	return address->un.sun_path[0];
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

	const char *path = address->un.sun_path;
	bool failed =
		is_file(address) && (lstat(path, &info) || chmod(path, other_users ? 0666 : 0600));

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
	if (!is_file(address))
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

static int listen_on(struct listener *listener, const char *name, uid_t user, bool other_users)
{
	struct address address = address_of(name, user, uid_proves_nothing(geteuid()));
	struct deadline deadline = { .timeout = NAME_RELEASE_SECONDS };
	int64_t pause_ns = FIRST_PAUSE_NS;
	int err;

	if (other_users && !kernel_names_peers)
		return fail(ENOTSUP, "cannot allow other users on '%s': " NO_CREDENTIALS, name);
	if (is_file(&address)) {
		snprintf(listener->file, sizeof(listener->file), "%s",
			 file_of(address.un.sun_path));
		listener->folder = open_folder(address.un.sun_path);
		if (listener->folder < 0)
			return listener->folder;
	}
	do
		err = try_listen(listener, &address, name, other_users);
	while (err == -EADDRINUSE && pause_before_retry(&deadline, &pause_ns));
	return err;
}

int listener_open(struct listener *listener, const char *name, bool other_users)
{
	uid_t user = uid_for_network();
	int err = check_name(name);

	*listener = (struct listener){ .fd = -1, .folder = -1, .put_back = -1 };
	if (err)
		return err;
	listener->fd = new_socket();
	err = listener->fd < 0 ? listener->fd : listen_on(listener, name, user, other_users);
	if (err)
		listener_close(listener);
	return err;
}

/* False if another listener has replaced it. */
static bool stat_own_file(const struct listener *listener, struct stat *info)
{
	return listener->folder >= 0 &&
	       !fstatat(listener->folder, listener->file, info, AT_SYMLINK_NOFOLLOW) &&
	       info->st_ino == listener->inode;
}

void listener_close(struct listener *listener)
{
	struct stat info;

	if (stat_own_file(listener, &info))
		unlinkat(listener->folder, listener->file, 0);
	fd_close(listener->folder);
	fd_close(listener->fd);
	fd_close(listener->put_back);
	listener->fd = listener->folder = listener->put_back = -1;
}

/* An outer namespace's root passes any file's permissions, but cannot be signalled. */
static bool is_proved(const struct listener *listener, const struct ucred *peer)
{
	struct stat info;

	if (!uid_proves_nothing(peer->uid))
		return true;
	return peer->uid == geteuid() && stat_own_file(listener, &info) &&
	       !(info.st_mode & OPEN_TO_OTHERS) &&
	       !(peer->pid && kill(peer->pid, 0) && errno == EPERM);
}

/* gVisor drops a connection that it has no descriptor for. Sets errno if there is none. */
static bool may_accept(const struct listener *listener)
{
	if (kernel_names_peers)
		return true;

	int spare = OWNED_FD(fcntl(listener->fd, F_DUPFD_CLOEXEC, 0));

	fd_close(spare);
	return spare >= 0;
}

/* Returns -EACCES after refusing a peer. */
static int accept_if_proved(struct listener *listener)
{
	int fd = listener->put_back;
	struct ucred peer;

	listener->put_back = -1;
	if (fd < 0 && may_accept(listener))
		fd = OWNED_FD(accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
	if (fd < 0)
		return errno == EAGAIN ? -EAGAIN : fail_errno("cannot accept a peer");

	int err = rendezvous_peer(fd, &peer);

	if (err) {
		listener_put_back(listener, fd);
		return err;
	}
	if (is_proved(listener, &peer))
		return fd;
	control_send(fd, (struct control){ .kind = CONTROL_REFUSED, .value = EACCES }, -1);
	fd_close(fd);
	return -EACCES;
}

int listener_accept(struct listener *listener)
{
	for (int refused = 0; refused < SHMBUF_MAX_PEERS; refused++) {
		int fd = accept_if_proved(listener);

		if (fd != -EACCES)
			return fd;
	}
	return -EAGAIN;
}

/* Returns 0, or -EAGAIN with no error text if no one is listening yet. */
static int connect_to(int socket, const struct address *address, const char *name)
{
	if (!connect(socket, (const struct sockaddr *)&address->un, address->size))
		return 0;
	if (errno == ECONNREFUSED || errno == ENOENT || errno == EAGAIN)
		return -EAGAIN;
	return fail_errno("cannot connect to '%s'", name);
}

/* Through a descriptor, so that the file that is checked is the one that is reached. */
static int connect_to_file(int socket, const char *name)
{
	int flags = O_PATH | O_CLOEXEC | (name_is_path(name) ? 0 : O_NOFOLLOW);
	int file = open(address_of(name, 0, true).un.sun_path, flags);
	struct ucred peer;
	struct stat info;

	if (file < 0)
		return errno == ENOENT ? -EAGAIN : fail_errno("cannot connect to '%s'", name);

	struct address address = address_of(fd_path(file).text, 0, true);
	int err = connect_to(socket, &address, name);

	if (!err)
		err = rendezvous_peer(socket, &peer);
	/* A listener whose file is open to others cannot tell this user from them. */
	if (!err && peer.uid == geteuid() && uid_proves_nothing(peer.uid) &&
	    (!file_is_own(file) || fstat(file, &info) || info.st_mode & OPEN_TO_OTHERS))
		err = fail(EACCES,
			   "cannot prove who listens on '%s': %s, and the socket file is not "
			   "private to this user",
			   name,
			   kernel_names_peers ? "this user namespace hides who it is"
					      : NO_CREDENTIALS);
	close(file);
	return err;
}

static bool has_own_file(const char *name)
{
	struct stat info;

	return !lstat(address_of(name, 0, true).un.sun_path, &info) && info.st_uid == geteuid();
}

static int try_connect(int socket, const struct address *address, const char *name)
{
	if (uid_proves_nothing(geteuid()))
		return connect_to_file(socket, name);

	int err = connect_to(socket, address, name);

	/* This user's listener may be in a namespace where it needs a file. */
	if (err == -EAGAIN && !is_file(address) && has_own_file(name))
		return connect_to_file(socket, name);
	return err;
}

int rendezvous_connect(const char *name, struct deadline *deadline)
{
	int64_t pause_ns = FIRST_PAUSE_NS;
	int err = check_name(name);

	if (err)
		return err;

	struct address address = address_of(name, uid_for_network(), false);
	int fd = new_socket();

	if (fd < 0)
		return fd;
	for (err = try_connect(fd, &address, name); err == -EAGAIN;) {
		if (pause_before_retry(deadline, &pause_ns))
			err = check_interrupt();
		else
			err = fail(ETIMEDOUT, "timed out after %g s: no one is listening on '%s'",
				   deadline->timeout, name);
		if (!err)
			err = try_connect(fd, &address, name);
	}
	if (err)
		fd_close(fd);
	return err ? err : fd;
}
