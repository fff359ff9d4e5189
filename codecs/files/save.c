/* Where a writer's bytes go, and the calls that save a message. */
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"

#include <fcntl.h>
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

int shmbuf_writer_write(struct shmbuf_writer *writer, const struct shmbuf_message *message)
{
	int err = check_usable(writer);

	if (!err && (err = write_message(&writer->writer, message))) {
		/* A write in flight may still be reading the caller's memory. */
		output_close(&writer->writer.output);
		writer->spent = true;
	}
	return err;
}

int shmbuf_writer_commit(struct shmbuf_writer *writer)
{
	int err = check_usable(writer);

	writer->spent = true;
	if (err || writer->file.fd < 0)
		return err;
	if (!writer->writer.messages)
		return fail(EINVAL, "%s: there is no message to save", writer->writer.name);
	return atomic_file_commit(&writer->file)
		       ? fail_errno("cannot write %s", writer->writer.name)
		       : 0;
}

void shmbuf_writer_close(struct shmbuf_writer *writer)
{
	if (!writer || is_inherited(writer->fork_stamp))
		return;
	output_close(&writer->writer.output);
	if (writer->writer.state)
		writer->writer.format->release_writer(&writer->writer);
	atomic_file_close(&writer->file);
	fd_close(writer->owned_fd);
	free(writer->writer.name);
	free(writer);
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
