/* Runs as the only program of the machine that `boot` makes: two nodes, with one CPU each. */
#include "shmbuf/base/util.h"
#include "tests/support/sandbox.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <numaif.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/reboot.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE 4096
#define SIZE (16 * MIB)
#define NODE_SIZE (256 * MIB)

static void run_on(int cpu)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(cpu, &cpus);
	assert_int_equal(sched_setaffinity(0, sizeof(cpus), &cpus), 0);
}

static int percent_on_node_1(const char *data, size_t size)
{
	size_t pages = size / PAGE, there = 0;

	for (size_t page = 0; page < pages; page++) {
		void *address = (void *)(data + page * PAGE);
		int node = *(volatile unsigned char *)address;

		assert_int_equal(move_pages(0, 1, &address, NULL, &node, 0), 0);
		assert_in_range(node, 0, 1);
		there += node;
	}
	return (int)((100 * there + pages / 2) / MAX(pages, 1));
}

struct placing {
	int cpu;
	enum shmbuf_placement placement;
	int near;
	int percent_on_node_1;
};

static const struct placing placings[] = {
	{ 0, SHMBUF_PLACE_LOCAL, 0, 0 },       { 1, SHMBUF_PLACE_LOCAL, 0, 100 },
	{ 0, SHMBUF_PLACE_NODE, 1, 100 },      { 1, SHMBUF_PLACE_NODE, 0, 0 },
	{ 0, SHMBUF_PLACE_INTERLEAVE, 0, 50 },
};

static struct shmbuf_buffer *place(const struct placing *placing, uint64_t size)
{
	struct shmbuf_pool_options options = { .placement = placing->placement,
					       .near = placing->near };
	struct shmbuf_buffer *buffer;
	struct shmbuf_pool *pool;

	run_on(placing->cpu);
	assert_ok(shmbuf_pool_create(&options, &pool));
	assert_ok(shmbuf_pool_alloc(pool, size, &buffer));
	shmbuf_pool_destroy(pool);
	assert_int_equal(sched_getcpu(), placing->cpu);
	return buffer;
}

static void check_placings(void *context)
{
	(void)context;
	for (const struct placing *placing = placings; placing < placings + ARRAY_SIZE(placings);
	     placing++) {
		struct shmbuf_buffer *buffer = place(placing, SIZE);
		struct shmbuf_entry entry = { "x" };
		struct shmbuf_put_options put = { .placement = placing->placement,
						  .near = placing->near };
		struct shmbuf_message stored;

		assert_ok(shmbuf_tensor_wrap(&entry.tensor, shmbuf_buffer_data(buffer),
					     SHMBUF_UINT8, 1, &(int64_t){ SIZE }));
		assert_int_equal(percent_on_node_1(entry.tensor.data, SIZE),
				 placing->percent_on_node_1);

		assert_ok(shmbuf_store_put("placed", &(struct shmbuf_message){ &entry, 1 }, &put));
		assert_ok(shmbuf_store_open("placed", NULL, &stored));
		assert_int_equal(percent_on_node_1(stored.entries[0].tensor.data, SIZE),
				 placing->percent_on_node_1);
		shmbuf_message_release(&stored);
		assert_ok(shmbuf_store_remove("placed"));
		shmbuf_buffer_unref(buffer);
	}
}

TEST(pools_and_stored_entries_lie_where_they_were_placed)
{
	child_join(child_start(check_placings, NULL));
}

static void check_placings_without_mbind(void *context)
{
	intercept(SYS_mbind, 0, SECCOMP_RET_ERRNO | EPERM);
	intercept(SYS_set_mempolicy, 0, SECCOMP_RET_ERRNO | EPERM);
	intercept(SYS_get_mempolicy, 0, SECCOMP_RET_ERRNO | EPERM);
	check_placings(context);
}

TEST(they_lie_there_too_where_mbind_is_denied)
{
	child_join(child_start(check_placings_without_mbind, NULL));
}

TEST(a_full_node_spills_over_to_the_other)
{
	struct shmbuf_buffer *buffer = place(&placings[2], NODE_SIZE + 8 * MIB);

	assert_in_range(percent_on_node_1(shmbuf_buffer_data(buffer), NODE_SIZE + 8 * MIB), 60, 97);
	shmbuf_buffer_unref(buffer);
}

static void write_text(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY);

	assert_int_equal(write(fd, text, strlen(text)), strlen(text));
	close(fd);
}

static void fill_the_cgroup(void *context)
{
	struct shmbuf_pool *pool;
	struct shmbuf_buffer *buffer;
	struct shmbuf_entry entry = { "x" };
	uint64_t held = 0;
	int err;

	(void)context;
	write_text("/sys/fs/cgroup/limited/inner/cgroup.procs", "0");
	assert_ok(shmbuf_pool_create(&(struct shmbuf_pool_options){ .budget = GIB }, &pool));
	for (; !(err = shmbuf_pool_alloc(pool, 4 * MIB, &buffer)); held += 4 * MIB)
		memset(shmbuf_buffer_data(buffer), 1, 4 * MIB);
	assert_fails(err, ENOMEM, "the cgroup has only");
	assert_in_range(held, 56 * MIB, 96 * MIB);

	assert_ok(
		shmbuf_tensor_wrap(&entry.tensor, &held, SHMBUF_UINT8, 1, &(int64_t){ 64 * MIB }));
	entry.tensor.strides[0] = 0;
	assert_fails(shmbuf_store_put("large", &(struct shmbuf_message){ &entry, 1 }, NULL), ENOMEM,
		     "the cgroup has only");
}

TEST(a_pool_or_a_put_under_a_cgroup_limit_gives_an_error_and_is_not_killed)
{
	write_text("/sys/fs/cgroup/cgroup.subtree_control", "+memory");
	assert_int_equal(mkdir("/sys/fs/cgroup/limited", 0755), 0);
	assert_int_equal(mkdir("/sys/fs/cgroup/limited/inner", 0755), 0);
	write_text("/sys/fs/cgroup/limited/memory.max", "96M");
	child_join(child_start(fill_the_cgroup, NULL));
}

static int run_tests_and_power_off(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(pools_and_stored_entries_lie_where_they_were_placed),
		cmocka_unit_test(they_lie_there_too_where_mbind_is_denied),
		cmocka_unit_test(a_full_node_spills_over_to_the_other),
		cmocka_unit_test(
			a_pool_or_a_put_under_a_cgroup_limit_gives_an_error_and_is_not_killed),
	};

	printf("guest: %d failed\n", cmocka_run_group_tests(tests, NULL, NULL));
	fflush(stdout);
	return reboot(RB_POWER_OFF);
}

int main(int argc, char **argv)
{
	if (getpid() != 1 || !getenv("SHMBUF_GUEST")) {
		fprintf(stderr, "run this through tests/guest/boot\n");
		return 2;
	}
	if (argc > 1)
		return run_tests_and_power_off();
	mount("proc", "/proc", "proc", 0, NULL);
	mount("sysfs", "/sys", "sysfs", 0, NULL);
	mount("cgroup2", "/sys/fs/cgroup", "cgroup2", 0, NULL);
	mount("shm", "/dev/shm", "tmpfs", 0, NULL);
	/* libnuma reads the topology when it is loaded. */
	return execl(argv[0], argv[0], "mounted", NULL);
}
