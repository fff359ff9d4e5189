/*
 * A message's table as it crosses a link: the meta bytes, then for each tensor
 *
 *     dtype, rank, codec, flags      a byte each
 *     shape                          a number for each axis
 *     encoded size, or strides       if it is encoded, or not in C order
 *     segment serial, offset         of the element at index (0, ..., 0)
 *     name                           ending in NUL
 *
 * Numbers are LEB128, and strides zigzag. Tensor i goes with the message's i-th loan.
 */
#ifndef IPC_CHANNEL_LINK_WIRE_FORMAT_H
#define IPC_CHANNEL_LINK_WIRE_FORMAT_H

#include "ipc/channel/link/borrowing.h"
#include "shmbuf/tensor/tensor.h"

#define TABLE_SMALLEST_ROW 7

/* The most that table_write_row() writes for a tensor of this rank. */
static inline size_t table_row_bound(int rank, const char *name)
{
	return 4 + 10 * (2 * rank + 3) + __builtin_strlen(name) + 1;
}

/* `tensor` lies in a block of a pool's. Returns the end of the row. */
uint8_t *table_write_row(uint8_t *row, const char *name, const struct shmbuf_tensor *tensor,
			 const struct tensor_size *size);

struct table_reader {
	const uint8_t *next, *end; /* in private memory, which the names will point into */
	bool overrun;
	uint64_t bytes, decoded_bytes; /* of the tensors so far */
};

/*
 * Describe the next tensor, and the bytes that it needs. `entry->tensor.data` is left as the offset
 * of its first element within those.
 */
int table_read_row(struct table_reader *reader, struct shmbuf_entry *entry,
		   struct loan_terms *terms);

#endif
