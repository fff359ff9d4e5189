/* What tests/fuzz/rogue_peer.c, which takes turns with its victim, cannot do. */
#include "tests/faults/faults_support.h"

#include "ipc/channel/channel_private.h"
#include "ipc/common/control.h"
#include "shmbuf/base/memfd.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define DEPTH 2

/* Then it starts afresh, since a receiver that was sent to the wrong slot waits there. */
#define TRIES 2000

/* Each byte is wrong for only a moment, so it often changes between a check and a use. */
static void corrupt_briefly(volatile uint8_t *bytes, size_t size)
{
	size_t at = random_below(size);
	uint8_t right = bytes[at];

	bytes[at] = right ^ (random_below(2) ? 1U << random_below(8) : random_u64());
	for (uint64_t pauses = random_below(20); pauses; pauses--)
		cpu_relax();
	bytes[at] = right;
}

static void send_and_corrupt(struct shmbuf_channel *channel)
{
	struct shmbuf_send_options keep = { .transfer = SHMBUF_KEEP };
	struct shmbuf_message message;
	int err = 0;

	patterned_make(&message, random_below(10), NULL, NULL);
	for (int tries = 0; tries < TRIES && (!err || err == -ETIMEDOUT); tries++) {
		channel_lock(channel);
		for (int i = 0; i < 50 && channel->link_count; i++) {
			struct link_half *own = channel->links[0]->own;

			corrupt_briefly((uint8_t *)&own->queue[random_below(DEPTH)], CACHE_LINE);
			corrupt_briefly((uint8_t *)own->next_loan, CACHE_LINE);
		}
		channel_unlock(channel);
		err = shmbuf_channel_send(channel, &message, &keep, 0);
	}
	shmbuf_message_release(&message);
}

static void reconnect_and_corrupt(void *unused)
{
	(void)unused;
	for (;;) {
		struct shmbuf_channel *channel = connect_to_current(NULL);

		send_and_corrupt(channel);
		shmbuf_channel_close(channel);
	}
}

static void assert_within_segment(const struct shmbuf_tensor *tensor)
{
	const struct shmbuf_buffer *buffer = tensor->buffer;

	assert_ok(shmbuf_tensor_check(tensor));
	assert_in_range(buffer->data - buffer->segment->data, 0,
			buffer->segment->identity.size - buffer->size);
}

TEST(a_slot_that_changes_while_it_is_read_gives_a_sound_message_or_none)
{
	struct holdings before = holdings_count();
	struct shmbuf_channel *channel =
		listen_fresh(&(struct shmbuf_channel_options){ .depth = DEPTH, .stay_open = true });
	struct deadline deadline = { .timeout = (double)effort(1, 120) / 2 };
	long messages = 0, errors = 0;

	random_u64();

	pid_t peer = child_start(reconnect_and_corrupt, NULL);

	while (deadline_slice_ns(&deadline) || !messages) {
		struct shmbuf_message message;
		int err = shmbuf_channel_recv(channel, &message, PATIENCE);

		errors += err != 0;
		if (err) {
			/* The second is for a slot that seemed to wait for a GPU at the close. */
			assert_true(err == -EOWNERDEAD || err == -EIO);
			continue;
		}
		for (size_t i = 0; i < message.count; i++)
			assert_within_segment(&message.entries[i].tensor);
		shmbuf_message_release(&message);
		messages++;
	}
	print_message("%ld messages, and %ld errors\n", messages, errors);
	child_kill(peer);
	shmbuf_channel_close(channel);
	assert_holdings(before);
}

TEST(a_segment_that_is_announced_again_and_again_is_mapped_once)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);
	struct shmbuf_tensor tensor = numbered_tensor(NULL, 0, 1);
	const struct segment *segment = tensor.buffer->segment;
	struct control record = { CONTROL_SEGMENT, .value = segment->serial,
				  .identity = segment->identity };
	int before = count_mappings(SEGMENT_NAME);

	for (int i = 0; i < 20; i++)
		assert_ok(control_send(peer->links[0]->socket, record, segment->fd));
	assert_ok(shmbuf_channel_wait_peers(listener, 1, PATIENCE));
	assert_int_equal(count_mappings(SEGMENT_NAME), before + 1);
	shmbuf_tensor_release(&tensor);
	shmbuf_channel_close(peer);
	shmbuf_channel_close(listener);
}

TEST(a_peer_that_passes_its_own_socket_as_a_segment_is_dropped)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);
	struct control record = { CONTROL_SEGMENT, .identity.on_gpu = true };
	struct shmbuf_message message;

	assert_ok(control_send(peer->links[0]->socket, record, peer->links[0]->socket));
	assert_fails(shmbuf_channel_recv(listener, &message, PATIENCE), EOWNERDEAD, "is broken");
	shmbuf_channel_close(peer);
	shmbuf_channel_close(listener);
}

/* It never wraps, and gives the first and last loans that lie in the extension. */
TEST(a_peer_that_runs_through_the_links_extension_is_followed_within_it)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);
	static const uint32_t loan_ids[] = { BASE_LOANS, MAX_LOANS - 1, 1 };
	struct shmbuf_entry entry = { "x", numbered_tensor(NULL, 5, 1) };
	struct shmbuf_message message = { &entry, 1, &(uint64_t){ 5 }, sizeof(uint64_t) };
	struct shmbuf_send_options keep = { .transfer = SHMBUF_KEEP };

	assert_ok(shmbuf_channel_send(peer, &message, &keep, PATIENCE));
	assert_int_equal(receive_number(listener), 5);
	channel_lock(peer);

	struct loans *loans = peer->links[0]->loans;
	struct slot model = loans->own->queue[0];

	assert_ok(loans_extend(loans));
	/* With no loan out, its own end reads no more returns. */
	assert_false(link_reclaim(peer->links[0]));
	channel_unlock(peer);
	for (uint32_t taken = 1; taken < SHMBUF_MAX_DEPTH + 10; taken++) {
		struct slot *slot = LINK_ENTRY(loans, own, queue, taken % SHMBUF_MAX_DEPTH);

		model.header.first_loan = loan_ids[taken % ARRAY_SIZE(loan_ids)];
		model.number = taken + 1;
		*slot = model;
		assert_int_equal(receive_number(listener), 5);
	}
	model.header.first_loan = MAX_LOANS;
	model.number++;
	loans->own->queue[10] = model;
	assert_fails(shmbuf_channel_recv(listener, &message, PATIENCE), EOWNERDEAD, "is broken");
	shmbuf_tensor_release(&entry.tensor);
	shmbuf_channel_close(peer);
	shmbuf_channel_close(listener);
}

/* Two such ends, each missing a return, would otherwise wait for each other for ever. */
TEST(a_closed_end_that_only_waits_for_returns_has_no_heartbeat)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL);

	send_numbered(listener, 1, 1);
	shmbuf_channel_close(listener);

	uint32_t beat = peer->links[0]->other->heartbeat;

	shmbuf_pool_trim(NULL);
	assert_int_equal(peer->links[0]->other->heartbeat, beat);
	assert_int_equal(receive_number(peer), 1);
	shmbuf_channel_close(peer);
}

TEST(link_memory_without_its_extension_is_never_extended)
{
	int fd = memfd_create_sealed(LINK_NAME, HALVES_SIZE);
	struct loans *loans;

	assert_ok(loans_open(fd, SIDE_LISTENER, &(uint64_t){ 0 }, &loans));
	assert_fails(loans_extend(loans), ENOMEM, "ulimit -f");
	loans_free(loans);
	fd_close(fd);
}

TEST(a_doorbell_that_leads_to_a_network_is_not_kept)
{
	struct doorbell_handle handle = { NULL, -1 };
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	if (fd < 0)
		skip();
	doorbell_import(&handle, DOORBELL_FD, &fd);
	assert_int_equal(handle.fd, -1);
	close(fd);
}

TEST(memory_in_hugetlbfs_is_not_mapped)
{
	int fd = memfd_create("huge", MFD_HUGETLB | MFD_ALLOW_SEALING);
	uint64_t inode;
	void *data;

	if (fd < 0)
		skip();
	assert_int_equal(ftruncate(fd, HUGE_PAGE), 0);
	assert_int_equal(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
	assert_fails(memfd_map(fd, HUGE_PAGE, &data, &inode), EPERM, "hugetlbfs");
	close(fd);
}

SLOW_PATH static void dirty_the_stack(void)
{
	volatile char junk[16 * KIB];

	for (size_t i = 0; i < sizeof(junk); i++)
		junk[i] = 'x';
}

TEST(another_user_would_find_nothing_of_the_senders_stack_in_a_slot)
{
	struct shmbuf_channel_options options = { .allow_uids = &(uid_t){ 65534 },
						  .allow_uid_count = 1 };
	const char *path = scratch_path("socket");
	struct shmbuf_channel *listener, *peer;
	static const struct slot blank;

	assert_ok(shmbuf_channel_listen(path, &options, &listener));
	assert_ok(shmbuf_channel_connect(path, NULL, PATIENCE, &peer));
	dirty_the_stack();
	assert_ok(shmbuf_channel_send(listener, &(struct shmbuf_message){ 0 }, NULL, PATIENCE));
	assert_memory_equal(peer->links[0]->other->queue[0].bytes, blank.bytes,
			    sizeof(blank.bytes));
	shmbuf_channel_close(peer);
	shmbuf_channel_close(listener);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			a_slot_that_changes_while_it_is_read_gives_a_sound_message_or_none),
		cmocka_unit_test(a_peer_that_passes_its_own_socket_as_a_segment_is_dropped),
		cmocka_unit_test(
			a_peer_that_runs_through_the_links_extension_is_followed_within_it),
		cmocka_unit_test(a_closed_end_that_only_waits_for_returns_has_no_heartbeat),
		cmocka_unit_test(link_memory_without_its_extension_is_never_extended),
		cmocka_unit_test(a_doorbell_that_leads_to_a_network_is_not_kept),
		cmocka_unit_test(memory_in_hugetlbfs_is_not_mapped),
		cmocka_unit_test(a_segment_that_is_announced_again_and_again_is_mapped_once),
		cmocka_unit_test(another_user_would_find_nothing_of_the_senders_stack_in_a_slot),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
