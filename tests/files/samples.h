/* Tensors, messages and whole files for the tests of files, streams and the store. */
#ifndef TESTS_FILE_SAMPLES_H
#define TESTS_FILE_SAMPLES_H

#include "shmbuf/base/util.h"
#include "tests/support/support.h"

#include <string.h>

/* Elements in a piece of a frame. */
#define PIECE ((int64_t)1 << 20)

#define SHAPE(...) (int)ARRAY_SIZE(((int64_t[]){ __VA_ARGS__ })), ((int64_t[]){ __VA_ARGS__ })
#define PATH(text) ((struct shmbuf_file_end){ .path = (text) })
#define FD(number) ((struct shmbuf_file_end){ .fd = (number) })
#define SAVE(...) (&(struct shmbuf_save_options){ __VA_ARGS__ })
#define LOAD(...) (&(struct shmbuf_load_options){ __VA_ARGS__ })

/* A spec for each codec. */
extern const char *const every_spec[SHMBUF_CODEC_END];

/* Append a tensor of finite values near zero, or of any bits if it does not hold floats. */
struct shmbuf_tensor *add_random(struct shmbuf_message *message, const char *name,
				 enum shmbuf_dtype dtype, int rank, const int64_t *shape);

/* One float32 tensor, called SHMBUF_UNNAMED. */
struct shmbuf_message random_floats(int64_t count);

/* Small tensors of several dtypes, one of them empty and one of rank 0, and meta. */
struct shmbuf_message mixed_message(void);

/* What encoding and decoding each tensor as a whole gives. */
struct shmbuf_message through_codec(const struct shmbuf_message *message, const char *spec);

/* In dtype, shape and decoded bits. */
void assert_same_tensor(const struct shmbuf_tensor *got, const struct shmbuf_tensor *want);
void assert_same_message(const struct shmbuf_message *got, const struct shmbuf_message *want);
void assert_file_holds(const char *path, const struct shmbuf_message *want);

/* Loading and converting must both refuse the file, with `text`, and leave no output. */
void assert_refused(const char *path, int code, const char *text);

/* So must they every proper prefix of it. */
void assert_every_cut_is_refused(const char *path);

struct blob {
	char *data;
	size_t size;
};

void blob_append(struct blob *blob, const void *data, size_t size);
struct blob read_whole(const char *path);
const char *write_whole(const char *name, const void *data, size_t size);

/* The reading end of a pipe that holds `size` bytes, which must fit in it, and then ends. */
int pipe_of(const void *data, size_t size);

const char *scratch_folder(const char *name);
int count_files(const char *folder);

/* A progress callback that kills the process once half of the work is done. */
void die_halfway(void *context, uint64_t done, uint64_t total);
void assert_killed(pid_t child);

#endif
