/* Leases and presence: the locks by which a queue's users learn of each other's deaths. */
#include "ipc/queue/lease.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

_Static_assert((int)PRESENCES <= (int)FIRST_LEASE, "a lease locks the byte that its id numbers");

static int lock_byte(int fd, uint64_t byte)
{
	struct flock lock = { .l_type = F_RDLCK, .l_start = (off_t)byte, .l_len = 1 };

	return fcntl(fd, F_OFD_SETLK, &lock) ? fail_errno("cannot lock the queue's memory") : 0;
}

/* Whether another description than that of `fd` locks it. In doubt, one does. */
static bool is_locked(int fd, uint64_t byte)
{
	struct flock lock = { .l_type = F_WRLCK, .l_start = (off_t)byte, .l_len = 1 };

	return fcntl(fd, F_OFD_GETLK, &lock) || lock.l_type != F_UNLCK;
}

static int hold_lock(struct lease *lease)
{
	int fd = arena_reopen(lease->arena);

	if (fd < 0)
		return fd;

	int err = lock_byte(fd, lease->id);

	if (!err)
		lease->mapping = mmap(NULL, 1, PROT_NONE, MAP_SHARED, fd, 0);
	if (lease->mapping == MAP_FAILED)
		err = fail(ENOMEM, "cannot map the queue's memory: %m");
	fd_close(fd);
	return err;
}

static int renew(struct arena *arena)
{
	struct lease *lease = malloc(sizeof(*lease));

	if (!lease)
		return fail_alloc();
	*lease = (struct lease){ .refs = 1,
				 .fork_stamp = fork_stamp(),
				 .id = FIRST_LEASE + arena->header->leases++,
				 .arena = arena };

	int err = hold_lock(lease);

	if (err) {
		free(lease);
		return err;
	}
	arena->refs++;
	lease_unref(arena->lease);
	arena->lease = lease;
	return 0;
}

int lease_get(struct arena *arena, struct lease **out)
{
	fork_block();
	int err = arena->lease && arena->lease->fork_stamp == fork_stamp() ? 0 : renew(arena);

	if (!err)
		*out = lease_ref(arena->lease);
	fork_unblock();
	return err;
}

struct lease *lease_ref(struct lease *lease)
{
	lease->refs++;
	return lease;
}

void lease_unref(struct lease *lease)
{
	if (!lease || --lease->refs)
		return;
	munmap(lease->mapping, 1);
	arena_unref(lease->arena);
	free(lease);
}

void lease_return(struct lease *lease, const struct arena_block *block)
{
	if (lease->fork_stamp == fork_stamp())
		arena_free(lease->arena, block);
	lease_unref(lease);
}

bool lease_is_alive(const struct arena *arena, uint64_t id)
{
	return is_locked(arena->fd, id);
}

int presence_mark(int fd)
{
	int err = lock_byte(fd, MAY_PUT);

	return err ? err : lock_byte(fd, MAY_GET);
}

/* Duplicates of a descriptor share its locks, so this process moves to a description of its own. */
int presence_withdraw(struct arena *arena, enum presence what)
{
	fork_block();
	int fd = arena_reopen(arena);
	int err = fd < 0 ? fd : lock_byte(fd, what == MAY_PUT ? MAY_GET : MAY_PUT);

	if (!err && dup3(fd, arena->fd, O_CLOEXEC) < 0)
		err = fail_errno("cannot reopen the queue's memory");
	fd_close(fd);
	fork_unblock();
	return err;
}

bool presence_of_others(const struct arena *arena, enum presence what)
{
	return is_locked(arena->fd, what);
}
