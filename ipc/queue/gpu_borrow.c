/* A consumer's side of a GPU tensor: mapping its segment, and giving its ticket back. */
#include "ipc/queue/gpu_state.h"
#include "ipc/queue/mailbox.h"
#include "shmbuf/base/error.h"

#include <stdlib.h>
#include <string.h>

struct borrowed_block {
	struct shmbuf_buffer buffer;
	struct gpu_import *import;
	struct arena_block ticket;
	struct lease *lease; /* NULL until it is claimed */
};

void gpu_import_unref(struct gpu_import *import)
{
	if (!import || --import->refs)
		return;
	segment_destroy(import->segment);
	free(import);
}

static int import_segment(int chain, const struct ticket *ticket, struct gpu_import **out)
{
	struct gpu_import *import = malloc(sizeof(*import));
	struct segment_identity identity = { 0 };

	if (!import)
		return fail_alloc();

	int fd = mailbox_peek(chain, ticket->mailbox, &identity);
	int err = MIN(fd, 0);

	if (!err && (identity.id != ticket->segment || !identity.on_gpu))
		err = fail(EBADMSG, "the GPU memory of an item in the queue is missing");
	if (!err)
		err = segment_import(fd, &identity, &import->segment);
	if (err) {
		fd_close(fd);
		free(import);
		return err;
	}
	import->refs = 1;
	*out = import;
	return 0;
}

/* The lock is not held while mapping, which may wait for the GPU. */
static int find_import(struct gpu_state *state, int chain, const struct ticket *ticket,
		       struct gpu_import **out)
{
	struct gpu_import **cached = &state->imports[ticket->mailbox];

	pthread_mutex_lock(&state->lock);
	*out = *cached && (*cached)->segment->identity.id == ticket->segment ? *cached : NULL;
	if (*out)
		(*out)->refs++;
	pthread_mutex_unlock(&state->lock);
	if (*out)
		return 0;

	int err = import_segment(chain, ticket, out);

	if (err)
		return err;
	(*out)->refs++;
	pthread_mutex_lock(&state->lock);
	gpu_import_unref(*cached);
	*cached = *out;
	pthread_mutex_unlock(&state->lock);
	return 0;
}

static void add_live(struct segment *segment, int64_t bytes)
{
	fork_block();
	segment_add_live(segment, bytes);
	fork_unblock();
}

/* Runs after the release fence, so no work of this process can touch the block any more. */
static void finish_borrowed(struct shmbuf_buffer *buffer, bool in_doubt)
{
	struct borrowed_block *borrowed = (struct borrowed_block *)buffer;
	struct lease *lease = borrowed->lease;

	(void)in_doubt; /* a forked child cannot use the GPU */
	if (lease) {
		uint64_t lender = ticket_in(&borrowed->ticket)->lender;

		/* A lender that has the ticket already may free it after the first store. */
		ticket_in(&borrowed->ticket)->need = NEED_NOTHING;
		if (lender != lease->id)
			borrowed->ticket.state->owner = lender;
		if (!owner_is_alive(lease->arena, lender))
			lease->arena->header->reclaim_at = 1;
		lease_unref(lease);
	}
	status_free(buffer->record);
	add_live(buffer->segment, -(int64_t)buffer->size);
	gpu_import_unref(borrowed->import);
	free(borrowed);
}

int gpu_borrow(struct queue_gpu *gpu, struct lease *lease, const struct arena_block *block,
	       struct shmbuf_tensor *tensor)
{
	uint64_t size = shmbuf_tensor_nbytes(tensor);
	struct gpu_import *import;
	struct gpu_state *state;
	struct ticket ticket;

	memcpy(&ticket, block->data, sizeof(ticket));
	if (ticket.mailbox >= MAILBOXES)
		return fail(EBADMSG, "an item in the queue is damaged");

	int err = gpu_state_open(gpu, lease, &state);

	if (!err)
		err = find_import(state, gpu->chain, &ticket, &import);
	if (err)
		return err;

	struct segment *segment = import->segment;
	bool fits =
		size <= segment->identity.size && ticket.offset <= segment->identity.size - size;
	struct borrowed_block *borrowed = fits ? calloc(1, sizeof(*borrowed)) : NULL;
	struct status_record *record = borrowed ? status_claim() : NULL;

	if (!record) {
		free(borrowed);
		gpu_import_unref(import);
		return fits ? fail_alloc()
			    : fail(EBADMSG, "a queued tensor is outside its segment");
	}
	borrowed->import = import;
	borrowed->ticket = *block;
	borrowed->buffer.data = segment->data + ticket.offset;
	borrowed->buffer.finish = finish_borrowed;
	borrowed->buffer.record = record;
	add_live(segment, (int64_t)size);
	buffer_start(&borrowed->buffer, segment, size, ROLE_BORROWED);
	tensor->buffer = &borrowed->buffer;
	tensor->data = borrowed->buffer.data;
	tensor->device = segment->device;
	status_describe(&record->buffer, tensor, NULL);
	return 0;
}

void gpu_claim(struct shmbuf_buffer *buffer, struct lease *lease)
{
	struct borrowed_block *borrowed = (struct borrowed_block *)buffer;

	arena_set_owner(&borrowed->ticket, lease->id);
	ticket_in(&borrowed->ticket)->need = NEED_COUNTING;
	borrowed->lease = lease_ref(lease);
}
