/* Finding a named record table in /proc, and electing the process that builds it. */
#include "ipc/records/names.h"

#include "ipc/common/control.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/user.h"
#include "shmbuf/base/util.h"
#include "shmbuf/status/layout.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

int table_name_init(struct table_name *out, const char *kind, const char *name)
{
	struct stat network = { 0 };

	*out = (struct table_name){ .listener = { .fd = -1, .folder = -1, .put_back = -1 } };
	if (name && !*name)
		return fail(EINVAL, "the name is empty");
	if (name && strlen(name) > LONGEST_TABLE_NAME)
		return fail(E2BIG, "the name '%.40s...' is past the limit of %d bytes", name,
			    LONGEST_TABLE_NAME);
	if (name) {
		/* /proc also shows containers' processes, whose names must not be taken for ours.
		 */
		stat(PROC_SELF "/ns/net", &network);
		snprintf(out->key, sizeof(out->key), "records-%016" PRIx64,
			 (uint64_t)XXH3_64bits_withSeed(name, strlen(name), network.st_ino));
	}
	snprintf(out->file, sizeof(out->file), RECORDS_NAME ":%s:%s:%s", out->key, kind,
		 name ? name : "");
	return 0;
}

/* ---- Finished tables ---- */

static bool is_shortage(int code)
{
	return code == EMFILE || code == ENFILE || code == ENOMEM;
}

/* A process that has just gone, or that may not be looked into, holds nothing. */
static int open_failed(void)
{
	return is_shortage(errno) ? fail_errno("cannot search /proc") : 0;
}

static bool has_key(int folder, const char *link, const char *key)
{
	char prefix[80], target[80];
	int length = snprintf(prefix, sizeof(prefix), "/memfd:" RECORDS_NAME ":%s:", key);

	return readlinkat(folder, link, target, length) == length &&
	       !memcmp(target, prefix, length);
}

/* The holder may reuse the number at any moment, so it is pinned and checked before it is opened.
 */
static int open_if_finished(int folder, const char *number, const char *key, int *fd)
{
	int pinned = OWNED_FD(openat(folder, number, O_PATH | O_CLOEXEC)), err = 0;

	if (pinned < 0)
		return open_failed();
	if (has_key(AT_FDCWD, fd_path(pinned).text, key) && file_is_own(pinned)) {
		*fd = OWNED_FD(open(fd_path(pinned).text, O_RDWR | O_CLOEXEC));
		err = *fd < 0 ? open_failed() : 0;
	}
	fd_close(pinned);
	if (*fd >= 0 && !(fcntl(*fd, F_GET_SEALS) & F_SEAL_SHRINK)) {
		fd_close(*fd);
		*fd = -1;
	}
	return err;
}

static int search_process(int pid, const char *key, int *fd)
{
	char path[32];
	int err = 0;

	snprintf(path, sizeof(path), "/proc/%d/fd", pid);

	DIR *folder = opendir(path);

	if (!folder)
		return open_failed();
	for (const struct dirent *entry = readdir(folder); entry && !err && *fd < 0;
	     entry = readdir(folder))
		if (has_key(dirfd(folder), entry->d_name, key))
			err = open_if_finished(dirfd(folder), entry->d_name, key, fd);
	closedir(folder);
	return err;
}

static bool may_be_own(int proc, const char *pid)
{
	struct stat info;

	return !fstatat(proc, pid, &info, 0) && info.st_uid == geteuid();
}

static int search(const char *key, int *fd)
{
	DIR *folder = opendir("/proc");
	int err = 0;

	if (!folder)
		return fail_errno("cannot search /proc");
	for (const struct dirent *entry = readdir(folder); entry && !err && *fd < 0;
	     entry = readdir(folder))
		if (atoi(entry->d_name) > 0 && may_be_own(dirfd(folder), entry->d_name))
			err = search_process(atoi(entry->d_name), key, fd);
	closedir(folder);
	return err;
}

/* ---- Tables that are being built ---- */

static int check_user(int socket, pid_t *pid)
{
	struct ucred peer;
	int err = rendezvous_peer(socket, &peer);

	if (err)
		return err;
	*pid = peer.pid;
	return peer.uid == geteuid() ? 0 : fail(EACCES, "another user's process has that name");
}

/* Leaves `*fd` at -1 if the builder has gone. */
static int await_builder(int socket, struct deadline *deadline, int *fd)
{
	struct control record;
	pid_t pid = 0;
	int err = check_user(socket, &pid);

	while (!err) {
		int64_t slice_ns = deadline_slice_ns(deadline);

		poll(&(struct pollfd){ socket, POLLIN }, 1, (int)div_round_up(slice_ns, NS_PER_MS));
		err = control_peek(socket, &record, fd);
		if (err != -EAGAIN)
			return err == -EPIPE ? 0 : err;
		if (!slice_ns)
			return fail(ETIMEDOUT, "timed out after %g s: pid %d is still building it",
				    deadline->timeout, pid);
		err = check_interrupt();
	}
	return err;
}

/* Another process may have finished between the last search and the claim. */
static int claim(struct table_name *name, int *fd)
{
	int err = listener_open(&name->listener, name->key, false);

	if (!err)
		err = search(name->key, fd);
	if (err || *fd >= 0)
		table_name_release(name, *fd);
	return err;
}

int table_name_find_or_claim(struct table_name *name, double timeout, int *fd)
{
	struct deadline deadline = { .timeout = timeout };

	*fd = -1;
	if (!*name->key)
		return 0;
	for (bool expired = false;; expired = !deadline_slice_ns(&deadline)) {
		int err = search(name->key, fd);

		if (err || *fd >= 0)
			return err;

		int socket = rendezvous_connect(name->key, &(struct deadline){ .timeout = 0 });

		if (socket >= 0) {
			err = await_builder(socket, &deadline, fd);
			fd_close(socket);
			if (err || *fd >= 0)
				return err;
		} else {
			err = socket == -ETIMEDOUT ? claim(name, fd) : socket;
			if (err != -EADDRINUSE)
				return err;
		}
		if (expired)
			return fail(ETIMEDOUT, "timed out after %g s: the name is in use", timeout);
		err = check_interrupt();
		if (err)
			return err;
	}
}

/* So those who waited get the table even if its builder exits at once. */
static void hand_to_waiters(struct listener *listener, int fd)
{
	for (int socket = listener_accept(listener); socket >= 0;
	     socket = listener_accept(listener)) {
		if (!check_user(socket, &(pid_t){ 0 }))
			control_send(socket, (struct control){ .kind = CONTROL_SEGMENT }, fd);
		fd_close(socket);
	}
}

void table_name_release(struct table_name *name, int fd)
{
	if (fd >= 0 && name->listener.fd >= 0)
		hand_to_waiters(&name->listener, fd);
	listener_close(&name->listener);
}
