/* Where pages lie, on a machine with two nodes. */
#include "shmbuf/base/util.h"
#include "tests/guest/guest.h"
#include "tests/support/sandbox.h"
#include "tests/support/support.h"

#include <numaif.h>
#include <sched.h>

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

int run_numa_tests(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(pools_and_stored_entries_lie_where_they_were_placed),
		cmocka_unit_test(they_lie_there_too_where_mbind_is_denied),
		cmocka_unit_test(a_full_node_spills_over_to_the_other),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
