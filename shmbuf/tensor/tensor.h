/* Helpers for the code that takes and makes tensors. */
#ifndef SHMBUF_TENSOR_TENSOR_H
#define SHMBUF_TENSOR_TENSOR_H

#include <shmbuf/message.h>

/*
 * Set every field for a raw C-order host tensor with no memory yet, checking the shape. Returns the
 * bytes that it needs, or a negative errno.
 */
int64_t tensor_describe_sized(struct shmbuf_tensor *out, enum shmbuf_dtype dtype, int rank,
			      const int64_t *shape);

static inline int tensor_describe(struct shmbuf_tensor *out, enum shmbuf_dtype dtype, int rank,
				  const int64_t *shape)
{
	int64_t bytes = tensor_describe_sized(out, dtype, rank, shape);

	return bytes < 0 ? (int)bytes : 0;
}

struct tensor_size {
	uint64_t bytes;	  /* as shmbuf_tensor_nbytes() */
	uint64_t decoded; /* the same if it were raw */
	bool strided;	  /* not shmbuf_tensor_is_contiguous() */
};

/* shmbuf_tensor_check(), which also returns these. */
int tensor_measure(const struct shmbuf_tensor *tensor, struct tensor_size *out);

/* Give a described tensor `size` bytes from `pool`, or with NULL from the default of `device`. */
int tensor_attach(struct shmbuf_tensor *tensor, struct shmbuf_pool *pool, int device,
		  uint64_t size);

/* Whether `out` asks to be allocated. */
static inline bool tensor_is_unset(const struct shmbuf_tensor *out)
{
	return out->dtype == SHMBUF_NO_DTYPE && !(out->flags & SHMBUF_SPENT);
}

/* shmbuf_tensor_check() for an output: refuses a read-only one, and makes GPU mirrors stale. */
int tensor_check_writable(const struct shmbuf_tensor *tensor);

/* shmbuf_tensor_check() for a call that touches no element: it leaves mirrors alone. */
int tensor_check_fields(const struct shmbuf_tensor *tensor);

/* Whether its buffer has been acquired for a GPU. */
bool tensor_has_mirror(const struct shmbuf_tensor *tensor);

/* For such a tensor, if it is on the host: download newer values. cudadrv/ defines this. */
int mirror_update_host(const struct shmbuf_tensor *tensor, bool writes);

bool tensor_same_shape(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b);

/* The bytes that it reaches are [data + low, data + high); both are 0 if it is empty. */
struct byte_span {
	int64_t low, high;
};
struct byte_span tensor_span(const struct shmbuf_tensor *tensor);

/* `format_shape(t).text` is "(2, 3)", and lives until the end of the statement. */
struct shape_text {
	char text[SHMBUF_MAX_RANK * 22 + 4];
};
struct shape_text format_shape(const struct shmbuf_tensor *tensor);

/* shmbuf_message_check() without the tensors themselves. */
int message_check_table(const struct shmbuf_message *message);

/* How the structure of a flat OrderedDict starts. It holds for any set of tensors. */
#define FLAT_STRUCTURE "{\"ordered_dict\":null"

/* Whether its names and tensors are all the values that it has. */
bool message_is_flat(const struct shmbuf_message *message);

/* Up to here, comparing every pair of addresses is quicker than hashing them. */
#define FEW_ENTRIES 16

int message_search_ties(const struct shmbuf_message *message, uint32_t **ties);

/*
 * Find the entries that are the same view of the same memory. With none, `*ties` is NULL. Otherwise
 * free() it: for each entry it has the first that is the same, which may be that entry itself.
 */
static inline int message_find_ties(const struct shmbuf_message *message, uint32_t **ties)
{
	const struct shmbuf_entry *entries = message->entries;

	*ties = NULL;
	for (size_t i = 1; i < message->count; i++)
		for (size_t j = 0; j < i; j++)
			if (message->count > FEW_ENTRIES ||
			    entries[i].tensor.data == entries[j].tensor.data)
				return message_search_ties(message, ties);
	return 0;
}

/* Whether an earlier entry is the same as this one. */
static inline bool is_tied(const uint32_t *ties, size_t entry)
{
	return ties && ties[entry] != entry;
}

/* Memory that lives as long as the message, aligned for any field. NULL if there is none. */
void *message_reserve(struct shmbuf_message *message, size_t size);

#endif
