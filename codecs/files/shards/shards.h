/*
 * Models as Hugging Face stores them: a folder with model.safetensors, or with shards such as
 * model-00001-of-00004.safetensors and model.safetensors.index.json, which gives each tensor's
 * shard.
 */
#ifndef CODECS_FILES_SHARDS_SHARDS_H
#define CODECS_FILES_SHARDS_SHARDS_H

#include "codecs/files/formats/format.h"
#include "codecs/files/formats/json.h"

#include <limits.h>

#define SHARD_SUFFIX ".safetensors"
#define INDEX_SUFFIX SHARD_SUFFIX ".index.json"
#define USUAL_STEM "model"

/* folder.c */

bool ends_with(const char *text, const char *suffix);
bool names_index(const char *path);

/* A path that ends in a slash, or an existing folder whose name has no format's extension. */
bool names_folder(const char *path);

/* The length of STEM if `file` is STEM-00001-of-00004.safetensors, or else 0. */
size_t shard_stem_length(const char *file);

/* The path of the folder's index, or of its one file of tensors. -EISDIR if it has neither. */
int find_model(const char *folder, char path[PATH_MAX]);

/* index.c */

struct index_entry {
	const char *tensor; /* first, for compare_strings() */
	const char *file;
	uint32_t shard; /* shards are numbered in the order of their names */
	bool found;	/* the caller's */
};

struct shard_index {
	struct index_entry *entries; /* sorted by tensor */
	size_t count;
	const char **files; /* for each shard: relative, and with no ".." */
	size_t shard_count;
	char *strings;
	struct json metadata; /* within the text that was parsed; empty if there is none */
};

/* `out` is zeroed. Release it after a failure too. */
int index_parse(struct shard_index *out, const char *text, size_t size);
void index_release(struct shard_index *index);

/* NULL if the index lacks the tensor. */
struct index_entry *index_find(const struct shard_index *index, const char *tensor);

/* write.c */

/* Give the writer the index as its file. `path` is that, or its folder, which need not exist. */
int shards_open_writer(struct shmbuf_writer *writer, const char *path);

/* As in `struct format`. */
int shards_write_table(struct shmbuf_writer *writer, const struct shmbuf_message *table);
int shards_write_run(struct shmbuf_writer *writer, const struct shmbuf_tensor *run);
int shards_write_end(struct shmbuf_writer *writer);
int shards_commit(struct shmbuf_writer *writer);
void shards_release_writer(struct shmbuf_writer *writer);

#endif
