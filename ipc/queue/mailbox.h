/*
 * Where a queue keeps the descriptors of GPU segments and of its own later files, so that they
 * outlive their makers.
 *
 * A descriptor that is in flight in a socket lasts as long as the socket, and can be peeked at any
 * number of times, but only while it is first. So each has a socket of its own, a mailbox, which is
 * connected to itself. Mailboxes are in flight in turn, in a chain of such sockets that starts at
 * the one that every user of the queue has. The chain only grows, and nothing in it is locked.
 */
#ifndef IPC_QUEUE_MAILBOX_H
#define IPC_QUEUE_MAILBOX_H

#include "shmbuf/memory/segment.h"

/* The start of a chain. Forked children keep it. Returns it, or a negative errno. */
int mailboxes_create(void);

/*
 * For the process that has mailbox `number` to itself: replace its contents; with an `fd` of -1, by
 * nothing. @return 0, -ETOOMANYREFS at the limit on descriptors in flight, or another errno.
 */
int mailbox_store(int chain, uint32_t number, const struct segment_identity *identity, int fd);

/* Returns a descriptor from fd_own(), or a negative errno: -EBADMSG if the mailbox is empty. */
int mailbox_peek(int chain, uint32_t number, struct segment_identity *identity);

/* The `number`-th memfd of `size` bytes, made on first use. Call within fork_block(). As above. */
int mailbox_open_memfd(int chain, uint32_t number, uint64_t size);

#endif
