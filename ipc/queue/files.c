/*
 * The files that an arena's bytes lie in. There is one, unless the queue was made under
 * `ulimit -f`. Then each has the size that this allows, and the later ones are kept in mailboxes.
 */
#include "ipc/queue/arena.h"
#include "ipc/queue/mailbox.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

int arena_reopen(const struct arena *arena)
{
	int own = arena->fd < 0 ? arena->kept_fd : arena->fd;
	int fd = OWNED_FD(open(fd_path(own).text, O_RDWR | O_CLOEXEC));

	return fd < 0 ? fail_errno("cannot reopen the queue's memory through /proc") : fd;
}

static int open_file(const struct arena *arena, uint64_t number)
{
	if (!number)
		return arena_reopen(arena);
	fork_block();
	int fd = arena->chain && *arena->chain >= 0
			 ? mailbox_open_memfd(*arena->chain, number - 1, arena->file_size)
			 : fail(ENOMEM,
				"past the %s that `ulimit -f` allows, a handle of the queue "
				"needs shmbuf_queue_attach_gpu()",
				format_size(arena->file_size).text);

	fork_unblock();
	return fd;
}

/* Call fallocate() with `mode` on each part of a range; or with `data`, mmap() with those flags. */
static int for_each_part(const struct arena *arena, uint64_t offset, uint64_t size, int mode,
			 char *data)
{
	int err = 0;

	for (uint64_t done = 0, length; done < size && !err; done += length) {
		uint64_t start = (offset + done) % arena->file_size;
		int fd = open_file(arena, (offset + done) / arena->file_size);

		length = MIN(size - done, arena->file_size - start);
		if (fd < 0)
			return fd;
		if (data && mmap(data + done, length, PROT_READ | PROT_WRITE, mode | MAP_FIXED, fd,
				 (off_t)start) == MAP_FAILED)
			err = fail_to_map(size);
		if (!data && TEMP_FAILURE_RETRY(fallocate(fd, mode, (off_t)start, (off_t)length)))
			err = fail_errno("cannot add %s to the queue's memory",
					 format_size(size).text);
		fd_close(fd);
	}
	return err;
}

int arena_map(const struct arena *arena, uint64_t offset, uint64_t size, void **data)
{
	if (size <= arena->file_size && offset <= arena->file_size - size) {
		int fd = arena_reopen(arena);
		int err = fd < 0 ? fd : memfd_map_range(fd, offset, size, data, &(uint64_t){ 0 });

		fd_close(fd);
		return err;
	}
	*data = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (*data == MAP_FAILED)
		return fail_to_map(size);

	int err = for_each_part(arena, offset, size, MAP_SHARED, *data);

	if (err)
		munmap(*data, size);
	return err;
}

int arena_map_private(const struct arena *arena, uint64_t offset, uint64_t size, char *data)
{
	return for_each_part(arena, offset, size, MAP_PRIVATE | MAP_NORESERVE, data);
}

/* Also lengthens a single file, which ftruncate() could not do safely beside another process. */
int arena_extend(const struct arena *arena, uint64_t offset, uint64_t size)
{
	struct stat info;
	bool lengthens = arena->file_size == UINT64_MAX &&
			 (fstat(arena->fd, &info) || (uint64_t)info.st_size < offset + size);
	int err = lengthens ? host_check_memfd_size(offset + size) : 0;

	if (err)
		return err;
	if (offset + size <= arena->file_size)
		return memfd_commit(arena->fd, offset, NULL, size);
	return for_each_part(arena, offset, size, 0, NULL);
}

void arena_punch(const struct arena *arena, uint64_t offset, uint64_t size)
{
	for_each_part(arena, offset, size, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, NULL);
}

int arena_commit(const struct arena *arena, uint64_t offset, char *data, uint64_t size)
{
	if (offset >= arena->file_size)
		return memfd_commit_mapped(data, size);
	if (size == HUGE_PAGE && memfd_commit_huge(arena->fd, offset, data))
		return 0;
	return memfd_commit(arena->fd, offset, data, size);
}
