/* Record tables: contents, limits, names, and writers that are killed. */
#include "ipc/records/records.h"
#include "tests/support/sandbox.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define MOST_PARTS 3
#define LARGEST_PART (300 * KIB)
#define FILE_NAME "shmbuf-records"

static char name[64];

static struct shared {
	_Atomic int ready, builders;
} *shared;

/* A record's parts are runs of this, placed and sized by its index. */
static char pattern[2 * LARGEST_PART];

static size_t parts_of(uint64_t index, struct iovec parts[MOST_PARTS])
{
	static const size_t sizes[] = { 0, 1, 7, 64, 100, 4095, 5000, LARGEST_PART };
	size_t count = 1 + index % MOST_PARTS;

	for (size_t i = 0; i < count; i++)
		parts[i] = (struct iovec){ pattern + (index * 31 + i) % LARGEST_PART,
					   sizes[(index + 3 * i) % ARRAY_SIZE(sizes)] };
	return count;
}

static int append(struct record_table *table, uint64_t index)
{
	struct iovec parts[MOST_PARTS];

	return record_list_append(table, parts, parts_of(index, parts));
}

static int put(struct record_table *table, uint64_t index)
{
	struct iovec parts[MOST_PARTS];

	return record_cache_put(table, index, parts, parts_of(index, parts));
}

/* Whether the record is there. If so, it must be whole. */
static bool has_record(const struct record_table *table, uint64_t index)
{
	struct iovec want[MOST_PARTS], got;
	size_t count = parts_of(index, want);
	struct record record;
	int err = record_find(table, index, &record);

	if (err == -ENOENT)
		return false;
	assert_ok(err);
	assert_int_equal(record.parts_left, count);
	for (size_t i = 0; i < count; i++) {
		assert_ok(record_next_part(table, &record, &got));
		assert_int_equal(got.iov_len, want[i].iov_len);
		assert_true(!memcmp(got.iov_base, want[i].iov_base, got.iov_len));
		assert_true(!i || (uintptr_t)got.iov_base % RECORD_PART_ALIGNMENT == 0);
	}
	return true;
}

static struct record_table *open_list(const char *list_name, uint64_t length)
{
	struct record_table *table;

	assert_ok(record_list_open(list_name, SHMBUF_FOREVER, &table));
	if (table->builder) {
		shared->builders++;
		for (uint64_t i = 0; i < length; i++)
			assert_ok(append(table, i));
		assert_ok(record_list_finish(table));
	}
	assert_int_equal(table->length, length);
	for (uint64_t i = 0; i < length; i++)
		assert_true(has_record(table, i));
	assert_false(has_record(table, length));
	return table;
}

static struct record_table *open_cache(uint64_t length, uint64_t budget)
{
	struct record_table *table;

	assert_ok(record_cache_open(NULL, length, budget, 0, &table));
	return table;
}

TEST(a_list_of_any_length_reads_back)
{
	for (uint64_t length = 0; length < 100; length += 1 + length)
		record_table_close(open_list(NULL, length));
}

TEST(a_long_list_takes_only_its_own_size)
{
	struct record_table *table = open_list(NULL, 100);
	struct stat info;

	assert_int_equal(fstat(table->fd, &info), 0);
	assert_true((uint64_t)info.st_size > 4 * MIB);
	assert_int_equal(info.st_size, table->header->end);
	record_table_close(table);
}

TEST(nothing_can_write_a_finished_list)
{
	struct record_table *table = open_list(NULL, 8);
	struct record record;
	struct iovec part;

	assert_int_equal(pwrite(table->fd, "x", 1, 100), -1);
	assert_fails(append(table, 8), EINVAL, "not building");
	assert_int_equal(put(table, 0), -EEXIST);
	assert_ok(record_find(table, 7, &record));
	assert_ok(record_next_part(table, &record, &part));

	char *mapped = record_part_map(table, part);

	assert_memory_equal(mapped, part.iov_base, LARGEST_PART);
	memset(mapped, 0, LARGEST_PART);
	assert_true(has_record(table, 6) && has_record(table, 7));
	record_table_close(table);
	record_part_unmap(mapped, LARGEST_PART);
}

TEST(a_list_past_the_budget_is_an_error)
{
	struct record_table *table;
	int err = 0;

	setenv("SHMBUF_BUDGET", "1M", true);
	assert_ok(record_list_open(NULL, 0, &table));
	unsetenv("SHMBUF_BUDGET");
	for (uint64_t i = 0; !err; i++)
		err = append(table, i);
	assert_fails(err, ENOMEM, "SHMBUF_BUDGET");
	record_table_close(table);
}

TEST(a_cache_keeps_within_its_budget)
{
	static const uint64_t budgets[] = { 0, 100, 10000, MIB, 5 * MIB + 1 };

	for (size_t i = 0; i < ARRAY_SIZE(budgets); i++) {
		struct record_table *table = open_cache(200, budgets[i]);
		uint64_t stored = 0;
		struct stat info;

		for (uint64_t index = 0; index < 200; index++) {
			int err = put(table, index);

			assert_true(!err || err == -ENOSPC || index >= table->slot_count);
			assert_int_equal(has_record(table, index), !err);
			assert_int_equal(put(table, index), -EEXIST);
			stored += !err;
		}
		assert_int_equal(table->header->stored, stored);
		assert_true(stored < 200 && (stored || !budgets[i]));
		assert_int_equal(fstat(table->fd, &info), 0);
		assert_true((uint64_t)info.st_blocks * 512 <= budgets[i] + getpagesize());
		record_table_close(table);
	}
}

static void put_beyond_the_file_size_limit(void *table)
{
	struct rlimit limit;

	getrlimit(RLIMIT_FSIZE, &limit);
	setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 8 * KIB, limit.rlim_max });
	assert_fails(put(table, 7), ENOMEM, "ulimit -f");
	setrlimit(RLIMIT_FSIZE, &limit);
}

TEST(a_put_that_the_kernel_refuses_can_be_tried_again)
{
	struct record_table *table = open_cache(8, 4 * MIB);

	child_join(child_start(put_beyond_the_file_size_limit, table));
	assert_false(has_record(table, 7));
	assert_ok(put(table, 7));
	assert_true(has_record(table, 7));
	record_table_close(table);
}

static void fill(void *context)
{
	struct record_table *table = context;

	shared->ready++;
	for (uint64_t index = 0; index < table->length; index++) {
		int err = put(table, index);

		assert_true(!err || err == -EEXIST);
	}
}

static void fill_and_wait(void *table)
{
	fill(table);
	pause();
}

TEST(a_killed_writer_costs_one_record_at_most)
{
	struct record_table *table = open_cache(1500, GIB);
	uint64_t missing = 0, kills = 0;

	while (kills < 40) {
		pid_t writers[] = { child_start(fill_and_wait, table),
				    child_start(fill_and_wait, table) };

		assert_eventually(shared->ready == (int)kills + 2);
		for (uint64_t at = table->header->stored, end = at + 8; at < end; at++)
			has_record(table, at);
		for (size_t i = 0; i < ARRAY_SIZE(writers); i++, kills++)
			child_kill(writers[i]);
	}
	fill(table);
	for (uint64_t index = 0; index < table->length; index++)
		missing += !has_record(table, index);
	assert_true(missing <= kills);
	record_table_close(table);
}

TEST(a_damaged_cache_is_never_read_out_of_bounds)
{
	struct record_table *table = open_cache(4, 4 * KIB);
	uint64_t *words = (uint64_t *)table->header, damaged = 0;
	struct record record;
	struct iovec part;

	for (int round = 0; round < 2000; round++) {
		for (uint64_t i = 0; i < table->size / 8; i++)
			words[i] = random_u64() >> random_below(64) & ~(uint64_t)random_below(8);

		int err = record_find(table, round % 4, &record);

		while (!err && record.parts_left) {
			err = record_next_part(table, &record, &part);
			assert_true(err || (char *)part.iov_base + part.iov_len <=
						   (char *)words + table->size);
		}
		damaged += err == -EBADMSG;
	}
	assert_true(damaged);
	record_table_close(table);
}

TEST(only_a_table_can_be_attached)
{
	struct record_table *table = open_list(NULL, 3), *other;
	int fd = memfd_create("other", 0);

	assert_fails(record_table_attach(fd, &other), EBADMSG, "no records");
	close(fd);
	assert_ok(record_table_attach(dup(table->fd), &other));
	record_table_close(table);
	assert_true(has_record(other, 2));
	record_table_close(other);
}

static void hold_list(void *unused)
{
	(void)unused;
	open_list(name, 20);
	shared->ready++;
	pause();
}

static void begin_list(void *unused)
{
	struct record_table *table;

	(void)unused;
	assert_ok(record_list_open(name, 0, &table));
	assert_ok(append(table, 7));
	shared->ready++;
	pause();
}

TEST(one_of_those_who_wait_takes_over_from_a_dead_builder)
{
	pid_t first = child_start(begin_list, NULL), others[4];
	struct record_table *table;

	assert_eventually(shared->ready == 1);
	assert_fails(record_list_open(name, 0.01, &table), ETIMEDOUT, "still building");
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		others[i] = child_start(hold_list, NULL);
	child_kill(first);
	assert_eventually(shared->ready == 5);
	assert_int_equal(shared->builders, 1);
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		child_kill(others[i]);
}

static void only_wait(void *unused)
{
	(void)unused;
	shared->ready++;
	pause();
}

TEST(a_name_lasts_as_long_as_any_holder_even_a_stopped_child)
{
	struct record_table *table = open_list(name, 20);
	pid_t child = child_start(only_wait, NULL);

	assert_eventually(shared->ready == 1);
	kill(child, SIGSTOP);
	waitpid(child, NULL, WUNTRACED);
	record_table_close(table);
	record_table_close(open_list(name, 20));
	assert_int_equal(shared->builders, 1);
	child_kill(child);
	record_table_close(open_list(name, 5));
	assert_int_equal(shared->builders, 2);
}

static void refuse_to_build(void *table)
{
	assert_fails(append(table, 0), EINVAL, "not building");
	record_table_close(table);
	only_wait(NULL);
}

TEST(a_child_of_a_builder_keeps_neither_the_name_nor_the_memory)
{
	struct record_table *table;

	assert_ok(record_list_open(name, 0, &table));

	pid_t child = child_start(refuse_to_build, table);

	assert_eventually(shared->ready == 1);
	record_table_close(table);
	record_table_close(open_list(name, 2));
	child_kill(child);
}

TEST(a_name_is_of_one_kind_and_one_length)
{
	struct record_table *table, *other;
	char long_name[201] = "";

	assert_ok(record_cache_open(name, 10, MIB, 0, &table));
	assert_fails(record_cache_open(name, 11, MIB, 0, &other), EINVAL, "length 10");
	assert_fails(record_list_open(name, 0, &other), EINVAL, "that of a cache");
	assert_ok(record_cache_open(name, 10, 0, 0, &other));
	assert_ok(put(other, 3));
	assert_true(has_record(table, 3));
	record_table_close(table);
	record_table_close(other);
	assert_fails(record_list_open("", 0, &other), EINVAL, "empty");
	assert_fails(record_list_open(memset(long_name, 'x', 200), 0, &other), E2BIG, "199");
	long_name[199] = '\0';
	record_table_close(open_list(long_name, 1));
}

static void hold_list_as_another_user(void *unused)
{
	become_user(54321);
	hold_list(unused);
}

TEST(another_users_name_is_another_list)
{
	require_root();

	pid_t child = child_start(hold_list_as_another_user, NULL);

	assert_eventually(shared->ready == 1);
	record_table_close(open_list(name, 3));
	child_kill(child);
}

static int open_fds;

static int set_up(__attribute__((unused)) void **state)
{
	static int number;

	snprintf(name, sizeof(name), "test/%d-%d", getpid(), number++);
	shared->ready = shared->builders = 0;
	open_fds = count_open_fds();
	return 0;
}

static int check_nothing_is_left(__attribute__((unused)) void **state)
{
	assert_int_equal(count_open_fds(), open_fds);
	assert_int_equal(count_mappings(FILE_NAME), 0);
	return 0;
}

#define CHECKED(test) cmocka_unit_test_setup_teardown(test, set_up, check_nothing_is_left)

int main(void)
{
	const struct CMUnitTest tests[] = {
		CHECKED(a_list_of_any_length_reads_back),
		CHECKED(a_long_list_takes_only_its_own_size),
		CHECKED(nothing_can_write_a_finished_list),
		CHECKED(a_list_past_the_budget_is_an_error),
		CHECKED(a_cache_keeps_within_its_budget),
		CHECKED(a_put_that_the_kernel_refuses_can_be_tried_again),
		CHECKED(a_killed_writer_costs_one_record_at_most),
		CHECKED(a_damaged_cache_is_never_read_out_of_bounds),
		CHECKED(only_a_table_can_be_attached),
		CHECKED(one_of_those_who_wait_takes_over_from_a_dead_builder),
		CHECKED(a_name_lasts_as_long_as_any_holder_even_a_stopped_child),
		CHECKED(a_child_of_a_builder_keeps_neither_the_name_nor_the_memory),
		CHECKED(a_name_is_of_one_kind_and_one_length),
		CHECKED(another_users_name_is_another_list),
	};

	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1,
		      0);
	for (size_t i = 0; i < sizeof(pattern); i++)
		pattern[i] = (char)(random_u64() | 1);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
