/*
 * Sleeping on many sockets at once: in io_uring, where polling them takes no system call, or in
 * poll() where that is denied. The caller lets one thread at a time in.
 */
#ifndef IPC_COMMON_WAITER_H
#define IPC_COMMON_WAITER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct waiter;

int waiter_open(struct waiter **out);
void waiter_close(struct waiter *waiter);
bool waiter_uses_io_uring(const struct waiter *waiter);

int waiter_add(struct waiter *waiter, int socket, void *owner);

/* Shuts the socket down too, which ends any request that the kernel has on it. */
void waiter_remove(struct waiter *waiter, int socket);

/* Wait up to `ns`, which may be 0, for a socket to be readable. Returns whether one is. */
bool waiter_wait(struct waiter *waiter, int64_t ns);

/* Whether `socket` was found readable. Quick for the first that was added. */
bool waiter_is_ready(const struct waiter *waiter, int socket);

/* The owner of a socket that was found readable, or NULL. Start `*cursor` at 0. */
void *waiter_next_ready(struct waiter *waiter, size_t *cursor);

/*
 * One descriptor that is readable whenever a socket is, or the alarm has gone off. These two may be
 * called while another thread is in waiter_wait().
 */
int waiter_pollable(struct waiter *waiter);

/* Silence the pollable's alarm, and set it to go off after `ns`, unless that is 0. */
void waiter_set_alarm(struct waiter *waiter, int64_t ns);

#endif
