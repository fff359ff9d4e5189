/* User namespaces: who may connect, and whose names are whose. */
#include "shmbuf/base/util.h"
#include "tests/hosts/workload.h"
#include "tests/support/sandbox.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>

#define OWNER 61001
#define STRANGER 61002
#define NOBODY 65534
#define OUTSIDE ((uid_t) - 2) /* in no namespace of its own */

struct user {
	uid_t real, seen;
};

static const struct user owners[] = { { OWNER, NOBODY }, { OWNER, UNMAPPED } };
static struct gate listening, tried;

static void become(const struct user *user)
{
	become_user(user->real);
	if (user->seen != OUTSIDE)
		enter_user_namespace(user->seen);
}

static pid_t start_as(void (*body)(void *user), struct user user)
{
	return child_start(body, &user);
}

static void use_path(void)
{
	snprintf(channel_name, sizeof(channel_name), "%s", scratch_path("socket"));
	unlink(channel_name);
}

/* The sockets and stores that the tests make lie in a /dev/shm of their own. */
static void prepare(void)
{
	require_namespaces(CLONE_NEWUSER | CLONE_NEWNS);
	enter_mount_namespace();
	assert_int_equal(mount("shm", "/dev/shm", "tmpfs", 0, "size=256m,mode=1777"), 0);
	assert_int_equal(chmod(scratch_path("."), 01777), 0);
	unsetenv("SHMBUF_DIR");
	listening = gate_open();
	tried = gate_open();
}

static void receive_own_number(void *user)
{
	struct shmbuf_channel *channel;

	become(user);
	assert_ok(shmbuf_channel_listen(channel_name, NULL, &channel));
	gate_signal(&listening);
	assert_int_equal(receive_number(channel), ((struct user *)user)->real);
	shmbuf_channel_close(channel);
}

static void send_own_number(void *user)
{
	become(user);

	struct shmbuf_channel *channel = connect_to_current(NULL);

	send_numbered(channel, ((struct user *)user)->real, 8);
	shmbuf_channel_close(channel);
}

static void be_refused(void *user)
{
	struct shmbuf_channel *channel;

	become(user);
	assert_fails(shmbuf_channel_connect(channel_name, NULL, PATIENCE, &channel), EACCES, "");
}

TEST(a_listener_that_is_nobody_serves_its_own_user_and_no_other)
{
	prepare();
	for (size_t i = 0; i < ARRAY_SIZE(owners); i++) {
		use_path();

		pid_t listener = start_as(receive_own_number, owners[i]);

		gate_wait(&listening);
		child_join(start_as(be_refused, (struct user){ 0, OUTSIDE }));
		assert_int_equal(chmod(channel_name, 0666), 0);
		child_join(start_as(be_refused, (struct user){ STRANGER, OUTSIDE }));
		child_join(start_as(be_refused, (struct user){ STRANGER, NOBODY }));
		child_join(start_as(be_refused, (struct user){ NOBODY, OUTSIDE }));
		assert_int_equal(chmod(channel_name, 0600), 0);
		child_join(start_as(send_own_number, owners[i]));
		child_join(listener);
	}
}

static void allow_nobody(void *user)
{
	struct shmbuf_channel_options options = { .allow_uids = &(uid_t){ NOBODY },
						  .allow_uid_count = 1 };
	struct shmbuf_channel *channel;

	become(user);
	assert_ok(shmbuf_channel_listen(channel_name, &options, &channel));
	gate_signal(&listening);
	gate_wait(&tried);
	assert_int_equal(shmbuf_channel_peers(channel, NULL, 0), 0);
}

TEST(allowing_nobody_does_not_allow_every_user_outside_the_namespace)
{
	prepare();
	use_path();

	pid_t listener = start_as(allow_nobody, (struct user){ OWNER, 0 });

	gate_wait(&listening);
	child_join(start_as(be_refused, (struct user){ STRANGER, OUTSIDE }));
	gate_signal(&tried);
	child_join(listener);
}

static void fail_to_join(void *user)
{
	struct shmbuf_group *group;

	become(user);
	assert_eventually(!access(channel_name, F_OK));
	gate_signal(&listening);
	gate_wait(&tried);
	assert_true(shmbuf_group_join(channel_name, 1, 2, PATIENCE, &group) < 0);
}

static void join_as_rank(int rank)
{
	struct shmbuf_group *group;

	assert_ok(shmbuf_group_join(channel_name, rank, 2, PATIENCE, &group));
	assert_ok(shmbuf_group_barrier(group, PATIENCE));
	shmbuf_group_close(group);
}

static void join_first(void *user)
{
	become(user);
	join_as_rank(0);
}

static void join_second(void *user)
{
	become(user);
	join_as_rank(1);
}

static bool is_private_socket(const char *path)
{
	struct stat info;

	return !stat(path, &info) && (info.st_mode & ALLPERMS) == 0600;
}

TEST(a_group_that_is_nobody_admits_its_own_user_and_no_other)
{
	prepare();
	use_path();

	pid_t first = start_as(join_first, owners[0]);
	pid_t stranger = start_as(fail_to_join, (struct user){ STRANGER, NOBODY });

	gate_wait(&listening);
	assert_eventually(is_private_socket(channel_name));
	assert_int_equal(chmod(channel_name, 0666), 0);
	gate_signal(&tried);
	child_join(stranger);
	assert_int_equal(chmod(channel_name, 0600), 0);
	child_join(start_as(join_second, owners[0]));
	child_join(first);
}

static void keep_a_name(void *user)
{
	struct shmbuf_channel *channel;
	struct numbered own;

	become(user);
	numbered_init(&own, ((struct user *)user)->real, 8);
	assert_ok(shmbuf_store_put("own", &own.message, NULL));
	assert_ok(shmbuf_channel_listen(channel_name, NULL, &channel));
	gate_signal(&listening);
	assert_int_equal(receive_number(channel), own.number);
	shmbuf_channel_close(channel);
}

static void find_the_name(void *user)
{
	struct shmbuf_message stored;

	send_own_number(user);
	assert_ok(shmbuf_store_open("own", NULL, &stored));
	assert_int_equal(number_of(&stored), ((struct user *)user)->real);
}

TEST(two_users_keep_their_names_apart_and_find_them_from_any_namespace)
{
	static const uid_t views[][2] = { { 0, 0 },    { 0, OUTSIDE },	   { OUTSIDE, 0 },
					  { 1000, 0 }, { NOBODY, NOBODY }, { NOBODY, OUTSIDE } };

	prepare();
	for (size_t i = 0; i < ARRAY_SIZE(views); i++) {
		fresh_name();

		pid_t first = start_as(keep_a_name, (struct user){ OWNER, views[i][0] });
		pid_t second = start_as(keep_a_name, (struct user){ STRANGER, views[i][0] });

		gate_wait(&listening);
		gate_wait(&listening);
		child_join(start_as(find_the_name, (struct user){ STRANGER, views[i][1] }));
		child_join(start_as(find_the_name, (struct user){ OWNER, views[i][1] }));
		child_join(first);
		child_join(second);
	}
}

static void refuse_the_store(void *user)
{
	struct shmbuf_store_entry *entries;
	size_t count;

	become(user);
	assert_fails(shmbuf_store_list(&entries, &count), EPERM, "outside this user namespace");
	assert_int_equal(mkdir(scratch_path("own"), 0700), 0);
	setenv("SHMBUF_DIR", scratch_path("own"), 1);
	assert_ok(shmbuf_store_list(&entries, &count));
	assert_int_equal(rmdir(scratch_path("own")), 0);
}

TEST(a_process_that_is_nobody_refuses_the_store_of_another_user)
{
	prepare();
	setenv("SHMBUF_DIR", scratch_path("theirs"), 1);
	assert_int_equal(mkdir(scratch_path("theirs"), 0755), 0);
	assert_int_equal(chown(scratch_path("theirs"), STRANGER, STRANGER), 0);
	for (size_t i = 0; i < ARRAY_SIZE(owners); i++)
		child_join(start_as(refuse_the_store, owners[i]));
}

static void work_as(void *user)
{
	become(user);
	use_channel();
	use_group();
}

TEST(plain_names_work_among_processes_that_are_nobody)
{
	prepare();
	for (size_t i = 0; i < ARRAY_SIZE(owners); i++)
		child_join(start_as(work_as, owners[i]));
	child_join(start_as(work_as, (struct user){ NOBODY, OUTSIDE }));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_listener_that_is_nobody_serves_its_own_user_and_no_other),
		cmocka_unit_test(allowing_nobody_does_not_allow_every_user_outside_the_namespace),
		cmocka_unit_test(a_group_that_is_nobody_admits_its_own_user_and_no_other),
		cmocka_unit_test(two_users_keep_their_names_apart_and_find_them_from_any_namespace),
		cmocka_unit_test(a_process_that_is_nobody_refuses_the_store_of_another_user),
		cmocka_unit_test(plain_names_work_among_processes_that_are_nobody),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
