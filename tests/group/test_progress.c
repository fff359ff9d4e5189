/* What happens to a group while a rank makes no call, and whom a timeout blames. */
#include "ipc/group/group_private.h"
#include "tests/faults/faults_support.h"
#include "tests/group/ranks.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define LARGE 300007
#define SHORT_TIMEOUT 0.5

static struct {
	_Atomic int ready, done;
	_Atomic pid_t culprit;
} *shared;

static int begin(void **state)
{
	(void)state;
	shared = shared_memory(sizeof(*shared));
	new_group_name();
	return 0;
}

#define AWAIT(condition)                                                                           \
	for (int64_t end = now_ns() + (int64_t)PATIENCE * NS_PER_S; !(condition); usleep(500))     \
	assert_true(now_ns() < end)

static int count_segments(void)
{
	return count_mappings("shmbuf-segment");
}

static enum {
	WHILE_IDLE,
	WHILE_WAITING
} how;

static bool note_unmapping(void)
{
	shared->done = count_segments() == group_size;
	return false;
}

/* In the end rank 0 maps only the control blocks. */
static void drop_a_segment(void)
{
	struct shmbuf_group *group = join();

	check_all_reduce(group, LARGE, IN_POOL);
	shmbuf_pool_trim(NULL);
	if (my_rank == 0 && how == WHILE_WAITING) {
		shmbuf_set_interrupt_check(note_unmapping);
	} else if (my_rank == 0) {
		AWAIT(count_segments() == group_size);
		shared->done = true;
	} else {
		AWAIT(shared->done);
	}
	check_all_reduce(group, 10, PRIVATE);
	shmbuf_set_interrupt_check(NULL);
	check_all_reduce(group, LARGE, IN_POOL);
}

TEST(a_dropped_segment_is_unmapped_with_no_call_by_its_owner)
{
	for (how = WHILE_IDLE; how <= WHILE_WAITING; how++) {
		begin(NULL);

		pid_t ranks[] = { start_rank(0, 2, drop_a_segment),
				  start_rank(1, 2, drop_a_segment) };

		child_join(ranks[0]);
		child_join(ranks[1]);
	}
}

static void outlive_a_peer(struct shmbuf_group *group)
{
	check_all_reduce(group, LARGE, IN_POOL);
	if (my_rank)
		return;
	shmbuf_pool_trim(NULL);
	AWAIT(count_segments() == group_size);
	assert_fails(shmbuf_group_barrier(group, PATIENCE), EOWNERDEAD, "has closed");
}

TEST(the_segments_of_a_rank_that_has_left_are_unmapped)
{
	on_ranks(2, outlive_a_peer);
}

static void announce_to_an_idle_rank(struct shmbuf_group *group)
{
	struct shmbuf_tensor tensor = input_of(my_rank, 0, SHMBUF_FLOAT32, LARGE, IN_POOL);
	int before = count_segments();

	assert_ok(shmbuf_group_barrier(group, PATIENCE));
	if (my_rank) {
		assert_ok(group_enter(group));
		assert_ok(group_announce(group, tensor.buffer->segment, PATIENCE));
		group_leave(group);
		AWAIT(shared->done);
	} else {
		AWAIT(count_segments() == before + 1);
		shared->done = true;
	}
}

TEST(descriptors_do_not_lie_in_the_sockets_of_an_idle_rank)
{
	on_ranks(2, announce_to_an_idle_rank);
}

static void assert_blames(int result, int rank)
{
	char ending[64];

	snprintf(ending, sizeof(ending), "waiting for rank %d (pid %d)", rank, shared->culprit);
	assert_fails(result, ETIMEDOUT, ending);
	assert_string_equal(strstr(shmbuf_last_error(), ending), ending);
	assert_int_equal(shmbuf_last_lost_rank().rank, rank);
	assert_int_equal(shmbuf_last_lost_rank().pid, shared->culprit);
}

static bool note_waiting(void)
{
	shared->ready++;
	return false;
}

/* Ranks 1 and 2 have a group of their own, to which rank 2 never comes. */
static void wait_in_another_group(struct shmbuf_group *group)
{
	char name[sizeof(group_name) + 8];
	struct shmbuf_group *pair;

	if (my_rank == 0) {
		AWAIT(shared->ready);
		assert_blames(shmbuf_group_barrier(group, SHORT_TIMEOUT), 2);
		shared->done = true;
		return;
	}
	if (my_rank == 2)
		shared->culprit = getpid();
	snprintf(name, sizeof(name), "%s-pair", group_name);
	assert_ok(shmbuf_group_join(name, my_rank - 1, 2, PATIENCE, &pair));
	shmbuf_set_interrupt_check(note_waiting);
	if (my_rank == 2)
		AWAIT(shared->done);
	assert_ok(shmbuf_group_barrier(pair, PATIENCE));
}

TEST(a_rank_that_waits_in_another_group_is_not_blamed)
{
	on_ranks(3, wait_in_another_group);
}

/* Rank 1 fills its socket to rank 2, which is stopped, but has posted the phase. */
static void wait_for_a_socket(void)
{
	struct shmbuf_group *group = join();
	struct control record = { .kind = CONTROL_FORGET };
	int err = 0;

	if (my_rank == 2) {
		next_header(group)->phase = group->phase + 1;
		raise(SIGSTOP);
	}
	AWAIT(shared->culprit);
	shmbuf_set_interrupt_check(my_rank ? note_waiting : NULL);
	if (my_rank == 0) {
		AWAIT(shared->ready);
		err = shmbuf_group_barrier(group, SHORT_TIMEOUT);
	}
	if (my_rank == 1)
		assert_ok(group_enter(group));
	while (!err)
		err = group_send(group, 2, record, -1, PATIENCE);
	assert_blames(err, 2);
}

TEST(a_rank_that_waits_for_a_stopped_ones_socket_is_not_blamed)
{
	pid_t ranks[3];

	for (int rank = 0; rank < 3; rank++)
		ranks[rank] = start_rank(rank, 3, wait_for_a_socket);
	assert_int_equal(waitpid(ranks[2], NULL, WUNTRACED), ranks[2]);
	shared->culprit = ranks[2];
	child_join(ranks[0]);
	child_join(ranks[1]);
	child_kill(ranks[2]);
}

static void join_for_ever(void)
{
	shmbuf_set_interrupt_check(note_waiting);
	join();
}

static bool has_been_admitted(pid_t pid)
{
	struct shmbuf_status status;

	if (shmbuf_status_read(pid, 0, &status))
		return false;

	bool admitted = status.ranks.count && status.ranks.items[0].group;

	shmbuf_status_release(&status);
	return admitted;
}

/* Rank 2 connects too, but rank 0 never sees it. */
static void join_behind_a_stopped_rank_0(void)
{
	struct shmbuf_group *group;
	int err =
		shmbuf_group_join(group_name, my_rank, 3, my_rank == 1 ? 2 : SHORT_TIMEOUT, &group);

	assert_blames(err, 0);
}

TEST(joining_blames_a_stopped_rank_0_and_not_those_that_it_has_yet_to_admit)
{
	pid_t first = shared->culprit = start_rank(0, 3, join_for_ever);

	AWAIT(shared->ready);

	pid_t second = start_rank(1, 3, join_behind_a_stopped_rank_0);

	AWAIT(has_been_admitted(second));
	assert_int_equal(kill(first, SIGSTOP), 0);
	assert_int_equal(waitpid(first, NULL, WUNTRACED), first);
	child_join(start_rank(2, 3, join_behind_a_stopped_rank_0));
	child_join(second);
	child_kill(first);
}

/* The kernel counts for all processes of a user, so these alone must be past the limit. */
static void use_up_descriptors_in_flight(void)
{
	int ends[2], fd = open("/dev/null", O_RDONLY);

	assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends), 0);
	for (int i = 0; i <= 64; i++)
		assert_ok(control_send(ends[0], (struct control){ 0 }, fd));
	assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 64, 64 }), 0);
	assert_int_equal(control_send(ends[0], (struct control){ 0 }, fd), -ETOOMANYREFS);
}

static int impatient_rank;

static void meet_the_limit(struct shmbuf_group *group)
{
	struct shmbuf_tensor tensor = input_of(my_rank, 0, SHMBUF_FLOAT32, LARGE, IN_POOL);

	if (my_rank == 1)
		use_up_descriptors_in_flight();
	assert_ok(shmbuf_group_barrier(group, PATIENCE));
	assert_fails(shmbuf_group_all_reduce(group, &tensor, NULL,
					     my_rank == impatient_rank ? SHORT_TIMEOUT : PATIENCE),
		     ETIMEDOUT, "descriptors in flight");
	assert_int_equal(shmbuf_last_lost_rank().rank, 1);
}

/* Root is exempt from the limit. */
static void meet_the_limit_as_a_user(void *unused)
{
	(void)unused;
	assert_true(geteuid() || !setuid(65534));
	for (impatient_rank = 0; impatient_rank < 2; impatient_rank++)
		on_ranks(2, meet_the_limit);
}

static void try_to_leave_root(void *unused)
{
	(void)unused;
	shared->ready = geteuid() || !setuid(65534);
}

TEST(every_rank_is_told_of_the_limit_on_descriptors_in_flight)
{
	child_join(child_start(try_to_leave_root, NULL));
	if (!shared->ready)
		skip();
	child_join(child_start(meet_the_limit_as_a_user, NULL));
}

#define FRESH(test) cmocka_unit_test_setup(test, begin)

int main(void)
{
	const struct CMUnitTest tests[] = {
		FRESH(a_dropped_segment_is_unmapped_with_no_call_by_its_owner),
		FRESH(the_segments_of_a_rank_that_has_left_are_unmapped),
		FRESH(descriptors_do_not_lie_in_the_sockets_of_an_idle_rank),
		FRESH(a_rank_that_waits_in_another_group_is_not_blamed),
		FRESH(a_rank_that_waits_for_a_stopped_ones_socket_is_not_blamed),
		FRESH(joining_blames_a_stopped_rank_0_and_not_those_that_it_has_yet_to_admit),
		FRESH(every_rank_is_told_of_the_limit_on_descriptors_in_flight),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
