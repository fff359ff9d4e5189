/* Writing an entry. In memory, its pages are placed and made huge before they are filled. */
#include "codecs/files/writer.h"
#include "ipc/store/directory.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/memory/placement.h"
#include "shmbuf/memory/segment.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

/* Filling a tmpfs past the cgroup's limit ends in an OOM kill, so headroom is read this often. */
#define HEADROOM_INTERVAL (16 * MIB)

#define HUGE_TRIES 8

/* Keeps just ahead of the writer, since the size of an encoded entry is known only at its end. */
struct pages {
	int fd;
	const struct shmbuf_put_options *options;
	uint64_t unit; /* a huge page, or for a small entry a small one */
	uint64_t ready;
	uint64_t checked;
	int huge_tries_left;
};

/* A shortage is left for the write to report, as the last unit may be more than the entry needs. */
static void commit_units(struct pages *pages, struct placer *placer, const struct bytes *mapped)
{
	for (uint64_t done = 0; done < mapped->size; done += HUGE_PAGE) {
		uint64_t offset = pages->ready + done, size = MIN(HUGE_PAGE, mapped->size - done);
		bool try_huge = pages->unit == HUGE_PAGE && size == HUGE_PAGE &&
				pages->huge_tries_left && !placer_interleaves(placer);

		placer_next_piece(placer, offset / HUGE_PAGE);
		if (try_huge && memfd_commit_huge(pages->fd, offset, mapped->data + done))
			continue;
		pages->huge_tries_left -= try_huge;
		memfd_commit(pages->fd, offset, mapped->data + done, size);
	}
}

static int prepare_pages(void *context, uint64_t end)
{
	struct pages *pages = context;
	struct placer placer;
	struct bytes mapped;
	int err;

	end = MIN(round_up(end, pages->unit), host_file_size_limit() & -(uint64_t)getpagesize());
	if (end <= pages->ready)
		return 0;
	if (end > pages->checked) {
		pages->checked = end + HEADROOM_INTERVAL;
		err = host_check_headroom(end - pages->ready);
		if (err)
			return err;
	}
	/* With nothing to place and no huge page to make, the write commits its pages faster. */
	if (pages->unit < HUGE_PAGE && !pages->options->placement)
		return 0;
	if (ftruncate(pages->fd, (off_t)end))
		return fail_errno("cannot make an entry of %s", format_size(end).text);
	err = bytes_map(&mapped, pages->fd, pages->ready, end - pages->ready, MAP_SHARED);
	if (err)
		return err;
	err = placer_begin(&placer, pages->options->placement, pages->options->near, mapped.data,
			   mapped.size);
	if (!err) {
		commit_units(pages, &placer, &mapped);
		placer_end(&placer);
	}
	bytes_release(&mapped);
	pages->ready = end;
	return err;
}

static bool is_large(const struct shmbuf_message *message)
{
	uint64_t size = 0;

	for (size_t i = 0; i < message->count && size < HUGE_PAGE; i++)
		size += shmbuf_tensor_nbytes(&message->entries[i].tensor);
	return size >= HUGE_PAGE;
}

static int fill(struct shmbuf_writer *writer, const struct shmbuf_message *message,
		const struct shmbuf_put_options *options)
{
	struct pages pages = { .fd = writer->file.fd,
			       .options = options,
			       .unit = is_large(message) ? HUGE_PAGE : (uint64_t)getpagesize(),
			       .huge_tries_left = HUGE_TRIES };
	struct statfs info;

	if (!fstatfs(pages.fd, &info) && info.f_type == TMPFS_MAGIC) {
		writer->output.prepare = prepare_pages;
		writer->output.context = &pages;
	}

	int err = shmbuf_writer_write(writer, message);

	writer->output.context = NULL;
	if (err)
		return err;
	if (ftruncate(pages.fd, (off_t)writer->output.position))
		return fail_errno("cannot write %s", writer->name);
	return shmbuf_writer_commit(writer);
}

/* On a disk, where the kernel places the cache, a node that does not exist is still a mistake. */
static int check_options(const struct shmbuf_put_options *options)
{
	struct placer placer;
	int err = check_reserved(options);

	if (!err)
		err = placer_begin(&placer, options->placement, options->near, NULL, 0);
	if (!err)
		placer_end(&placer);
	return err;
}

static int explain_full_store(const struct shmbuf_message *message, const char *path)
{
	uint64_t size = message->meta_size;
	struct statfs info = { 0 };

	for (size_t i = 0; i < message->count; i++)
		size += shmbuf_tensor_nbytes(&message->entries[i].tensor);
	statfs(path, &info);
	return fail_within(-ENOSPC,
			   "the store %s is full: %s is free, and the entry needs %s before any "
			   "codec or cast; remove entries, or set SHMBUF_DIR",
			   path, format_size((uint64_t)info.f_bavail * info.f_bsize).text,
			   format_size(size).text);
}

int shmbuf_store_put(const char *name, const struct shmbuf_message *message,
		     const struct shmbuf_put_options *options)
{
	static const struct shmbuf_put_options defaults;
	struct store_directory directory;
	struct shmbuf_writer *writer = NULL;
	struct entry_file entry;
	int err = entry_file_of(&entry, name);

	options = options ? options : &defaults;
	if (!err)
		err = check_options(options);
	if (!err)
		err = shmbuf_message_check(message);
	if (!err)
		err = store_directory_open(&directory, true);
	if (err)
		return err;

	struct shmbuf_save_options save = options->save;

	save.format = SHMBUF_FORMAT_FRAME;
	err = writer_open_at(directory.fd, entry.name, entry.title, &save, &writer);
	if (!err)
		err = fill(writer, message, options);
	shmbuf_writer_close(writer);
	return err == -ENOSPC ? explain_full_store(message, directory.path) : err;
}
