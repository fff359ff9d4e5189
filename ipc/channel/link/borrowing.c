#include "ipc/channel/link/borrowing.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/latch.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>

struct import {
	uint32_t serial;
	struct segment *segment; /* NULL until `fd` has been mapped */
	int fd;
	struct segment_identity identity;
	size_t users; /* the list, and each live buffer; guarded by the lock */
	LIST_ENTRY(import) known;
};

struct borrowed {
	struct shmbuf_buffer buffer;
	struct borrowing *from;
	struct import *import;
	uint32_t id;
	_Atomic bool in_use;
};

struct borrowing {
	struct latch lock; /* guards the next four, and the segments' `live` */
	struct link_half *own;
	struct return_cursor returns;
	_Atomic uint32_t next_return; /* its index, for those without the lock */
	size_t users;		      /* the link, and each live buffer */

	struct borrowed **by_id;
	size_t capacity;
	LIST_HEAD(, import) imports; /* the last one used comes first */
	pid_t owner;
};

struct borrowing *borrowing_open(struct link_half *own, pid_t owner)
{
	struct borrowing *borrowing = calloc(1, sizeof(*borrowing));

	if (borrowing) {
		borrowing->own = own;
		borrowing->owner = owner;
		borrowing->users = 1;
	}
	return borrowing;
}

SLOW_PATH static void free_borrowing(struct borrowing *borrowing)
{
	for (size_t id = 0; id < borrowing->capacity; id++) {
		if (borrowing->by_id[id])
			status_free(borrowing->by_id[id]->buffer.record);
		free(borrowing->by_id[id]);
	}
	free(borrowing->by_id);
	free(borrowing);
}

SLOW_PATH static void free_import(struct import *import)
{
	if (import->segment)
		segment_destroy(import->segment);
	else
		fd_close(import->fd);
	free(import);
}

static void forget(struct borrowing *borrowing, struct import *import)
{
	LIST_REMOVE(import, known);
	latch_lock(&borrowing->lock);
	bool unused = --import->users == 0;

	latch_unlock(&borrowing->lock);
	if (unused)
		free_import(import);
}

void borrowing_close(struct borrowing *borrowing)
{
	if (!borrowing)
		return;
	for (struct import *import = LIST_FIRST(&borrowing->imports), *next; import;
	     import = next) {
		next = LIST_NEXT(import, known);
		forget(borrowing, import);
	}
	latch_lock(&borrowing->lock);
	bool unused = --borrowing->users == 0;

	borrowing->own = NULL;
	latch_unlock(&borrowing->lock);
	if (unused)
		free_borrowing(borrowing);
}

static struct import *find_import(struct borrowing *borrowing, uint64_t serial)
{
	struct import *import;

	LIST_FOREACH(import, &borrowing->imports, known)
		if (import->serial == serial)
			break;
	if (import && import != LIST_FIRST(&borrowing->imports)) {
		LIST_REMOVE(import, known);
		LIST_INSERT_HEAD(&borrowing->imports, import, known);
	}
	return import;
}

SLOW_PATH static int map(const struct borrowing *borrowing, struct import *import)
{
	int err = segment_import(import->fd, &import->identity, &import->segment);

	if (!err)
		import->segment->record->segment.owner_pid = borrowing->owner;
	return err;
}

int borrowing_add_segment(struct borrowing *borrowing, uint32_t serial,
			  const struct segment_identity *identity, int fd)
{
	struct import *import = malloc(sizeof(*import));

	if (!import)
		return fail_alloc();
	borrowing_forget_segment(borrowing, serial); /* a broken peer may repeat itself for ever */
	*import = (struct import){ .serial = serial, .fd = fd, .identity = *identity, .users = 1 };
	LIST_INSERT_HEAD(&borrowing->imports, import, known);
	/* Mapping a GPU's segment starts CUDA, so that waits until a message is asked for. */
	if (!identity->on_gpu)
		map(borrowing, import);
	return 0;
}

void borrowing_forget_segment(struct borrowing *borrowing, uint32_t serial)
{
	struct import *import = find_import(borrowing, serial);

	if (import)
		forget(borrowing, import);
}

/*
 * The caller holds the lock. The store is its last touch: the peer may lend this id again at once.
 */
static void give_back_loan(struct borrowed *borrowed, bool retire)
{
	struct borrowing *borrowing = borrowed->from;
	struct return_cursor cursor = borrowing->returns;
	uint32_t id = borrowed->id;

	return_advance(&borrowing->returns, id);
	atomic_store_explicit(&borrowing->next_return, return_index(borrowing->returns),
			      memory_order_relaxed);
	atomic_store_explicit(&borrowed->in_use, false, memory_order_release);
	if (borrowing->own)
		atomic_store_explicit(&borrowing->own->returns[return_index(cursor)],
				      return_word(cursor, retire, id), memory_order_release);
}

MESSAGE_PATH static void finish_borrowed(struct shmbuf_buffer *buffer, bool held_across_fork)
{
	struct borrowed *borrowed = (struct borrowed *)buffer;
	struct borrowing *borrowing = borrowed->from;
	struct import *import = borrowed->import;

	status_hide(buffer->record);
	latch_lock(&borrowing->lock);
	segment_add_live(buffer->segment, -(int64_t)buffer->size);
	give_back_loan(borrowed, held_across_fork);

	bool import_unused = --import->users == 0, borrowing_unused = --borrowing->users == 0;

	latch_unlock(&borrowing->lock);
	if (import_unused)
		free_import(import);
	if (borrowing_unused)
		free_borrowing(borrowing);
}

SLOW_PATH static int add_borrowed(struct borrowing *borrowing, uint32_t id)
{
	if (id >= borrowing->capacity) {
		size_t capacity = MIN(2 * (size_t)id + 32, MAX_LOANS);
		struct borrowed **by_id = reallocarray(borrowing->by_id, capacity, sizeof(*by_id));

		if (!by_id)
			return fail_alloc();
		borrowing->by_id = by_id;
		while (borrowing->capacity < capacity)
			by_id[borrowing->capacity++] = NULL;
	}

	struct borrowed *borrowed = calloc(1, sizeof(*borrowed));

	if (!borrowed || !(borrowed->buffer.record = status_claim())) {
		free(borrowed);
		return fail_alloc();
	}
	borrowed->buffer.finish = finish_borrowed;
	borrowed->from = borrowing;
	borrowed->id = id;
	borrowing->by_id[id] = borrowed;
	return 0;
}

int borrow(struct borrowing *borrowing, const struct loan_terms *terms, struct shmbuf_buffer **out)
{
	struct import *import = find_import(borrowing, terms->serial);
	uint32_t id = terms->id;
	int err;

	if (unlikely(!import))
		return -ENOENT;
	if (!id || id >= MAX_LOANS || !terms->size || terms->offset > import->identity.size ||
	    terms->size > import->identity.size - terms->offset)
		return fail(EBADMSG, "a tensor lies outside its segment");
	if (unlikely(id >= borrowing->capacity || !borrowing->by_id[id]) &&
	    (err = add_borrowed(borrowing, id)))
		return err;

	struct borrowed *borrowed = borrowing->by_id[id];

	if (atomic_load_explicit(&borrowed->in_use, memory_order_acquire))
		return fail(EBADMSG, "a loan was made twice");
	atomic_store_explicit(&borrowed->in_use, true, memory_order_relaxed);
	*out = &borrowed->buffer;
	if (unlikely(!import->segment) && (err = map(borrowing, import)))
		return err;
	borrowed->import = import;
	borrowed->buffer.segment = import->segment;
	borrowed->buffer.data = import->segment->data + terms->offset;
	borrowed->buffer.size = terms->size;
	return 0;
}

void borrowing_prefetch_return(const struct borrowing *borrowing)
{
	uint32_t next = atomic_load_explicit(&borrowing->next_return, memory_order_relaxed);

	prefetch_to_write(&borrowing->own->returns[next]);
}

void borrowing_prefetch_data(const struct borrowing *borrowing, uint32_t offset)
{
	const struct import *import = LIST_FIRST(&borrowing->imports);

	if (import && import->segment && offset < import->identity.size)
		__builtin_prefetch(import->segment->data + offset);
}

void borrow_start(struct shmbuf_buffer *buffer)
{
	struct borrowed *borrowed = (struct borrowed *)buffer;
	struct borrowing *borrowing = borrowed->from;

	latch_lock(&borrowing->lock);
	borrowing->users++;
	borrowed->import->users++;
	segment_add_live(buffer->segment, (int64_t)buffer->size);
	latch_unlock(&borrowing->lock);
	buffer_start(buffer, buffer->segment, buffer->size, ROLE_BORROWED);
}

void borrow_abandon(struct shmbuf_buffer *buffer, bool give_back)
{
	struct borrowed *borrowed = (struct borrowed *)buffer;

	if (!borrowed)
		return;
	latch_lock(&borrowed->from->lock);
	if (give_back)
		give_back_loan(borrowed, false);
	else
		borrowed->in_use = false;
	latch_unlock(&borrowed->from->lock);
}
