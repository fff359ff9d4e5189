/*
 * Reads shards as one message. Their headers make the table, and then each in turn becomes the
 * reader's input, so only one is open at a time.
 */
#include "codecs/files/formats/metadata.h"
#include "codecs/files/reader.h"
#include "codecs/files/shards/shards.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/tensor/tensor.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LARGEST_INDEX (256 * MIB)

struct shard {
	bool needed;
	struct stat opened; /* when its header was read */
};

/* Where a tensor lies. */
struct place {
	uint32_t shard;
	uint64_t offset;
};

struct shards_reader {
	struct shard_index index;
	struct shard *shards;
	struct place *places; /* for each row */
	const struct shard *current;
	char path[PATH_MAX]; /* of the shard that was opened last */
};

/* JSON has no zero byte, where the first eight of safetensors have four. */
static bool recognise(const unsigned char signature[SIGNATURE_SIZE])
{
	size_t at = memcmp(signature, "\xef\xbb\xbf", 3) ? 0 : 3;

	if (memchr(signature, 0, SIGNATURE_SIZE))
		return false;
	while (at < SIGNATURE_SIZE - 1 && strchr(" \t\r\n", signature[at]))
		at++;
	return signature[at] == '{' || strchr(" \t\r\n", signature[at]);
}

/* The index may be a link, as in Hugging Face's cache: its shards are beside the link. */
static int open_shard(struct shmbuf_reader *reader, uint32_t number, int *fd)
{
	struct shards_reader *state = reader->state;
	const char *slash = strrchr(reader->name, '/'), *file = state->index.files[number];

	if (snprintf(state->path, PATH_MAX, "%.*s%s", slash ? (int)(slash + 1 - reader->name) : 0,
		     reader->name, file) >= PATH_MAX)
		return fail(EBADMSG, "the path of its shard '%.256s' is too long", file);
	*fd = fd_own(open(state->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC));
	if (*fd < 0 && errno == ENOENT)
		return fail(ENOENT, "%s: its shard %s is missing", reader->name, file);
	return *fd < 0 ? fail_errno("cannot open the shard %s", state->path) : 0;
}

/* As transformers does, this takes a tensor that the index omits. Of two copies, the index picks.
 */
static int add_tensor(struct shmbuf_reader *reader, const struct shmbuf_reader *shard,
		      uint32_t number)
{
	struct shards_reader *state = reader->state;
	struct shmbuf_entry entry = shard->table.entries[shard->index];
	struct index_entry *listed = index_find(&state->index, entry.name);

	if (listed && listed->shard != number)
		return 0;
	if (listed)
		listed->found = true;
	state->places[reader->table.count] = (struct place){ number, shard->input.position };
	return shmbuf_message_add(&reader->table, entry.name, &entry.tensor);
}

static int add_tensors(struct shmbuf_reader *reader, struct shmbuf_reader *shard, uint32_t number)
{
	struct shards_reader *state = reader->state;
	const struct shmbuf_message *table = &shard->table;

	state->shards[number].opened = shard->input.transfer.opened;
	if (!S_ISREG(shard->input.transfer.opened.st_mode))
		return fail(EBADMSG, "its shard %s is not a regular file", shard->name);

	int err = reader_begin(shard, false);

	if (err)
		return err;
	if (shard->format != &safetensors_format)
		return fail(EBADMSG, "its shard %s is %s, not safetensors", shard->name,
			    shard->format->title);

	struct place *places = reallocarray(state->places, reader->table.count + table->count + 1,
					    sizeof(*places));

	if (!places)
		return fail_alloc();
	state->places = places;
	if (!reader->table.meta_size)
		err = shmbuf_message_set_meta(&reader->table, table->meta, table->meta_size);
	while (!err && shard->index < table->count) {
		err = add_tensor(reader, shard, number);
		if (!err)
			err = reader_skip(shard);
	}
	if (!err && shard->input.position < shard->input.size)
		return fail(EBADMSG, "its shard %s goes on after its last tensor", shard->name);
	return err;
}

static int read_header(struct shmbuf_reader *reader, uint32_t number)
{
	struct shards_reader *state = reader->state;
	struct shmbuf_reader *shard = NULL;
	int fd = -1, err = open_shard(reader, number, &fd);

	if (!err)
		err = reader_open((struct shmbuf_file_end){ .fd = fd }, state->path, 0, &shard);
	if (!err)
		err = add_tensors(reader, shard, number);
	shmbuf_reader_close(shard);
	fd_close(fd);
	return err;
}

/* A selection needs only its own shards, unless the index omits one of its names. */
static void mark_needed(struct shmbuf_reader *reader)
{
	struct shards_reader *state = reader->state;
	bool all = !reader->selection.names;

	for (size_t i = 0; i < reader->selection.count && !all; i++) {
		const struct index_entry *entry =
			index_find(&state->index, reader->selection.names[i]);

		all = !entry;
		if (entry)
			state->shards[entry->shard].needed = true;
	}
	for (size_t i = 0; i < state->index.shard_count; i++) {
		state->shards[i].needed |= all;
		/* A shard that stays unread is taken to hold weights. */
		reader->has_floats |= !state->shards[i].needed;
	}
}

static int read_index(struct shmbuf_reader *reader)
{
	struct shards_reader *state = reader->state;
	uint64_t size = reader->input.size;
	char *text = NULL;

	if (!reader->has_path || !size || reader->start)
		return fail(EBADMSG, "it is JSON; an index of shards is opened by its path");
	if (size > LARGEST_INDEX)
		return fail(EBADMSG, "it is JSON, and too large for an index of shards");

	int err = reader_read_text(reader, size, &text);

	if (!err)
		err = index_parse(&state->index, text, size);
	if (!err)
		err = read_structure(&reader->table, state->index.metadata);
	free(text);
	return err;
}

static bool is_same_file(const struct stat *a, const struct stat *b)
{
	return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

static int check_complete(struct shmbuf_reader *reader)
{
	const struct shards_reader *state = reader->state;
	struct stat now;

	/* A writer removes the index before it replaces a shard, so the headers are of one model.
	 */
	if (stat(reader->name, &now) || !is_same_file(&now, &reader->input.transfer.opened))
		return fail(EBADMSG, "it changed while it was being read");
	for (size_t i = 0; i < state->index.count; i++) {
		const struct index_entry *entry = &state->index.entries[i];

		if (state->shards[entry->shard].needed && !entry->found)
			return fail(EBADMSG, "its shard %s lacks the tensor '%.256s'", entry->file,
				    entry->tensor);
	}
	return 0;
}

static int read_table(struct shmbuf_reader *reader)
{
	struct shards_reader *state = reader->state = calloc(1, sizeof(*state));

	if (!state)
		return fail_alloc();

	int err = read_index(reader);

	if (err)
		return err;
	state->shards = calloc(state->index.shard_count + 1, sizeof(*state->shards));
	if (!state->shards)
		return fail_alloc();
	mark_needed(reader);
	for (size_t i = 0; i < state->index.shard_count && !err; i++)
		err = state->shards[i].needed ? read_header(reader, i) : 0;
	if (err)
		return err;
	reader->row_shards =
		message_reserve(&reader->table, reader->table.count * sizeof(uint32_t));
	if (!reader->row_shards)
		return fail_alloc();
	for (size_t row = 0; row < reader->table.count; row++)
		reader->row_shards[row] = state->places[row].shard;
	return check_complete(reader);
}

static int switch_input(struct shmbuf_reader *reader, uint32_t number)
{
	struct shards_reader *state = reader->state;
	struct input *input = &reader->input;
	bool mapped = input->mapping.buffer;
	int fd, err = input_check_unchanged(input, false);

	if (!err)
		err = open_shard(reader, number, &fd);
	if (err)
		return err;
	reader->earlier_size += input->size;
	input_close(input);
	fd_close(reader->owned_fd);
	reader->owned_fd = fd;
	memset(input, 0, offsetof(struct input, buffer));
	state->current = &state->shards[number];
	err = input_open(input, fd, reader->name, SHMBUF_FOREVER);
	if (err)
		return err;
	if (!is_same_file(&input->transfer.opened, &state->current->opened))
		return fail(EBADMSG, "its shard %s changed while it was being read", state->path);
	input->transfer.opened = state->current->opened;
	input_set_mapped(input, mapped);
	return input_check_unchanged(input, false);
}

static int read_extent(struct shmbuf_reader *reader, struct extent *extent)
{
	struct shards_reader *state = reader->state;
	const struct place *place = &state->places[reader->row];
	int err = state->current == &state->shards[place->shard]
			  ? 0
			  : switch_input(reader, place->shard);

	if (!err)
		err = input_skip(&reader->input, place->offset - reader->input.position);
	return err ? err : safetensors_format.read_extent(reader, extent);
}

static int read_end(struct shmbuf_reader *reader)
{
	return input_skip(&reader->input, reader->input.size - reader->input.position);
}

static void release_reader(struct shmbuf_reader *reader)
{
	struct shards_reader *state = reader->state;

	index_release(&state->index);
	free(state->shards);
	free(state->places);
}

const struct format shards_format = {
	.id = SHMBUF_FORMAT_SAFETENSORS,
	.title = "a model's folder",
	.holds_several = true,
	.recognise = recognise,
	.read_table = read_table,
	.read_extent = read_extent,
	.read_end = read_end,
	.release_reader = release_reader,
	.write_table = shards_write_table,
	.write_run = shards_write_run,
	.write_end = shards_write_end,
	.commit = shards_commit,
	.release_writer = shards_release_writer,
};
