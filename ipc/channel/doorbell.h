/*
 * How a sender wakes a receiver. A channel's threads sleep on one futex word, and its event loop on
 * one datagram socket. A peer that has neither rings through the link's socket, the progress thread
 * passes that on, and sends the peer what it lacked. So a short connection pays for neither.
 *
 * Every peer can write the word. Its value means nothing, so at worst one delays a wake-up until
 * the sleep's slice ends.
 */
#ifndef IPC_CHANNEL_DOORBELL_H
#define IPC_CHANNEL_DOORBELL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum doorbell_kind {
	DOORBELL_FUTEX = 1 << 0,
	DOORBELL_FD = 1 << 1,
	DOORBELL_RELAYED = 1 << 2, /* always through the progress thread */
	DOORBELL_KINDS = 7,
};

/* A channel's own. Guarded by its lock. */
struct doorbell {
	_Atomic uint32_t *word; /* `unshared_word`, until a peer needs it in a page */
	_Atomic uint32_t unshared_word;
	int page_fd;
	int read_fd, write_fd; /* -1 until an event loop asks */
};

void doorbell_init(struct doorbell *doorbell);
void doorbell_finish(struct doorbell *doorbell);

/* Both return a descriptor that stays the doorbell's, or a negative errno. */
int doorbell_fd(struct doorbell *doorbell);
int doorbell_share(struct doorbell *doorbell, enum doorbell_kind kind);

/* Make doorbell_fd() not readable. */
void doorbell_silence(struct doorbell *doorbell);

/* A handle to a doorbell. Start with `{ NULL, -1 }`. */
struct doorbell_handle {
	_Atomic uint32_t *word;
	int fd;
};

static inline struct doorbell_handle doorbell_own_handle(const struct doorbell *doorbell)
{
	return (struct doorbell_handle){ doorbell->word, doorbell->write_fd };
}

/* Add what a peer has shared, if it is usable. Sets `*fd` to -1 if it keeps it. */
void doorbell_import(struct doorbell_handle *handle, enum doorbell_kind kind, int *fd);
void doorbell_release(struct doorbell_handle *handle);

/* Returns the kinds that it could not ring. */
unsigned doorbell_ring(struct doorbell_handle handle, unsigned kinds);

#endif
