#include "ipc/channel/link/lending.h"

#include "ipc/common/control.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/lender.h"

#include <stdlib.h>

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

SLOW_PATH static int announce(struct lending *lending, int socket, const struct segment *segment)
{
	uint32_t *serials =
		reallocarray(lending->serials, lending->serial_count + 1, sizeof(*serials));

	if (!serials)
		return fail_alloc();
	lending->serials = serials;

	struct control record = { .kind = CONTROL_SEGMENT,
				  .value = segment->serial,
				  .identity = segment->identity };
	int err = control_send(socket, record, segment->fd);

	if (!err)
		serials[lending->serial_count++] = segment->serial;
	return err;
}

static int make_known(struct lending *lending, int socket, const struct segment *segment)
{
	size_t i = 0;

	while (i < lending->serial_count && lending->serials[i] != segment->serial)
		i++;

	int err = unlikely(i == lending->serial_count) ? announce(lending, socket, segment) : 0;

	if (!err && i) {
		lending->serials[i] = lending->serials[0];
		lending->serials[0] = segment->serial;
	}
	return err;
}

int lending_prepare(struct lending *lending, int socket, struct shmbuf_buffer *const *blocks,
		    size_t count)
{
	int err = unlikely(lending->unused_count < count) ? add_loans(lending, count) : 0;

	for (size_t i = 0; i < count && !err; i++)
		err = make_known(lending, socket, blocks[i]->segment);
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

bool lending_collect(struct lending *lending, const struct link_half *peer)
{
	for (;;) {
		/* Pairs with the borrower's store, which follows its last use of the block. */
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

void lending_forget_dropped(struct lending *lending, int socket)
{
	uint32_t drops = atomic_load_explicit(&segments_dropped, memory_order_acquire);

	if (likely(drops == lending->drops_seen))
		return;
	for (size_t i = lending->serial_count; i--;) {
		struct control record = { .kind = CONTROL_FORGET, .value = lending->serials[i] };

		if (segment_exists(record.value))
			continue;
		if (control_send(socket, record, -1))
			return;
		lending->serials[i] = lending->serials[--lending->serial_count];
	}
	lending->drops_seen = drops;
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
	free(lending->serials);
	*lending = (struct lending){ 0 };
}
