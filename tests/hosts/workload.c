/* Each transport between two processes, and files. */
#include "tests/hosts/workload.h"

#include "shmbuf/base/util.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>

#define MIB_WORDS (MIB / sizeof(uint64_t))

/* More than a link has slots for without its extension. */
#define DEEP (2 * SHMBUF_DEFAULT_SMALL_DEPTH)

void numbered_init(struct numbered *numbered, uint64_t number, int64_t words)
{
	*numbered = (struct numbered){ { "x", numbered_tensor(NULL, number, words) },
				       number,
				       { &numbered->entry, 1, &numbered->number, sizeof(number) } };
}

static void send_all(void *unused)
{
	struct shmbuf_channel *channel =
		connect_to_current(&(struct shmbuf_channel_options){ .depth = DEEP });

	(void)unused;
	for (uint64_t number = 0; number <= DEEP; number++)
		send_numbered(channel, number, number ? 8 : MIB_WORDS);
	assert_int_equal(receive_number(channel), 7);
	shmbuf_channel_close(channel);
}

static void connect_and_die(void *gate)
{
	send_numbered(connect_to_current(NULL), 5, 8);
	gate_wait(gate);
}

/* The peer is stopped first, so that it dies with records that it has not read. */
static void outlive_a_peer(void)
{
	struct shmbuf_channel *channel = listen_fresh(NULL);
	struct gate never = gate_open();
	pid_t peer = child_start(connect_and_die, &never);
	struct shmbuf_message message;

	assert_int_equal(receive_number(channel), 5);
	kill(peer, SIGSTOP);
	assert_int_equal(waitpid(peer, NULL, WUNTRACED), peer);
	send_numbered(channel, 6, 8);
	child_kill(peer);
	assert_fails(shmbuf_channel_recv(channel, &message, PATIENCE), EOWNERDEAD, "died");
	gate_close(&never);
	shmbuf_channel_close(channel);
}

void use_channel(void)
{
	struct shmbuf_channel *channel = listen_fresh(NULL);
	pid_t sender = child_start(send_all, NULL);

	for (uint64_t number = 0; number <= DEEP; number++)
		assert_int_equal(receive_number(channel), number);
	send_numbered(channel, 7, 8);
	assert_stream_ends(channel);
	child_join(sender);
	shmbuf_channel_close(channel);
	outlive_a_peer();
}

static void put_numbered(struct shmbuf_queue *queue, uint64_t number)
{
	struct numbered item;

	numbered_init(&item, number, MIB_WORDS);
	assert_ok(shmbuf_queue_put(queue, &item.message, PATIENCE));
	shmbuf_tensor_release(&item.entry.tensor);
}

static void take_and_die(void *queue)
{
	struct shmbuf_message message;

	assert_ok(shmbuf_queue_get(queue, &message, PATIENCE));
	number_of(&message);
}

static void put_last(void *queue)
{
	put_numbered(queue, 99);
}

/* The budget holds a few items, so those of dead consumers have to come back, and no others. */
void use_queue(void)
{
	struct shmbuf_message kept, last;
	struct shmbuf_queue *queue;

	assert_ok(shmbuf_queue_create(&(struct shmbuf_queue_options){ .budget = 5 * MIB }, &queue));
	put_numbered(queue, 0);
	assert_ok(shmbuf_queue_get(queue, &kept, 0));
	for (uint64_t number = 1; number < 7; number++) {
		put_numbered(queue, number);
		child_join(child_start(take_and_die, queue));
	}

	pid_t producer = child_start(put_last, queue);

	assert_ok(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ITEM, true, PATIENCE));
	assert_ok(shmbuf_queue_get(queue, &last, 0));
	assert_int_equal(number_of(&last), 99);
	assert_int_equal(number_of(&kept), 0);
	child_join(producer);
	assert_fails(shmbuf_queue_wait(queue, SHMBUF_QUEUE_ITEM, true, PATIENCE), EOWNERDEAD, "");
	shmbuf_message_release(&kept);
	shmbuf_message_release(&last);
	shmbuf_queue_close(queue);
}

static void be_rank(void *context)
{
	int rank = *(int *)context;
	struct shmbuf_group *group;
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_group_join(channel_name, rank, 3, PATIENCE, &group));
	assert_ok(shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_FLOAT32, 1, &(int64_t){ 65536 }));
	for (int i = 0; i < 65536; i++)
		((float *)tensor.data)[i] = (float)(i + rank);
	assert_ok(shmbuf_group_all_reduce(group, &tensor, NULL, PATIENCE));
	for (int i = 0; i < 65536; i++)
		assert_true(((float *)tensor.data)[i] == (float)(3 * i + 3));
	shmbuf_tensor_release(&tensor);
	shmbuf_group_close(group);
}

void use_group(void)
{
	fresh_name();

	pid_t others[] = { child_start(be_rank, &(int){ 1 }), child_start(be_rank, &(int){ 2 }) };

	be_rank(&(int){ 0 });
	child_join(others[0]);
	child_join(others[1]);
}

/* The second round replaces what the first has made. */
void use_files(void)
{
	const char *path = scratch_path("saved.shmbuf");
	struct shmbuf_message loaded;
	struct numbered saved;

	setenv("SHMBUF_DIR", scratch_path("store"), 1);
	for (uint64_t number = 0; number < 2; number++) {
		numbered_init(&saved, number, 3 * MIB_WORDS);
		assert_ok(shmbuf_file_save(path, &saved.message, NULL));
		assert_ok(shmbuf_file_load(path, NULL, &loaded));
		assert_int_equal(number_of(&loaded), number);
		shmbuf_message_release(&loaded);

		assert_ok(shmbuf_store_put("entry", &saved.message, NULL));
		assert_ok(shmbuf_store_open("entry", NULL, &loaded));
		assert_int_equal(number_of(&loaded), number);
		shmbuf_message_release(&loaded);
		shmbuf_tensor_release(&saved.entry.tensor);
	}
	assert_ok(shmbuf_store_remove("entry"));
}

void use_everything(void)
{
	use_channel();
	use_queue();
	use_group();
	use_files();
}
