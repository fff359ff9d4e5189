/* Hosts that a process can make for itself: an old kernel, `ulimit -f`, and no /proc/self. */
#include "shmbuf/base/util.h"
#include "tests/hosts/workload.h"
#include "tests/support/sandbox.h"

#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/resource.h>

static void run(void (*body)(void *context), void *context)
{
	scratch_path("."); /* so that this process owns the folder, and removes it */
	child_join(child_start(body, context));
}

static void work(void *unused)
{
	(void)unused;
	use_everything();
}

/* test_gvisor.py runs this one. */
TEST(everything_works_on_this_kernel)
{
	run(work, NULL);
}

static void work_on_an_old_kernel(void *unknown_call)
{
	deny_as_linux_4_18_does(*(int *)unknown_call);
	assert_int_not_equal(shmbuf_probe_host().io_uring_error, 0);
	assert_int_not_equal(shmbuf_probe_host().huge_page_error, 0);
	use_everything();
}

TEST(everything_works_with_the_calls_of_linux_4_18)
{
	run(work_on_an_old_kernel, &(int){ ENOSYS });
}

static void save_under_an_old_profile(void *unused)
{
	(void)unused;
	deny_as_linux_4_18_does(EPERM);
	use_files();
}

TEST(saving_works_where_an_old_container_denies_newer_calls)
{
	run(save_under_an_old_profile, NULL);
}

static void limit_files_to(uint64_t size)
{
	assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ size, RLIM_INFINITY }), 0);
}

static void work_under_a_file_size_limit(void *unused)
{
	struct shmbuf_buffer *buffer;
	struct shmbuf_status status;

	(void)unused;
	limit_files_to(24 * MIB);
	use_everything();
	for (int i = 0; i < 160; i++)
		assert_ok(shmbuf_pool_alloc(NULL, MIB, &buffer));
	assert_fails(shmbuf_pool_alloc(NULL, 25 * MIB, &buffer), ENOMEM,
		     "`ulimit -f` allows 24 MiB");
	assert_ok(shmbuf_status_read(getpid(), SHMBUF_STATUS_BUFFERS, &status));
	assert_true(status.buffers.count >= 160);
}

TEST(everything_works_under_a_file_size_limit_above_its_tensors)
{
	run(work_under_a_file_size_limit, NULL);
}

static void put_forty(void *queue)
{
	struct numbered item;

	for (uint64_t number = 0; number < 40; number++) {
		numbered_init(&item, number, number % 2 ? MIB / 8 : 3 * MIB / 8);
		assert_ok(shmbuf_queue_put(queue, &item.message, 0));
		shmbuf_tensor_release(&item.entry.tensor);
	}
}

static void fill_a_queue(void *unused)
{
	struct shmbuf_message message;
	struct shmbuf_queue *queue;

	(void)unused;
	limit_files_to(6 * MIB);
	assert_ok(shmbuf_queue_create(NULL, &queue));
	child_join(child_start(put_forty, queue));
	for (uint64_t number = 0; number < 40; number++) {
		assert_ok(shmbuf_queue_get(queue, &message, 0));
		assert_int_equal(number_of(&message), number);
		shmbuf_message_release(&message);
	}
}

TEST(a_queue_holds_more_than_the_file_size_limit)
{
	run(fill_a_queue, NULL);
}

static void fail_under_the_limit(void *limit)
{
	const char *path = scratch_path("limited.shmbuf");
	struct shmbuf_channel *listener = listen_fresh(NULL), *channel;
	struct shmbuf_message loaded;
	struct shmbuf_buffer *buffer;
	struct shmbuf_queue *queue;
	struct numbered large;

	setenv("SHMBUF_DIR", scratch_path("store"), 1);
	numbered_init(&large, 1, 3 * MIB / 8);
	assert_ok(shmbuf_file_save(path, &large.message, NULL));
	limit_files_to(*(uint64_t *)limit);

	assert_fails(shmbuf_pool_alloc(NULL, 8 * MIB, &buffer), ENOMEM, "ulimit -f");
	assert_fails(shmbuf_channel_connect(channel_name, NULL, 0, &channel), ENOMEM, "ulimit -f");
	assert_fails(shmbuf_queue_create(NULL, &queue), ENOMEM, "ulimit -f");
	assert_fails(shmbuf_store_put("large", &large.message, NULL), EFBIG, "ulimit -f");
	assert_fails(shmbuf_file_save(path, &large.message, NULL), EFBIG, "ulimit -f");
	assert_fails(shmbuf_file_write(open(path, O_WRONLY | O_APPEND), &large.message, NULL, 0),
		     EFBIG, "ulimit -f");
	assert_ok(shmbuf_file_load(path, NULL, &loaded));
	assert_int_equal(number_of(&loaded), 1);
	shmbuf_channel_close(listener);
}

static void open_a_status_page(void *limit)
{
	struct shmbuf_pool *pool;

	limit_files_to(*(uint64_t *)limit);
	for (int i = 0; i < 64; i++)
		assert_ok(shmbuf_pool_create(NULL, &pool));
}

TEST(past_the_file_size_limit_calls_fail_and_raise_no_signal)
{
	uint64_t limits[] = { 0, 5000, MIB };

	for (size_t i = 0; i < ARRAY_SIZE(limits); i++) {
		run(fail_under_the_limit, &limits[i]);
		run(open_a_status_page, &limits[i]);
	}
}

static void *work_after_main(void *finished)
{
	struct shmbuf_status status;

	assert_eventually(access("/proc/self/fd/2", F_OK));
	use_everything();
	assert_ok(shmbuf_status_read(getpid(), 0, &status));
	assert_true(status.pools.count > 0);
	shmbuf_status_release(&status);
	*(bool *)finished = true;
	return NULL;
}

/* Before LeakSanitizer reports what cmocka had on the main thread's stack. */
static void exit_at_once(void)
{
	_exit(0);
}

static void end_main_thread(void *finished)
{
	pthread_t thread;

	assert_int_equal(pthread_create(&thread, NULL, work_after_main, finished), 0);
	pthread_detach(thread);
	atexit(exit_at_once);
	pthread_exit(NULL);
}

TEST(after_main_has_ended_all_works_until_the_last_thread_ends)
{
	bool *finished = shared_memory(sizeof(*finished));

	run(end_main_thread, finished);
	assert_true(*finished);
}

static void work_without_proc(void *unused)
{
	(void)unused;
	enter_mount_namespace();
	assert_int_equal(mount("none", "/proc", "tmpfs", 0, NULL), 0);
	use_channel();
	use_group();
	use_files();
}

TEST(channels_groups_and_files_work_without_proc)
{
	require_namespaces(CLONE_NEWNS);
	run(work_without_proc, NULL);
}

static void die_while_saving(void *saved)
{
	struct shmbuf_writer *writer;

	assert_ok(shmbuf_writer_open((struct shmbuf_file_end){ "/proc/a.shmbuf", -1 }, NULL,
				     PATIENCE, &writer));
	assert_ok(shmbuf_writer_write(writer, saved));
}

static int count_files(const char *folder)
{
	struct dirent **files;

	return scandir(folder, &files, NULL, NULL) - 2;
}

/* With /proc covered, a save needs a temporary name, as it does without O_TMPFILE. */
static void clear_up_after_deaths(void *unused)
{
	struct numbered saved;

	(void)unused;
	enter_mount_namespace();
	assert_int_equal(mount("none", "/proc", "tmpfs", 0, NULL), 0);
	numbered_init(&saved, 1, 8);
	for (int i = 0; i < 6; i++) {
		child_join(child_start(die_while_saving, &saved.message));
		assert_int_equal(count_files("/proc"), 1);
	}
	assert_ok(shmbuf_file_save("/proc/a.shmbuf", &saved.message, NULL));
	assert_int_equal(count_files("/proc"), 1);
}

TEST(on_a_tmpfs_the_next_save_removes_the_temporary_file_of_a_dead_writer)
{
	require_namespaces(CLONE_NEWNS);
	run(clear_up_after_deaths, NULL);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(everything_works_on_this_kernel),
		cmocka_unit_test(everything_works_with_the_calls_of_linux_4_18),
		cmocka_unit_test(saving_works_where_an_old_container_denies_newer_calls),
		cmocka_unit_test(everything_works_under_a_file_size_limit_above_its_tensors),
		cmocka_unit_test(a_queue_holds_more_than_the_file_size_limit),
		cmocka_unit_test(past_the_file_size_limit_calls_fail_and_raise_no_signal),
		cmocka_unit_test(after_main_has_ended_all_works_until_the_last_thread_ends),
		cmocka_unit_test(channels_groups_and_files_work_without_proc),
		cmocka_unit_test(
			on_a_tmpfs_the_next_save_removes_the_temporary_file_of_a_dead_writer),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
