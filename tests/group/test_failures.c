/* What each rank is told when another disagrees, leaves, stops or dies. */
#include "ipc/common/rendezvous.h"
#include "ipc/group/group_private.h"
#include "shmbuf/base/process.h"
#include "tests/faults/faults_support.h"
#include "tests/group/ranks.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define F32 SHMBUF_FLOAT32
#define LARGE 300007
#define BRIEF 0.05

static struct {
	_Atomic int ready, done;
	_Atomic pid_t victim;
} *shared;

static int victim_rank;
static enum memory memory;

static int begin(void **state)
{
	(void)state;
	shared = shared_memory(sizeof(*shared));
	new_group_name();
	return 0;
}

static void await_count(_Atomic int *counter, int count)
{
	for (int64_t end = now_ns() + (int64_t)PATIENCE * NS_PER_S; *counter < count; usleep(200))
		assert_true(now_ns() < end);
}

static void stop(pid_t child)
{
	assert_int_equal(kill(child, SIGSTOP), 0);
	assert_int_equal(waitpid(child, NULL, WUNTRACED), child);
}

static void assert_lost(int result, int code, int rank, pid_t pid)
{
	char who[64];

	snprintf(who, sizeof(who), pid ? "rank %d (pid %d)" : "rank %d", rank, pid);
	assert_fails(result, code, who);
	assert_int_equal(shmbuf_last_lost_rank().rank, rank);
	assert_int_equal(shmbuf_last_lost_rank().pid, pid);
	assert_int_equal(shmbuf_last_lost_rank().reserved[0] | shmbuf_last_lost_rank().reserved[1],
			 0);
}

static void disagree(struct shmbuf_group *group)
{
	bool odd = my_rank == 2;
	struct shmbuf_tensor tensor = input_of(my_rank, 0, F32, LARGE, IN_POOL), other = tensor;
	struct shmbuf_tensor residual = { 0 }, stack = { 0 };
	struct shmbuf_reduce_options mean = { .op = odd },
				     scaled = { .has_scale = odd, .scale = 2 };
	struct shmbuf_reduce_options coded = { .codec = odd ? "threshold:2" : "threshold:1",
					       .residual = &residual };

	other.shape[0] = odd ? 5 : LARGE;
	assert_fails(shmbuf_group_all_reduce(group, &other, NULL, PATIENCE), EINVAL,
		     "rank 0 called all_reduce (sum) of float32 (300007,), but rank 2 called "
		     "all_reduce (sum) of float32 (5,)");
	assert_fails(shmbuf_group_all_gather(group, &stack, &other, NULL, PATIENCE), EINVAL,
		     "(5,)");
	assert_null(stack.buffer);
	other = tensor;
	other.dtype = odd ? SHMBUF_INT32 : F32;
	assert_fails(shmbuf_group_all_reduce(group, &other, NULL, PATIENCE), EINVAL, "int32");
	assert_ok(shmbuf_tensor_reshape(&other, &tensor, 2,
					(int64_t[]){ odd ? 1 : -1, odd ? -1 : 1 }, SHMBUF_C_ORDER));
	assert_fails(shmbuf_group_all_reduce(group, &other, NULL, PATIENCE), EINVAL, "(1, 300007)");
	assert_fails(shmbuf_group_all_reduce(group, &tensor, &mean, PATIENCE), EINVAL, "(mean)");
	assert_fails(shmbuf_group_all_reduce(group, &tensor, &scaled, PATIENCE), EINVAL, "scale 2");
	assert_fails(shmbuf_group_all_reduce(group, &tensor, &coded, PATIENCE), EINVAL,
		     "threshold:2");
	assert_null(residual.buffer);
	assert_fails(shmbuf_group_broadcast(group, &tensor, odd, NULL, PATIENCE), EINVAL, "root 1");
	assert_fails(odd ? shmbuf_group_barrier(group, PATIENCE)
			 : shmbuf_group_broadcast(group, &tensor, 0, NULL, PATIENCE),
		     EINVAL, "rank 2 called barrier");
	assert_holds(&tensor, input_of(my_rank, 0, F32, LARGE, PRIVATE));
	check_all_reduce(group, LARGE, IN_POOL);
}

TEST(ranks_that_disagree_all_fail_and_nothing_changes)
{
	on_ranks(4, disagree);
}

static void decline(struct shmbuf_group *group)
{
	struct shmbuf_tensor good = input_of(my_rank, 0, F32, 8, PRIVATE), bad[5], unset = { 0 };
	static const char *const reasons[] = { "read-only", "handed over", "encoded", "bits16",
					       "" };

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		bad[i] = good;
	bad[0].flags = SHMBUF_READ_ONLY;
	bad[1].flags = SHMBUF_SPENT;
	assert_ok(shmbuf_encode(&bad[2], &good, "int8", NULL));
	bad[3].dtype = SHMBUF_BITS16;
	bad[3].shape[0] = 4;
	bad[4].strides[0] = 0;
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		assert_fails(
			shmbuf_group_all_reduce(group, my_rank ? &bad[i] : &good, NULL, PATIENCE),
			my_rank && i == 1 ? EBADF : EINVAL, reasons[i]);
		assert_true(my_rank || strstr(shmbuf_last_error(), "rank 1 of the group"));
	}
	assert_fails(shmbuf_group_all_reduce(group, &unset, NULL, PATIENCE), EINVAL, "unset");
	assert_fails(shmbuf_group_broadcast(group, &good, 2, NULL, PATIENCE), EINVAL, "root is 2");
	assert_fails(shmbuf_group_all_gather(group, &good, &good, NULL, PATIENCE), EINVAL,
		     "must be float32 (2, 8)");

	struct shmbuf_reduce_options later = { .reserved[2] = my_rank }, unknown = { .op = 7 };

	assert_fails(shmbuf_group_all_reduce(group, &good, &later, PATIENCE),
		     my_rank ? ENOTSUP : EINVAL, "reserved");
	assert_fails(shmbuf_group_reduce(group, &good, &good, 0, &later, PATIENCE),
		     my_rank ? ENOTSUP : EINVAL, "reserved");
	assert_fails(shmbuf_group_all_reduce(group, &good, &unknown, PATIENCE), EINVAL,
		     "unknown reduction 7");
	assert_fails(shmbuf_group_reduce(group, NULL, &good, 0, NULL, PATIENCE), EINVAL, "NULL");
	assert_fails(shmbuf_group_all_gather(group, NULL, &good, NULL, PATIENCE), EINVAL, "NULL");
	check_all_reduce(group, 8, PRIVATE);
}

TEST(a_bad_argument_on_one_rank_fails_the_call_on_all)
{
	on_ranks(2, decline);
}

/* Sums of zeros never overflow, however often they are taken. */
static int reduce_until_failure(struct shmbuf_group *group, struct shmbuf_tensor *tensor,
				double timeout)
{
	int err;

	memset(tensor->data, 0, shmbuf_tensor_nbytes(tensor));
	assert_ok(shmbuf_group_all_reduce(group, tensor, NULL, PATIENCE));
	shared->ready++;
	while (!(err = shmbuf_group_all_reduce(group, tensor, NULL, timeout)))
		;
	return err;
}

static void outlive_and_regroup(void)
{
	struct shmbuf_tensor tensor = input_of(my_rank, 0, F32, LARGE, memory);
	struct shmbuf_group *group = join();
	int err = reduce_until_failure(group, &tensor, SHMBUF_FOREVER);

	assert_lost(err, EOWNERDEAD, victim_rank, shared->victim);
	assert_lost(shmbuf_group_barrier(group, PATIENCE), EOWNERDEAD, victim_rank, shared->victim);
	shmbuf_group_close(group);
	my_rank -= my_rank > victim_rank;
	group_size--;
	check_all_reduce(join(), LARGE, memory);
}

TEST(survivors_learn_who_died_and_form_a_new_group_of_that_name)
{
	for (int turn = 0; turn < 4; turn++) {
		pid_t ranks[4];

		begin(NULL);
		victim_rank = turn;
		memory = turn % 2;
		for (int rank = 0; rank < 4; rank++)
			ranks[rank] = start_rank(rank, 4, outlive_and_regroup);
		shared->victim = ranks[victim_rank];
		await_count(&shared->ready, 4);
		child_kill(ranks[victim_rank]);
		for (int rank = 0; rank < 4; rank++)
			if (rank != victim_rank)
				child_join(ranks[rank]);
	}
}

/* Only rank 0 has a timeout. */
static void wait_for_the_stopped(void)
{
	struct shmbuf_tensor tensor = input_of(my_rank, 0, F32, 10, PRIVATE);
	struct shmbuf_group *group = join();

	if (my_rank == 2)
		raise(SIGSTOP);
	else
		await_count(&shared->ready, 1);
	assert_lost(shmbuf_group_all_reduce(group, &tensor, NULL, my_rank ? SHMBUF_FOREVER : 0.3),
		    ETIMEDOUT, 2, shared->victim);
	shared->done++;
	shmbuf_group_close(group);
	check_all_reduce(join(), LARGE, IN_POOL);
}

TEST(a_timeout_names_the_stopped_rank_to_all_and_to_itself)
{
	pid_t ranks[] = { start_rank(0, 3, wait_for_the_stopped),
			  start_rank(1, 3, wait_for_the_stopped),
			  start_rank(2, 3, wait_for_the_stopped) };

	shared->victim = ranks[2];
	assert_int_equal(waitpid(ranks[2], NULL, WUNTRACED), ranks[2]);
	shared->ready++;
	await_count(&shared->done, 2);
	kill(ranks[2], SIGCONT);
	for (int rank = 0; rank < 3; rank++)
		child_join(ranks[rank]);
}

static void reuse_after_timeout(void)
{
	struct shmbuf_tensor tensor = input_of(my_rank, 0, F32, 10 * LARGE, IN_POOL);
	struct shmbuf_tensor fresh = input_of(my_rank, 1, F32, 10 * LARGE, PRIVATE);

	assert_fails(reduce_until_failure(join(), &tensor, my_rank ? SHMBUF_FOREVER : BRIEF),
		     ETIMEDOUT, "waiting for rank 1");
	assert_ok(shmbuf_tensor_copy(&tensor, &fresh, NULL));
	shared->done++;
	await_count(&shared->done, 2);
	assert_holds(&tensor, fresh);
}

TEST(a_rank_stopped_in_mid_sum_writes_nothing_when_it_resumes)
{
	for (int turn = 0; turn < 3; turn++) {
		begin(NULL);

		pid_t ranks[] = { start_rank(0, 2, reuse_after_timeout),
				  start_rank(1, 2, reuse_after_timeout) };

		await_count(&shared->ready, 2);
		usleep(random_below(3000));
		stop(ranks[1]);
		await_count(&shared->done, 1);
		kill(ranks[1], SIGCONT);
		child_join(ranks[0]);
		child_join(ranks[1]);
	}
}

static struct shmbuf_group *own_group;
static char *guard_page;
static int sixths; /* where in rank 1's tensor that page is */

/* Rank 1, in mid-round: stay until the others have finished theirs and rank 0 has left. */
static void stall(int signal_number)
{
	uint32_t next = own_group->phase + 1;

	(void)signal_number;
	FOR_EACH_PEER(rank, own_group)
		while (own_group->members[rank].control->headers[next % 2].phase != next)
			usleep(200);
	shared->ready = 1;
	while (!shared->done)
		usleep(200);
	mprotect(guard_page, getpagesize(), PROT_READ | PROT_WRITE);
}

/* Rank 2 pauses in its wait, then rank 0 leaves, and rank 2 goes on when rank 1 has returned. */
static bool leave_or_pause(void)
{
	if (my_rank == 2 && shared->ready == 1) {
		shared->ready = 2;
		await_count(&shared->done, 2);
	}
	return my_rank == 0 && shared->ready == 2;
}

static void change_a_tensor_under_a_reader(struct shmbuf_group *group)
{
	struct shmbuf_tensor tensor = input_of(my_rank, 0, F32, LARGE, IN_POOL);
	char *place = (char *)tensor.data + shmbuf_tensor_nbytes(&tensor) * sixths / 6;

	shmbuf_set_num_threads(1);
	shmbuf_set_interrupt_check(leave_or_pause);
	if (my_rank == 1) {
		own_group = group;
		guard_page = place - (uintptr_t)place % getpagesize();
		sigaction(SIGSEGV, &(struct sigaction){ .sa_handler = stall }, NULL);
		assert_int_equal(mprotect(guard_page, getpagesize(), PROT_NONE), 0);
	}

	int err = shmbuf_group_all_reduce(group, &tensor, NULL, PATIENCE);

	memset(tensor.data, 0, shmbuf_tensor_nbytes(&tensor));
	shared->done++;
	assert_fails(err, my_rank ? EOWNERDEAD : EINTR, "interrupted");
}

/* The first third of rank 1's tensor is gathered from rank 0, and the second is its own sum. */
TEST(what_was_read_from_a_rank_that_has_left_is_not_taken_for_a_result)
{
	for (sixths = 1; sixths <= 3; sixths += 2) {
		begin(NULL);
		on_ranks(3, change_a_tensor_under_a_reader);
	}
}

static void close_early(struct shmbuf_group *group)
{
	if (my_rank != 1)
		assert_fails(shmbuf_group_barrier(group, SHMBUF_FOREVER), EOWNERDEAD, "has closed");
}

TEST(a_rank_that_closes_is_not_waited_for)
{
	on_ranks(3, close_early);
}

static bool always(void)
{
	return true;
}

static void interrupt_one(struct shmbuf_group *group)
{
	if (my_rank == 0)
		shmbuf_set_interrupt_check(always);
	if (my_rank == 2)
		await_count(&shared->done, 2);
	assert_fails(shmbuf_group_barrier(group, SHMBUF_FOREVER), my_rank ? EOWNERDEAD : EINTR,
		     my_rank ? "gave up: the wait was interrupted" : "interrupted");
	shared->done++;
}

TEST(an_interrupted_rank_ends_the_group)
{
	on_ranks(3, interrupt_one);
}

static void *shut_down_when_busy(void *context)
{
	struct shmbuf_group *group = context;

	while (group->user != USER_CALL)
		usleep(200);
	assert_fails(shmbuf_group_barrier(group, PATIENCE), EBUSY, "another thread");
	shmbuf_group_shutdown(group);
	return NULL;
}

static void shut_down_from_a_thread(struct shmbuf_group *group)
{
	pthread_t thread;

	if (my_rank) {
		await_count(&shared->done, 1);
		return;
	}
	assert_int_equal(pthread_create(&thread, NULL, shut_down_when_busy, group), 0);
	assert_fails(shmbuf_group_barrier(group, SHMBUF_FOREVER), EBADF, "is closed");
	pthread_join(thread, NULL);
	assert_fails(shmbuf_group_barrier(group, SHMBUF_FOREVER), EBADF, "is closed");
	shared->done++;
}

TEST(another_thread_cannot_call_but_can_shut_down)
{
	on_ranks(2, shut_down_from_a_thread);
}

static void die_leaving_a_child(struct shmbuf_group *group)
{
	if (my_rank == 0) {
		assert_fails(shmbuf_group_barrier(group, PATIENCE), EOWNERDEAD, "died");
		shared->done++;
		return;
	}
	if (!fork()) {
		shared->ready += shmbuf_group_barrier(group, PATIENCE) == -EBADF;
		shmbuf_group_close(group);
		await_count(&shared->done, 1);
	}
	await_count(&shared->ready, 1);
	_exit(0);
}

TEST(a_forked_child_has_no_part_in_the_group_and_hides_no_death)
{
	on_ranks(2, die_leaving_a_child);
}

static void point_outside_the_segment(struct shmbuf_group *group)
{
	struct shmbuf_tensor tensor = input_of(my_rank, 0, F32, LARGE, IN_POOL);
	struct shmbuf_tensor stack = { 0 };

	assert_ok(shmbuf_group_all_gather(group, &stack, &tensor, NULL, PATIENCE));
	if (my_rank == 0) {
		assert_fails(shmbuf_group_all_gather(group, &stack, &tensor, NULL, PATIENCE),
			     EOWNERDEAD, "is broken");
		return;
	}

	struct location location = next_header(group)->location;
	struct phase_header *header = next_header(group);

	header->flags = 0;
	header->signature = (struct signature){ COLLECTIVE_ALL_GATHER, .dtype = F32, .rank = 1,
						.scale = 1, .shape = { LARGE } };
	assert_ok(group_advance(group, PATIENCE));
	location.offset = GIB;
	next_header(group)->location = location;
	group_advance(group, PATIENCE);
}

TEST(a_peer_that_points_outside_its_segment_is_refused)
{
	on_ranks(2, point_outside_the_segment);
}

static int expected_code;
static const char *expected_text;

static void fail_to_join(void)
{
	struct shmbuf_group *group;

	assert_fails(shmbuf_group_join(group_name, my_rank, group_size, PATIENCE, &group),
		     expected_code, expected_text);
}

TEST(joining_names_who_is_missing)
{
	struct shmbuf_group *group;

	assert_lost(shmbuf_group_join(group_name, 1, 3, BRIEF, &group), ETIMEDOUT, 0, 0);
	assert_fails(shmbuf_group_join(group_name, 0, 3, BRIEF, &group), ETIMEDOUT,
		     "waiting for rank 1, rank 2");
	expected_code = ETIMEDOUT;
	expected_text = "rank 1 of the group";

	pid_t first = start_rank(0, 3, fail_to_join);

	/* If rank 0 is slow to answer, it is the one that is missing. */
	for (;;) {
		assert_int_equal(shmbuf_group_join(group_name, 1, 3, 0.3, &group), -ETIMEDOUT);
		if (shmbuf_last_lost_rank().rank != 0)
			break;
		if (waitpid(first, NULL, WNOHANG))
			first = start_rank(0, 3, fail_to_join);
	}
	assert_int_equal(shmbuf_last_lost_rank().rank, 2);
	child_join(first);
}

TEST(ranks_that_disagree_on_the_size_or_a_number_fail_to_join)
{
	expected_code = EINVAL;
	expected_text = "rank 0 says 3, and rank 1 says 2";

	pid_t pair[] = { start_rank(0, 3, fail_to_join), start_rank(1, 2, fail_to_join) };

	child_join(pair[0]);
	child_join(pair[1]);
	expected_text = "as rank 1";

	pid_t trio[] = { start_rank(0, 3, fail_to_join), start_rank(1, 3, fail_to_join),
			 start_rank(1, 3, fail_to_join) };

	for (int i = 0; i < 3; i++)
		child_join(trio[i]);
}

static bool note_waiting(void)
{
	shared->ready++;
	return false;
}

static void join_and_reduce(void)
{
	check_all_reduce(join(), 10, PRIVATE);
}

/* Rank 0 is stopped while rank 1 gives up and comes again, so it finds both connections at once. */
TEST(a_rank_that_tries_again_is_not_taken_for_a_second_one)
{
	pid_t first = start_rank(0, 3, join_and_reduce);
	struct shmbuf_group *group;
	char address[sizeof(group_name) + 8];

	snprintf(address, sizeof(address), "group:%s", group_name);
	fd_close(rendezvous_connect(address, &(struct deadline){ .timeout = PATIENCE }));
	stop(first);
	assert_fails(shmbuf_group_join(group_name, 1, 3, BRIEF, &group), ETIMEDOUT, "rank 0");
	shmbuf_set_interrupt_check(note_waiting);

	pid_t second = start_rank(1, 3, join_and_reduce);

	shmbuf_set_interrupt_check(NULL);
	await_count(&shared->ready, 1);
	kill(first, SIGCONT);
	await_count(&shared->ready, 3);
	child_join(start_rank(2, 3, join_and_reduce));
	child_join(first);
	child_join(second);
}

TEST(joining_checks_its_arguments)
{
	char long_name[SHMBUF_MAX_GROUP_NAME + 2] = "";
	struct shmbuf_group *group;

	assert_fails(shmbuf_group_join("", 0, 2, PATIENCE, &group), EINVAL, "needs a name");
	assert_fails(shmbuf_group_join("a", 2, 2, PATIENCE, &group), EINVAL, "no rank 2");
	assert_fails(shmbuf_group_join("a", 0, 0, PATIENCE, &group), EINVAL, "no rank 0");
	assert_fails(shmbuf_group_join("a", 0, 65, PATIENCE, &group), E2BIG, "limit of 64");
	memset(long_name, 'n', SHMBUF_MAX_GROUP_NAME);
	assert_fails(shmbuf_group_join(long_name, 0, 2, 0, &group), ETIMEDOUT, "rank 1");
	long_name[SHMBUF_MAX_GROUP_NAME] = 'n';
	assert_fails(shmbuf_group_join(long_name, 0, 2, 0, &group), E2BIG, "limit of 193");
}

#define FRESH(test) cmocka_unit_test_setup(test, begin)

int main(void)
{
	const struct CMUnitTest tests[] = {
		FRESH(ranks_that_disagree_all_fail_and_nothing_changes),
		FRESH(a_bad_argument_on_one_rank_fails_the_call_on_all),
		FRESH(survivors_learn_who_died_and_form_a_new_group_of_that_name),
		FRESH(a_timeout_names_the_stopped_rank_to_all_and_to_itself),
		FRESH(a_rank_stopped_in_mid_sum_writes_nothing_when_it_resumes),
		FRESH(what_was_read_from_a_rank_that_has_left_is_not_taken_for_a_result),
		FRESH(a_rank_that_closes_is_not_waited_for),
		FRESH(an_interrupted_rank_ends_the_group),
		FRESH(another_thread_cannot_call_but_can_shut_down),
		FRESH(a_forked_child_has_no_part_in_the_group_and_hides_no_death),
		FRESH(a_peer_that_points_outside_its_segment_is_refused),
		FRESH(joining_names_who_is_missing),
		FRESH(ranks_that_disagree_on_the_size_or_a_number_fail_to_join),
		FRESH(a_rank_that_tries_again_is_not_taken_for_a_second_one),
		FRESH(joining_checks_its_arguments),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
