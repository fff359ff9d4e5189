/* Where a writer's bytes go, and the calls that save a message. */
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/memory/buffer.h"
#include "shmbuf/tensor/tensor.h"

#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAX_LINKS 40

static int choose_format(struct writer *writer, const char *path)
{
	enum shmbuf_format id = writer->options.format;
	int err = id || !path ? 0 : shmbuf_format_of_path(path, &id);

	if (err || (err = shmbuf_codec_parse(writer->options.codec, &writer->spec)))
		return err;

	const struct format *format = format_find(id ? id : SHMBUF_FORMAT_FRAME);
	uint8_t codec = writer->spec.codec;

	if (!format)
		return fail(EINVAL, "%d is not a format", id);
	if (codec != SHMBUF_RAW && !format->holds_encoded && codec != format->own_codec)
		return fail(EINVAL, "%s: %s cannot hold the codec %s; use .shmbuf%s", writer->name,
			    format->title, shmbuf_codec_name(codec),
			    format->own_codec ? ", or gzip" : ", or cast to a smaller dtype");
	writer->format = format;
	writer->keep_encoded = format->holds_encoded && !writer->options.codec;
	writer->options.codec = NULL; /* the caller's text need not outlive the opening */
	return 0;
}

/* Saving to a symbolic link writes the file that it names, whether that exists or not. */
static int follow_links(const char *path, char target[PATH_MAX])
{
	char link[PATH_MAX];
	size_t kept = 0;

	for (int hops = 0; hops < MAX_LINKS; hops++, path = link) {
		if (snprintf(target + kept, PATH_MAX - kept, "%s", path) >=
		    (int)(PATH_MAX - kept)) {
			errno = ENAMETOOLONG;
			return -1;
		}

		ssize_t length = readlink(target, link, sizeof(link) - 1);
		const char *slash = strrchr(target, '/');

		if (length < 0)
			return 0;
		link[length] = '\0';
		kept = slash && link[0] != '/' ? slash + 1 - target : 0;
	}
	errno = ELOOP;
	return -1;
}

/* A file that replaces `old` keeps its mode, and its owners as far as we may set them. */
static int open_replacement(struct atomic_file *file, const char *path, const struct stat *old)
{
	char target[PATH_MAX], folder[PATH_MAX];

	if ((old && faccessat(AT_FDCWD, path, W_OK, AT_EACCESS)) || follow_links(path, target))
		return -1;
	memcpy(folder, target, strlen(target) + 1);

	int directory = OWNED_FD(open(dirname(folder), O_PATH | O_DIRECTORY | O_CLOEXEC));

	if (directory < 0 || atomic_file_open(file, directory, basename(target), old ? 0600 : 0666))
		return -1;
	if (old) {
		bool same_group = !fchown(file->fd, old->st_uid, old->st_gid) ||
				  !fchown(file->fd, -1, old->st_gid);

		fchmod(file->fd, old->st_mode & (same_group ? 0777 : 0707));
	}
	return file->fd;
}

static int open_path(struct shmbuf_writer *handle, const char *path, double timeout)
{
	struct stat info;
	bool exists = !stat(path, &info);
	int fd;

	if (exists && !S_ISREG(info.st_mode)) {
		fd = transfer_open_path(path, true, timeout);
		handle->owned_fd = MAX(fd, -1);
		return fd;
	}
	fd = open_replacement(&handle->file, path, exists ? &info : NULL);
	return fd < 0 ? fail_errno("cannot write %s", path) : fd;
}

static int open_writer(struct shmbuf_file_end to, char *name,
		       const struct shmbuf_save_options *options, double timeout,
		       struct shmbuf_writer **out)
{
	struct shmbuf_writer *handle = name ? malloc(sizeof(*handle)) : NULL;

	if (!handle) {
		free(name);
		return fail_alloc();
	}
	*handle = (struct shmbuf_writer){ .writer.name = name,
					  .file = ATOMIC_FILE_CLOSED,
					  .owned_fd = -1,
					  .fork_stamp = fork_stamp() };
	if (options)
		handle->writer.options = *options;

	int err = choose_format(&handle->writer, to.path);

	if (!err && to.path && (to.fd = open_path(handle, to.path, timeout)) < 0)
		err = to.fd;
	if (err || (err = output_open(&handle->writer.output, to.fd, name, timeout))) {
		shmbuf_writer_close(handle);
		return err;
	}
	*out = handle;
	return 0;
}

int shmbuf_writer_open(struct shmbuf_file_end to, const struct shmbuf_save_options *options,
		       double timeout, struct shmbuf_writer **out)
{
	return open_writer(to, file_end_name(to), options, timeout, out);
}

int writer_open_named(int fd, const char *name, const struct shmbuf_save_options *options,
		      struct shmbuf_writer **out)
{
	return open_writer((struct shmbuf_file_end){ .fd = fd }, strdup(name), options,
			   SHMBUF_FOREVER, out);
}

static int write_message(struct writer *writer, const struct shmbuf_message *message)
{
	int err = shmbuf_message_check(message);

	if (err || (err = writer_begin(writer, message)))
		return err;
	for (size_t i = 0; i < message->count; i++) {
		const struct shmbuf_entry *entry = &message->entries[i];

		writer_start_tensor(writer, &entry->tensor);
		err = writer_add_part(writer, &entry->tensor);
		if (err == -EBADMSG || err == -EINVAL)
			error_prefix("tensor '%.256s'", entry->name);
		if (err)
			return err;
	}
	return writer_end(writer);
}

static int check_usable(const struct shmbuf_writer *handle)
{
	if (is_inherited(handle->fork_stamp))
		return fail(EBADF, "the writer of %s belongs to the parent process",
			    handle->writer.name);
	if (handle->spent)
		return fail(EBADF,
			    "the writer of %s has failed or committed, and can only be closed",
			    handle->writer.name);
	return 0;
}

static int check_between_messages(const struct shmbuf_writer *handle)
{
	const struct writer *writer = &handle->writer;
	int err = check_usable(handle);

	if (err || handle->index == handle->table.count)
		return err;
	return fail(EINVAL, "%s: tensor '%.256s' still lacks %" PRId64 " elements", writer->name,
		    handle->table.entries[handle->index].name,
		    writer->count - writer->first - handle->gathered_count);
}

static int note_result(struct shmbuf_writer *handle, int err)
{
	if (err && !handle->spent && !is_inherited(handle->fork_stamp)) {
		/* A write in flight may still be reading the caller's memory. */
		output_close(&handle->writer.output);
		handle->spent = true;
		handle->failed = handle->writer.messages;
	}
	return err;
}

int shmbuf_writer_write(struct shmbuf_writer *writer, const struct shmbuf_message *message)
{
	int err = check_between_messages(writer);

	return note_result(writer, err ? err : write_message(&writer->writer, message));
}

/* Go on to the first tensor from `index` that has elements, or end the message. */
static int advance(struct shmbuf_writer *handle)
{
	for (; handle->index < handle->table.count; handle->index++) {
		const struct shmbuf_tensor *tensor = &handle->table.entries[handle->index].tensor;

		writer_start_tensor(&handle->writer, tensor);
		if (handle->writer.count)
			return 0;

		int err = writer_add_part(&handle->writer, tensor);

		if (err)
			return err;
	}
	return writer_end(&handle->writer);
}

static int begin_pieces(struct shmbuf_writer *handle, const struct shmbuf_message *table)
{
	int err = message_check_table(table);

	if (err)
		return err;
	shmbuf_message_release(&handle->table);
	handle->index = 0;
	for (size_t i = 0; i < table->count; i++) {
		const struct shmbuf_tensor *given = &table->entries[i].tensor;
		struct shmbuf_tensor described;

		err = tensor_describe(&described, given->dtype, given->rank, given->shape);
		if (!err)
			err = shmbuf_message_add(&handle->table, table->entries[i].name,
						 &described);
		if (err)
			return fail_within(err, "tensor '%.256s'", table->entries[i].name);
	}
	err = writer_begin(&handle->writer, table);
	return err ? err : advance(handle);
}

int shmbuf_writer_begin(struct shmbuf_writer *writer, const struct shmbuf_message *table)
{
	int err = check_between_messages(writer);

	return note_result(writer, err ? err : begin_pieces(writer, table));
}

/* Add `part` to a run of `size` elements, and write that once it is full. */
static int gather(struct shmbuf_writer *handle, const struct shmbuf_tensor *part, int64_t size)
{
	struct shmbuf_tensor *run = &handle->gathered;
	int err = run->dtype ? 0 : shmbuf_tensor_alloc(run, NULL, part->dtype, 1, &size);

	if (err)
		return err;
	memcpy((char *)run->data + handle->gathered_count * shmbuf_dtype_size(run->dtype),
	       part->data, shmbuf_tensor_nbytes(part));
	handle->gathered_count += part->shape[0];
	if (handle->gathered_count < size)
		return 0;
	err = writer_add_part(&handle->writer, run);
	shmbuf_tensor_release(run);
	handle->gathered_count = 0;
	return err;
}

static int add_in_runs(struct shmbuf_writer *handle, struct shmbuf_tensor *piece)
{
	struct writer *writer = &handle->writer;
	shmbuf_stream stream = writer->options.stream;
	int64_t count = shmbuf_tensor_count(piece);
	int err = piece->codec == SHMBUF_RAW ? 0 : cast_in_place(piece, piece->dtype, stream);

	for (int64_t done = 0, length; done < count && !err; done += length) {
		int64_t left = writer->count - writer->first;
		int64_t size = writer_needs_whole(writer) ? left : MIN(left, RUN_ELEMENTS);
		struct shmbuf_tensor part;

		length = MIN(count - done, size - handle->gathered_count);
		err = run_extract(&part, piece, done, length, piece->dtype, stream);
		if (err)
			return err;
		err = length == size ? writer_add_part(writer, &part) : gather(handle, &part, size);
		shmbuf_tensor_release(&part);
	}
	return err;
}

static int add_piece(struct shmbuf_writer *handle, struct shmbuf_tensor *piece)
{
	struct writer *writer = &handle->writer;
	int err = shmbuf_tensor_check(piece);

	if (err)
		return err;

	int64_t count = shmbuf_tensor_count(piece);
	int64_t left = writer->count - writer->first - handle->gathered_count;
	bool ours = piece->buffer && piece->buffer->refs == 1;

	if (!count)
		return 0;
	if (handle->index == handle->table.count)
		return fail(EINVAL, "%s: no message is waiting for elements", writer->name);
	if (piece->dtype != writer->source_dtype || count > left)
		return fail(EINVAL,
			    "%s: tensor '%.256s' lacks %" PRId64
			    " elements of %s, but the piece has %" PRId64 " of %s",
			    writer->name, handle->table.entries[handle->index].name, left,
			    shmbuf_dtype_name(writer->source_dtype), count,
			    shmbuf_dtype_name(piece->dtype));
	err = count == writer->count ? writer_add_part(writer, piece) : add_in_runs(handle, piece);
	if (!err && !ours)
		err = output_wait(&writer->output);
	if (err || count < left)
		return err;
	handle->index++;
	return advance(handle);
}

int shmbuf_writer_append(struct shmbuf_writer *writer, struct shmbuf_tensor *piece)
{
	int err = check_usable(writer);

	err = note_result(writer, err ? err : add_piece(writer, piece));
	shmbuf_tensor_release(piece);
	return err;
}

int shmbuf_writer_commit(struct shmbuf_writer *writer)
{
	int err = note_result(writer, check_between_messages(writer));

	writer->spent = true;
	if (err || writer->file.fd < 0)
		return err;
	if (!writer->writer.messages)
		return fail(EINVAL, "%s: there is no message to save", writer->writer.name);
	return atomic_file_commit(&writer->file)
		       ? fail_errno("cannot write %s", writer->writer.name)
		       : 0;
}

/* A stream that ends between two messages looks complete, so begin one that never ends. */
static void mark_cut_short(struct shmbuf_writer *handle)
{
	struct output *output = &handle->writer.output;

	if (handle->file.fd < 0 && output->transfer.moved == handle->writer.completed)
		output_last_byte(output, '\x89');
}

void shmbuf_writer_close(struct shmbuf_writer *writer)
{
	if (!writer || is_inherited(writer->fork_stamp))
		return;
	output_close(&writer->writer.output);
	if (writer->failed || (writer->index < writer->table.count && writer->writer.messages))
		mark_cut_short(writer);
	if (writer->writer.state)
		writer->writer.format->release_writer(&writer->writer);
	shmbuf_tensor_release(&writer->gathered);
	shmbuf_message_release(&writer->table);
	atomic_file_close(&writer->file);
	fd_close(writer->owned_fd);
	free(writer->writer.name);
	free(writer);
}

void shmbuf_writer_abort(struct shmbuf_writer *writer)
{
	if (writer)
		writer->failed = true;
	shmbuf_writer_close(writer);
}

int save_to(struct shmbuf_file_end to, const struct shmbuf_message *message,
	    const struct shmbuf_save_options *options, double timeout)
{
	struct shmbuf_writer *writer;
	int err = shmbuf_writer_open(to, options, timeout, &writer);

	if (err)
		return err;
	if (!(err = shmbuf_writer_write(writer, message)))
		err = shmbuf_writer_commit(writer);
	shmbuf_writer_close(writer);
	return err;
}

int shmbuf_file_save(const char *path, const struct shmbuf_message *message,
		     const struct shmbuf_save_options *options)
{
	return save_to((struct shmbuf_file_end){ path, -1 }, message, options, SHMBUF_FOREVER);
}

int shmbuf_file_write(int fd, const struct shmbuf_message *message,
		      const struct shmbuf_save_options *options, double timeout)
{
	return save_to((struct shmbuf_file_end){ .fd = fd }, message, options, timeout);
}
