/* Matching the entries of a message by name: to those of another, and to their bases. */
#ifndef CODECS_MATCH_H
#define CODECS_MATCH_H

#include <shmbuf/message.h>

/* For each entry of `message`, the tensor of that name in `other`, or NULL. Reads only names. */
int message_match(const struct shmbuf_message *message, const struct shmbuf_message *other,
		  const struct shmbuf_tensor **found);

/* For each entry, whether it is a tree's bytes, in a list to free(). NULL if none is. */
int message_find_bytes(const struct shmbuf_message *message, bool **is_bytes);

/*
 * Replace `*bases` by a list with each entry's base, or NULL. Reads only names and the structure.
 * free() it, after a failure too.
 */
int message_match_bases(const struct shmbuf_message *message, const uint32_t *ties,
			const struct shmbuf_message *base, const struct shmbuf_tensor ***bases);

/* The same for a message that has its data. The list is new, and NULL if `base` is. */
int message_find_bases(const struct shmbuf_message *message, const struct shmbuf_message *base,
		       const struct shmbuf_tensor ***bases);

#endif
