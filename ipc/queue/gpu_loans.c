/* Lending GPU memory through a queue, and the upkeep of the table of mailboxes. */
#include "ipc/queue/gpu_state.h"

#include "ipc/queue/list.h"
#include "ipc/queue/mailbox.h"
#include "shmbuf/base/error.h"
#include "shmbuf/memory/pool_config.h"

#include <shmbuf/cuda.h>

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* ---- The table ---- */

static int find_rows(struct lease *lease, struct mailbox_row **out)
{
	struct arena *arena = lease->arena;
	struct root *root = root_of(arena);
	size_t size = MAILBOXES * sizeof(**out);
	struct arena_block table;
	int err = 0;

	if (!root->mailboxes) {
		change_begin(lease);
		err = arena_alloc(arena, size, OWNER_QUEUE, &table);
		if (!err)
			memset(table.data, 0, size);
		if (!err &&
		    !atomic_compare_exchange_strong(&root->mailboxes, &(uint32_t){ 0 }, table.id))
			arena_free(arena, &table);
		change_end(lease);
	}
	if (!err)
		err = arena_find(arena, root->mailboxes, &table);
	if (err)
		return err;
	*out = (struct mailbox_row *)table.data;
	return table.capacity < size ? fail(EBADMSG, "the queue's mailboxes are damaged") : 0;
}

static void count_memory(struct arena *arena, const struct mailbox_row *rows)
{
	uint64_t bytes = 0;

	for (size_t i = 0; i < MAILBOXES; i++)
		bytes += rows[i].size;
	root_of(arena)->gpu_memory = bytes;
}

static void note_need(const struct arena_block *block, void *context)
{
	const struct ticket *ticket = ticket_in(block);
	uint8_t *needs = context;

	if (!ticket->token)
		return;

	uint32_t mailbox = ticket->mailbox % MAILBOXES, need = ticket->need;

	needs[mailbox] = MAX(needs[mailbox], need);
}

/* The rows are taken before the tickets are read, so that none can be reopened in between. */
static void clear_closed_rows(int chain, struct lease *lease, struct mailbox_row *rows)
{
	struct arena *arena = lease->arena;
	uint8_t needs[MAILBOXES] = { 0 };
	bool taken[MAILBOXES], any = false;

	for (size_t i = 0; i < MAILBOXES; i++) {
		uint64_t owner = rows[i].owner;

		taken[i] = owner && (owner == OWNER_QUEUE || !owner_is_alive(arena, owner)) &&
			   atomic_compare_exchange_strong(&rows[i].owner, &owner, lease->id);
		any |= taken[i];
	}

	bool known = any && !arena_visit(arena, TICKET_CLASS, note_need, needs);

	for (uint32_t i = 0; i < MAILBOXES; i++) {
		struct mailbox_row *row = &rows[i];

		if (!taken[i])
			continue;
		if (known && row->segment && needs[i] < NEED_DESCRIPTOR &&
		    !mailbox_store(chain, i, &(struct segment_identity){ 0 }, -1))
			row->segment = 0;

		bool unused = known && !row->segment && needs[i] == NEED_NOTHING;

		if (unused)
			row->size = 0;
		row->owner = unused ? OWNER_NONE : OWNER_QUEUE;
	}
	count_memory(arena, rows);
}

/* ---- Lending ---- */

static void end_loan(struct gpu_loan *loan, bool in_doubt)
{
	loan->export->loans--;
	loan->export->used_at = arena_seconds();
	block_end_loan(loan->buffer, in_doubt);
	free(loan);
}

/* The owner is read first: if the token is then still there, the ticket was not freed meanwhile. */
static void end_returned_loans(struct gpu_state *state)
{
	for (struct gpu_loan **place = &state->loans; *place;) {
		struct gpu_loan *loan = *place;
		bool mine = loan->ticket.state->owner == state->lease->id;
		bool returned = mine && ticket_in(&loan->ticket)->need == NEED_NOTHING;
		bool lost = ticket_in(&loan->ticket)->token != loan->token;

		if (!returned && !lost) {
			place = &loan->next;
			continue;
		}
		if (!lost) {
			change_begin(state->lease);
			arena_free(state->lease->arena, &loan->ticket);
			change_end(state->lease);
		}
		*place = loan->next;
		end_loan(loan, lost);
	}
}

static void reclaim_loans(struct lender *lender)
{
	struct gpu_state *state = container_of(lender, struct gpu_state, lender);

	pthread_mutex_lock(&state->lock);
	end_returned_loans(state);
	pthread_mutex_unlock(&state->lock);
}

static uint64_t list_holders(struct lender *lender, const struct shmbuf_pool *pool, FILE *text)
{
	struct gpu_state *state = container_of(lender, struct gpu_state, lender);
	uint64_t bytes = 0;

	pthread_mutex_lock(&state->lock);
	for (const struct gpu_loan *loan = state->loans; loan; loan = loan->next)
		bytes += loan->buffer->pool == pool ? loan->buffer->size : 0;
	pthread_mutex_unlock(&state->lock);
	if (bytes)
		fprintf(text, ", %s with a queue", format_size(bytes).text);
	return 0;
}

static struct gpu_state *own_state(const struct queue_gpu *gpu)
{
	struct gpu_state *state = gpu->state;

	return state && !is_inherited(state->lease->birth_stamp) ? state : NULL;
}

static void free_state(struct gpu_state *state)
{
	if (state)
		lease_unref(state->lease);
	free(state);
}

/* A child's copy of its parent's state is left alone, since another thread may be reading it. */
int gpu_state_open(struct queue_gpu *gpu, struct lease *lease, struct gpu_state **out)
{
	struct gpu_state *old = gpu->state;
	struct mailbox_row *rows;

	*out = own_state(gpu);
	if (*out)
		return 0;

	int err = find_rows(lease, &rows);

	if (err)
		return err;

	struct gpu_state *state = calloc(1, sizeof(*state));

	if (!state)
		return fail_alloc();
	state->lender = (struct lender){ .reclaim = reclaim_loans, .list_holders = list_holders };
	state->lease = lease_ref(lease);
	state->rows = rows;
	pthread_mutex_init(&state->lock, NULL);
	if (atomic_compare_exchange_strong(&gpu->state, &old, state))
		lender_add(&state->lender);
	else
		free_state(state);
	*out = gpu->state;
	return 0;
}

static uint64_t device_digest(const struct segment_identity *identity)
{
	uint64_t halves[2];

	memcpy(halves, identity->device_uuid, sizeof(halves));
	return halves[0] ^ halves[1];
}

/* A living producer's segments count against its pools' budgets, and the others against this. */
static int check_gpu_budget(const struct gpu_state *state, const struct segment *segment)
{
	const struct arena *arena = state->lease->arena;
	uint64_t budget = arena->header->gpu_budget, orphaned = 0;

	for (size_t i = 0; budget && i < MAILBOXES; i++) {
		const struct mailbox_row *row = &state->rows[i];
		uint64_t owner = row->owner;

		if (owner && row->device == device_digest(&segment->identity) &&
		    (owner == OWNER_QUEUE || !owner_is_alive(arena, owner)))
			orphaned += row->size;
	}
	if (!orphaned || orphaned + segment->identity.size <= budget || arena_ignores_budget)
		return 0;
	return fail(EDQUOT,
		    "its budget on cuda:%d is %s, of which producers that have gone leave %s free",
		    SHMBUF_CUDA_ORDINAL(segment->device), format_size(budget).text,
		    format_size(budget - MIN(orphaned, budget)).text);
}

/* Returns the number of the mailbox that has the segment, or a negative errno. */
static int export_segment(struct gpu_state *state, int chain, const struct segment *segment)
{
	for (int i = 0; i < MAILBOXES; i++)
		if (state->exports[i].serial == segment->serial)
			return i;

	int err = check_gpu_budget(state, segment);

	for (int i = 0; !err && i < MAILBOXES; i++) {
		struct mailbox_row *row = &state->rows[i];

		if (!atomic_compare_exchange_strong(&row->owner, &(uint64_t){ OWNER_NONE },
						    state->lease->id))
			continue;

		/* Set first, so that after a death here the mailbox is emptied. */
		row->segment = segment->identity.id;
		err = mailbox_store(chain, i, &segment->identity, segment->fd);
		if (err) {
			row->segment = 0;
			row->owner = OWNER_NONE;
			return err;
		}
		row->device = device_digest(&segment->identity);
		row->size = segment->identity.size;
		count_memory(state->lease->arena, state->rows);
		state->exports[i].serial = segment->serial;
		return i;
	}
	return err ? err : fail(EDQUOT, "it has %d segments of GPU memory already", MAILBOXES);
}

static int lend_block(struct gpu_put *put, struct gpu_state *state,
		      const struct shmbuf_tensor *tensor, const struct arena_block *block)
{
	struct shmbuf_buffer *buffer = tensor->buffer;
	const char *data = shmbuf_tensor_nbytes(tensor) ? tensor->data : buffer->data;
	struct ticket *ticket = ticket_in(block);
	struct gpu_loan *loan = malloc(sizeof(*loan));

	if (!loan)
		return fail_alloc();
	pthread_mutex_lock(&state->lock);

	int mailbox = export_segment(state, put->gpu->chain, buffer->segment);
	uint64_t token = state->lease->id - state->loans_made++;

	if (mailbox >= 0)
		state->exports[mailbox].loans++;
	pthread_mutex_unlock(&state->lock);
	if (mailbox < 0) {
		free(loan);
		return mailbox;
	}
	block_begin_loan(buffer);
	*loan = (struct gpu_loan){ buffer, *block, token, &state->exports[mailbox], put->loans };
	put->loans = loan;
	ticket->lender = state->lease->id;
	ticket->segment = buffer->segment->identity.id;
	ticket->offset = data - buffer->segment->data;
	ticket->mailbox = mailbox;
	ticket->need = NEED_DESCRIPTOR;
	ticket->token = token;
	return 0;
}

/* A tensor on another device than its buffer is a mirror, which lies in no segment. */
bool gpu_lends_by_reference(const struct shmbuf_tensor *tensor)
{
	return shmbuf_buffer_pool(tensor->buffer) && tensor->device == tensor->buffer->device &&
	       !(tensor->flags & SHMBUF_READ_ONLY) && shmbuf_tensor_is_contiguous(tensor);
}

static shmbuf_stream stream_on(const struct gpu_put *put, int device)
{
	return device == put->stream_device ? put->stream : NULL;
}

int gpu_lend(struct gpu_put *put, const struct shmbuf_tensor *tensor,
	     const struct arena_block *ticket)
{
	struct gpu_state *state;
	struct shmbuf_tensor copy;
	struct shmbuf_pool *pool;
	int err = shmbuf_pool_default(&(struct shmbuf_pool_options){ .device = tensor->device },
				      &pool);

	if (!err)
		err = gpu_state_open(put->gpu, put->lease, &state);
	if (err)
		return err;
	if (put->stream_device == SHMBUF_CPU)
		put->stream_device = tensor->device;
	put->devices |= UINT64_C(1) << SHMBUF_CUDA_ORDINAL(tensor->device);
	if (gpu_lends_by_reference(tensor))
		return lend_block(put, state, tensor, ticket);
	/* The put waits within its own timeout. */
	pool_set_sending(true);
	err = shmbuf_tensor_clone(&copy, tensor, pool, stream_on(put, tensor->device));
	pool_set_sending(false);
	if (err)
		return err == -ENOMEM ? -EDQUOT : err;
	err = lend_block(put, state, &copy, ticket);
	shmbuf_tensor_release(&copy);
	return err;
}

int gpu_put_wait(const struct gpu_put *put)
{
	int err = 0;

	for (uint64_t left = put->devices; !err && left; left &= left - 1) {
		int device = SHMBUF_CUDA(__builtin_ctzll(left));
		struct shmbuf_cuda_event *done;

		err = shmbuf_cuda_event_record(device, stream_on(put, device), &done);
		if (err)
			break;
		err = shmbuf_cuda_event_wait(done, SHMBUF_FOREVER);
		shmbuf_cuda_event_release(done);
	}
	return err;
}

void gpu_put_end(struct gpu_put *put, bool queued)
{
	struct gpu_state *state = put->gpu->state;

	if (!put->loans)
		return;
	pthread_mutex_lock(&state->lock);
	while (put->loans) {
		struct gpu_loan *loan = put->loans;

		put->loans = loan->next;
		if (queued) {
			loan->next = state->loans;
			state->loans = loan;
		} else {
			end_loan(loan, false);
		}
	}
	pthread_mutex_unlock(&state->lock);
}

/* ---- Upkeep ---- */

/* Close the rows of segments that have no loans, and that are gone or were last used by then. */
static void close_exports(struct gpu_state *state, uint32_t used_by)
{
	for (size_t i = 0; i < MAILBOXES; i++) {
		struct gpu_export *export = &state->exports[i];

		if (!export->serial || export->loans ||
		    (export->used_at > used_by && segment_exists(export->serial)))
			continue;
		export->serial = 0;
		state->rows[i].owner = OWNER_QUEUE;
	}
}

static void drop_imports(struct gpu_state *state, bool all)
{
	for (size_t i = 0; i < MAILBOXES; i++) {
		struct gpu_import *import = state->imports[i];

		if (import && (all || import->segment->identity.id != state->rows[i].segment)) {
			state->imports[i] = NULL;
			gpu_import_unref(import);
		}
	}
}

void gpu_upkeep(struct queue_gpu *gpu, struct lease *lease, bool urgent)
{
	struct gpu_state *state = own_state(gpu);
	uint32_t now = arena_seconds();
	struct mailbox_row *rows;

	if (!root_of(lease->arena)->mailboxes || gpu->chain < 0 || find_rows(lease, &rows))
		return;
	if (state) {
		pthread_mutex_lock(&state->lock);
		end_returned_loans(state);
		close_exports(state, urgent ? UINT32_MAX : now - MIN(now, IDLE_SECONDS - 1));
		pthread_mutex_unlock(&state->lock);
	}
	fork_block();
	clear_closed_rows(gpu->chain, lease, rows);
	fork_unblock();
	if (state) {
		pthread_mutex_lock(&state->lock);
		drop_imports(state, false);
		pthread_mutex_unlock(&state->lock);
	}
}

/* Nothing follows the loans that are still out, so their blocks are never reused. */
void gpu_close(struct queue_gpu *gpu)
{
	struct gpu_state *state = own_state(gpu);

	if (state) {
		lender_remove(&state->lender);
		end_returned_loans(state);
		while (state->loans) {
			struct gpu_loan *loan = state->loans;

			state->loans = loan->next;
			end_loan(loan, true);
		}
		close_exports(state, UINT32_MAX);
		drop_imports(state, true);
	}
	free_state(gpu->state);
	if (gpu->chain >= 0)
		close(gpu->chain);
}
