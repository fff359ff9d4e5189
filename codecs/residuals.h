/*
 * Residuals by name, for encoders and groups. The table knows nothing of codecs, so what one codec
 * has not sent is sent by the next. Call residuals_get(), and give the entry's `tensor` and `state`
 * to codec_encode() in its options. One thread at a time.
 */
#ifndef CODECS_RESIDUALS_H
#define CODECS_RESIDUALS_H

#include <shmbuf/codec.h>

struct residual {
	const char *name;
	struct residual *next;	     /* in the order that the names were added */
	struct shmbuf_tensor tensor; /* zeroed until a lossy codec allocates it */
	struct shmbuf_codec_state state;

	/* For an encoder, to undo its last call: see encode_with_backup(). */
	struct shmbuf_codec_state previous_state;
	struct shmbuf_tensor backup;
};

/* A zeroed table is empty. Its entries keep their addresses until it is cleared. */
struct residuals {
	void *by_name;
	struct residual *first, *last;
};

/* NULL if there is none. */
struct residual *residuals_find(const struct residuals *table, const char *name);

/* Find the entry, or add an empty one. */
int residuals_add(struct residuals *table, const char *name, struct residual **out);

/*
 * As residuals_add(), and make the entry ready to encode `input`, which is checked already: move
 * its tensor to the input's device. The values stay as they are, so the call may yet be abandoned.
 * Fails with -EINVAL if the name has had another shape or needs another dtype, and with -EBADF if
 * the entry was inherited across a fork.
 */
int residuals_get(struct residuals *table, const char *name, const struct shmbuf_tensor *input,
		  shmbuf_stream stream, struct residual **out);

void residuals_clear(struct residuals *table);

/* Whether a residual of the caller's own suits `input`. A zeroed one does. */
int residual_check(const struct shmbuf_tensor *residual, const struct shmbuf_tensor *input);

#endif
