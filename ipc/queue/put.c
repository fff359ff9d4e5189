/* Adding an item, and waiting for the memory that it needs. */
#include "ipc/queue/queue_private.h"
#include "shmbuf/base/error.h"

#include <stdio.h>
#include <stdlib.h>

#define HOLDERS_NAMED 8

/* With more unread items than this and a consumer, finding the other holders is not worth it. */
#define LONG_BACKLOG 1024

/* A put that has waited this long for memory asks later ones to give way, and keeps asking. */
#define LONG_WAIT_NS (200 * NS_PER_MS)

/* How long a put to an empty queue waits for consumers to drop their blocks. */
#define KEPT_BLOCKS_WAIT_NS (100 * NS_PER_MS)

struct putting {
	struct shmbuf_queue *queue;
	const struct shmbuf_message *message;
	struct shmbuf_queue_put_options options;
	struct queue_wait *wait; /* NULL for a requeue, which never waits */
	bool withdrawn;		 /* as a consumer */
	bool short_on_gpu;
	bool too_large; /* for the budget, even if there were no unread items */
	int64_t short_since_ns;
};

/* Whether any other process or thread could take an item. In doubt, one could. */
static bool has_consumer(struct putting *put)
{
	struct arena *arena = put->queue->arena;
	bool sole = put->options.sole_user;

	if (!sole && queue_has_consumer_thread(put->queue))
		return true;
	if (sole ? !put->withdrawn : !others_have_role(arena, MAY_GET)) {
		if (role_withdraw(arena, sole ? MAY_GET : QUEUE_ROLES))
			return true;
		put->withdrawn = sole;
	}
	return others_have_role(arena, MAY_GET);
}

/* Find the last node once there is room after it. */
static int find_room(struct putting *put, struct snapshot *tail)
{
	struct shmbuf_queue *queue = put->queue;
	struct end *head = &queue->root->head;

	for (;;) {
		int err = list_read_tail(queue->arena, tail);

		if (err || !put->wait || !queue->root->max_items)
			return err;

		uint64_t seen = head->link;

		if (distance(seen, tail->link) < queue->root->max_items)
			return 0;
		if (put->options.sole_user && !has_consumer(put) && head->link == seen)
			return queue_fail_waiting(queue, head, EOWNERDEAD, "is left");
		err = queue_await_move(queue, head, seen, put->wait);
		if (err)
			return err;
	}
}

static int append(struct putting *put, const struct lease *lease, const struct arena_block *blocks,
		  size_t count)
{
	struct snapshot tail;
	int err;

	do
		err = find_room(put, &tail);
	while (!err && !list_append(lease, &tail, blocks, count));
	return err;
}

static uint64_t block_size(const struct shmbuf_message *message, size_t index)
{
	return index ? item_block_size(message, index - 1) : sizeof(struct node);
}

static bool is_shortage(int err)
{
	return err == -EDQUOT || err == -ETOOMANYREFS;
}

/* A producer that has to wait for memory keeps none meanwhile, or two could wait for each other. */
static int try_put(struct putting *put, struct lease *lease)
{
	struct gpu_put gpu = { &put->queue->gpu, lease, put->options.stream };
	size_t count = put->message->count + 2, made = 0;
	struct arena_block *blocks = calloc(count, sizeof(*blocks));
	int err = blocks ? 0 : fail_alloc();

	change_begin(lease);
	while (!err && made < count) {
		err = arena_alloc(lease->arena, block_size(put->message, made), lease->id,
				  &blocks[made]);
		made += !err;
	}
	change_end(lease);
	if (!err)
		err = item_write(blocks + 1, put->message, &gpu);
	put->short_on_gpu = gpu.devices;
	if (!err)
		err = gpu_put_wait(&gpu);
	if (!err)
		err = append(put, lease, blocks, count);
	if (err) {
		change_begin(lease);
		while (made)
			arena_free(lease->arena, &blocks[--made]);
		change_end(lease);
	}
	gpu_put_end(&gpu, !err);
	free(blocks);
	return err;
}

/* ---- When memory is short ---- */

/* Who has the blocks that are in use. */
struct census {
	const struct lease *lease;
	uint64_t unread, own, children;
	uint64_t releasable, blocked; /* of other processes */
	struct {
		pid_t pid;
		uint64_t bytes;
	} holders[HOLDERS_NAMED];

	uint64_t owner; /* the last that was looked up, and where its blocks count */
	uint64_t *share, *named_share;
};

static bool process_is_blocked(const struct arena_header *header, uint32_t slots, uint64_t process)
{
	for (uint32_t i = 0; i < slots; i++)
		if (header->slots[i].lease && header->slots[i].process == process &&
		    header->slots[i].blocked)
			return true;
	return false;
}

static void look_up_owner(struct census *census, uint64_t owner)
{
	const struct arena_header *header = census->lease->arena->header;
	uint32_t slots = MIN(header->slot_count, MAX_LEASES), index = 0;

	census->owner = owner;
	census->named_share = NULL;
	while (index < slots && header->slots[index].lease != owner)
		index++;
	if (index == slots) {
		census->share = &census->children;
		return;
	}

	const struct lease_slot *slot = &header->slots[index];

	if (slot->process == census->lease->slot->process) {
		census->share = &census->own;
		return;
	}
	census->share = process_is_blocked(header, slots, slot->process) ? &census->blocked
									 : &census->releasable;
	for (size_t i = 0; i < HOLDERS_NAMED && !census->named_share; i++) {
		if (!census->holders[i].pid || census->holders[i].pid == slot->pid) {
			census->holders[i].pid = slot->pid;
			census->named_share = &census->holders[i].bytes;
		}
	}
}

static void count_block(const struct arena_block *block, void *context)
{
	struct census *census = context;
	uint64_t owner = block->state->owner;
	uint64_t bytes =
		class_has_slabs(class_of(block->id)) ? block->capacity : block->state->committed;

	if (owner < FIRST_LEASE) {
		census->unread += owner == OWNER_QUEUE ? bytes : 0;
		return;
	}
	if (owner != census->owner)
		look_up_owner(census, owner);
	*census->share += bytes;
	if (census->named_share)
		*census->named_share += bytes;
}

static void record_shortage(const struct putting *put, const struct census *census, int length,
			    uint64_t needed)
{
	const struct shmbuf_queue *queue = put->queue;
	char cause[384], holders[384] = "";
	FILE *text = fmemopen(holders, sizeof(holders) - 1, "w");
	pid_t consumer = queue->root->head.last_pid;

	snprintf(cause, sizeof(cause), "%s", shmbuf_last_error());
	if (text) {
		const struct {
			uint64_t bytes;
			const char *whom;
		} shares[] = { { census->own, "this process" },
			       { census->children, "forked children" } };

		for (size_t i = 0; i < HOLDERS_NAMED && census->holders[i].pid; i++)
			fprintf(text, ", %s with pid %d",
				put->short_on_gpu ? "tensors"
						  : format_size(census->holders[i].bytes).text,
				census->holders[i].pid);
		for (size_t i = 0; i < ARRAY_SIZE(shares); i++)
			if (shares[i].bytes)
				fprintf(text, ", %s with %s",
					put->short_on_gpu ? "tensors"
							  : format_size(shares[i].bytes).text,
					shares[i].whom);
		if (length && consumer)
			fprintf(text, "; the last consumer was pid %d", consumer);
		fclose(text);
	}
	error_record("the queue cannot allocate %s%s: %s. It has %d unread item%s%s",
		     format_size(needed).text, put->short_on_gpu ? " on a GPU" : "", cause, length,
		     length == 1 ? "" : "s", holders);
}

static uint64_t bytes_needed(const struct putting *put)
{
	const struct shmbuf_message *message = put->message;
	uint64_t host = 0, gpu = 0;

	for (size_t i = 0; i < message->count + 2; i++)
		host += arena_cost(block_size(message, i));
	for (size_t i = 0; i < message->count; i++)
		if (message->entries[i].tensor.device != SHMBUF_CPU)
			gpu += shmbuf_tensor_nbytes(&message->entries[i].tensor);
	return put->short_on_gpu ? gpu : host;
}

enum outlook {
	NEVER_FITS,
	NOTHING_TO_COME, /* unless a block was changing hands meanwhile */
	MAY_COME,
};

/* Also records who has the memory. On a GPU, only the tickets matter. */
static enum outlook assess_shortage(struct putting *put, const struct lease *lease)
{
	struct arena *arena = lease->arena;
	struct census census = { lease };
	uint64_t needed = bytes_needed(put);
	int length = shmbuf_queue_length(put->queue);
	bool draining = length > 0 && has_consumer(put), gpu = put->short_on_gpu;

	for (unsigned size_class = 0; size_class < ARENA_CLASSES; size_class++)
		if (gpu ? size_class == TICKET_CLASS : !draining || length < LONG_BACKLOG)
			arena_visit(arena, size_class, count_block, &census);
	record_shortage(put, &census, length, needed);

	bool own_may_come = !put->options.sole_user && queue_has_consumer_thread(put->queue);
	uint64_t staying = (own_may_come ? 0 : census.own) + (draining ? 0 : census.unread);

	put->too_large = needed + census.own > arena->header->budget;
	if (!gpu && needed + staying > arena->header->budget)
		return NEVER_FITS;
	if ((draining && (!gpu || census.unread)) || census.releasable || census.children ||
	    (own_may_come && census.own))
		return MAY_COME;
	return NOTHING_TO_COME;
}

static int try_put_past_budget(struct putting *put, struct lease *lease)
{
	arena_ignores_budget = true;

	int err = try_put(put, lease);

	arena_ignores_budget = false;
	return err;
}

/*
 * The budget limits the backlog, and not the size of one item. So an item passes it if that is too
 * large, or if only kept blocks are in its way. Those behind it wait, unless no one could take it.
 */
static bool passes_budget(struct putting *put, bool hopeless)
{
	const struct arena_header *header = put->queue->arena->header;

	if (!shmbuf_queue_length(put->queue))
		return hopeless || now_ns() - put->short_since_ns > KEPT_BLOCKS_WAIT_NS;
	if (header->committed > (int64_t)header->budget)
		return !has_consumer(put);
	return put->too_large;
}

/* @return 0, 1 if the put is to wait, or a negative errno. */
static int retry_put(struct putting *put, struct lease *lease)
{
	uint32_t before, after;
	bool quiet = leases_quiet(lease, 0, &before);

	queue_upkeep(put->queue, true);

	int err = put->wait ? try_put(put, lease) : try_put_past_budget(put, lease);

	if (!is_shortage(err))
		return err;

	enum outlook outlook = assess_shortage(put, lease);

	quiet = leases_quiet(lease, 0, &after) && quiet && after == before;

	bool hopeless =
		!put->wait || outlook == NEVER_FITS || (outlook == NOTHING_TO_COME && quiet);

	if (put->wait && put->queue->takes_any_size && err == -EDQUOT && !put->short_on_gpu) {
		if (passes_budget(put, hopeless)) {
			err = try_put_past_budget(put, lease);
			if (!is_shortage(err))
				return err;
		} else if (put->too_large) {
			hopeless = false;
		}
	}
	if (hopeless)
		return err == -EDQUOT ? -ENOMEM : err;
	return deadline_slice_ns(&put->wait->deadline)
		       ? 1
		       : fail_within(-ETIMEDOUT, "no memory came in time");
}

struct turn {
	int64_t start_ns;
	int64_t head_moved_ns;
	uint64_t head;
};

/*
 * Small items would take each byte as it came free, and a large one would never get in. So a put
 * gives way to one that has waited longer, but only while items are being taken: this very process
 * may be the one to take them.
 */
static bool gives_way(struct putting *put, struct turn *turn)
{
	struct root *root = put->queue->root;
	uint64_t head = root->head.link;
	int64_t now = now_ns();

	if (!put->wait || put->short_on_gpu)
		return false;
	if (head != turn->head)
		*turn = (struct turn){ turn->start_ns, now, head };
	if (root->oldest_wait_ns < turn->start_ns && now - root->oldest_wait_seen_ns < LONG_WAIT_NS)
		return now - turn->head_moved_ns < NS_PER_S &&
		       shmbuf_queue_length(put->queue) > 0 &&
		       deadline_slice_ns(&put->wait->deadline);
	if (now - turn->start_ns >= LONG_WAIT_NS) {
		root->oldest_wait_ns = turn->start_ns;
		root->oldest_wait_seen_ns = now;
	}
	return false;
}

/* A release wakes no one, so this polls. */
SLOW_PATH static int put_when_short(struct putting *put, struct lease *lease)
{
	struct root *root = put->queue->root;
	int64_t start_ns = put->short_since_ns = now_ns();
	struct turn turn = { start_ns, start_ns, root->head.link };
	int err = 0;

	while (!err) {
		err = gives_way(put, &turn) ? 1 : retry_put(put, lease);
		if (err <= 0)
			break;

		int64_t slice_ns = deadline_slice_ns(&put->wait->deadline);
		struct timespec pause =
			timespec_from_ns(MIN(slice_ns, backoff_ns(now_ns() - start_ns)));

		status_queue_wait_begin(&put->wait->exported, lease->arena->fd, SHMBUF_WAIT_ROOM);
		nanosleep(&pause, NULL);
		err = check_interrupt();
		if (!err)
			err = queue_enter(put->queue);
	}
	atomic_compare_exchange_strong(&root->oldest_wait_ns, &start_ns, INT64_MAX);
	return err;
}

static int put_message(struct putting *put)
{
	struct snapshot tail;
	struct lease *lease;
	int err = check_reserved(put->message);

	if (!err)
		err = check_reserved(&put->options);
	if (!err)
		err = shmbuf_message_check(put->message);
	if (!err)
		err = queue_enter(put->queue);

	/* A producer that waits for room takes no memory meanwhile. */
	if (!err)
		err = find_room(put, &tail);
	if (!err)
		err = lease_get(put->queue->arena, &lease);
	if (err)
		return err;
	err = try_put(put, lease);
	if (is_shortage(err))
		err = put_when_short(put, lease);
	lease_unref(lease);
	return err;
}

int shmbuf_queue_put_with(struct shmbuf_queue *queue, const struct shmbuf_message *message,
			  const struct shmbuf_queue_put_options *options, double timeout)
{
	struct putting put = { queue, message, .wait = &(struct queue_wait){ { timeout } } };

	if (options)
		put.options = *options;

	int err = put_message(&put);

	status_wait_end(&put.wait->exported);

	/* The item may be in, so a failure here cannot be the call's. */
	if (put.withdrawn)
		roles_take(queue->arena);
	return err;
}

int shmbuf_queue_put(struct shmbuf_queue *queue, const struct shmbuf_message *message,
		     double timeout)
{
	return shmbuf_queue_put_with(queue, message, NULL, timeout);
}

int shmbuf_queue_requeue(struct shmbuf_queue *queue, const struct shmbuf_message *message)
{
	return put_message(&(struct putting){ queue, message });
}
