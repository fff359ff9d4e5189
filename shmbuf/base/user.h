/* Who this process's user is, given that a user namespace renumbers users and hides some. */
#ifndef SHMBUF_BASE_USER_H
#define SHMBUF_BASE_USER_H

#include <stdbool.h>
#include <sys/types.h>

/* Whether `uid` is the one that the kernel shows for every user whom this namespace leaves out. */
bool uid_is_ambiguous(uid_t uid);

/*
 * This user's number in the user namespace that owns the network, or `folder`. It is the same for
 * one user in any namespace below that one, and differs between users.
 */
uid_t uid_for_network(void);
uid_t uid_for_folder(const char *folder);

/* Where empty files go that this user's processes must all find, whatever their environment. */
const char *user_shared_folder(void);

/*
 * Given a Unix socket that is not connected: 1 if SO_PEERCRED is about the peer, 0 if it is about
 * the caller, as in gVisor, or -1 with errno.
 */
int socket_names_peer(int socket);

/* Whether the file belongs to this user. `fd` may be an O_PATH one. */
bool file_is_own(int fd);

#endif
