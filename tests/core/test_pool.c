#include "shmbuf/base/util.h"
#include "tests/support/support.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SEGMENT "shmbuf-segment"
#define HELD 64

static struct shmbuf_pool *new_pool(struct shmbuf_pool_options options)
{
	struct shmbuf_pool *pool;

	assert_ok(shmbuf_pool_create(&options, &pool));
	return pool;
}

static struct shmbuf_buffer *allocate(struct shmbuf_pool *pool, uint64_t size)
{
	struct shmbuf_buffer *buffer;

	assert_ok(shmbuf_pool_alloc(pool, size, &buffer));
	assert_int_equal((uintptr_t)shmbuf_buffer_data(buffer) % SHMBUF_ALIGNMENT, 0);
	assert_int_equal(shmbuf_buffer_size(buffer), size);
	return buffer;
}

static struct shmbuf_pool_stats stats_of(struct shmbuf_pool *pool)
{
	struct shmbuf_pool_stats stats;

	assert_ok(shmbuf_pool_get_stats(pool, &stats));
	assert_int_equal(stats.size, stats.live + stats.idle + stats.retired);
	return stats;
}

static bool overlap(const struct shmbuf_buffer *a, const struct shmbuf_buffer *b)
{
	const char *a_data = shmbuf_buffer_data(a), *b_data = shmbuf_buffer_data(b);

	return a_data < b_data + shmbuf_buffer_size(b) && b_data < a_data + shmbuf_buffer_size(a);
}

TEST(random_blocks_never_overlap_and_all_come_back)
{
	struct shmbuf_pool *pool = new_pool((struct shmbuf_pool_options){ 0 });
	struct shmbuf_buffer *held[HELD] = { 0 };
	uint64_t size = 0, live = 0;

	for (int step = 0; step < 20000; step++) {
		size_t place = random_below(HELD);

		if (held[place])
			live -= round_up(MAX(shmbuf_buffer_size(held[place]), 1), SHMBUF_ALIGNMENT);
		shmbuf_buffer_unref(held[place]);
		/* Runs of one size take another way through the heap. */
		size = random_below(4) ? size : random_below(2 << random_below(21));
		held[place] = allocate(pool, size);
		live += round_up(MAX(size, 1), SHMBUF_ALIGNMENT);
		for (size_t other = 0; other < HELD; other++)
			assert_false(other != place && held[other] &&
				     overlap(held[place], held[other]));
		assert_int_equal(stats_of(pool).live, live);
	}
	for (size_t place = 0; place < HELD; place++)
		shmbuf_buffer_unref(held[place]);
	shmbuf_pool_trim(pool);
	assert_int_equal(stats_of(pool).size, 0);
	shmbuf_pool_destroy(pool);
}

TEST(freed_blocks_merge_and_the_last_one_freed_is_used_first)
{
	struct shmbuf_pool *pool = new_pool((struct shmbuf_pool_options){ .budget = 2 * MIB });
	struct shmbuf_buffer *small[512];

	for (size_t i = 0; i < ARRAY_SIZE(small); i++)
		small[i] = allocate(pool, 4 * KIB);

	void *warm = shmbuf_buffer_data(small[100]);

	shmbuf_buffer_unref(small[300]);
	shmbuf_buffer_unref(small[100]);
	small[100] = allocate(pool, 4 * KIB);
	small[300] = allocate(pool, 4 * KIB);
	assert_ptr_equal(shmbuf_buffer_data(small[100]), warm);

	/* One stays, so that the segment cannot simply be replaced. */
	for (size_t i = 1; i < ARRAY_SIZE(small); i++)
		shmbuf_buffer_unref(small[i]);
	for (size_t i = 1; i < 8; i++)
		small[i] = allocate(pool, 256 * KIB);
	for (size_t i = 0; i < 8; i++)
		shmbuf_buffer_unref(small[i]);
	shmbuf_pool_destroy(pool);
}

TEST(a_budget_is_an_error_with_the_sizes_and_idle_segments_make_room)
{
	struct shmbuf_pool *pool =
		new_pool((struct shmbuf_pool_options){ .label = "tight", .budget = 20 * MIB });
	struct shmbuf_buffer *held = allocate(pool, 12 * MIB), *refused;

	assert_fails(shmbuf_pool_alloc(pool, 18 * MIB, &refused), ENOMEM,
		     "pool 'tight' cannot allocate 18 MiB: its budget is 20 MiB");
	assert_non_null(strstr(shmbuf_last_error(), "12 MiB with this process"));
	shmbuf_buffer_unref(held);
	shmbuf_buffer_unref(allocate(pool, 18 * MIB));
	shmbuf_pool_destroy(pool);
}

TEST(more_than_the_machine_has_is_an_error_whatever_the_budget)
{
	struct shmbuf_pool *pool = new_pool((struct shmbuf_pool_options){ .budget = UINT64_MAX });
	struct shmbuf_buffer *refused;

	assert_fails(shmbuf_pool_alloc(pool, 8192 * GIB, &refused), ENOMEM, "to spare");
	assert_fails(shmbuf_pool_alloc(pool, UINT64_MAX, &refused), ENOMEM, "cannot allocate");
	assert_int_equal(stats_of(pool).size, 0);
	shmbuf_pool_destroy(pool);
}

TEST(idle_segments_past_the_cache_limit_go)
{
	struct shmbuf_pool *pool = new_pool((struct shmbuf_pool_options){ .cache_limit = 8 * MIB });
	struct shmbuf_buffer *held[4];

	for (size_t i = 0; i < ARRAY_SIZE(held); i++)
		held[i] = allocate(pool, 4 * MIB);
	for (size_t i = 0; i < ARRAY_SIZE(held); i++)
		shmbuf_buffer_unref(held[i]);
	assert_int_equal(stats_of(pool).size, 8 * MIB);
	assert_int_equal(stats_of(pool).peak_live, 16 * MIB);
	shmbuf_pool_destroy(pool);
}

TEST(a_small_block_does_not_keep_a_large_segment)
{
	struct shmbuf_pool *pool = new_pool((struct shmbuf_pool_options){ 0 });

	shmbuf_buffer_unref(allocate(pool, 20 * MIB));

	struct shmbuf_buffer *small = allocate(pool, 8);

	shmbuf_pool_trim(pool);
	assert_int_equal(stats_of(pool).size, 2 * MIB);
	shmbuf_buffer_unref(small);
	shmbuf_pool_destroy(pool);
}

TEST(a_large_segment_is_committed_whole)
{
	struct shmbuf_pool *pool = new_pool((struct shmbuf_pool_options){ 0 });
	struct shmbuf_buffer *buffer = allocate(pool, 258 * MIB);
	static unsigned char resident[258 * MIB / 4096];

	assert_int_equal(mincore(shmbuf_buffer_data(buffer), 258 * MIB, resident), 0);
	assert_null(memchr(resident, 0, 258 * MIB / getpagesize()));
	shmbuf_buffer_unref(buffer);
	shmbuf_pool_destroy(pool);
}

TEST(a_pool_goes_with_its_last_buffer)
{
	int segments = count_mappings(SEGMENT), fds = count_open_fds();
	struct shmbuf_pool *pool = new_pool((struct shmbuf_pool_options){ 0 });
	struct shmbuf_buffer *buffer = shmbuf_buffer_ref(allocate(pool, MIB));

	shmbuf_pool_destroy(pool);
	shmbuf_buffer_unref(buffer);
	memset(shmbuf_buffer_data(buffer), 1, MIB);
	assert_int_equal(count_mappings(SEGMENT), segments + 1);
	shmbuf_buffer_unref(buffer);
	assert_int_equal(count_mappings(SEGMENT), segments);
	assert_int_equal(count_open_fds(), fds);
}

static void use_inherited(void *buffer)
{
	struct shmbuf_buffer *own = allocate(NULL, 64);

	assert_null(shmbuf_buffer_pool(buffer));
	assert_false(overlap(own, buffer));
	assert_string_equal(shmbuf_buffer_data(buffer), "before the fork");
	shmbuf_buffer_unref(buffer);
}

static void allocate_from_inherited(void *pool)
{
	struct shmbuf_buffer *refused;

	assert_fails(shmbuf_pool_alloc(pool, 1, &refused), EBADF, "parent process");
}

/* As a daemon does. */
static void close_descriptors_and_sleep(void *unused)
{
	(void)unused;
	for (int fd = 3; fd < 1024; fd++)
		close(fd);
	pause();
}

TEST(a_block_held_across_a_fork_comes_back_when_the_child_has_gone)
{
	struct shmbuf_pool *pool = new_pool((struct shmbuf_pool_options){ 0 });
	struct shmbuf_buffer *buffer = allocate(pool, 64);
	char *data = strcpy(shmbuf_buffer_data(buffer), "before the fork");
	int fds = count_open_fds();

	child_join(child_start(use_inherited, buffer));
	child_join(child_start(allocate_from_inherited, pool));

	pid_t reader = child_start(close_descriptors_and_sleep, NULL);

	shmbuf_buffer_unref(buffer);

	pid_t later = child_start(close_descriptors_and_sleep, NULL);

	buffer = allocate(pool, 64);
	assert_ptr_equal(shmbuf_buffer_data(buffer), data + SHMBUF_ALIGNMENT);
	shmbuf_buffer_unref(buffer);
	assert_int_equal(stats_of(pool).live, SHMBUF_ALIGNMENT);
	child_kill(reader);
	assert_int_equal(stats_of(pool).live, 0);
	assert_int_equal(stats_of(pool).idle, 2 * MIB);
	child_kill(later);
	assert_eventually(count_open_fds() == fds);
	shmbuf_pool_destroy(pool);
}

static void *fill_and_check(void *pool)
{
	uintptr_t own = (uintptr_t)pthread_self();

	for (uint64_t step = 0; step < 20000; step++) {
		struct shmbuf_buffer *buffer;

		if (shmbuf_pool_alloc(pool, 8 + step / 100 * 256, &buffer))
			return "an allocation failed";
		*(volatile uintptr_t *)shmbuf_buffer_data(buffer) = own;
		if (step % 1000 == 0)
			shmbuf_pool_trim(pool);
		if (*(volatile uintptr_t *)shmbuf_buffer_data(buffer) != own)
			return "two threads had one block";
		shmbuf_buffer_unref(buffer);
	}
	return NULL;
}

TEST(threads_share_a_pool)
{
	struct shmbuf_pool *pool = new_pool((struct shmbuf_pool_options){ 0 });
	pthread_t threads[4];
	void *fault;

	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		assert_int_equal(pthread_create(&threads[i], NULL, fill_and_check, pool), 0);
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++) {
		pthread_join(threads[i], &fault);
		assert_null(fault);
	}
	assert_int_equal(stats_of(pool).live, 0);
	shmbuf_pool_destroy(pool);
}

TEST(the_environment_gives_the_default_budget)
{
	static const struct {
		const char *text;
		uint64_t bytes;
	} budgets[] = { { "512M", 512 * MIB },
			{ "1.5 GiB", 3 * GIB / 2 },
			{ "4gb", 4 * GIB },
			{ "4096", 4096 } };
	struct shmbuf_pool *pool;

	for (size_t i = 0; i < ARRAY_SIZE(budgets); i++) {
		setenv("SHMBUF_BUDGET", budgets[i].text, 1);
		assert_ok(shmbuf_pool_create(NULL, &pool));
		assert_int_equal(stats_of(pool).budget, budgets[i].bytes);
		shmbuf_pool_destroy(pool);
	}
	setenv("SHMBUF_BUDGET", "plenty", 1);
	assert_fails(shmbuf_pool_create(NULL, &pool), EINVAL, "SHMBUF_BUDGET is 'plenty'");
	unsetenv("SHMBUF_BUDGET");
}

TEST(a_node_that_does_not_exist_is_named)
{
	struct shmbuf_pool *pool = new_pool(
		(struct shmbuf_pool_options){ .placement = SHMBUF_PLACE_NODE, .near = 999 });
	struct shmbuf_buffer *refused;

	assert_fails(shmbuf_pool_alloc(pool, 1, &refused), EINVAL, "no NUMA node 999");
	shmbuf_pool_destroy(pool);
}

#define TAKEN_FDS 32

static void close_descriptors_and_open_files(void *unused)
{
	struct shmbuf_pool *pool = new_pool((struct shmbuf_pool_options){ 0 });
	struct shmbuf_buffer *buffer = allocate(pool, 64);
	static char text[8192], found[sizeof(text) + 1];
	const char *path = scratch_path("kept");

	(void)unused;
	memset(text, 'x', sizeof(text));
	for (int fd = 3; fd < 1024; fd++)
		close(fd);
	for (int fd = 3; fd < TAKEN_FDS; fd++)
		assert_int_equal(open(path, O_RDWR | O_CREAT, 0600), fd);
	assert_int_equal(pwrite(3, text, sizeof(text), 0), sizeof(text));

	pid_t child = fork();

	shmbuf_buffer_unref(buffer);
	if (child)
		child_join(child);
	shmbuf_pool_destroy(pool);
	for (int fd = 3; fd < TAKEN_FDS; fd++)
		assert_int_equal(pread(fd, found, sizeof(found), 0), sizeof(text));
	assert_memory_equal(found, text, sizeof(text));
	if (!child)
		_exit(0);
}

TEST(a_program_that_closes_every_descriptor_keeps_the_files_that_it_opens_next)
{
	scratch_path("kept"); /* so that this process makes, and removes, the folder */
	child_join(child_start(close_descriptors_and_open_files, NULL));
}

TEST(unknown_options_are_refused)
{
	struct shmbuf_pool_options later = { .reserved[3] = 1 }, misplaced = { .placement = 4 };
	struct shmbuf_pool *pool;

	assert_fails(shmbuf_pool_create(&later, &pool), ENOTSUP, "does not know");
	assert_fails(shmbuf_pool_default(&later, &pool), ENOTSUP, "does not know");
	assert_fails(shmbuf_pool_create(&misplaced, &pool), EINVAL, "unknown placement 4");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(random_blocks_never_overlap_and_all_come_back),
		cmocka_unit_test(freed_blocks_merge_and_the_last_one_freed_is_used_first),
		cmocka_unit_test(a_budget_is_an_error_with_the_sizes_and_idle_segments_make_room),
		cmocka_unit_test(more_than_the_machine_has_is_an_error_whatever_the_budget),
		cmocka_unit_test(idle_segments_past_the_cache_limit_go),
		cmocka_unit_test(a_small_block_does_not_keep_a_large_segment),
		cmocka_unit_test(a_large_segment_is_committed_whole),
		cmocka_unit_test(a_pool_goes_with_its_last_buffer),
		cmocka_unit_test(a_block_held_across_a_fork_comes_back_when_the_child_has_gone),
		cmocka_unit_test(threads_share_a_pool),
		cmocka_unit_test(the_environment_gives_the_default_budget),
		cmocka_unit_test(a_node_that_does_not_exist_is_named),
		cmocka_unit_test(
			a_program_that_closes_every_descriptor_keeps_the_files_that_it_opens_next),
		cmocka_unit_test(unknown_options_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
