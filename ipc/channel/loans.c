/* Lending pool blocks to a peer, borrowing the peer's, and returning them. */
#include "ipc/channel/loans.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/memory/lender.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct borrowed {
	struct shmbuf_buffer buffer;
	struct loans *from;
	struct imported_segment *import;
	uint32_t id;
	_Atomic bool in_use;
};

int loans_open(int fd, enum link_side side, uint64_t *id, struct loans **out)
{
	struct loans *loans = calloc(1, sizeof(*loans));
	void *halves;

	if (!loans)
		return fail_alloc();

	int err = memfd_map_unforked(fd, HALVES_SIZE, &halves, id);

	if (err) {
		free(loans);
		return err;
	}
	/* The extensions are mapped later, when the descriptor has been closed. */
	loans->extensible = lseek(fd, 0, SEEK_END) >= (off_t)sizeof(struct link_memory);
	loans->memory = halves;
	loans->own = &loans->memory->halves[side];
	loans->other = &loans->memory->halves[!side];
	loans->borrowing.users = 1;
	*out = loans;
	return 0;
}

/* With an old size of 0, mremap() makes a second mapping of a shared file, and needs no fd. */
SLOW_PATH int loans_extend(struct loans *loans)
{
	if (loans->extended)
		return 0;
	if (!loans->extensible)
		return fail(
			ENOMEM,
			"a peer would hold more than %u tensors, which takes a `ulimit -f` of %s",
			BASE_LOANS - 1, format_size(sizeof(struct link_memory)).text);

	enum link_side side = loans->own - loans->memory->halves;
	struct link_memory *all = mremap(loans->memory, 0, sizeof(*all), MREMAP_MAYMOVE);

	if (all == MAP_FAILED) {
		error_record_errno("cannot map %s for a link", format_size(sizeof(*all)).text);
		return -ENOMEM;
	}
	madvise(all, sizeof(*all), MADV_NOHUGEPAGE);
	if (host_overcommit_is_strict() &&
	    (host_check_headroom(sizeof(all->extensions)) ||
	     memfd_commit_mapped(all->extensions, sizeof(all->extensions)))) {
		munmap(all, sizeof(*all));
		return -ENOMEM;
	}
	loans->extended = all;
	loans->own_extension = &all->extensions[side];
	loans->other_extension = &all->extensions[!side];
	return 0;
}

SLOW_PATH void loans_free(struct loans *loans)
{
	struct borrowing *borrowing = &loans->borrowing;

	for (size_t id = 0; id < borrowing->capacity; id++) {
		if (borrowing->by_id[id])
			status_free(borrowing->by_id[id]->buffer.record);
		free(borrowing->by_id[id]);
	}
	free(borrowing->by_id);
	free(loans->lending.loans);
	if (loans->extended)
		munmap(loans->extended, sizeof(*loans->extended));
	munmap(loans->memory, HALVES_SIZE);
	free(loans);
}

/* ---- Lending ---- */

static void set_unused(struct lending *lending, uint32_t id)
{
	lending->loans[id] = (struct loan){ .next = lending->first_unused };
	lending->first_unused = id;
	lending->unused_count++;
}

static void end_loan(struct lending *lending, uint32_t id, bool in_doubt)
{
	block_end_loan(lending->loans[id].block, in_doubt);
	set_unused(lending, id);
}

SLOW_PATH static int add_loans(struct loans *loans, size_t wanted)
{
	struct lending *lending = &loans->lending;
	size_t first = MAX(lending->capacity, 1), least = first + wanted - lending->unused_count;
	size_t limit = least <= BASE_LOANS ? BASE_LOANS : MAX_LOANS;
	size_t capacity = MIN(MAX(least, 2 * first + 30), limit);

	if (capacity < least)
		return fail(ENOMEM, "a peer would hold more than the limit of %u tensors",
			    MAX_LOANS);

	int err = capacity > BASE_LOANS ? loans_extend(loans) : 0;

	if (err)
		return err;

	struct loan *grown = reallocarray(lending->loans, capacity, sizeof(*grown));

	if (!grown)
		return fail_alloc();
	lending->loans = grown;
	lending->capacity = capacity;
	grown[0] = (struct loan){ 0 };
	for (size_t id = capacity - 1; id >= first; id--)
		set_unused(lending, id);
	return 0;
}

int lending_prepare(struct loans *loans, int socket, struct shmbuf_buffer *const *blocks,
		    size_t count)
{
	int err = unlikely(loans->lending.unused_count < count) ? add_loans(loans, count) : 0;

	for (size_t i = 0; i < count && !err; i++)
		err = export_table_announce(&loans->lending.exports, socket, blocks[i]->segment);
	return err;
}

uint32_t lending_write_chain(struct loans *loans, size_t count)
{
	const struct lending *lending = &loans->lending;
	uint32_t id = lending->first_unused;

	for (size_t i = 1; i < count; i++) {
		*LINK_ENTRY(loans, own, next_loan, id) = lending->loans[id].next;
		id = lending->loans[id].next;
	}
	return count ? lending->first_unused : 0;
}

void lending_begin(struct loans *loans, struct shmbuf_buffer *const *blocks, size_t count,
		   uint64_t stamp)
{
	struct lending *lending = &loans->lending;

	for (size_t i = 0; i < count; i++) {
		struct loan *loan = &lending->loans[lending->first_unused];

		block_begin_loan(blocks[i]);
		loan->block = blocks[i];
		loan->stamp = stamp;
		lending->first_unused = loan->next;
	}
	lending->unused_count -= count;
}

void lending_cancel(struct loans *loans, uint32_t first, uint64_t stamp)
{
	struct lending *lending = &loans->lending;

	for (uint32_t id = first, next; id && lending->loans[id].stamp == stamp; id = next) {
		next = lending->loans[id].next;
		end_loan(lending, id, false);
	}
}

void lending_cancel_untaken(struct loans *loans)
{
	struct lending *lending = &loans->lending;
	uint64_t last_taken = QUEUE_STAMP(loans->other->taken);

	for (unsigned slot = 0; slot < LATEST_SLOTS; slot++) {
		uint64_t stamp = lending->latest[slot].stamp;

		if (stamp && loans->other->latest_taken[slot] != stamp)
			lending_cancel(loans, lending->latest[slot].first_loan, stamp);
	}
	for (uint32_t id = 1; id < lending->capacity; id++)
		if (lending->loans[id].stamp > last_taken)
			end_loan(lending, id, false);
}

bool lending_reclaim(struct loans *loans)
{
	struct lending *lending = &loans->lending;

	for (;;) {
		size_t index = return_index(lending->returns);
		/* Pairs with return_loan(), which follows the last use of the block. */
		uint64_t word = atomic_load_explicit(LINK_ENTRY(loans, other, returns, index),
						     memory_order_acquire);
		uint32_t id = word % MAX_LOANS, flags = word & RETURN_FLAGS;

		if (word != return_word(lending->returns, flags, id))
			return true;
		if (id >= lending->capacity || !lending->loans[id].block)
			return false;
		if (unlikely(flags & RETURN_PINNED))
			atomic_store_explicit(&lending->loans[id].block->segment->pinned_by_peer,
					      true, memory_order_relaxed);
		end_loan(lending, id, flags & RETURN_IN_DOUBT);
		return_advance(&lending->returns, id);
	}
}

void lending_give_up(struct loans *loans)
{
	for (uint32_t id = 1; id < loans->lending.capacity; id++)
		if (loans->lending.loans[id].block)
			end_loan(&loans->lending, id, true);
}

bool lending_is_wanted(const struct loans *loans)
{
	for (uint32_t id = 1; id < loans->lending.capacity; id++)
		if (loans->lending.loans[id].block &&
		    !block_is_unwanted(loans->lending.loans[id].block))
			return true;
	return false;
}

struct lent_bytes lending_bytes(const struct loans *loans, const struct shmbuf_pool *pool)
{
	struct lent_bytes bytes = { 0 };

	for (uint32_t id = 1; id < loans->lending.capacity; id++) {
		const struct shmbuf_buffer *block = loans->lending.loans[id].block;

		if (!block || block->pool != pool)
			continue;
		bytes.all += block->size;
		if (block_has_no_handle(block))
			bytes.without_handles += round_up(MAX(block->size, 1), SHMBUF_ALIGNMENT);
	}
	return bytes;
}

/* ---- Borrowing ---- */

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

void borrowing_sweep(struct loans *loans)
{
	import_table_sweep(&loans->borrowing.imports, release_import, &loans->borrowing);
}

void borrowing_close(struct loans *loans)
{
	struct borrowing *borrowing = &loans->borrowing;

	import_table_finish(&borrowing->imports, release_import, borrowing);
	latch_lock(&borrowing->lock);
	borrowing->users--;
	latch_unlock(&borrowing->lock);
}

bool borrowing_has_users(struct loans *loans)
{
	latch_lock(&loans->borrowing.lock);
	bool used = loans->borrowing.users;

	latch_unlock(&loans->borrowing.lock);
	return used;
}

/* Needs the lock. After the last store, the peer may lend this id again at once. */
static void return_loan(struct borrowed *borrowed, uint32_t flags)
{
	struct loans *loans = borrowed->from;
	struct borrowing *borrowing = &loans->borrowing;
	struct return_cursor cursor = borrowing->returns;
	size_t index = return_index(cursor);
	uint32_t id = borrowed->id;

	return_advance(&borrowing->returns, id);
	atomic_store_explicit(&borrowing->next_return, return_index(borrowing->returns),
			      memory_order_relaxed);
	/* Pairs with the load in borrow(). */
	atomic_store_explicit(&borrowed->in_use, false, memory_order_release);
	/* Pairs with the load in lending_reclaim(). */
	atomic_store_explicit(LINK_ENTRY(loans, own, returns, index),
			      return_word(cursor, flags, id), memory_order_release);
}

MESSAGE_PATH static void finish_borrowed(struct shmbuf_buffer *buffer, bool in_doubt)
{
	struct borrowed *borrowed = (struct borrowed *)buffer;
	struct borrowing *borrowing = &borrowed->from->borrowing;
	struct imported_segment *import = borrowed->import;
	bool pinned = atomic_load_explicit(&buffer->segment->pinned, memory_order_relaxed);

	status_hide(buffer->record);
	latch_lock(&borrowing->lock);
	segment_add_live(buffer->segment, -(int64_t)buffer->size);
	return_loan(borrowed, (in_doubt ? RETURN_IN_DOUBT : 0) | (pinned ? RETURN_PINNED : 0));

	bool import_unused = import->orphaned && !import->segment->live;

	borrowing->users--;
	latch_unlock(&borrowing->lock);
	if (import_unused)
		imported_segment_free(import, NULL);
}

SLOW_PATH static int add_borrowed(struct loans *loans, uint32_t id)
{
	struct borrowing *borrowing = &loans->borrowing;

	if (id >= BASE_LOANS && !loans->extensible)
		return fail(EBADMSG, "a loan's number is past the link's memory");

	int err = id >= BASE_LOANS ? loans_extend(loans) : 0;

	if (err)
		return err;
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
	borrowed->from = loans;
	borrowed->id = id;
	borrowing->by_id[id] = borrowed;
	return 0;
}

int borrow(struct loans *loans, const struct loan_extent *extent, struct shmbuf_buffer **out)
{
	struct borrowing *borrowing = &loans->borrowing;
	struct imported_segment *import = import_table_find(&borrowing->imports, extent->serial);
	uint32_t id = extent->id;

	if (unlikely(!import))
		return -ENOENT;
	if (!id || id >= MAX_LOANS || !extent->size ||
	    !imported_segment_holds(import, extent->offset, extent->size))
		return fail(EBADMSG, "a tensor lies outside its segment");

	bool known = id < borrowing->capacity && borrowing->by_id[id];
	int err = likely(known) ? 0 : add_borrowed(loans, id);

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
	struct borrowing *borrowing = &borrowed->from->borrowing;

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
	latch_lock(&borrowed->from->borrowing.lock);
	if (give_back)
		return_loan(borrowed, 0);
	else
		borrowed->in_use = false;
	latch_unlock(&borrowed->from->borrowing.lock);
}
