/*
 * From a channel's name to a connected socket. Every descriptor is non-blocking and fd_own()ed.
 *
 * The kernel says who a peer is, with two exceptions. A user namespace shows one uid for all the
 * users whom it leaves out, and that may be this process's own. gVisor gives the caller's own
 * credentials. There, the proof is a socket file that only its owner may connect to, and a plain
 * name stands for such a file. No call here returns a socket whose peer could pass for another
 * user.
 */
#ifndef IPC_COMMON_RENDEZVOUS_H
#define IPC_COMMON_RENDEZVOUS_H

#include "shmbuf/base/deadline.h"

#include <string.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <sys/un.h>

struct listener {
	int fd;
	int folder;   /* of a socket path, else -1 */
	int put_back; /* a socket that was accepted, else -1 */
	ino_t inode;
	char file[sizeof(struct sockaddr_un)]; /* its name in `folder` */
};

static inline bool name_is_path(const char *name)
{
	return strchr(name, '/') != NULL;
}

int listener_open(struct listener *listener, const char *name, bool other_users);

/* Removes a socket path, unless another listener has replaced it. */
void listener_close(struct listener *listener);

/* Returns a socket, or -EAGAIN with no error text if no one is waiting. */
int listener_accept(struct listener *listener);

/* The next accept returns `socket` again, though `fd` does not become readable for it. */
static inline void listener_put_back(struct listener *listener, int socket)
{
	listener->put_back = socket;
}

static inline bool listener_has_put_back(const struct listener *listener)
{
	return listener->put_back >= 0;
}

/* The peer's user, and its pid or 0. */
int rendezvous_peer(int socket, struct ucred *out);

/* Waits for a listener, and returns a socket. */
int rendezvous_connect(const char *name, struct deadline *deadline);

#endif
