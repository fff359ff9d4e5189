/*
 * A fuzz target: the input is a script for a peer that sends real messages, and in between writes
 * anything in its half of the link and on its socket. Its victim must not crash, hang, reach
 * outside a buffer or leak, and must go on serving an honest peer.
 */
#include "tests/fuzz/fuzz.h"

#include "ipc/channel/channel_private.h"
#include "ipc/common/control.h"
#include "shmbuf/base/memfd.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_MOVES 64
#define HELD 4
#define MAX_READ (64 * KIB)

enum move {
	SEND,
	SCRIBBLE,
	RECORD,
	FORGE_RETURN,
	VICTIM_RECEIVES,
	VICTIM_SENDS,
	TAKE,
	MOVE_END
};

enum area {
	CONTROL_WORDS,
	LATEST,
	QUEUE,
	LOAN_CHAIN,
	RETURNS,
	DONE_WORDS,
	SEGMENT,
	AREA_END
};

struct fixture {
	struct fuzz_input input;
	struct shmbuf_channel *victim, *rogue, *honest; /* the last only if the victim listens */
	struct shmbuf_pool *victims_pool, *rogues_pool;
	struct shmbuf_buffer *anchor; /* in the segment that has the rogue's spilled tables */
	struct shmbuf_message held[HELD];
	size_t received;
	uint64_t honest_id;
};

static uint32_t take_below(struct fixture *fixture, uint32_t limit)
{
	return take_number(&fixture->input, limit > 256 ? 2 : 1) % limit;
}

/* NULL once the victim has dropped it. */
static struct link *rogues_link(const struct fixture *fixture)
{
	return fixture->rogue->link_count ? fixture->rogue->links[0] : NULL;
}

static void send_message(struct fixture *fixture, struct shmbuf_channel *channel,
			 struct shmbuf_pool *pool)
{
	static const char meta[400];
	uint32_t form = take_below(fixture, 256);
	struct shmbuf_entry entries[] = { { "a" }, { "bb" }, { "" } };
	struct shmbuf_message message = { entries, form % 4, meta, form & 4 ? sizeof(meta) : 3 };
	struct shmbuf_send_options options = { .to = form & 8 ? 1 : 0,
					       .codec = form & 16 ? "int8" : NULL };

	for (size_t i = 0; i < message.count; i++) {
		struct shmbuf_tensor *tensor = &entries[i].tensor;

		require(!shmbuf_tensor_zeros(tensor, pool, SHMBUF_FLOAT32, 2, (int64_t[]){ 3, 5 }));
		if (form & 32)
			tensor->strides[0] = 1, tensor->strides[1] = 3;
	}

	int err = shmbuf_channel_send(channel, &message, &options, 0);

	require(!err || err == -ETIMEDOUT || err == -EPIPE || err == -ENOTCONN ||
		err == -EOWNERDEAD);
	shmbuf_message_release(&message);
}

static void scribble(struct fixture *fixture, struct link_half *own)
{
	const struct {
		void *start;
		size_t size;
	} areas[AREA_END] = {
		[CONTROL_WORDS] = { own, offsetof(struct link_half, latest) },
		[LATEST] = { own->latest, sizeof(own->latest) },
		[QUEUE] = { own->queue, 4 * sizeof(struct slot) },
		[LOAN_CHAIN] = { own->next_loan, 64 },
		[RETURNS] = { &own->returns[return_index((struct return_cursor){ 0 })], 64 },
		[DONE_WORDS] = { &own->done[LATEST_DONE_WORDS - 4], 32 },
		[SEGMENT] = { fixture->anchor->data, 4 * KIB },
	};
	uint32_t area = take_below(fixture, AREA_END),
		 at = take_below(fixture, 65536) % areas[area].size;
	size_t size = 1 + take_below(fixture, 8);

	take_bytes(&fixture->input, (char *)areas[area].start + at,
		   MIN(size, areas[area].size - at));
}

/* A return that is in its turn, which scribbling would seldom hit on. */
static void forge_return(struct fixture *fixture, struct link_half *own)
{
	struct return_cursor cursor = { .count = take_below(fixture, 8) };
	uint32_t loan = take_below(fixture, 256);

	own->returns[return_index(cursor)] =
		return_word(cursor, (loan << (LOAN_BITS - 6)) & RETURN_FLAGS, loan % 64);
}

static int open_any_descriptor(struct fixture *fixture)
{
	switch (take_below(fixture, 6)) {
	case 0:
		return OWNED_FD(open("/dev/null", O_RDONLY | O_CLOEXEC));
	case 1:
		return OWNED_FD(memfd_create("unsealed", MFD_CLOEXEC));
	case 2:
		return memfd_create_sealed("small", take_below(fixture, 65536));
	case 3:
		return OWNED_FD(fcntl(fixture->anchor->segment->fd, F_DUPFD_CLOEXEC, 0));
	case 5:
		return OWNED_FD(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0));
	default:
		return -1;
	}
}

static void send_record(struct fixture *fixture, int socket)
{
	const struct segment *segment = fixture->anchor->segment;
	struct control record = { .kind = take_below(fixture, 10), .identity = segment->identity };
	uint32_t form = take_below(fixture, 256);
	int fd = open_any_descriptor(fixture);

	record.value = form & 1 ? segment->serial : take_number(&fixture->input, 4);
	record.identity.on_gpu = form >= 240;
	if (form & 2)
		take_bytes(&fixture->input, &record.identity.size, form & 4 ? 8 : 3);
	if ((form & 56) == 56)
		send(socket, &record, take_below(fixture, sizeof(record)), MSG_NOSIGNAL);
	else
		control_send(socket, record, fd);
	fd_close(fd);
}

static void read_tensor(const struct shmbuf_entry *entry)
{
	const struct shmbuf_tensor *tensor = &entry->tensor;
	const struct segment *segment = tensor->buffer->segment;
	struct shmbuf_tensor decoded = { 0 };

	require(strlen(entry->name) < MAX_READ && !shmbuf_tensor_check(tensor));
	require(tensor->buffer->data >= segment->data &&
		tensor->buffer->data + tensor->buffer->size <=
			segment->data + segment->identity.size);
	if (shmbuf_tensor_count(tensor) < (int64_t)MAX_READ &&
	    !shmbuf_decode(&decoded, tensor, NULL, NULL))
		shmbuf_tensor_release(&decoded);
}

static int victim_receives(struct fixture *fixture)
{
	struct shmbuf_message message, *place = &fixture->held[fixture->received % HELD];
	int err = shmbuf_channel_recv(fixture->victim, &message, 0);

	if (err == -EOWNERDEAD)
		require(shmbuf_last_dead_peer().id != fixture->honest_id);
	if (err)
		return err;
	for (size_t i = 0; i < message.count; i++)
		read_tensor(&message.entries[i]);
	shmbuf_message_release(place);
	*place = message;
	fixture->received++;
	return 0;
}

static void take_all(struct shmbuf_channel *channel)
{
	struct shmbuf_message message;

	while (channel && !shmbuf_channel_recv(channel, &message, 0))
		shmbuf_message_release(&message);
}

/* The lock keeps the progress thread from freeing the link meanwhile. */
static void corrupt_link(struct fixture *fixture, enum move move)
{
	channel_lock(fixture->rogue);

	struct link *link = rogues_link(fixture);

	if (move == SCRIBBLE && link)
		scribble(fixture, link->own);
	else if (move == RECORD && link && !link_has_ended(link))
		send_record(fixture, link->socket);
	else if (move == FORGE_RETURN && link)
		forge_return(fixture, link->own);
	channel_unlock(fixture->rogue);
}

static void make_move(struct fixture *fixture)
{
	enum move move = take_below(fixture, MOVE_END);

	if (move == SEND) {
		send_message(fixture, fixture->rogue, fixture->rogues_pool);
	} else if (move == SCRIBBLE || move == RECORD || move == FORGE_RETURN) {
		corrupt_link(fixture, move);
	} else if (move == VICTIM_RECEIVES) {
		shmbuf_channel_prepare_poll(fixture->victim);
		victim_receives(fixture);
	} else if (move == VICTIM_SENDS) {
		send_message(fixture, fixture->victim, fixture->victims_pool);
		require(!shmbuf_pool_get_stats(fixture->victims_pool,
					       &(struct shmbuf_pool_stats){ 0 }));
	} else if (move == TAKE) {
		take_all(fixture->rogue);
		take_all(fixture->honest);
	}
}

static void open_fixture(struct fixture *fixture)
{
	uint32_t form = take_below(fixture, 6);
	bool victim_listens = form % 2;
	struct shmbuf_channel **listener = victim_listens ? &fixture->victim : &fixture->rogue;
	struct shmbuf_channel **connector = victim_listens ? &fixture->rogue : &fixture->victim;
	static unsigned fixture_count;
	char name[48];

	snprintf(name, sizeof(name), "test-rogue-%d-%u", getpid(), fixture_count++);
	require(!shmbuf_pool_create(NULL, &fixture->victims_pool));
	require(!shmbuf_pool_create(NULL, &fixture->rogues_pool));
	require(!shmbuf_pool_alloc(fixture->rogues_pool, 1, &fixture->anchor));

	struct shmbuf_channel_options options = { .mode = form / 2, .depth = 4 };

	options.pool = victim_listens ? fixture->victims_pool : fixture->rogues_pool;
	require(!shmbuf_channel_listen(name, &options, listener));
	options.pool = victim_listens ? fixture->rogues_pool : fixture->victims_pool;
	require(!shmbuf_channel_connect(name, &options, 0, connector));
	if (victim_listens) {
		require(!shmbuf_channel_connect(name, NULL, 0, &fixture->honest));
		fixture->honest_id = 2;
	}
	require(!shmbuf_channel_wait_peers(*listener, 1 + victim_listens, 10));
}

/*
 * A message of the rogue's that is short of memory stays queued, so the honest one has to pass it.
 */
static void check_honest_peer_is_served(struct fixture *fixture)
{
	struct shmbuf_message message = { .meta = "honest", .meta_size = 7 };
	size_t tries = 0;

	require(!shmbuf_channel_send(fixture->honest, &message, NULL, 0));
	while (victim_receives(fixture) ||
	       fixture->held[(fixture->received - 1) % HELD].peer != fixture->honest_id)
		require(++tries < 2 * MAX_MOVES);
	require(!strcmp(fixture->held[(fixture->received - 1) % HELD].meta, "honest"));
}

/* Loans that the rogue never returned end a few seconds after its heartbeat has stopped. */
static void require_all_blocks_back(struct shmbuf_pool *pool)
{
	struct shmbuf_pool_stats stats;

	for (int tries = 0; tries < 2000; tries++) {
		require(!shmbuf_pool_get_stats(pool, &stats));
		if (!stats.live)
			break;
		usleep(10000);
	}
	require(!stats.live);
}

static int count_low_descriptors(void)
{
	int sum = 0;

	for (int fd = 0; fd < 64; fd++)
		sum += fcntl(fd, F_GETFD) >= 0;
	return sum;
}

static bool run_rogue_peer(const uint8_t *data, size_t size)
{
	struct fixture fixture = { .input = { data, size } };
	struct shmbuf_buffer *kept;

	/*
	 * With this, the default pool and the status page have their descriptors before the count.
	 */
	require(!shmbuf_pool_alloc(NULL, 1, &kept));

	int open_before = count_low_descriptors();

	open_fixture(&fixture);
	for (int moves = 0; fixture.input.size && moves < MAX_MOVES; moves++)
		make_move(&fixture);
	for (int tries = 0; tries < 8; tries++)
		victim_receives(&fixture);
	if (fixture.honest)
		check_honest_peer_is_served(&fixture);
	shmbuf_channel_close(fixture.rogue);
	shmbuf_channel_close(fixture.honest);
	victim_receives(&fixture);
	shmbuf_channel_close(fixture.victim);
	for (size_t i = 0; i < HELD; i++)
		shmbuf_message_release(&fixture.held[i]);
	require_all_blocks_back(fixture.victims_pool);
	shmbuf_buffer_unref(fixture.anchor);
	shmbuf_pool_destroy(fixture.victims_pool);
	shmbuf_pool_destroy(fixture.rogues_pool);
	if (count_low_descriptors() > open_before)
		shmbuf_pool_trim(NULL);
	require(count_low_descriptors() <= open_before);
	shmbuf_buffer_unref(kept);
	return fixture.received > (fixture.honest != NULL);
}

/* Each seed has a message that arrives, and then each kind of corruption where it matters. */
static void seed_rogue_peer(fuzz_sink *sink)
{
	for (uint8_t form = 0; form < 6; form++) {
		uint8_t area = form / 2 == SHMBUF_LATEST ? LATEST : QUEUE;
		/* clang-format off */
		const uint8_t script[] = {
			SEND, 1, VICTIM_RECEIVES, VICTIM_SENDS, 3, TAKE, VICTIM_SENDS, 2,
			SEND, 34, SCRIBBLE, area, 0xa4, 1, 0, 0, VICTIM_RECEIVES,
			SEND, 23, SCRIBBLE, SEGMENT, 0x93, 9, 0, 0,
			SCRIBBLE, LOAN_CHAIN, 60, 0, 3, 0, 0, 0, 0, VICTIM_RECEIVES,
			RECORD, CONTROL_SEGMENT, 1, 3, SEND, 9, VICTIM_RECEIVES,
			SCRIBBLE, CONTROL_WORDS, 0, 0, 0, 2, FORGE_RETURN, 3, 1, VICTIM_SENDS, 1,
			SEND, 2, RECORD, CONTROL_FORGET, 1, 4, VICTIM_RECEIVES,
			RECORD, CONTROL_DOORBELL_HANDLE, 0, 5, DOORBELL_FD, 0, 0, 0,
			RECORD, CONTROL_DOORBELL_HANDLE, 0, 3, DOORBELL_FUTEX, 0, 0, 0,
			RECORD, CONTROL_DOORBELL, 0, 4, DOORBELL_KINDS, 0, 0, 0, VICTIM_RECEIVES,
			SCRIBBLE, CONTROL_WORDS, 0, 0, 0, DOORBELL_KINDS, VICTIM_SENDS, 1,
		};
		/* clang-format on */

		emit_seed(sink, &form, 1, script, sizeof(script));
	}
}

const struct fuzz_target rogue_peer_target = { "rogue_peer", run_rogue_peer, seed_rogue_peer };
