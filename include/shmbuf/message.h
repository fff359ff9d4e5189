/* Messages: tables of named tensors. */
#ifndef SHMBUF_MESSAGE_H
#define SHMBUF_MESSAGE_H

#include <shmbuf/tensor.h>

#define SHMBUF_MAX_TENSORS (1 << 18)
#define SHMBUF_MAX_NAME 4096 /* bytes in a tensor's name */
#define SHMBUF_MAX_META ((uint64_t)1 << 31)
#define SHMBUF_MAX_STRUCTURE (1 << 26) /* bytes */

struct shmbuf_entry {
	const char *name;
	struct shmbuf_tensor tensor;
};

/**
 * A table of named tensors, plus opaque bytes: what a channel carries and a file holds.
 *
 * To make one, either point `entries` and `meta` at your own storage, or start from a zeroed
 * message and call shmbuf_message_add(). One thread at a time may change a message.
 *
 * Entries that are the same view of the same memory are tied. They are copied, encoded and stored
 * once, and come back as one memory.
 *
 * A message made from a Python tree has a `structure`: JSON with the nesting and the values that
 * are not tensors. It refers to the tensors by name, so set it to NULL if you add, remove or rename
 * one.
 */
struct shmbuf_message {
	struct shmbuf_entry *entries;
	size_t count;
	const void *meta;
	size_t meta_size;
	uint64_t peer;	       /* of a received message: who sent it */
	uint64_t seq;	       /* and how many messages that channel had sent before it */
	void *storage;	       /* the library's */
	const char *structure; /* or NULL */
	uint64_t reserved[1];
};

/** Append a copy of `name`, and move `tensor` into the message. On failure the caller keeps it. */
SHMBUF_API int shmbuf_message_add(struct shmbuf_message *message, const char *name,
				  struct shmbuf_tensor *tensor);

/** Keep a copy of `meta`. */
SHMBUF_API int shmbuf_message_set_meta(struct shmbuf_message *message, const void *meta,
				       size_t size);

/** Keep a copy of `structure`, which may be NULL. */
SHMBUF_API int shmbuf_message_set_structure(struct shmbuf_message *message, const char *structure);

/** The tensor called `name`, or NULL. Share it to keep it longer than the message. */
SHMBUF_API struct shmbuf_tensor *shmbuf_message_find(const struct shmbuf_message *message,
						     const char *name);

/** Check the limits, every tensor, that no name stands twice, and that `reserved` is zero. */
SHMBUF_API int shmbuf_message_check(const struct shmbuf_message *message);

/**
 * Check that a sum of the two would lose nothing of a tree: neither has bytes as a tensor, and they
 * have the same keys, numbers and strings, in any order. The tensors are not compared.
 */
SHMBUF_API int shmbuf_message_check_addable(const struct shmbuf_message *message,
					    const struct shmbuf_message *first);

/** Release every tensor and the library's storage, and leave the message zeroed. */
SHMBUF_API void shmbuf_message_release(struct shmbuf_message *message);

#endif
