/* What the library reads of a tree's structure, whose format python/native/tree.h has. */
#ifndef SHMBUF_TENSOR_STRUCTURE_H
#define SHMBUF_TENSOR_STRUCTURE_H

#include <shmbuf/message.h>

/* Whether some tensor stands for a tree's value of bytes. */
bool message_holds_bytes(const struct shmbuf_message *message);

/* Give the zeroed `out` the names of those tensors. Release it, after a failure too. */
int message_list_bytes(const struct shmbuf_message *message, struct shmbuf_message *out);

#endif
