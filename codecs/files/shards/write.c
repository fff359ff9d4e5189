/*
 * Writes a message as shards and their index. Each shard in turn becomes the writer's output. No
 * file has a name until all are whole.
 */
#include "codecs/files/formats/metadata.h"
#include "codecs/files/reader.h"
#include "codecs/files/shards/shards.h"
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/tensor/tensor.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEFAULT_SHARD_SIZE 5000000000
#define MAX_SHARDS 99999

/* transformers 4 refuses a file without this. */
#define DEFAULT_META "{\"format\":\"pt\"}"

struct shard {
	size_t first; /* tensor */
	struct atomic_file file;
};

struct shards_writer {
	char folder[PATH_MAX], stem[NAME_MAX + 1];
	bool whole_folder; /* the folder was named, not its index */
	bool made_folder;
	bool replaces;
	uint64_t total_size;
	struct shard *shards;
	size_t count, begun;
};

static int cannot_write(const struct shmbuf_writer *writer)
{
	return fail_errno("cannot write %s", writer->name);
}

static bool exists(const struct shmbuf_writer *writer, const char *file)
{
	return !fstatat(writer->file.directory, file, &(struct stat){ 0 }, AT_SYMLINK_NOFOLLOW);
}

/* Links are replaced, not followed: in Hugging Face's cache, other revisions share their targets.
 */
int shards_open_writer(struct shmbuf_writer *writer, const char *path)
{
	struct shards_writer *state = writer->state = calloc(1, sizeof(*state));

	if (!state)
		return fail_alloc();
	state->whole_folder = !names_index(path);

	const char *slash = strrchr(path, '/'), *file = slash ? slash + 1 : path;
	const char *index = state->whole_folder ? USUAL_STEM INDEX_SUFFIX : file;
	int length = state->whole_folder ? (int)strnlen(path, PATH_MAX) : (int)(file - path);
	bool has_stem = ends_with(index, INDEX_SUFFIX) && strcmp(index, INDEX_SUFFIX) != 0;

	if (snprintf(state->folder, PATH_MAX, "%.*s", length ?: 1, length ? path : ".") >= PATH_MAX)
		return fail(ENAMETOOLONG, "the path %.256s is too long", path);
	snprintf(state->stem, sizeof(state->stem), "%.*s",
		 (int)(has_stem ? strlen(index) - strlen(INDEX_SUFFIX) : strlen(USUAL_STEM)),
		 has_stem ? index : USUAL_STEM);
	state->made_folder = !mkdir(state->folder, 0777);

	int directory = OWNED_FD(open(state->folder, O_PATH | O_DIRECTORY | O_CLOEXEC));

	if (directory < 0 || atomic_file_open(&writer->file, directory, index, 0666))
		return cannot_write(writer);
	state->replaces = exists(writer, index) ||
			  (state->whole_folder && exists(writer, USUAL_STEM SHARD_SUFFIX));
	return 0;
}

/* As save_pretrained() does, a folder with one shard gets model.safetensors and no index. */
static bool has_index(const struct shards_writer *state)
{
	return state->count > 1 || !state->whole_folder;
}

/* `file_of(...).text` lives until the end of the statement. */
struct file_name {
	char text[NAME_MAX + 64];
};

static struct file_name file_of(const struct shards_writer *state, size_t shard)
{
	struct file_name name = { USUAL_STEM SHARD_SUFFIX };

	if (has_index(state))
		snprintf(name.text, sizeof(name.text), "%s-%05zu-of-%05zu" SHARD_SUFFIX,
			 state->stem, shard + 1, state->count);
	return name;
}

/* Counts the shards, and notes where each starts if there is room for that. */
static void split(const struct shmbuf_writer *writer, const struct shmbuf_message *table)
{
	struct shards_writer *state = writer->state;
	const struct shmbuf_reader *source = writer->source;
	const uint32_t *old = source && !writer->options.shard_size ? source->row_shards : NULL;
	uint64_t limit = writer->options.shard_size ?: DEFAULT_SHARD_SIZE, filled = 0;

	state->count = 1;
	state->total_size = 0;
	for (size_t i = 0; i < table->count; i++) {
		const struct shmbuf_tensor *tensor = &table->entries[i].tensor;
		uint64_t size = shmbuf_tensor_count(tensor) *
				shmbuf_dtype_size(written_dtype(writer, tensor));

		if (i && (old ? old[reader_row_of(source, i)] != old[reader_row_of(source, i - 1)]
			      : filled && filled + size > limit)) {
			if (state->shards)
				state->shards[state->count].first = i;
			state->count++;
			filled = 0;
		}
		filled += size;
		state->total_size += size;
	}
}

static size_t end_of(const struct shards_writer *state, size_t shard,
		     const struct shmbuf_message *table)
{
	return shard + 1 < state->count ? state->shards[shard + 1].first : table->count;
}

static int switch_output(struct shmbuf_writer *writer, int fd)
{
	const struct shards_writer *state = writer->state;
	int err = output_flush(&writer->output);

	if (err)
		return err;
	writer->earlier_size += writer->output.position;
	output_close(&writer->output);
	err = output_open(&writer->output, fd, writer->name, SHMBUF_FOREVER);
	writer->output.write_back = state->replaces;
	writer->output.preallocates = true;
	return err;
}

static int begin_shard(struct shmbuf_writer *writer, const struct shmbuf_message *table)
{
	struct shards_writer *state = writer->state;
	size_t number = state->begun++;
	struct shard *shard = &state->shards[number];
	struct shmbuf_message part = { .count = end_of(state, number, table) - shard->first,
				       .meta = table->meta_size ? table->meta : DEFAULT_META,
				       .meta_size = table->meta_size ?: strlen(DEFAULT_META) };

	if (!has_index(state))
		part.structure = table->structure;
	if (part.count)
		part.entries = &table->entries[shard->first];
	if (atomic_file_open(&shard->file, writer->file.directory, file_of(state, number).text,
			     0666))
		return cannot_write(writer);

	int err = switch_output(writer, shard->file.fd);

	return err ? err : safetensors_format.write_table(writer, &part);
}

int shards_write_table(struct shmbuf_writer *writer, const struct shmbuf_message *table)
{
	struct shards_writer *state = writer->state;

	split(writer, table);
	if (state->count > MAX_SHARDS)
		return fail(E2BIG, "%zu shards are past the limit of %d", state->count, MAX_SHARDS);
	state->shards = calloc(state->count, sizeof(*state->shards));
	if (!state->shards)
		return fail_alloc();
	split(writer, table);
	return begin_shard(writer, table);
}

int shards_write_run(struct shmbuf_writer *writer, const struct shmbuf_tensor *run)
{
	const struct shards_writer *state = writer->state;
	bool starts = writer->index == end_of(state, state->begun - 1, writer->table);
	int err = starts ? begin_shard(writer, writer->table) : 0;

	return err ? err : safetensors_format.write_run(writer, run);
}

int shards_write_end(struct shmbuf_writer *writer)
{
	const struct shards_writer *state = writer->state;
	const struct shmbuf_message *table = writer->table;
	struct printer printer = { &writer->output };

	if (!has_index(state))
		return 0;
	printer.err = switch_output(writer, writer->file.fd);
	print_integer(&printer,
		      "{\n  \"metadata\": {\n    \"total_size\": ", (int64_t)state->total_size);
	if (!message_is_flat(table)) {
		print(&printer, ",\n    ");
		if (print_structure(&printer, table->structure))
			return fail_within(-EINVAL, "%s", writer->name);
	}
	print(&printer, "\n  },\n  \"weight_map\": {");
	for (size_t i = 0, shard = 0; i < table->count; i++) {
		shard += i == end_of(state, shard, table);
		print(&printer, i ? ",\n    " : "\n    ");
		print_string(&printer, table->entries[i].name);
		print(&printer, ": ");
		if (!print_string(&printer, file_of(state, shard).text))
			return fail(EINVAL, "%s: an index needs file names in UTF-8", writer->name);
	}
	print(&printer, "\n  }\n}\n");
	return printer.err;
}

/* The shards of an earlier model with another number of them. */
static void remove_old_shards(const struct shmbuf_writer *writer)
{
	const struct shards_writer *state = writer->state;
	size_t stem = strlen(state->stem), numbered = stem + strlen("-00001");
	struct file_name first = file_of(state, 0);
	struct dirent **files;
	int count = scandirat(writer->file.directory, ".", &files, NULL, NULL);

	for (int i = 0; i < count; i++) {
		const char *file = files[i]->d_name;

		if (shard_stem_length(file) == stem && !strncmp(file, state->stem, stem) &&
		    (!has_index(state) || strcmp(file + numbered, first.text + numbered) != 0))
			unlinkat(writer->file.directory, file, 0);
		free(files[i]);
	}
	if (count >= 0)
		free(files);
}

static int remove_file(const struct shmbuf_writer *writer, const char *file)
{
	return unlinkat(writer->file.directory, file, 0) && errno != ENOENT ? -1 : 0;
}

/*
 * The index comes last. If new shards take the names of old ones, the old index goes first, so that
 * a kill leaves no index, and never one over the shards of two models.
 */
static int link_files(struct shmbuf_writer *writer)
{
	struct shards_writer *state = writer->state;
	bool collides = false;

	for (size_t i = 0; i < state->count; i++) {
		if (state->replaces && atomic_file_sync(&state->shards[i].file))
			return -1;
		collides |= exists(writer, state->shards[i].file.name);
	}
	if (state->replaces && atomic_file_sync(&writer->file))
		return -1;
	if (collides && has_index(state) && remove_file(writer, writer->file.name))
		return -1;
	for (size_t i = 0; i < state->count; i++)
		if (atomic_file_commit(&state->shards[i].file))
			return -1;
	if (!has_index(state))
		return remove_file(writer, writer->file.name);
	if (atomic_file_commit(&writer->file))
		return -1;
	/* Loaders would take that file, and not the index. */
	return state->whole_folder ? remove_file(writer, USUAL_STEM SHARD_SUFFIX) : 0;
}

int shards_commit(struct shmbuf_writer *writer)
{
	struct shards_writer *state = writer->state;

	if (link_files(writer))
		return cannot_write(writer);
	state->made_folder = false;
	if (state->replaces)
		remove_old_shards(writer);
	return 0;
}

void shards_release_writer(struct shmbuf_writer *writer)
{
	struct shards_writer *state = writer->state;

	for (size_t i = 0; i < state->begun; i++)
		atomic_file_drop(&state->shards[i].file);
	atomic_file_drop(&writer->file);
	if (state->made_folder)
		rmdir(state->folder);
	free(state->shards);
	free(state);
}
