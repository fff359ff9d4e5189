/* What is past a stated limit is refused at no cost: under a cap on memory and on CPU time. */
#include "tests/ipc/ipc_support.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

static void cap_memory_and_time(void)
{
	assert_int_equal(setrlimit(RLIMIT_CPU, &(struct rlimit){ 10, 10 }), 0);
#ifndef __SANITIZE_ADDRESS__
	assert_int_equal(setrlimit(RLIMIT_AS, &(struct rlimit){ 512 << 20, 512 << 20 }), 0);
#endif
}

static void assert_refused_everywhere(struct shmbuf_channel *channel,
				      struct shmbuf_message *message, const char *limit)
{
	assert_fails(shmbuf_channel_send(channel, message, NULL, 0), E2BIG, limit);
	assert_fails(shmbuf_file_save(scratch_path("a.shmbuf"), message, NULL), E2BIG, limit);
	assert_fails(shmbuf_store_put("a", message, NULL), E2BIG, limit);
}

static void go_past_each_limit(void *context)
{
	static char long_name[SHMBUF_MAX_NAME + 2];
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL),
			      *none;
	struct shmbuf_entry entry = { long_name };
	struct shmbuf_message message;
	char byte = 0;

	(void)context;
	cap_memory_and_time();
	setenv("SHMBUF_DIR", scratch_path("store"), 1);
	assert_ok(shmbuf_tensor_wrap(&entry.tensor, &byte, SHMBUF_UINT8, 0, NULL));

	memset(long_name, 'n', SHMBUF_MAX_NAME + 1);
	assert_refused_everywhere(peer, &(struct shmbuf_message){ &entry, 1 }, "4096 bytes");
	assert_fails(shmbuf_channel_listen(long_name, NULL, &none), E2BIG, "199 bytes");
	long_name[SHMBUF_MAX_NAME] = '\0';

	assert_refused_everywhere(peer, &(struct shmbuf_message){ &entry, SIZE_MAX }, "262144");
	assert_refused_everywhere(peer, &(struct shmbuf_message){ NULL, 0, &byte, SIZE_MAX },
				  "2 GiB");
	entry.tensor.rank = SHMBUF_MAX_RANK + 1;
	assert_refused_everywhere(peer, &(struct shmbuf_message){ &entry, 1 }, "limit of 16");
	entry.tensor.rank = 0;

	assert_fails(shmbuf_channel_wait_peers(listener, SHMBUF_MAX_PEERS + 1, 0), E2BIG, "4096");
	assert_fails(shmbuf_channel_listen("deep", &(struct shmbuf_channel_options){ .depth = ~0U },
					   &none),
		     E2BIG, "16384");

	assert_ok(shmbuf_channel_send(peer, &(struct shmbuf_message){ &entry, 1 }, NULL, 0));
	assert_ok(shmbuf_channel_recv(listener, &message, PATIENCE));
	assert_string_equal(message.entries[0].name, long_name);
}

TEST(what_is_past_a_limit_is_refused_and_the_channel_goes_on)
{
	scratch_path(".");
	child_join(child_start(go_past_each_limit, NULL));
}

static void connect_one_too_many(void *context)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	struct shmbuf_channel *listener;
	struct shmbuf_message message;
	int first = -1;

	(void)context;
	cap_memory_and_time();
	strcpy(address.sun_path, strcpy(channel_name, scratch_path("crowded")));
	assert_ok(shmbuf_channel_listen(channel_name, NULL, &listener));
	/* Those who have yet to say hello count too, and cost the test no memory. */
	for (int i = 0; i < SHMBUF_MAX_PEERS; i++) {
		int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);

		if (fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof(address)))
			fail_msg("cannot connect: %m");
		first = i ? first : fd;
		if (i % 100 == 0)
			assert_no_message(listener);
	}

	struct shmbuf_channel *late = connect_to_current(NULL);

	assert_no_message(listener);
	assert_fails(shmbuf_channel_recv(late, &message, PATIENCE), EOWNERDEAD,
		     "limit of 4096 peers");
	close(first);
	assert_no_message(listener);
	send_numbered(connect_to_current(NULL), 7, 1);
	assert_int_equal(receive_number(listener), 7);
}

TEST(a_peer_past_the_limit_is_told_so_and_gets_in_when_one_leaves)
{
	const rlim_t needed = 2 * SHMBUF_MAX_PEERS + 100;

	if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){ needed, needed })) {
		print_message("skipped: this needs %d descriptors\n", (int)needed);
		skip();
	}
	scratch_path(".");
	child_join(child_start(connect_one_too_many, NULL));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(what_is_past_a_limit_is_refused_and_the_channel_goes_on),
		cmocka_unit_test(a_peer_past_the_limit_is_told_so_and_gets_in_when_one_leaves),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
