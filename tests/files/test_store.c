#include "tests/files/samples.h"

#include <fcntl.h>
#include <ftw.h>
#include <numaif.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define PUT(...) (&(struct shmbuf_put_options){ __VA_ARGS__ })
#define OPEN(...) (&(struct shmbuf_open_options){ __VA_ARGS__ })
#define EXIT_SKIP 77
#define READERS 16

static char store[64];

static int make_store(void **state)
{
	(void)state;
	strcpy(store, "/dev/shm/shmbuf-test-XXXXXX");
	return mkdtemp(store) ? setenv("SHMBUF_DIR", store, 1) : -1;
}

static int remove_file(const char *path, const struct stat *info, int type, struct FTW *walk)
{
	(void)info, (void)type, (void)walk;
	return remove(path);
}

static int remove_store(void **state)
{
	(void)state;
	return nftw(store, remove_file, 4, FTW_DEPTH | FTW_PHYS);
}

static void assert_entry_holds(const char *name, const struct shmbuf_message *want)
{
	struct shmbuf_message got;

	assert_ok(shmbuf_store_open(name, OPEN(.verify = true), &got));
	assert_same_message(&got, want);
	shmbuf_message_release(&got);
}

TEST(entries_are_put_listed_opened_and_removed)
{
	struct shmbuf_message small = mixed_message(), large = random_floats(PIECE + 1), got;
	struct shmbuf_store_entry *entries;
	char path[SHMBUF_MAX_STORE_PATH];
	struct stat info;
	size_t count;

	assert_ok(shmbuf_store_put("модель \"1\"\n.shmbuf", &small, NULL));
	assert_ok(shmbuf_store_put(".hidden", &large, PUT(.save.codec = "lossless")));
	assert_ok(shmbuf_store_list(&entries, &count));
	assert_int_equal(count, 2);
	assert_string_equal(entries[0].name, ".hidden");
	assert_entry_holds(entries[0].name, &large);
	assert_entry_holds(entries[1].name, &small);

	assert_ok(shmbuf_store_path(".hidden", path));
	assert_file_holds(path, &large);
	assert_int_equal(stat(path, &info), 0);
	assert_int_equal(entries[0].size, info.st_size);
	assert_int_equal(entries[0].inode, info.st_ino);
	assert_in_range(info.st_blocks * 512, info.st_size, info.st_size + 64 * KIB);

	assert_ok(shmbuf_store_remove(entries[0].name));
	assert_ok(shmbuf_store_remove(entries[1].name));
	assert_fails(shmbuf_store_remove(".hidden"), ENOENT, "no entry '.hidden'");
	assert_fails(shmbuf_store_open(".hidden", NULL, &got), ENOENT, "no entry '.hidden'");
	assert_int_equal(count_files(store), 0);
	free(entries);
	shmbuf_message_release(&small);
	shmbuf_message_release(&large);
}

TEST(readers_keep_the_old_entry_and_their_writes_stay_private)
{
	struct shmbuf_message old = random_floats(PIECE), new = random_floats(PIECE), held, written;

	assert_ok(shmbuf_store_put("model", &old, NULL));
	assert_ok(shmbuf_store_open("model", NULL, &held));
	assert_ok(shmbuf_store_open("model", NULL, &written));
	memset(written.entries[0].tensor.data, 0, 4 * PIECE);
	assert_entry_holds("model", &old);
	assert_ok(shmbuf_store_put("model", &new, NULL));
	assert_entry_holds("model", &new);
	assert_ok(shmbuf_store_remove("model"));
	assert_same_message(&held, &old);
	shmbuf_message_release(&held);
	shmbuf_message_release(&written);
	assert_int_equal(count_mappings(store), 0);
	shmbuf_message_release(&old);
	shmbuf_message_release(&new);
}

/* As against a private copy of one. */
static bool is_page_of_a_file(const void *address)
{
	int fd = open("/proc/self/pagemap", O_RDONLY);
	uint64_t entry;

	assert_int_equal(pread(fd, &entry, 8, (off_t)((uintptr_t)address / getpagesize() * 8)), 8);
	close(fd);
	return entry >> 61 & 1;
}

static void open_and_read_without_a_copy(void *context)
{
	const struct shmbuf_tensor *want = context;
	struct shmbuf_message got;

	assert_ok(shmbuf_store_open("model", NULL, &got));
	assert_true(!memcmp(got.entries[0].tensor.data, want->data, shmbuf_tensor_nbytes(want)));
	assert_int_equal(count_mappings("model.shmbuf"), 1);
	assert_true(is_page_of_a_file(got.entries[0].tensor.data));
	shmbuf_message_release(&got);
}

TEST(many_processes_map_one_copy)
{
	struct shmbuf_message message = random_floats(2 * PIECE);
	pid_t readers[READERS];

	assert_ok(shmbuf_store_put("model", &message, NULL));
	for (int i = 0; i < READERS; i++)
		readers[i] = child_start(open_and_read_without_a_copy, &message.entries[0].tensor);
	for (int i = 0; i < READERS; i++)
		child_join(readers[i]);
	shmbuf_message_release(&message);
}

static void damage(const char *name, off_t offset)
{
	char path[SHMBUF_MAX_STORE_PATH];

	assert_ok(shmbuf_store_path(name, path));

	int fd = open(path, O_WRONLY);

	assert_int_equal(pwrite(fd, "damage", 6, offset), 6);
	close(fd);
}

TEST(only_raw_payloads_that_stay_mapped_go_unchecked)
{
	struct shmbuf_message message = random_floats(100000), got;

	assert_ok(shmbuf_store_put("raw", &message, NULL));
	assert_ok(shmbuf_store_put("encoded", &message, PUT(.save.codec = "bf16")));
	damage("raw", 9000);
	damage("encoded", 9000);
	assert_ok(shmbuf_store_open("raw", NULL, &got));
	shmbuf_message_release(&got);
	assert_fails(shmbuf_store_open("raw", OPEN(.verify = true), &got), EBADMSG, "entry 'raw'");
	assert_fails(shmbuf_store_open("raw", OPEN(.load.dtype = SHMBUF_FLOAT16), &got), EBADMSG,
		     "damaged");
	assert_fails(shmbuf_store_open("raw", OPEN(.load.mapping = SHMBUF_MAP_NEVER), &got),
		     EBADMSG, "damaged");
	assert_fails(shmbuf_store_open("encoded", NULL, &got), EBADMSG, "damaged");
	assert_fails(shmbuf_store_open("encoded", OPEN(.load.encoded = true), &got), EBADMSG,
		     "damaged");
	damage("raw", 44);
	assert_fails(shmbuf_store_open("raw", NULL, &got), EBADMSG, "damaged");
	shmbuf_message_release(&message);
}

static void put_and_die(void *context)
{
	shmbuf_store_put("model", context, PUT(.save.progress = die_halfway));
}

TEST(a_kill_during_put_leaves_the_old_entry_and_no_litter)
{
	struct shmbuf_message old = mixed_message(), new = random_floats(3 * PIECE);

	assert_ok(shmbuf_store_put("model", &old, NULL));
	assert_killed(child_start(put_and_die, &new));
	assert_entry_holds("model", &old);
	assert_int_equal(count_files(store), 1);
	shmbuf_message_release(&old);
	shmbuf_message_release(&new);
}

static void put_and_open_repeatedly(void *context)
{
	struct shmbuf_message got;

	for (int round = 0; round < 200; round++) {
		assert_ok(shmbuf_store_put("model", context, NULL));
		assert_ok(shmbuf_store_open("model", OPEN(.verify = true), &got));
		shmbuf_message_release(&got);
	}
}

TEST(racing_puts_always_leave_a_whole_entry)
{
	struct shmbuf_message messages[4];
	pid_t writers[4];

	for (int i = 0; i < 4; i++) {
		messages[i] = random_floats(1 + 1000 * i);
		writers[i] = child_start(put_and_open_repeatedly, &messages[i]);
	}
	for (int i = 0; i < 4; i++) {
		child_join(writers[i]);
		shmbuf_message_release(&messages[i]);
	}
	assert_int_equal(count_files(store), 1);
}

static bool write_setting(const char *path, const char *format, unsigned id)
{
	int fd = open(path, O_WRONLY);
	bool written = fd >= 0 && dprintf(fd, format, id, id) > 0;

	if (fd >= 0)
		close(fd);
	return written;
}

/* In namespaces of this process's own, so that no one else sees it. */
static void mount_tiny_tmpfs(const char *path)
{
	unsigned user = geteuid(), group = getegid();

	if (unshare(CLONE_NEWUSER | CLONE_NEWNS) ||
	    !write_setting("/proc/self/setgroups", "deny", 0) ||
	    !write_setting("/proc/self/uid_map", "%u %u 1", user) ||
	    !write_setting("/proc/self/gid_map", "%u %u 1", group) ||
	    mount("tmpfs", path, "tmpfs", 0, "size=7m,mode=700"))
		_exit(EXIT_SKIP);
}

static void run_in_namespace(void (*body)(void *context))
{
	int status;

	waitpid(child_start(body, NULL), &status, 0);
	if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_SKIP) {
		print_message("skipped: this process may not mount a tmpfs in a user namespace\n");
		skip();
	}
	assert_int_equal(status, 0);
}

static void fill_the_directory(void *context)
{
	struct shmbuf_store_info before, after;

	(void)context;
	mount_tiny_tmpfs(store);

	struct shmbuf_message old = random_floats(PIECE), new = random_floats(PIECE);
	struct shmbuf_message snug = random_floats(PIECE * 5 / 8);

	assert_ok(shmbuf_store_put("model", &old, NULL));
	assert_ok(shmbuf_store_get_info(&before));
	assert_fails(shmbuf_store_put("model", &new, NULL), ENOSPC, "is free, and the entry needs");
	assert_entry_holds("model", &old);
	assert_int_equal(count_files(store), 1);
	assert_ok(shmbuf_store_get_info(&after));
	assert_int_equal(after.capacity, 7 * MIB);
	assert_int_equal(after.available, before.available);
	assert_ok(shmbuf_store_put("snug", &snug, NULL));
	assert_entry_holds("snug", &snug);
}

TEST(a_full_directory_leaves_the_old_entry_and_no_litter)
{
	run_in_namespace(fill_the_directory);
}

static void use_a_tiny_dev_shm(void *context)
{
	const char *temporary = getenv("TMPDIR");
	struct shmbuf_store_info info;

	(void)context;
	mount_tiny_tmpfs("/dev/shm");
	unsetenv("SHMBUF_DIR");
	assert_ok(shmbuf_store_get_info(&info));
	assert_string_equal(info.reason, "/dev/shm is too small");
	assert_true(temporary && !strncmp(info.directory, temporary, strlen(temporary)));
	assert_ok(shmbuf_store_put("model", &(struct shmbuf_message){ 0 }, NULL));
	assert_int_equal(count_files(info.directory), 1);
}

TEST(the_store_moves_to_the_temporary_directory_where_dev_shm_is_tiny)
{
	setenv("TMPDIR", scratch_folder("temporary"), 1);
	run_in_namespace(use_a_tiny_dev_shm);
}

TEST(no_name_reaches_outside_the_directory)
{
	static const char *const names[] = { "",     ".",  "..",     "../outside", "/outside",
					     "a//b", "a/", "a/../b", "a\x1f" };
	const char *inner = scratch_folder("inner"), *outside = scratch_path("outside.shmbuf");
	struct shmbuf_message message = mixed_message(), other = random_floats(1), got;
	char name[SHMBUF_MAX_STORE_NAME + 2] = "", path[SHMBUF_MAX_STORE_PATH];

	setenv("SHMBUF_DIR", inner, 1);
	assert_ok(shmbuf_file_save(outside, &other, NULL));
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		assert_fails(shmbuf_store_put(names[i], &message, NULL), EINVAL, "cannot name");
		assert_fails(shmbuf_store_open(names[i], NULL, &got), EINVAL, "cannot name");
		assert_fails(shmbuf_store_path(names[i], path), EINVAL, "cannot name");
		assert_fails(shmbuf_store_remove(names[i]), EINVAL, "cannot name");
	}
	assert_int_equal(symlink(outside, scratch_path("inner/link.shmbuf")), 0);
	assert_fails(shmbuf_store_open("link", NULL, &got), ENOENT, "no entry");
	assert_ok(shmbuf_store_put("link", &message, NULL));
	assert_file_holds(outside, &other);

	memset(name, 'n', SHMBUF_MAX_STORE_NAME);
	assert_ok(shmbuf_store_put(name, &message, NULL));
	assert_entry_holds(name, &message);
	name[SHMBUF_MAX_STORE_NAME] = 'n';
	assert_fails(shmbuf_store_put(name, &message, NULL), E2BIG, "limit");
	shmbuf_message_release(&message);
	shmbuf_message_release(&other);
}

static void assert_store_refused(const char *text)
{
	struct shmbuf_message message = { 0 };
	struct shmbuf_store_entry *entries;
	struct shmbuf_store_info info;
	size_t count;

	assert_fails(shmbuf_store_put("model", &message, NULL), EPERM, text);
	assert_fails(shmbuf_store_open("model", NULL, &message), EPERM, text);
	assert_fails(shmbuf_store_remove("model"), EPERM, text);
	assert_fails(shmbuf_store_list(&entries, &count), EPERM, text);
	assert_fails(shmbuf_store_get_info(&info), EPERM, text);
	assert_string_equal(info.directory, store);
}

TEST(a_directory_that_others_can_write_to_is_refused)
{
	assert_int_equal(chmod(store, 01777), 0);
	assert_store_refused("others can write");
}

TEST(a_directory_that_someone_else_owns_is_refused)
{
	if (chown(store, geteuid() + 1, -1)) {
		print_message("skipped: only root can give a directory away\n");
		skip();
	}
	assert_store_refused("belongs to user");
}

TEST(looking_creates_nothing_and_a_put_makes_a_private_directory)
{
	const char *path = scratch_path("not yet");
	struct shmbuf_message message = { 0 };
	struct shmbuf_store_entry *entries;
	struct shmbuf_store_info info;
	struct stat made;
	size_t count;

	setenv("SHMBUF_DIR", path, 1);
	assert_ok(shmbuf_store_list(&entries, &count));
	assert_int_equal(count, 0);
	assert_ok(shmbuf_store_get_info(&info));
	assert_string_equal(info.directory, path);
	assert_true(info.capacity > 0);
	assert_fails(shmbuf_store_open("model", NULL, &message), ENOENT, "no entry");
	assert_int_equal(stat(path, &made), -1);
	assert_ok(shmbuf_store_put("model", &message, NULL));
	assert_int_equal(stat(path, &made), 0);
	assert_int_equal(made.st_mode & 0777, 0700);
}

TEST(an_entry_lies_on_the_node_asked_for)
{
	struct shmbuf_message message = random_floats(PIECE), got;
	unsigned cpu, wanted;
	int node = -1;

	assert_int_equal(getcpu(&cpu, &wanted), 0);
	assert_fails(shmbuf_store_put("model", &message,
				      PUT(.placement = SHMBUF_PLACE_NODE, .near = 999)),
		     EINVAL, "no NUMA node 999");
	assert_ok(shmbuf_store_put("model", &message, PUT(.placement = SHMBUF_PLACE_INTERLEAVE)));
	assert_entry_holds("model", &message);
	assert_ok(shmbuf_store_put("model", &message,
				   PUT(.placement = SHMBUF_PLACE_NODE, .near = wanted)));
	assert_ok(shmbuf_store_open("model", NULL, &got));

	long failed = get_mempolicy(&node, NULL, 0, got.entries[0].tensor.data,
				    MPOL_F_NODE | MPOL_F_ADDR);

	shmbuf_message_release(&got);
	shmbuf_message_release(&message);
	if (failed) {
		print_message("skipped: get_mempolicy is denied\n");
		skip();
	}
	assert_int_equal(node, wanted);
}

#define STORE_TEST(name) cmocka_unit_test_setup_teardown(name, make_store, remove_store)

int main(void)
{
	const struct CMUnitTest tests[] = {
		STORE_TEST(entries_are_put_listed_opened_and_removed),
		STORE_TEST(readers_keep_the_old_entry_and_their_writes_stay_private),
		STORE_TEST(many_processes_map_one_copy),
		STORE_TEST(only_raw_payloads_that_stay_mapped_go_unchecked),
		STORE_TEST(a_kill_during_put_leaves_the_old_entry_and_no_litter),
		STORE_TEST(racing_puts_always_leave_a_whole_entry),
		STORE_TEST(a_full_directory_leaves_the_old_entry_and_no_litter),
		STORE_TEST(the_store_moves_to_the_temporary_directory_where_dev_shm_is_tiny),
		STORE_TEST(no_name_reaches_outside_the_directory),
		STORE_TEST(a_directory_that_others_can_write_to_is_refused),
		STORE_TEST(a_directory_that_someone_else_owns_is_refused),
		STORE_TEST(looking_creates_nothing_and_a_put_makes_a_private_directory),
		STORE_TEST(an_entry_lies_on_the_node_asked_for),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
