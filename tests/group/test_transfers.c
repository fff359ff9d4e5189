/* Calls on parts and messages, sends and receives, and asynchronous calls. */
#include "ipc/group/group_private.h"
#include "tests/faults/faults_support.h"
#include "tests/group/trials.h"

#include <signal.h>
#include <unistd.h>

#define F32 SHMBUF_FLOAT32
#define LARGE 300007

static void random_trials(struct shmbuf_group *group)
{
	static const int64_t scales[] = { 9, 9000, 200000 };
	int rounds = (int)effort(group_size <= 3 ? 3 : 1, 30);

	shmbuf_set_num_threads(1 + my_rank % 3);
	for (int seed = 0; seed < rounds * TRIAL_KINDS; seed++) {
		int64_t scale = scales[random_below(group_size <= 3 ? 3 : 2)];
		struct trial trial = { seed % TRIAL_KINDS, seed, (int64_t)random_below(scale),
				       (random_below(MEMORY_KINDS) + my_rank) % MEMORY_KINDS,
				       (random_below(4) + my_rank) % 3 == 0 };

		group->oversubscribed = random_below(2);
		group->cpus_per_rank = 1 + random_below(3);
		check_trial(group, trial, SHMBUF_CPU);
	}
}

TEST(every_call_gives_the_right_bits_on_every_route)
{
	for (int size = 1; size <= TRIAL_RANKS; size += size < 3 ? 1 : 6) {
		random_u64();
		on_ranks(size, random_trials);
	}
}

static struct shmbuf_tensor window(const struct shmbuf_tensor *vector, int64_t first, int64_t count)
{
	struct shmbuf_tensor view;

	assert_ok(shmbuf_tensor_wrap(&view, (float *)vector->data + first, F32, 1, &count));
	return view;
}

static void exchange_within_one_array(struct shmbuf_group *group)
{
	for (int turn = 0; turn < 6; turn++) {
		int64_t count = turn % 2 ? LARGE : 10, shift = turn / 2 * count / 2;
		struct shmbuf_tensor all = input_of(my_rank, 0, F32, 3 * count, PRIVATE);
		struct shmbuf_tensor parts[] = { window(&all, 0, count),
						 window(&all, count, count) };
		struct shmbuf_tensor outs[] = { window(&all, shift, count),
						window(&all, shift + count, count) };

		assert_ok(shmbuf_group_all_to_all(group, outs, parts, NULL, PATIENCE));
		for (int rank = 0; rank < 2; rank++) {
			struct shmbuf_tensor sent = input_of(rank, 0, F32, 3 * count, PRIVATE);

			assert_holds(&outs[rank], window(&sent, my_rank * count, count));
			shmbuf_tensor_release(&sent);
		}
		shmbuf_tensor_release(&all);
	}
}

TEST(parts_may_overlap_the_outputs_in_any_way)
{
	on_ranks(2, exchange_within_one_array);
}

static void get_parts_wrong(struct shmbuf_group *group)
{
	struct shmbuf_tensor part = input_of(my_rank, 0, F32, LARGE, PRIVATE);
	struct shmbuf_tensor parts[] = { part, part, part }, outs[3] = { 0 };
	struct shmbuf_reduce_options coded = { .codec = "int8" };

	parts[0].shape[0] -= my_rank == 1;
	assert_fails(shmbuf_group_all_to_all(group, outs, parts, NULL, PATIENCE), EINVAL,
		     "rank 0 sends 300007 elements to rank 1, which expects 300006");
	assert_null(outs[2].buffer);
	assert_fails(shmbuf_group_reduce_scatter(group, outs, parts, NULL, PATIENCE), EINVAL,
		     "rank 1 sends 300006 elements to rank 0");
	assert_fails(shmbuf_group_reduce_scatter(group, outs, parts, &coded, PATIENCE), EINVAL,
		     "no codec");
	assert_fails(shmbuf_group_gather(group, outs, &part, my_rank / 2, NULL, PATIENCE), EINVAL,
		     "rank 2 called gather of float32 parts with root 1");
	assert_fails(shmbuf_group_gather(group, NULL, &part, 0, NULL, PATIENCE), EINVAL, "NULL");
	assert_fails(shmbuf_group_scatter(group, &part, NULL, 1, NULL, PATIENCE), EINVAL, "NULL");
	assert_fails(shmbuf_group_scatter(group, &part, parts, -1, NULL, PATIENCE), EINVAL,
		     "is -1");
	assert_fails(shmbuf_group_send(group, &part, 3, 0, NULL, PATIENCE), EINVAL, "no rank 3");
	assert_fails(shmbuf_group_recv(group, &part, -2, 0, NULL, PATIENCE), EINVAL, "no rank -2");
	assert_fails(shmbuf_group_recv(group, outs, 0, 0, NULL, PATIENCE), EINVAL, "unset");
	check_all_reduce(group, 10, PRIVATE);
}

TEST(a_mismatch_of_parts_fails_on_all_and_allocates_nothing)
{
	on_ranks(3, get_parts_wrong);
}

static _Atomic int *stage;
static enum trial_kind fatal_kind;

static void lose_rank_0(void)
{
	struct shmbuf_group *group = join();
	struct trial trial = { fatal_kind, 1, LARGE, PRIVATE, .is_async = my_rank == 2 };

	assert_ok(shmbuf_group_barrier(group, PATIENCE));
	if (my_rank == 0)
		_exit(0);
	trial_prepare(&trial, SHMBUF_CPU);

	int err;

	/* Rank 2 hears from rank 1 alone, and may get one tensor first. */
	do
		err = trial_run(&trial, group, SHMBUF_FOREVER);
	while (!err);
	assert_fails(err, EOWNERDEAD, "died");
	assert_int_equal(shmbuf_last_lost_rank().rank, 0);
	shmbuf_group_close(group);
}

TEST(every_call_names_a_dead_rank)
{
	for (fatal_kind = 0; fatal_kind < TRIAL_KINDS; fatal_kind++) {
		pid_t ranks[3];

		new_group_name();
		for (int rank = 0; rank < 3; rank++)
			ranks[rank] = start_rank(rank, 3, lose_rank_0);
		for (int rank = 0; rank < 3; rank++)
			child_join(ranks[rank]);
	}
}

static void send_and_leave(void)
{
	struct shmbuf_group *group = join();

	for (int tag = 0; tag < 2; tag++) {
		struct shmbuf_tensor tensor = input_of(my_rank, tag, F32, LARGE, STRIDED);

		assert_ok(shmbuf_group_send(group, &tensor, 0, tag, NULL, PATIENCE));
	}
	if (my_rank == 1) {
		shmbuf_group_close(group);
		shmbuf_pool_trim(NULL);
	}
	_exit(0);
}

TEST(what_a_rank_has_sent_outlives_its_close_or_death)
{
	new_group_name();

	pid_t senders[] = { start_rank(1, 3, send_and_leave), start_rank(2, 3, send_and_leave) };

	my_rank = 0;

	struct shmbuf_group *group = join();
	struct shmbuf_tensor out = input_of(0, 0, F32, LARGE, MISALIGNED);

	child_join(senders[0]);
	child_join(senders[1]);
	assert_eventually(group->members[1].hung_up && group->members[2].hung_up);
	for (int i = 0; i < 4; i++) {
		int from = shmbuf_group_recv(group, &out, SHMBUF_ANY_RANK, i < 2, NULL, PATIENCE);

		assert_in_range(from, 1, 2);
		assert_holds(&out, input_of(from, i < 2, F32, LARGE, PRIVATE));
	}
	assert_fails(shmbuf_group_recv(group, &out, SHMBUF_ANY_RANK, 0, NULL, PATIENCE), EOWNERDEAD,
		     "died");
	assert_int_equal(shmbuf_last_lost_rank().rank, 2);
	shmbuf_tensor_release(&out);
	shmbuf_group_close(group);
}

#define SENDS 3000

struct stream {
	struct shmbuf_group *group;
	int64_t tag;
};

static void *send_and_receive_many(void *context)
{
	const struct stream *stream = context;
	struct shmbuf_tensor tensor;
	int64_t number;

	assert_ok(shmbuf_tensor_wrap(&tensor, &number, SHMBUF_INT64, 0, NULL));
	for (number = 0; number < SENDS; number++)
		assert_ok(shmbuf_group_send(stream->group, &tensor, !my_rank, stream->tag, NULL,
					    PATIENCE));
	for (int64_t wanted = 0; wanted < SENDS; wanted++) {
		assert_int_equal(shmbuf_group_recv(stream->group, &tensor, !my_rank, stream->tag,
						   NULL, PATIENCE),
				 !my_rank);
		assert_int_equal(number, wanted);
	}
	return NULL;
}

static void transfer_beside_collectives(struct shmbuf_group *group)
{
	struct stream streams[] = { { group, -1 }, { group, INT64_MAX } };
	pthread_t threads[2];

	for (int i = 0; i < 2; i++)
		assert_int_equal(
			pthread_create(&threads[i], NULL, send_and_receive_many, &streams[i]), 0);
	for (int i = 0; i < 20; i++)
		check_all_reduce(group, 20000, i % 2);
	for (int i = 0; i < 2; i++)
		pthread_join(threads[i], NULL);
	assert_eventually(stats_of(NULL).live == 0);
}

TEST(threads_send_and_receive_beside_collectives_and_the_blocks_come_back)
{
	on_ranks(2, transfer_beside_collectives);
}

static int pass_barrier(struct shmbuf_group *group, void *calls)
{
	++*(_Atomic int *)calls;
	return shmbuf_group_barrier(group, SHMBUF_FOREVER);
}

static void close_with_work_pending(void)
{
	struct shmbuf_group *group = join();
	struct shmbuf_tensor out = input_of(0, 0, F32, 1, PRIVATE);
	struct shmbuf_work *works[3];
	_Atomic int calls = 0;

	if (my_rank) {
		assert_eventually(*stage);
		return;
	}
	assert_ok(shmbuf_group_start(group, pass_barrier, &calls, &works[0]));
	assert_ok(shmbuf_group_start(group, pass_barrier, &calls, &works[1]));
	assert_ok(shmbuf_group_start_recv(group, &out, 1, 0, NULL, SHMBUF_FOREVER, &works[2]));
	assert_eventually(calls == 1);
	assert_fails(shmbuf_work_wait(works[1], 0.01), ETIMEDOUT, "still running");
	assert_false(shmbuf_work_is_done(works[0]));
	shmbuf_group_close(group);
	assert_int_equal(calls, 2);
	for (int i = 0; i < 3; i++) {
		assert_true(shmbuf_work_is_done(works[i]));
		assert_fails(shmbuf_work_wait(works[i], 0), EBADF, "is closed");
		shmbuf_work_release(works[i]);
	}
	*stage = 1;
}

TEST(closing_ends_all_work_without_the_peers)
{
	stage = shared_memory(sizeof(*stage));
	new_group_name();

	pid_t ranks[] = { start_rank(0, 2, close_with_work_pending),
			  start_rank(1, 2, close_with_work_pending) };

	child_join(ranks[0]);
	child_join(ranks[1]);
}

static int do_nothing(struct shmbuf_group *group, void *context)
{
	(void)group, (void)context;
	return 0;
}

/* On a thread that waits for earlier work, this would hold that wait up. */
static int refuse_thread(struct shmbuf_group *group, void *thread)
{
	(void)group;
	return thread == __builtin_thread_pointer() ? -EDEADLK : 0;
}

TEST(a_wait_never_runs_work_that_was_started_after_its_own)
{
	struct shmbuf_group *group;
	char name[32];

	snprintf(name, sizeof(name), "own-work-%d", getpid());
	assert_ok(shmbuf_group_join(name, 0, 1, 60, &group));
	for (int i = 0; i < 300; i++) {
		struct shmbuf_work *first, *second;

		assert_ok(shmbuf_group_start(group, do_nothing, NULL, &first));
		assert_ok(shmbuf_group_start(group, refuse_thread, __builtin_thread_pointer(),
					     &second));
		assert_ok(shmbuf_work_wait(first, SHMBUF_FOREVER));
		assert_ok(shmbuf_work_wait(second, 60));
		shmbuf_work_release(first);
		shmbuf_work_release(second);
	}
	shmbuf_group_close(group);
}

static void receive_without_a_call(struct shmbuf_group *group)
{
	struct shmbuf_tensor tensor = input_of(my_rank, 0, F32, LARGE, PRIVATE);
	struct shmbuf_work *work = NULL;

	if (my_rank)
		assert_ok(shmbuf_group_start_recv(group, &tensor, 0, 0, NULL, PATIENCE, &work));
	assert_ok(shmbuf_group_barrier(group, PATIENCE));
	if (!my_rank)
		assert_ok(shmbuf_group_send(group, &tensor, 1, 0, NULL, PATIENCE));
	assert_eventually(!work || work->done);
	assert_holds(&tensor, input_of(0, 0, F32, LARGE, PRIVATE));
	shmbuf_work_release(work);
}

TEST(a_receive_that_was_begun_finishes_while_its_caller_is_elsewhere)
{
	on_ranks(2, receive_without_a_call);
}

static void send_a_broken_envelope(struct shmbuf_group *group)
{
	struct shmbuf_tensor tensor = input_of(0, 0, F32, 1, PRIVATE);

	if (my_rank) {
		assert_ok(shmbuf_group_send(group, &tensor, 0, 0, NULL, PATIENCE));
		group->control->outboxes[0].newest |= UINT32_MAX;
	}
	assert_ok(shmbuf_group_barrier(group, PATIENCE));
	if (!my_rank)
		assert_fails(shmbuf_group_recv(group, &tensor, 1, 0, NULL, PATIENCE), EOWNERDEAD,
			     "is broken");
}

TEST(an_envelope_outside_its_segment_is_refused)
{
	on_ranks(2, send_a_broken_envelope);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_call_gives_the_right_bits_on_every_route),
		cmocka_unit_test(parts_may_overlap_the_outputs_in_any_way),
		cmocka_unit_test(a_mismatch_of_parts_fails_on_all_and_allocates_nothing),
		cmocka_unit_test(every_call_names_a_dead_rank),
		cmocka_unit_test(
			threads_send_and_receive_beside_collectives_and_the_blocks_come_back),
		cmocka_unit_test(closing_ends_all_work_without_the_peers),
		cmocka_unit_test(a_wait_never_runs_work_that_was_started_after_its_own),
		cmocka_unit_test(a_receive_that_was_begun_finishes_while_its_caller_is_elsewhere),
		cmocka_unit_test(an_envelope_outside_its_segment_is_refused),
		cmocka_unit_test(what_a_rank_has_sent_outlives_its_close_or_death),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
