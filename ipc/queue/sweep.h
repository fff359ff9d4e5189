/*
 * Getting back what dead processes left in an arena.
 *
 * A block whose lease has ended is reclaimed at any time, by one exchange of its owner. A process
 * that dies within a change may also strand blocks, which are then neither free, queued nor leased,
 * and leave the counts off. A sweep finds those by marking all the others. It locks nothing, and
 * acts only if no process began a change while it looked. Stranded blocks stay so until then.
 */
#ifndef IPC_QUEUE_SWEEP_H
#define IPC_QUEUE_SWEEP_H

#include "ipc/queue/lease.h"

/* Within a change. Returns whether some block is left that waits for forked children. */
bool reclaim_class(struct arena *arena, unsigned size_class);

/* Do what the header asks for. Without `urgent`, a large arena is searched less often. */
void arena_repair(struct lease *lease, bool urgent);

#endif
