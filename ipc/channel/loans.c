/* Lending pool blocks to a peer, borrowing the peer's, and returning them. */
#include "ipc/channel/loans.h"

#include "shmbuf/base/error.h"
#include "shmbuf/memory/lender.h"

#include <stdlib.h>

/* ---- Lending ---- */

static void set_unused(struct lending *lending, uint32_t id)
{
	lending->loans[id] = (struct loan){ .next = lending->first_unused };
	lending->first_unused = id;
	lending->unused_count++;
}

SLOW_PATH static int add_loans(struct lending *lending, size_t wanted)
{
	size_t first = MAX(lending->capacity, 1), least = first + wanted - lending->unused_count;
	size_t capacity = MIN(MAX(least, 2 * first + 30), MAX_LOANS);

	if (capacity < least)
		return fail(ENOMEM, "a peer would hold more than the limit of %u tensors",
			    MAX_LOANS);

	struct loan *loans = reallocarray(lending->loans, capacity, sizeof(*loans));

	if (!loans)
		return fail_alloc();
	lending->loans = loans;
	lending->capacity = capacity;
	loans[0] = (struct loan){ 0 };
	for (size_t id = capacity - 1; id >= first; id--)
		set_unused(lending, id);
	return 0;
}

int lending_prepare(struct lending *lending, int socket, struct shmbuf_buffer *const *blocks,
		    size_t count)
{
	int err = unlikely(lending->unused_count < count) ? add_loans(lending, count) : 0;

	for (size_t i = 0; i < count && !err; i++)
		err = export_table_announce(&lending->exports, socket, blocks[i]->segment);
	return err;
}

uint32_t lending_write_chain(const struct lending *lending, struct link_half *own, size_t count)
{
	uint32_t id = lending->first_unused;

	for (size_t i = 1; i < count; i++)
		id = own->next_loan[id] = lending->loans[id].next;
	return count ? lending->first_unused : 0;
}

void lending_begin(struct lending *lending, struct shmbuf_buffer *const *blocks, size_t count,
		   uint64_t stamp)
{
	for (size_t i = 0; i < count; i++) {
		struct loan *loan = &lending->loans[lending->first_unused];

		block_begin_loan(blocks[i]);
		loan->block = blocks[i];
		loan->stamp = stamp;
		lending->first_unused = loan->next;
	}
	lending->unused_count -= count;
}

void lending_cancel(struct lending *lending, uint32_t first, uint64_t stamp)
{
	for (uint32_t id = first, next; id && lending->loans[id].stamp == stamp; id = next) {
		next = lending->loans[id].next;
		block_end_loan(lending->loans[id].block, false);
		set_unused(lending, id);
	}
}

bool lending_reclaim(struct lending *lending, const struct link_half *peer)
{
	for (;;) {
		/* Pairs with return_loan(), which follows the last use of the block. */
		uint64_t word = atomic_load_explicit(&peer->returns[return_index(lending->returns)],
						     memory_order_acquire);
		uint32_t id = word % MAX_LOANS;
		bool retire = word & MAX_LOANS;

		if (word != return_word(lending->returns, retire, id))
			return true;
		if (id >= lending->capacity || !lending->loans[id].block)
			return false;
		block_end_loan(lending->loans[id].block, retire);
		set_unused(lending, id);
		return_advance(&lending->returns, id);
	}
}

uint64_t lending_bytes(const struct lending *lending, const struct shmbuf_pool *pool)
{
	uint64_t bytes = 0;

	for (uint32_t id = 1; id < lending->capacity; id++)
		if (lending->loans[id].block && lending->loans[id].block->pool == pool)
			bytes += lending->loans[id].block->size;
	return bytes;
}

void lending_finish(struct lending *lending)
{
	for (uint32_t id = 1; id < lending->capacity; id++)
		if (lending->loans[id].block)
			block_end_loan(lending->loans[id].block, true);
	free(lending->loans);
	export_table_finish(&lending->exports);
	*lending = (struct lending){ 0 };
}

/* ---- Borrowing ---- */

struct borrowed {
	struct shmbuf_buffer buffer;
	struct borrowing *from;
	struct imported_segment *import;
	uint32_t id;
	_Atomic bool in_use;
};

struct borrowing *borrowing_open(struct link_half *own)
{
	struct borrowing *borrowing = calloc(1, sizeof(*borrowing));

	if (borrowing) {
		borrowing->own = own;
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

/* A segment whose blocks are in use is freed by the release of the last. */
static void release_import(struct imported_segment *import, void *context)
{
	struct borrowing *borrowing = context;

	latch_lock(&borrowing->lock);
	bool unused = !import->segment || !import->segment->live;

	import->orphaned = true;
	latch_unlock(&borrowing->lock);
	if (unused)
		imported_segment_free(import, NULL);
}

void borrowing_sweep(struct borrowing *borrowing)
{
	import_table_sweep(&borrowing->imports, release_import, borrowing);
}

void borrowing_close(struct borrowing *borrowing)
{
	if (!borrowing)
		return;
	import_table_finish(&borrowing->imports, release_import, borrowing);
	latch_lock(&borrowing->lock);
	bool unused = --borrowing->users == 0;

	borrowing->own = NULL;
	latch_unlock(&borrowing->lock);
	if (unused)
		free_borrowing(borrowing);
}

/* Needs the lock. After the last store, the peer may lend this id again at once. */
static void return_loan(struct borrowed *borrowed, bool retire)
{
	struct borrowing *borrowing = borrowed->from;
	struct return_cursor cursor = borrowing->returns;
	uint32_t id = borrowed->id;

	return_advance(&borrowing->returns, id);
	atomic_store_explicit(&borrowing->next_return, return_index(borrowing->returns),
			      memory_order_relaxed);
	/* Pairs with the load in borrow(). */
	atomic_store_explicit(&borrowed->in_use, false, memory_order_release);
	/* Pairs with the load in lending_reclaim(). */
	if (borrowing->own)
		atomic_store_explicit(&borrowing->own->returns[return_index(cursor)],
				      return_word(cursor, retire, id), memory_order_release);
}

MESSAGE_PATH static void finish_borrowed(struct shmbuf_buffer *buffer, bool held_across_fork)
{
	struct borrowed *borrowed = (struct borrowed *)buffer;
	struct borrowing *borrowing = borrowed->from;
	struct imported_segment *import = borrowed->import;

	status_hide(buffer->record);
	latch_lock(&borrowing->lock);
	segment_add_live(buffer->segment, -(int64_t)buffer->size);
	return_loan(borrowed, held_across_fork);

	bool import_unused = import->orphaned && !import->segment->live;
	bool borrowing_unused = --borrowing->users == 0;

	latch_unlock(&borrowing->lock);
	if (import_unused)
		imported_segment_free(import, NULL);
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

	if (!borrowed)
		return fail_alloc();
	borrowed->buffer.record = status_claim();
	if (!borrowed->buffer.record) {
		free(borrowed);
		return fail_alloc();
	}
	borrowed->buffer.finish = finish_borrowed;
	borrowed->from = borrowing;
	borrowed->id = id;
	borrowing->by_id[id] = borrowed;
	return 0;
}

int borrow(struct borrowing *borrowing, const struct loan_extent *extent,
	   struct shmbuf_buffer **out)
{
	struct imported_segment *import = import_table_find(&borrowing->imports, extent->serial);
	uint32_t id = extent->id;

	if (unlikely(!import))
		return -ENOENT;
	if (!id || id >= MAX_LOANS || !extent->size ||
	    !imported_segment_holds(import, extent->offset, extent->size))
		return fail(EBADMSG, "a tensor lies outside its segment");

	bool known = id < borrowing->capacity && borrowing->by_id[id];
	int err = likely(known) ? 0 : add_borrowed(borrowing, id);

	if (err)
		return err;

	struct borrowed *borrowed = borrowing->by_id[id];

	/* Pairs with the store in return_loan(), which another thread may have made. */
	if (atomic_load_explicit(&borrowed->in_use, memory_order_acquire))
		return fail(EBADMSG, "a loan was made twice");
	atomic_store_explicit(&borrowed->in_use, true, memory_order_relaxed);
	*out = &borrowed->buffer;
	err = likely(import->segment) ? 0 : imported_segment_map(import);
	if (err)
		return err;
	borrowed->import = import;
	borrowed->buffer.segment = import->segment;
	borrowed->buffer.data = import->segment->data + extent->offset;
	borrowed->buffer.size = extent->size;
	return 0;
}

void borrow_start(struct shmbuf_buffer *buffer)
{
	struct borrowed *borrowed = (struct borrowed *)buffer;
	struct borrowing *borrowing = borrowed->from;

	latch_lock(&borrowing->lock);
	borrowing->users++;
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
		return_loan(borrowed, false);
	else
		borrowed->in_use = false;
	latch_unlock(&borrowed->from->lock);
}
