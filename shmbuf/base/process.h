/* What a fork does to the library: handles become inert, and its descriptors close in the child. */
#ifndef SHMBUF_BASE_PROCESS_H
#define SHMBUF_BASE_PROCESS_H

#include <locale.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

extern _Atomic uint32_t process_fork_stamp;
extern uint32_t process_birth_stamp;

/* Keep this in an object when it is made. It changes on both sides of every fork. */
static inline uint32_t fork_stamp(void)
{
	return atomic_load_explicit(&process_fork_stamp, memory_order_relaxed);
}

/* Whether a child may have a copy of an object with this stamp. It is odd during a fork. */
static inline bool has_forked_since(uint32_t stamp)
{
	return (stamp & ~1U) != fork_stamp();
}

/* Whether an object with this stamp was made by an ancestor of this process. */
static inline bool is_inherited(uint32_t stamp)
{
	return stamp < process_birth_stamp;
}

/*
 * Hold off forks in other threads, from before a descriptor is made until fd_own() has it. It also
 * guards short edits of lists that a child handler reads. Nests; do not wait inside it.
 */
void fork_block(void);
void fork_unblock(void);

/* Have a forked child close `fd`. Returns it; passes -1 through; -1 with EMFILE past a million. */
int fd_own(int fd);

/* For a descriptor that something else is about to close, inside fork_block(). */
void fd_disown(int fd);

/*
 * Whether the program has closed a descriptor that fd_own() has, as a daemon closes all. Its number
 * may now be one of the program's files, which the library must leave alone.
 */
bool fd_was_taken(int fd);

/* Close a descriptor that fd_own() has. Does nothing for a negative one. */
void fd_close(int fd);

/* Whether, given a descriptor that has just been made, one that is only useful should be spared. */
bool fds_are_scarce(int fd);

/* `fd_path(fd).text` opens the file anew, and lives until the end of the statement. */
struct fd_path {
	char text[40];
};
struct fd_path fd_path(int fd);

/* For the `_l` functions, so that a number means the same whatever locale the program has set. */
locale_t c_locale(void);

/* `fd = OWNED_FD(socket(...));` keeps errno. */
#define OWNED_FD(call) (fork_block(), fd_own_and_unblock(call))
int fd_own_and_unblock(int fd);

/* Defines a function that runs in the child after each fork. */
#define ON_FORK_CHILD(name)                                                                        \
	static void name(void);                                                                    \
	__attribute__((constructor)) static void name##_register(void)                             \
	{                                                                                          \
		pthread_atfork(NULL, NULL, name);                                                  \
	}                                                                                          \
	static void name(void)

#endif
