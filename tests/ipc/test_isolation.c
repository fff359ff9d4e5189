/* Other users and default containers: promises 5 and 6. */
#include "tests/ipc/ipc_support.h"
#include "tests/support/sandbox.h"

#include <fcntl.h>
#include <jansson.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define OWNER 61001
#define GUEST 61002
#define UNLISTED_USER 61003
#define NAMESPACES (CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC)

/* 96 MiB: more than the container's /dev/shm. */
#define LARGE_WORDS (12 << 20)

static struct gate listening;

static int share_a_folder(void **state)
{
	(void)state;
	listening = gate_open();
	snprintf(channel_name, sizeof(channel_name), "%s", scratch_path("socket"));
	unlink(channel_name);
	return chmod(scratch_path("."), 0777);
}

static int close_gate(void **state)
{
	(void)state;
	gate_close(&listening);
	return 0;
}

static void serve_one_guest(void *allowed)
{
	struct shmbuf_channel_options options = { .allow_uids = allowed,
						  .allow_uid_count = allowed != NULL };
	struct shmbuf_channel *channel;
	struct shmbuf_message message;
	struct shmbuf_peer peer;

	become_user(OWNER);

	struct shmbuf_tensor secret = numbered_tensor(NULL, 666, 8);
	struct shmbuf_entry entry = { "x", numbered_tensor(NULL, 2, 8) };
	struct shmbuf_message answer = { &entry, 1, &(uint64_t){ 2 }, sizeof(uint64_t) };

	assert_ok(shmbuf_channel_listen(channel_name, &options, &channel));
	gate_signal(&listening);
	assert_ok(shmbuf_channel_recv(channel, &message, PATIENCE));
	assert_int_equal(number_of(&message), 1);
	assert_int_equal(shmbuf_channel_peers(channel, &peer, 1), 1);
	assert_int_equal(peer.uid, allowed ? GUEST : OWNER);
	assert_ok(shmbuf_channel_send(channel, &answer, NULL, PATIENCE));
	assert_stream_ends(channel);
	shmbuf_tensor_release(&secret);
}

static void be_refused(void *reason)
{
	struct shmbuf_channel *channel;

	become_user(UNLISTED_USER);
	assert_fails(shmbuf_channel_connect(channel_name, NULL, PATIENCE, &channel), EACCES,
		     reason);
}

static bool segment_holds(const struct shmbuf_tensor *tensor, uint64_t number)
{
	const size_t segment_size = 2 << 20;
	struct shmbuf_tensor sought = numbered_tensor(NULL, number, 8);
	const char *start = (char *)tensor->data - (uintptr_t)tensor->data % segment_size;
	bool found = memmem(start, segment_size, sought.data, shmbuf_tensor_nbytes(&sought));

	shmbuf_tensor_release(&sought);
	return found;
}

static void be_served(void *uid)
{
	struct shmbuf_message message;

	become_user(*(uid_t *)uid);

	struct shmbuf_channel *channel = connect_to_current(NULL);

	send_numbered(channel, 1, 8);
	assert_ok(shmbuf_channel_recv(channel, &message, PATIENCE));
	assert_int_equal(number_of(&message), 2);
	assert_int_equal(segment_holds(&message.entries[0].tensor, 666), *(uid_t *)uid == OWNER);
	shmbuf_channel_close(channel);
}

TEST(another_user_is_refused_even_if_the_socket_is_opened_to_all)
{
	require_root();

	pid_t server = child_start(serve_one_guest, NULL);

	gate_wait(&listening);
	child_join(child_start(be_refused, "Permission denied"));
	assert_int_equal(chmod(channel_name, 0666), 0);
	child_join(child_start(be_refused, "does not allow this user"));
	child_join(child_start(be_served, &(uid_t){ OWNER }));
	child_join(server);
}

TEST(an_allowed_user_is_served_from_a_pool_that_holds_nothing_else)
{
	require_root();

	pid_t server = child_start(serve_one_guest, &(uid_t){ GUEST });

	gate_wait(&listening);
	child_join(child_start(be_refused, "does not allow this user"));
	child_join(child_start(be_served, &(uid_t){ GUEST }));
	child_join(server);
}

static void find_no_listener(void *context)
{
	struct shmbuf_channel *channel;

	(void)context;
	become_user(UNLISTED_USER);
	assert_fails(shmbuf_channel_connect(channel_name, NULL, 0, &channel), ETIMEDOUT,
		     "no one is listening");
	assert_ok(shmbuf_channel_listen(channel_name, NULL, &channel));
}

TEST(each_user_has_plain_names_of_their_own)
{
	require_root();

	struct shmbuf_channel *listener = listen_fresh(NULL);

	child_join(child_start(find_no_listener, NULL));
	shmbuf_channel_close(listener);
}

struct container {
	void (*program)(void *context);
	void *context;
};

static void be_init(void *context)
{
	const struct container *container = context;

	assert_int_equal(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), 0);
	assert_int_equal(mount("proc", "/proc", "proc", 0, NULL), 0);
	assert_int_equal(mount("shm", "/dev/shm", "tmpfs", 0, "size=64m,mode=1777"), 0);
	unsetenv("SHMBUF_DIR");
	setenv("TMPDIR", scratch_path("."), 1);
	become_user(OWNER);
	deny_as_a_container_does();
	container->program(container->context);
}

static void contain(void *container)
{
	assert_int_equal(unshare(NAMESPACES), 0);
	child_join(child_start(be_init, container));
}

static void produce(void *context)
{
	struct shmbuf_channel_options options = { 0 };
	struct shmbuf_pool_options placed = { .placement = SHMBUF_PLACE_NODE };

	(void)context;
	assert_ok(shmbuf_pool_create(&placed, &options.pool));

	struct shmbuf_channel *channel = connect_to_current(&options);

	assert_string_equal(shmbuf_channel_backend(channel), "poll");
	send_numbered(channel, 1, LARGE_WORDS);
	assert_int_equal(receive_number(channel), 2);
	send_numbered(channel, 3, 8);
}

static void consume(void *context)
{
	struct shmbuf_message message, stored;
	struct shmbuf_channel *channel;

	(void)context;
	assert_ok(shmbuf_channel_listen(channel_name, NULL, &channel));
	assert_ok(shmbuf_channel_recv(channel, &message, PATIENCE));
	assert_int_equal(number_of(&message), 1);
	send_numbered(channel, 2, 8);
	assert_int_equal(receive_number(channel), 3);
	assert_fails(shmbuf_channel_recv(channel, &stored, PATIENCE), EOWNERDEAD, "peer 1 of");
	assert_int_equal(shmbuf_last_dead_peer().pid, 0);

	assert_ok(shmbuf_store_put("large", &message, NULL));
	assert_ok(shmbuf_store_open("large", NULL, &stored));
	assert_int_equal(number_of(&stored), 1);
}

TEST(two_default_containers_share_more_than_their_dev_shm_through_one_socket_path)
{
	require_namespaces(NAMESPACES);

	pid_t consumer = child_start(contain, &(struct container){ consume });

	child_join(child_start(contain, &(struct container){ produce }));
	child_join(consumer);
}

static void run_doctor(void *fds)
{
	dup2(((int *)fds)[1], STDOUT_FILENO);
	/* LeakSanitizer needs ptrace. */
	setenv("ASAN_OPTIONS", "detect_leaks=0", 1);
	fexecve(((int *)fds)[0], (char *[]){ "shmbuf", "doctor", "--json", NULL }, environ);
	fail_msg("cannot run the command");
}

TEST(doctor_says_what_a_container_turns_off_and_how_to_turn_it_on)
{
	const char *command = getenv("SHMBUF_COMMAND"), *name, *why, *remedy;
	int on, found = 0;
	json_t *path;
	size_t i;

	require_namespaces(NAMESPACES);
	if (!command) {
		skip();
		return;
	}

	int fds[2] = { open(command, O_PATH), creat(scratch_path("doctor"), 0666) };

	child_join(child_start(contain, &(struct container){ run_doctor, fds }));

	json_t *report = json_load_file(scratch_path("doctor"), 0, NULL);

	json_array_foreach(json_object_get(report, "paths"), i, path) {
		assert_int_equal(json_unpack(path, "{s:s}", "name", &name), 0);
		if (strcmp(name, "io_uring") != 0)
			continue;
		assert_int_equal(
			json_unpack(path, "{s:b s:s s:s}", "on", &on, "why", &why, "fix", &remedy),
			0);
		assert_false(on);
		assert_non_null(strstr(remedy, "seccomp"));
		found++;
	}
	assert_int_equal(found, 1);
	json_decref(report);
	close(fds[0]);
	close(fds[1]);
}

#define IN_A_FOLDER(test) cmocka_unit_test_setup_teardown(test, share_a_folder, close_gate)

int main(void)
{
	const struct CMUnitTest tests[] = {
		IN_A_FOLDER(another_user_is_refused_even_if_the_socket_is_opened_to_all),
		IN_A_FOLDER(an_allowed_user_is_served_from_a_pool_that_holds_nothing_else),
		IN_A_FOLDER(each_user_has_plain_names_of_their_own),
		IN_A_FOLDER(
			two_default_containers_share_more_than_their_dev_shm_through_one_socket_path),
		IN_A_FOLDER(doctor_says_what_a_container_turns_off_and_how_to_turn_it_on),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
