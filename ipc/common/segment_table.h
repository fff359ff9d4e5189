/*
 * The segments that the two ends of a socket have told each other about.
 *
 * The owner announces a segment, with its descriptor, before anything refers to it, and from then
 * on names it by its serial. Once the owner has dropped it, it tells the peer to forget it. Keep
 * one table of each kind for each socket, zeroed to begin with. No call waits or takes a lock.
 */
#ifndef IPC_COMMON_SEGMENT_TABLE_H
#define IPC_COMMON_SEGMENT_TABLE_H

#include "ipc/common/control.h"
#include "shmbuf/base/util.h"

/* ---- This process's segments that the peer knows ---- */

struct export_table {
	uint32_t *serials; /* the one used last comes first */
	size_t count;
	uint32_t drops_seen;
	uint32_t generation; /* counts the segments that the peer was told to forget */
};

int export_table_announce_slowly(struct export_table *table, int socket,
				 const struct segment *segment);

/*
 * Make sure that the peer knows `segment`. This and the next return as control_send() does, and can
 * be repeated after -EAGAIN.
 */
static inline int export_table_announce(struct export_table *table, int socket,
					const struct segment *segment)
{
	if (likely(table->count && table->serials[0] == segment->serial))
		return 0;
	return export_table_announce_slowly(table, socket, segment);
}

/* Tell the peer to forget the segments that are gone. Quick if none has gone since last time. */
int export_table_forget_dropped(struct export_table *table, int socket);

void export_table_finish(struct export_table *table);

/* ---- The peer's segments ---- */

struct imported_segment {
	uint32_t serial;
	struct segment *segment; /* NULL until it has been mapped */
	struct segment_identity identity;
	int fd;
	pid_t owner;
	bool forgotten; /* the next sweep removes it */
	bool orphaned;	/* for the table's user: swept, but kept for the blocks still in use */
	LIST_ENTRY(imported_segment) entry;
};

struct import_table {
	LIST_HEAD(, imported_segment) segments; /* the one used last comes first */
	bool needs_sweep;
};

/*
 * Act on a CONTROL_SEGMENT or CONTROL_FORGET record from the process `owner`. Sets `*fd` to -1 if
 * it keeps it. Returns 0, -ENOMEM, or -EBADMSG for any other record or a malformed one.
 */
int import_table_update(struct import_table *table, const struct control *record, int *fd,
			pid_t owner);

struct imported_segment *import_table_find_slowly(struct import_table *table, uint64_t serial);

/* NULL if it has not been announced, which may only mean that the socket has to be read. */
static inline struct imported_segment *import_table_find(struct import_table *table,
							 uint64_t serial)
{
	struct imported_segment *first = LIST_FIRST(&table->segments);

	if (likely(first && first->serial == serial))
		return first;
	return import_table_find_slowly(table, serial);
}

/* Whether the segment has these bytes. */
static inline bool imported_segment_holds(const struct imported_segment *import, uint64_t offset,
					  uint64_t size)
{
	return offset <= import->identity.size && size <= import->identity.size - offset;
}

/*
 * Call if `segment` is NULL. Host memory is mapped as it arrives, and only a failure is left to be
 * repeated here. Mapping GPU memory starts CUDA, so that is left until it is needed.
 */
int imported_segment_map(struct imported_segment *import);

/* Call before each use by the GPU `device`. Makes no context on the GPU that has the memory. */
int imported_segment_map_for(struct imported_segment *import, int device);

/* Takes a segment that has left its table. imported_segment_free() will do, if nothing uses it. */
typedef void import_release(struct imported_segment *import, void *context);
import_release imported_segment_free;

/* Remove the segments that the peer said to forget. Until then they can be found and used. */
void import_table_sweep(struct import_table *table, import_release *release, void *context);

/* Remove them all. */
void import_table_finish(struct import_table *table, import_release *release, void *context);

#endif
