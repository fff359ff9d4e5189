/* What saving does to the file system, and what loading does to memory. */
#include "tests/files/samples.h"
#include "tests/support/sandbox.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

struct saving {
	const char *path;
	struct shmbuf_message message;
};

static void save_and_die(void *context)
{
	struct saving *saving = context;

	shmbuf_file_save(saving->path, &saving->message, SAVE(.progress = die_halfway));
}

static void save_past_the_size_limit(void *context)
{
	struct saving *saving = context;

	assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 5 * MIB, 5 * MIB }), 0);
	assert_fails(shmbuf_file_save(saving->path, &saving->message, NULL), EFBIG, saving->path);
}

TEST(a_kill_or_a_failed_write_leaves_the_old_file_and_nothing_else)
{
	const char *folder = scratch_folder("killed");
	struct saving saving = { scratch_path("killed/a.safetensors"), random_floats(3 * PIECE) };
	struct shmbuf_message old = mixed_message();

	assert_killed(child_start(save_and_die, &saving));
	assert_int_equal(count_files(folder), 0);
	assert_ok(shmbuf_file_save(saving.path, &old, NULL));
	assert_killed(child_start(save_and_die, &saving));
	child_join(child_start(save_past_the_size_limit, &saving));
	assert_int_equal(count_files(folder), 1);
	assert_file_holds(saving.path, &old);
	shmbuf_message_release(&old);
	shmbuf_message_release(&saving.message);
}

static void save_and_die_at_the_rename(void *context)
{
	struct saving *saving = context;

	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0 });
	signal(SIGSYS, SIG_DFL);
	intercept(SYS_renameat, 0, SECCOMP_RET_KILL_PROCESS);
	shmbuf_file_save(saving->path, &saving->message, NULL);
}

TEST(the_next_save_clears_up_after_a_kill_inside_the_commit)
{
	const char *folder = scratch_folder("commit");
	struct saving saving = { scratch_path("commit/a.shmbuf"), random_floats(9) };
	struct shmbuf_message old = mixed_message(), next = random_floats(5);
	int status;

	assert_ok(shmbuf_file_save(saving.path, &old, NULL));
	waitpid(child_start(save_and_die_at_the_rename, &saving), &status, 0);
	assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGSYS);
	assert_file_holds(saving.path, &old);
	assert_ok(shmbuf_file_save(saving.path, &next, NULL));
	assert_file_holds(saving.path, &next);
	assert_int_equal(count_files(folder), 1);
	shmbuf_message_release(&next);
	shmbuf_message_release(&old);
	shmbuf_message_release(&saving.message);
}

static void save_without_o_tmpfile(void *context)
{
	struct saving *saving = context;

	intercept(SYS_openat, O_TMPFILE, SECCOMP_RET_ERRNO | EOPNOTSUPP);
	assert_ok(shmbuf_file_save(saving->path, &saving->message, NULL));
	assert_fails(
		shmbuf_file_save(saving->path, &saving->message, SAVE(.dtype = SHMBUF_BFLOAT16)),
		EINVAL, "bfloat16");
}

TEST(saving_works_where_there_is_no_o_tmpfile)
{
	const char *folder = scratch_folder("network");
	struct saving saving = { scratch_path("network/a.npy"), random_floats(100) };

	child_join(child_start(save_without_o_tmpfile, &saving));
	assert_file_holds(saving.path, &saving.message);
	assert_int_equal(count_files(folder), 1);
	shmbuf_message_release(&saving.message);
}

TEST(saving_keeps_the_mode_and_writes_through_links)
{
	const char *target = scratch_path("target"), *link = scratch_path("link.npy");
	struct shmbuf_message first = random_floats(3), second = random_floats(4);
	mode_t mask = umask(027);
	struct stat info;

	assert_int_equal(symlink("target", link), 0);
	assert_ok(shmbuf_file_save(link, &first, NULL));
	assert_int_equal(stat(target, &info), 0);
	assert_int_equal(info.st_mode & 0777, 0640);
	assert_int_equal(chmod(target, 0604), 0);
	assert_ok(shmbuf_file_save(link, &second, NULL));
	assert_file_holds(target, &second);
	assert_int_equal(stat(target, &info), 0);
	assert_int_equal(info.st_mode & 0777, 0604);

	assert_ok(shmbuf_file_save("/dev/null", &first, NULL));
	assert_fails(shmbuf_file_save(scratch_path("absent/a.npy"), &first, NULL), ENOENT,
		     "absent/a.npy");
	assert_fails(shmbuf_file_save(scratch_folder("folder.npy"), &first, NULL), EISDIR,
		     "folder.npy");
	umask(mask);
	shmbuf_message_release(&first);
	shmbuf_message_release(&second);
}

TEST(a_mapped_tensor_can_be_written_and_saved_over_its_own_file)
{
	static const char *const names[] = { "mapped.shmbuf", "mapped.safetensors" };
	struct shmbuf_message message = random_floats(100000), other = random_floats(3), loaded;
	int fds = count_open_fds();

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		const char *path = scratch_path(names[i]);

		assert_ok(shmbuf_file_save(path, &message, NULL));
		assert_ok(shmbuf_file_load(path, LOAD(.mapping = SHMBUF_MAP_ALWAYS), &loaded));
		assert_int_equal(count_mappings(names[i]), 1);
		assert_int_equal(count_open_fds(), fds);

		float *values = loaded.entries[0].tensor.data;

		values[50000] = 7;
		assert_file_holds(path, &message);
		assert_ok(shmbuf_file_save(path, &loaded, NULL));
		assert_file_holds(path, &loaded);
		assert_ok(shmbuf_file_save(path, &other, NULL));
		values[50000] = ((float *)message.entries[0].tensor.data)[50000];
		assert_same_message(&loaded, &message);
		shmbuf_message_release(&loaded);
		assert_int_equal(count_mappings(names[i]), 0);
	}
	shmbuf_message_release(&other);
	shmbuf_message_release(&message);
}

TEST(what_was_loaded_survives_a_rewrite_in_place)
{
	const char *path = scratch_path("rewritten");
	struct shmbuf_message message = random_floats(100000), loaded;

	for (int format = SHMBUF_FORMAT_FRAME; format <= SHMBUF_FORMAT_ND4J; format++) {
		assert_ok(shmbuf_file_save(path, &message, SAVE(.format = format)));
		assert_ok(shmbuf_file_load(path, NULL, &loaded));
		assert_int_equal(truncate(path, 0), 0);
		assert_same_message(&loaded, &message);
		shmbuf_message_release(&loaded);
	}
	shmbuf_message_release(&message);
}

enum change {
	OVERWRITE,
	TRUNCATE,
	REPLACE,
	CHANGES
};

struct rewriter {
	const char *path;
	enum change change;
	bool done;
};

static void change_once(void *context, uint64_t done, uint64_t total)
{
	struct rewriter *rewriter = context;
	int fd = open(rewriter->path, O_WRONLY);

	if (!rewriter->done && done < total) {
		if (rewriter->change == OVERWRITE)
			assert_int_equal(pwrite(fd, "new", 3, 5 * PIECE), 3);
		else if (rewriter->change == TRUNCATE)
			assert_int_equal(ftruncate(fd, 5 * PIECE), 0);
		else
			assert_int_equal(rename(write_whole("other", "new", 3), rewriter->path), 0);
	}
	rewriter->done = true;
	close(fd);
}

TEST(a_file_that_changes_while_it_is_read_is_an_error_and_one_that_is_replaced_is_not)
{
	const char *path = scratch_path("changing"), *copy = scratch_path("copy.shmbuf");
	struct shmbuf_message message = random_floats(2 * PIECE), loaded;
	struct shmbuf_reader *reader;

	for (int round = 0; round < 4 * CHANGES; round++) {
		struct rewriter rewriter = { path, round % CHANGES };

		unlink(path);
		assert_ok(shmbuf_file_save(path, &message, SAVE(.format = 1 + round / CHANGES)));
		/* On any clock, the next write then changes the time. */
		assert_int_equal(utimes(path, (struct timeval[2]){ 0 }), 0);
		assert_ok(shmbuf_reader_open(PATH(path), 0, &reader));

		int err = shmbuf_file_convert(
			PATH(path), PATH(copy),
			SAVE(.progress = change_once, .progress_context = &rewriter), 0, NULL);

		if (rewriter.change == REPLACE) {
			assert_ok(err);
			assert_file_holds(copy, &message);
		} else {
			assert_fails(err, EBADMSG, "changed while it was being read");
			assert_fails(shmbuf_reader_read(reader, NULL, &loaded), EBADMSG, "changed");
		}
		shmbuf_reader_close(reader);
	}
	shmbuf_message_release(&message);
}

static void save_where_syncing_fails(void *context)
{
	struct saving *saving = context;
	struct shmbuf_message other = random_floats(2);

	intercept(SYS_fsync, 0, SECCOMP_RET_ERRNO | EIO);
	assert_ok(shmbuf_file_save(saving->path, &saving->message, NULL));
	assert_fails(shmbuf_file_save(saving->path, &other, NULL), EIO, saving->path);
	setenv("SHMBUF_DIR", scratch_path("synced"), 1);
	assert_fails(shmbuf_store_put("a", &other, NULL), EIO, "entry 'a'");
	shmbuf_message_release(&other);
}

TEST(only_a_file_that_replaces_another_is_synced_and_before_it_does)
{
	const char *folder = scratch_folder("synced");
	struct saving saving = { scratch_path("synced/a.shmbuf"), random_floats(9) };

	child_join(child_start(save_where_syncing_fails, &saving));
	assert_file_holds(saving.path, &saving.message);
	assert_int_equal(count_files(folder), 1);
	shmbuf_message_release(&saving.message);
}

static void append_past_the_size_limit(void *context)
{
	struct saving *saving = context;
	struct shmbuf_message small = random_floats(3);
	int fd = open(saving->path, O_WRONLY | O_CREAT, 0600);

	assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ MIB, MIB }), 0);
	assert_fails(shmbuf_file_write(fd, &saving->message, NULL, 0), EFBIG, "descriptor");
	assert_ok(shmbuf_file_write(fd, &small, NULL, 0));
	assert_file_holds(saving->path, &small);
	shmbuf_message_release(&small);
}

TEST(a_failed_write_to_an_open_file_is_taken_back)
{
	struct saving saving = { scratch_path("appended"), random_floats(PIECE) };

	child_join(child_start(append_past_the_size_limit, &saving));
	shmbuf_message_release(&saving.message);
}

TEST(memory_at_any_alignment_is_saved_with_any_codec_or_cast)
{
	const char *want = scratch_path("aligned.shmbuf"), *got = scratch_path("misaligned.shmbuf");
	struct shmbuf_message message = random_floats(5000), loaded;
	struct shmbuf_tensor *aligned = &message.entries[0].tensor;
	struct shmbuf_entry entry = { SHMBUF_UNNAMED };
	static _Alignas(8) char bytes[20001];

	memcpy(bytes + 1, aligned->data, 20000);
	assert_ok(shmbuf_tensor_wrap(&entry.tensor, bytes + 1, SHMBUF_FLOAT32, SHAPE(5000)));
	for (int round = 0; round < 4 * SHMBUF_CODEC_END; round++) {
		struct shmbuf_save_options options = { .codec = every_spec[round / 4],
						       .dtype = round & 1 ? SHMBUF_FLOAT64 : 0 };

		aligned->strides[0] = entry.tensor.strides[0] = round & 2 ? 2 : 1;
		aligned->shape[0] = entry.tensor.shape[0] = round & 2 ? 2500 : 5000;
		unlink(want);
		unlink(got);
		assert_ok(shmbuf_file_save(want, &message, &options));
		assert_ok(shmbuf_file_save(got, &(struct shmbuf_message){ &entry, 1 }, &options));
		assert_ok(shmbuf_file_load(want, NULL, &loaded));
		assert_file_holds(got, &loaded);
		shmbuf_message_release(&loaded);
	}
	shmbuf_message_release(&message);
}

TEST(unknown_options_are_refused)
{
	const char *path = scratch_path("options.shmbuf");
	struct shmbuf_message empty = { 0 }, loaded;
	struct shmbuf_put_options puts[] = { { .reserved[0] = 1 }, { .save.reserved[1] = 1 } };
	struct shmbuf_open_options opens[] = { { .reserved[0] = 1 }, { .load.reserved[0] = 1 } };
	struct shmbuf_file_info info;

	assert_fails(shmbuf_file_save(path, &empty, SAVE(.reserved[1] = 1)), ENOTSUP, "reserved");
	assert_fails(shmbuf_file_save(path, &empty, SAVE(.format = 9)), EINVAL, "not a format");
	assert_fails(shmbuf_file_save(path, &empty, SAVE(.dtype = 200)), EINVAL, "not a dtype");
	assert_ok(shmbuf_file_save(path, &empty, NULL));
	assert_fails(shmbuf_file_load(path, LOAD(.reserved[0] = 1), &loaded), ENOTSUP, "reserved");
	assert_fails(shmbuf_file_load(path, LOAD(.mapping = 3), &loaded), EINVAL, "mapping");
	assert_fails(shmbuf_file_load(path, LOAD(.dtype = 200), &loaded), EINVAL, "not a dtype");
	memset(&info, 1, sizeof(info));
	assert_ok(shmbuf_file_describe(path, &info));
	assert_int_equal(info.reserved[0] | info.reserved[1] | info.reserved[2], 0);
	shmbuf_file_info_release(&info);

	setenv("SHMBUF_DIR", scratch_folder("options"), 1);
	assert_ok(shmbuf_store_put("a", &empty, NULL));
	for (size_t i = 0; i < 2; i++) {
		assert_fails(shmbuf_store_put("a", &empty, &puts[i]), ENOTSUP, "reserved");
		assert_fails(shmbuf_store_open("a", &opens[i], &loaded), ENOTSUP, "reserved");
	}
}

TEST(a_tensor_that_is_kept_holds_only_its_own_memory)
{
	const char *path = scratch_path("many.safetensors");
	struct shmbuf_message message = { 0 }, loaded;
	struct shmbuf_tensor kept;
	unsigned char resident;

	for (char name[] = "a"; *name <= 'e'; ++*name)
		add_random(&message, name, SHMBUF_UINT8, SHAPE(MIB + 1));
	assert_ok(shmbuf_file_save(path, &message, NULL));
	assert_ok(shmbuf_file_load(path, NULL, &loaded));
	assert_same_message(&loaded, &message);
	shmbuf_tensor_share(&kept, &loaded.entries[2].tensor);

	void *neighbour = loaded.entries[3].tensor.data;

	assert_int_equal(mincore(neighbour, 1, &resident), 0);
	shmbuf_message_release(&loaded);
	assert_int_equal(mincore(neighbour, 1, &resident), -1);
	assert_same_tensor(&kept, &message.entries[2].tensor);
	shmbuf_tensor_release(&kept);
	shmbuf_message_release(&message);
}

TEST(loading_into_a_pool_gives_its_buffers)
{
	const char *path = scratch_path("pooled.shmbuf");
	struct shmbuf_message message = mixed_message(), loaded;
	struct shmbuf_pool *pool;

	assert_ok(shmbuf_pool_create(NULL, &pool));
	assert_ok(shmbuf_file_save(path, &message, NULL));
	assert_ok(shmbuf_file_load(path, LOAD(.pool = pool), &loaded));
	assert_same_message(&loaded, &message);
	assert_ptr_equal(shmbuf_buffer_pool(loaded.entries[1].tensor.buffer), pool);
	shmbuf_message_release(&loaded);
	shmbuf_message_release(&message);
	shmbuf_pool_destroy(pool);
}

TEST(views_are_saved_in_c_order_across_the_ends_of_runs)
{
	const char *path = scratch_path("view.npy");
	struct shmbuf_message base = { 0 };
	const struct shmbuf_tensor *cube = add_random(&base, "", SHMBUF_INT8, SHAPE(700, 3, 1009));

	for (int round = 0; round < 6; round++) {
		struct shmbuf_entry view = { SHMBUF_UNNAMED, *cube };

		for (int axis = 0; axis < 3; axis++) {
			int from = (round + (round < 3 ? axis : 2 - axis)) % 3;

			view.tensor.shape[axis] = cube->shape[from];
			view.tensor.strides[axis] = cube->strides[from];
		}
		view.tensor.data =
			(char *)cube->data + (view.tensor.shape[1] - 1) * view.tensor.strides[1];
		view.tensor.strides[1] *= -1;
		unlink(path);
		assert_ok(shmbuf_file_save(path, &(struct shmbuf_message){ &view, 1 }, NULL));
		assert_file_holds(path, &(struct shmbuf_message){ &view, 1 });
	}
	shmbuf_message_release(&base);
}

TEST(a_writer_holds_several_frames_and_shows_nothing_before_its_commit)
{
	const char *folder = scratch_folder("writer"), *path = scratch_path("writer/a.shmbuf");
	struct shmbuf_message messages[2] = { mixed_message(), random_floats(30000) }, got;
	struct shmbuf_writer *writer;

	assert_ok(shmbuf_writer_open(PATH(scratch_path("writer/a.npy")), NULL, 0, &writer));
	assert_ok(shmbuf_writer_write(writer, &messages[1]));
	assert_fails(shmbuf_writer_write(writer, &messages[1]), EINVAL, "second message");
	assert_fails(shmbuf_writer_commit(writer), EBADF, "has failed");
	shmbuf_writer_close(writer);

	assert_ok(shmbuf_writer_open(PATH(path), NULL, 0, &writer));
	assert_ok(shmbuf_writer_write(writer, &messages[0]));
	assert_ok(shmbuf_writer_write(writer, &messages[1]));
	assert_int_equal(count_files(folder), 0);
	assert_ok(shmbuf_writer_commit(writer));
	shmbuf_writer_close(writer);
	assert_fails(shmbuf_file_load(path, NULL, &got), EBADMSG, "several messages");

	int fd = open(path, O_RDONLY);

	for (size_t i = 0; i < ARRAY_SIZE(messages); i++) {
		assert_ok(shmbuf_file_read(fd, NULL, 0, &got));
		assert_same_message(&got, &messages[i]);
		shmbuf_message_release(&got);
		shmbuf_message_release(&messages[i]);
	}
	assert_fails(shmbuf_file_read(fd, NULL, 0, &got), EPIPE, "has ended");
	close(fd);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_kill_or_a_failed_write_leaves_the_old_file_and_nothing_else),
		cmocka_unit_test(the_next_save_clears_up_after_a_kill_inside_the_commit),
		cmocka_unit_test(saving_works_where_there_is_no_o_tmpfile),
		cmocka_unit_test(saving_keeps_the_mode_and_writes_through_links),
		cmocka_unit_test(a_mapped_tensor_can_be_written_and_saved_over_its_own_file),
		cmocka_unit_test(what_was_loaded_survives_a_rewrite_in_place),
		cmocka_unit_test(
			a_file_that_changes_while_it_is_read_is_an_error_and_one_that_is_replaced_is_not),
		cmocka_unit_test(only_a_file_that_replaces_another_is_synced_and_before_it_does),
		cmocka_unit_test(a_failed_write_to_an_open_file_is_taken_back),
		cmocka_unit_test(memory_at_any_alignment_is_saved_with_any_codec_or_cast),
		cmocka_unit_test(unknown_options_are_refused),
		cmocka_unit_test(a_tensor_that_is_kept_holds_only_its_own_memory),
		cmocka_unit_test(loading_into_a_pool_gives_its_buffers),
		cmocka_unit_test(views_are_saved_in_c_order_across_the_ends_of_runs),
		cmocka_unit_test(a_writer_holds_several_frames_and_shows_nothing_before_its_commit),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
