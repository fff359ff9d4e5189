/* Promise 7 under each limit of a cgroup or of the machine, and what `doctor` says of them. */
#include "shmbuf/base/util.h"
#include "tests/guest/guest.h"
#include "tests/hosts/workload.h"
#include "tests/support/sandbox.h"

#include <fcntl.h>
#include <numaif.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>

#define OVERCOMMIT "/proc/sys/vm/overcommit_memory"
#define MAX_MAP_COUNT "/proc/sys/vm/max_map_count"

/* A test of this kind runs in a child, whose cgroup lies inside one that set_limit() sets. */
#define LIMITED_TEST(name)                                                                         \
	static void name##_body(__attribute__((unused)) void *context);                            \
	TEST(name)                                                                                 \
	{                                                                                          \
		run_limited(#name, name##_body);                                                   \
	}                                                                                          \
	static void name##_body(__attribute__((unused)) void *context)

static char cgroup[160];

static const char *in_cgroup(const char *name)
{
	static char path[256];

	snprintf(path, sizeof(path), "%s/%s", cgroup, name);
	return path;
}

static void set_limit(const char *name, const char *value)
{
	write_text(in_cgroup(name), value);
	write_text(in_cgroup("inner/cgroup.procs"), "0");
}

static void run_limited(const char *name, void (*body)(void *context))
{
	snprintf(cgroup, sizeof(cgroup), "/sys/fs/cgroup/%s", name);
	assert_int_equal(mkdir(cgroup, 0755), 0);
	assert_int_equal(mkdir(in_cgroup("inner"), 0755), 0);
	child_join(child_start(body, NULL));
}

static int restore_sysctls(void **state)
{
	(void)state;
	write_text(OVERCOMMIT, "0");
	write_text(MAX_MAP_COUNT, "65530");
	return 0;
}

/* Returns how much a pool gave before it failed for `cause`, as a put then does too. */
static uint64_t fill_memory(const char *cause)
{
	struct shmbuf_pool *pool;
	struct shmbuf_buffer *buffer;
	struct shmbuf_entry entry = { "x" };
	uint64_t held = 0;
	int err;

	assert_ok(shmbuf_pool_create(&(struct shmbuf_pool_options){ .budget = GIB }, &pool));
	for (; !(err = shmbuf_pool_alloc(pool, 4 * MIB, &buffer)); held += 4 * MIB)
		for (uint64_t at = 0; at < 4 * MIB; at += 4096)
			((char *)shmbuf_buffer_data(buffer))[at] = 1;
	assert_fails(err, ENOMEM, cause);

	assert_ok(
		shmbuf_tensor_wrap(&entry.tensor, &held, SHMBUF_UINT8, 1, &(int64_t){ 64 * MIB }));
	entry.tensor.strides[0] = 0;
	assert_fails(shmbuf_store_put("large", &(struct shmbuf_message){ &entry, 1 }, NULL), ENOMEM,
		     cause);
	return held;
}

LIMITED_TEST(memory_max_gives_an_error_and_no_kill)
{
	set_limit("memory.max", "96M");
	assert_in_range(fill_memory("the cgroup has only"), 56 * MIB, 96 * MIB);
}

LIMITED_TEST(memory_high_gives_an_error_and_no_stall)
{
	set_limit("memory.high", "64M");
	assert_in_range(fill_memory("memory.high"), 24 * MIB, 64 * MIB);
}

LIMITED_TEST(cpuset_mems_gives_an_error_and_no_kill)
{
	set_limit("cpuset.mems", "1");
	assert_in_range(fill_memory("cpuset.mems"), 96 * MIB, 256 * MIB);
}

LIMITED_TEST(a_binding_policy_counts_as_a_cpuset_does)
{
	struct shmbuf_buffer *buffer;
	struct shmbuf_pool *pool;

	assert_int_equal(set_mempolicy(MPOL_BIND, &(unsigned long){ 2 }, 64), 0);
	assert_ok(shmbuf_pool_create(&(struct shmbuf_pool_options){ .budget = GIB }, &pool));
	assert_fails(shmbuf_pool_alloc(pool, 260 * MIB, &buffer), ENOMEM, "memory policy");
}

static int alloc_on_node(int node)
{
	struct shmbuf_pool_options options = { .placement = SHMBUF_PLACE_NODE, .near = node };
	struct shmbuf_buffer *buffer;
	struct shmbuf_pool *pool;

	assert_ok(shmbuf_pool_create(&options, &pool));
	return shmbuf_pool_alloc(pool, MIB, &buffer);
}

LIMITED_TEST(a_node_that_cannot_be_had_is_an_error)
{
	set_limit("cpuset.mems", "0");
	assert_fails(alloc_on_node(1), EINVAL, "cpuset.mems");
	assert_ok(alloc_on_node(0));

	deny_as_a_container_does();
	set_limit("cpuset.cpus", "1");
	assert_ok(alloc_on_node(0));
	set_limit("cpuset.mems", "0-1");
	assert_fails(alloc_on_node(0), EINVAL, "mbind is denied");
	assert_ok(alloc_on_node(1));
}

/* A failed lookup leaves an entry that the kernel can drop. With a long name it takes 700 bytes. */
LIMITED_TEST(reclaimable_slab_does_not_count_as_used)
{
	struct shmbuf_buffer *buffer;
	char name[256];
	int folder = open("/sys/kernel", O_PATH);

	set_limit("memory.max", "48M");
	memset(name, 'x', 255);
	name[255] = '\0';
	for (int i = 0; i < 24000; i++) {
		for (int digit = 0; digit < 4; digit++)
			name[digit] = (char)('a' + (i >> 4 * digit & 15));
		assert_int_equal(faccessat(folder, name, F_OK, 0), -1);
	}

	FILE *current = fopen(in_cgroup("memory.current"), "r");

	assert_non_null(fgets(name, sizeof(name), current));
	assert_true(strtoull(name, NULL, 10) > 12 * MIB);
	assert_ok(shmbuf_pool_alloc(NULL, 18 * MIB, &buffer));
}

LIMITED_TEST(a_cpu_quota_limits_the_threads)
{
	cpu_set_t both = { { 3 } };

	assert_int_equal(sched_setaffinity(0, sizeof(both), &both), 0);
	set_limit("cpu.max", "90000 100000");
	shmbuf_set_num_threads(0);
	assert_int_equal(shmbuf_get_num_threads(), 1);
	set_limit("cpu.max", "150000 100000");
	shmbuf_set_num_threads(0);
	assert_int_equal(shmbuf_get_num_threads(), 2);
}

/* The heap and the stack grow first, so that shared memory is what runs short. */
static void use_up_the_commit_limit(void)
{
	volatile char stack[256 * KIB];
	void *heap[64];

	memset((char *)stack, stack[0] = 1, sizeof(stack));
	for (size_t i = 0; i < ARRAY_SIZE(heap); i++)
		heap[i] = malloc(64 * KIB);
	for (size_t i = 0; i < ARRAY_SIZE(heap) - 1; i++)
		free(heap[i]);
	for (size_t size = 64 * MIB; size >= 4096; size /= 2)
		while (mmap(NULL, size, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) !=
		       MAP_FAILED)
			continue;
}

static void send_with_nothing_left(void)
{
	struct shmbuf_channel *listener = listen_fresh(NULL), *peer = connect_to_current(NULL),
			      *late;
	struct shmbuf_pool *pool;

	send_numbered(peer, 0, 8);
	assert_int_equal(receive_number(listener), 0);
	use_up_the_commit_limit();
	for (uint64_t number = 1; number < 1000; number++)
		send_numbered(peer, number, 8);
	for (uint64_t number = 1; number < 1000; number++)
		assert_int_equal(receive_number(listener), number);
	for (int i = 0; i < 100; i++)
		assert_ok(shmbuf_pool_create(NULL, &pool));
	assert_fails(shmbuf_channel_connect(channel_name, NULL, 0, &late), ENOMEM, "");
}

LIMITED_TEST(strict_overcommit_gives_errors_and_no_sigbus)
{
	write_text(OVERCOMMIT, "2");
	assert_in_range(fill_memory("vm.overcommit_memory"), 96 * MIB, 256 * MIB);
}

LIMITED_TEST(under_strict_overcommit_a_link_works_with_nothing_left)
{
	write_text(OVERCOMMIT, "2");
	send_with_nothing_left();
}

LIMITED_TEST(it_does_so_with_the_calls_of_linux_4_18_too)
{
	write_text(OVERCOMMIT, "2");
	deny_as_linux_4_18_does(ENOSYS);
	send_with_nothing_left();
}

LIMITED_TEST(loaded_files_leave_mappings_for_the_program)
{
	struct shmbuf_load_options mapped = { .mapping = SHMBUF_MAP_ALWAYS };
	struct shmbuf_message loaded;
	struct shmbuf_buffer *buffer;
	struct numbered small;

	write_text(MAX_MAP_COUNT, "300");
	numbered_init(&small, 5, 512);
	assert_ok(shmbuf_file_save("/tmp/small.shmbuf", &small.message, NULL));
	for (int i = 0; i < 400; i++) {
		assert_ok(shmbuf_file_load("/tmp/small.shmbuf", &mapped, &loaded));
		assert_int_equal(number_of(&loaded), 5);
	}
	assert_ok(shmbuf_pool_alloc(NULL, 4 * MIB, &buffer));

	while (mmap(NULL, 1, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0) != MAP_FAILED)
		continue;
	assert_fails(shmbuf_pool_alloc(NULL, 8 * MIB, &buffer), ENOMEM, "vm.max_map_count");
}

static void run_doctor(void *unused)
{
	(void)unused;
	assert_non_null(freopen("/tmp/doctor", "w", stdout));
	execl("/shmbuf", "shmbuf", "doctor", "--json", NULL);
	fail_msg("cannot run the command");
}

LIMITED_TEST(doctor_names_each_limit)
{
	static const char *const names[] = {
		"\"memory.max\"",  "\"memory.high\"",
		"\"cpuset.mems\"", "\"vm.overcommit_memory=2\"",
		"\"cpu_quota\"",   "\"file_size\"",
		"\"mappings\"",	   "32 MiB",
	};
	static char report[8192];

	set_limit("memory.max", "200M");
	set_limit("memory.high", "180M");
	set_limit("cpuset.mems", "1");
	set_limit("cpu.max", "150000 100000");
	write_text(OVERCOMMIT, "2");
	assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 50 * MIB, 50 * MIB }), 0);
	enter_mount_namespace();
	assert_int_equal(dprintf(creat("/tmp/size", 0600), "33554432\n"), 9);
	assert_int_equal(mount("/tmp/size", "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size",
			       NULL, MS_BIND, NULL),
			 0);

	child_join(child_start(run_doctor, NULL));
	assert_true(read(open("/tmp/doctor", O_RDONLY), report, sizeof(report) - 1) > 0);
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (!strstr(report, names[i]))
			fail_msg("%s is not in %s", names[i], report);
}

#define RESTORING(test) cmocka_unit_test_teardown(test, restore_sysctls)

int run_limit_tests(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(memory_max_gives_an_error_and_no_kill),
		cmocka_unit_test(memory_high_gives_an_error_and_no_stall),
		cmocka_unit_test(cpuset_mems_gives_an_error_and_no_kill),
		cmocka_unit_test(a_binding_policy_counts_as_a_cpuset_does),
		cmocka_unit_test(a_node_that_cannot_be_had_is_an_error),
		cmocka_unit_test(reclaimable_slab_does_not_count_as_used),
		cmocka_unit_test(a_cpu_quota_limits_the_threads),
		RESTORING(strict_overcommit_gives_errors_and_no_sigbus),
		RESTORING(under_strict_overcommit_a_link_works_with_nothing_left),
		RESTORING(it_does_so_with_the_calls_of_linux_4_18_too),
		RESTORING(loaded_files_leave_mappings_for_the_program),
		RESTORING(doctor_names_each_limit),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
