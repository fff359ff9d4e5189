/* Opening and closing a writer, and the calls that save with one. */
#include "codecs/files/base.h"
#include "codecs/files/shards/shards.h"
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"

#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_LINKS 40

/* A path with no format's extension is a new folder, if shards are asked for or are the input. */
static bool writes_shards(const struct shmbuf_writer *writer, const char *path)
{
	bool from_model = writer->source && writer->source->is_model && !writer->options.format;

	return names_index(path) || names_folder(path) ||
	       ((writer->options.shard_size || from_model) && !format_of_extension(path) &&
		access(path, F_OK));
}

static int apply_options(struct shmbuf_writer *writer, const char *path)
{
	enum shmbuf_format id = writer->options.format;
	int err = check_reserved(&writer->options);

	if (!err)
		err = check_cast_dtype(writer->options.dtype);

	bool shards = !err && path && writes_shards(writer, path);

	if (shards && id && id != SHMBUF_FORMAT_SAFETENSORS)
		return fail(EINVAL, "%s: a model's folder holds safetensors, not %s", path,
			    shmbuf_format_name(id));
	if (!err && !shards && writer->options.shard_size)
		return fail(EINVAL, "%s: shards need a folder, or an index.json", writer->name);
	if (!err && !id && path && !shards)
		err = shmbuf_format_of_path(path, &id);
	if (!err)
		err = shmbuf_codec_parse(writer->options.codec, &writer->spec);
	if (!err)
		err = base_check(writer->options.base, &writer->spec);
	if (err)
		return err;
	if (writer->options.base && !writer->source && writer->spec.codec != SHMBUF_CODEC_DELTA)
		return fail(EINVAL, "%s: a base is for the codec delta", writer->name);

	const struct format *format =
		shards ? &shards_format : format_find(id ? id : SHMBUF_FORMAT_FRAME);
	uint8_t codec = writer->spec.codec;

	if (!format)
		return fail(EINVAL, "%d is not a format", id);
	if (codec != SHMBUF_RAW && format != &frame_format && codec != format->own_codec)
		return fail(EINVAL, "%s: %s cannot hold the codec %s; use .shmbuf%s", writer->name,
			    format->title, shmbuf_codec_name(codec),
			    format->own_codec ? ", or gzip" : ", or cast to a smaller dtype");
	writer->format = format;
	writer->keep_encoded = format == &frame_format && !writer->options.codec;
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

/* glibc tries faccessat2() of Linux 5.8, which old container profiles deny with EPERM. */
static int check_writable(const char *path)
{
	if (!faccessat(AT_FDCWD, path, W_OK, AT_EACCESS))
		return 0;
	return errno == EPERM ? access(path, W_OK) : -1;
}

/* A file that replaces `old` keeps its mode, and its owners as far as we may set them. */
static int open_replacement(struct atomic_file *file, const char *path, const struct stat *old)
{
	char target[PATH_MAX], folder[PATH_MAX];

	if ((old && check_writable(path)) || follow_links(path, target))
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

static int open_path(struct shmbuf_writer *writer, const char *path, double timeout)
{
	if (writer->format == &shards_format)
		return shards_open_writer(writer, path);

	struct stat info;
	bool exists = !stat(path, &info);

	if (exists && !S_ISREG(info.st_mode))
		return transfer_open_path(path, true, timeout, &writer->owned_fd);
	if (open_replacement(&writer->file, path, exists ? &info : NULL) < 0)
		return fail_errno("cannot write %s", path);
	return 0;
}

static struct shmbuf_writer *new_writer(const char *name, const struct shmbuf_save_options *options)
{
	size_t name_size = strlen(name) + 1;
	struct shmbuf_writer *writer = malloc(sizeof(*writer) + name_size);

	if (!writer)
		return NULL;
	*writer = (struct shmbuf_writer){ .name = memcpy(writer + 1, name, name_size),
					  .file = ATOMIC_FILE_CLOSED,
					  .owned_fd = -1,
					  .fork_stamp = fork_stamp() };
	if (options)
		writer->options = *options;
	return writer;
}

/* The last step of opening. After `err`, or a failure of its own, it closes the writer. */
static int open_output(struct shmbuf_writer *writer, int err, int fd, double timeout,
		       struct shmbuf_writer **out)
{
	if (!err)
		err = output_open(&writer->output, fd, writer->name, timeout);
	if (err) {
		shmbuf_writer_close(writer);
		return err;
	}
	writer->output.write_back = writer->file.will_sync;
	writer->output.preallocates = writer->file.fd >= 0;
	*out = writer;
	return 0;
}

int writer_open(struct shmbuf_file_end to, const struct shmbuf_save_options *options,
		const struct shmbuf_reader *source, double timeout, struct shmbuf_writer **out)
{
	struct shmbuf_writer *writer =
		new_writer(to.path ? to.path : format_descriptor(to.fd).text, options);

	if (!writer)
		return fail_alloc();
	writer->source = source;

	int err = apply_options(writer, to.path);

	if (!err && to.path) {
		err = open_path(writer, to.path, timeout);
		to.fd = MAX(writer->owned_fd, writer->file.fd);
	}
	return open_output(writer, err, to.fd, timeout, out);
}

int shmbuf_writer_open(struct shmbuf_file_end to, const struct shmbuf_save_options *options,
		       double timeout, struct shmbuf_writer **out)
{
	return writer_open(to, options, NULL, timeout, out);
}

int writer_open_at(int directory, const char *file, const char *name,
		   const struct shmbuf_save_options *options, struct shmbuf_writer **out)
{
	struct shmbuf_writer *writer = new_writer(name, options);

	if (!writer) {
		fd_close(directory);
		return fail_alloc();
	}

	int err = atomic_file_open(&writer->file, directory, file, 0600)
			  ? fail_errno("cannot write %s", name)
			  : apply_options(writer, NULL);

	return open_output(writer, err, writer->file.fd, SHMBUF_FOREVER, out);
}

/*
 * What reached a descriptor cannot be hidden as an uncommitted file is. Its reader must take
 * neither the messages so far for all of them, nor a later message for the rest of this one.
 */
static void close_stream(struct shmbuf_writer *writer)
{
	struct transfer *transfer = &writer->output.transfer;
	bool given_up = writer->aborted || (writer->messages && (writer->failed || writer->table));

	transfer_truncate(transfer, writer->start);
	if (given_up && transfer->moved == writer->start)
		transfer_start(transfer, (struct iovec){ FRAME_MAGIC, 1 }, (struct iovec){ 0 });
	if (transfer->moved > writer->start)
		transfer_mark_cut(transfer);
}

void shmbuf_writer_close(struct shmbuf_writer *writer)
{
	if (!writer || is_inherited(writer->fork_stamp))
		return;
	output_close(&writer->output);
	if (writer->file.fd < 0)
		close_stream(writer);
	if (writer->state)
		writer->format->release_writer(writer);
	free(writer->bases);
	bytes_release(&writer->gathered);
	shmbuf_message_release(&writer->own_table);
	atomic_file_close(&writer->file);
	fd_close(writer->owned_fd);
	free(writer);
}

void shmbuf_writer_abort(struct shmbuf_writer *writer)
{
	if (writer)
		writer->aborted = !writer->committed || writer->failed;
	shmbuf_writer_close(writer);
}

int save_to(struct shmbuf_file_end to, const struct shmbuf_message *message,
	    const struct shmbuf_save_options *options, double timeout)
{
	struct shmbuf_writer *writer;
	int err = shmbuf_writer_open(to, options, timeout, &writer);

	if (err)
		return err;
	err = shmbuf_writer_write(writer, message);
	if (!err)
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
