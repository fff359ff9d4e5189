/* <shmbuf/status.h>: snapshots of this process and of its children. */
#include "tests/support/support.h"

#include <shmbuf/status.h>

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static const struct shmbuf_status_buffer *
find_buffer(const struct shmbuf_status *status, const char *name, enum shmbuf_buffer_role role)
{
	for (size_t i = 0; i < status->buffers.count; i++)
		if (status->buffers.items[i].role == role &&
		    !strcmp(status->buffers.items[i].name, name))
			return &status->buffers.items[i];
	fail_msg("there is no buffer '%s' with the role %d", name, role);
}

static const struct shmbuf_status *find_process(const struct shmbuf_survey *survey, pid_t pid)
{
	for (size_t i = 0; i < survey->processes.count; i++)
		if (survey->processes.items[i].pid == pid)
			return &survey->processes.items[i];
	fail_msg("process %d is not in the survey", pid);
}

#define assert_reserved_is_zero(object)                                                            \
	assert_memory_equal((object)->reserved, (uint64_t[8]){ 0 }, sizeof((object)->reserved))

TEST(a_snapshot_has_pools_segments_and_buffers)
{
	struct shmbuf_pool_options options = { .label = "watched", .budget = 64 << 20 };
	struct shmbuf_status status, brief;
	struct shmbuf_tensor tensor;
	struct shmbuf_pool *pool;
	int32_t value;

	assert_ok(shmbuf_pool_create(&options, &pool));
	assert_ok(shmbuf_tensor_zeros(&tensor, pool, SHMBUF_INT32, 2, (int64_t[]){ 4, 64 }));
	*(int32_t *)tensor.data = 4711;
	memset(&status, 0xff, sizeof(status));
	assert_ok(shmbuf_status_read(getpid(), SHMBUF_STATUS_BUFFERS, &status));

	const struct shmbuf_status_buffer *buffer = find_buffer(&status, "", SHMBUF_ROLE_HELD);
	const struct shmbuf_status_segment *segment = buffer->segment;

	assert_string_equal(segment->pool->label, "watched");
	assert_int_equal(segment->pool->budget, 64 << 20);
	assert_int_equal(segment->live, 1024);
	assert_int_equal(buffer->tensor.dtype, SHMBUF_INT32);
	assert_int_equal(buffer->tensor.shape[1], 64);
	assert_false(buffer->is_view || status.stopped);
	assert_reserved_is_zero(&status);
	assert_reserved_is_zero(buffer);
	assert_reserved_is_zero(segment);
	assert_reserved_is_zero(segment->pool);

	int fd = shmbuf_status_open(&status, segment->fd, segment->id);

	assert_int_equal(pread(fd, &value, sizeof(value), (off_t)buffer->offset), sizeof(value));
	assert_int_equal(value, 4711);
	close(fd);
	assert_fails(shmbuf_status_open(&status, segment->fd, segment->id + 1), ESTALE,
		     "no descriptor");
	assert_fails(shmbuf_status_open(&status, -1, segment->id), ESTALE, "no descriptor");

	assert_ok(shmbuf_status_read(getpid(), 0, &brief));
	assert_int_equal(brief.buffers.count, 0);
	assert_int_equal(brief.segments.items[segment - status.segments.items].held, 1024);
	shmbuf_status_release(&brief);

	/* The next tensor gets the same block. */
	assert_true(shmbuf_status_still_has(&status, buffer));
	shmbuf_tensor_release(&tensor);
	assert_ok(shmbuf_tensor_zeros(&tensor, pool, SHMBUF_INT32, 2, (int64_t[]){ 4, 64 }));
	assert_false(shmbuf_status_still_has(&status, buffer));

	shmbuf_tensor_release(&tensor);
	shmbuf_pool_destroy(pool);
	shmbuf_status_release(&status);
	shmbuf_status_release(NULL);
}

static void send_and_stop(void *name)
{
	struct shmbuf_entry entry = { "x" };
	struct shmbuf_channel *channel;

	assert_ok(shmbuf_channel_connect(name, NULL, 60, &channel));
	assert_ok(shmbuf_tensor_zeros(&entry.tensor, NULL, SHMBUF_UINT8, 1, &(int64_t){ 1 << 16 }));
	assert_ok(shmbuf_channel_send(channel, &(struct shmbuf_message){ &entry, 1 }, NULL, 60));
	raise(SIGSTOP);
}

TEST(a_survey_shows_both_ends_of_a_link_to_a_stopped_process)
{
	struct shmbuf_channel *channel;
	struct shmbuf_message message;
	struct shmbuf_survey survey;
	char name[32];

	snprintf(name, sizeof(name), "status-%d", getpid());
	assert_ok(shmbuf_channel_listen(name, NULL, &channel));

	pid_t child = child_start(send_and_stop, name);

	assert_ok(shmbuf_channel_recv(channel, &message, 60));
	assert_int_equal(waitpid(child, NULL, WUNTRACED), child);

	assert_ok(shmbuf_survey_take(SHMBUF_STATUS_BUFFERS, &survey));
	child_kill(child);

	const struct shmbuf_status *us = find_process(&survey, getpid());
	const struct shmbuf_status *them = find_process(&survey, child);

	assert_true(them->stopped && !us->stopped);
	assert_true(us->links.count == 1 && them->links.count == 1);

	const struct shmbuf_status_link *in = us->links.items, *out = them->links.items;

	assert_string_equal(out->channel->name, name);
	assert_true(in->channel->listener && !out->channel->listener);
	assert_int_equal(in->id, out->id);
	assert_int_equal(in->peer_pid, child);
	assert_true(out->sent == 1 && in->received == 1 && in->received_bytes == 1 << 16);
	assert_int_equal(find_buffer(us, "x", SHMBUF_ROLE_BORROWED)->segment->id,
			 find_buffer(them, "x", SHMBUF_ROLE_LENT)->segment->id);
	assert_reserved_is_zero(&survey);
	assert_reserved_is_zero(in);
	assert_reserved_is_zero(in->channel);
	for (size_t i = 1; i < survey.processes.count; i++)
		assert_true(survey.processes.items[i - 1].pid < survey.processes.items[i].pid);
	shmbuf_survey_release(&survey);
	shmbuf_message_release(&message);
	shmbuf_channel_close(channel);
}

TEST(a_survey_leaves_no_descriptor_open)
{
	struct shmbuf_survey survey;
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_tensor_zeros(&tensor, NULL, SHMBUF_UINT8, 1, &(int64_t){ 64 }));

	int fds = count_open_fds();

	assert_ok(shmbuf_survey_take(SHMBUF_STATUS_BUFFERS, &survey));
	assert_non_null(find_process(&survey, getpid()));
	assert_eventually(count_open_fds() <= fds);
	shmbuf_survey_release(&survey);
	shmbuf_tensor_release(&tensor);
}

TEST(failures_name_their_cause)
{
	struct shmbuf_survey survey;
	struct shmbuf_status status;
	int pid = 0;
	FILE *shell = popen("echo $$; exec sleep 60", "re");

	if (!shell || fscanf(shell, "%d", &pid) != 1)
		fail_msg("cannot start a shell");
	assert_fails(shmbuf_status_read(pid, 0, &status), ENODATA, "holds nothing");
	kill(pid, SIGKILL);
	pclose(shell);
	assert_fails(shmbuf_status_read(pid, 0, &status), ESRCH, "no process");
	assert_fails(shmbuf_status_read(getpid(), 1 << 9, &status), ENOTSUP, "flags");
	assert_fails(shmbuf_survey_take(1 << 9, &survey), ENOTSUP, "flags");
}

TEST(the_probe_follows_the_wait_setting)
{
	setenv("SHMBUF_WAIT", "poll", true);

	struct shmbuf_host_info host = shmbuf_probe_host();

	unsetenv("SHMBUF_WAIT");
	assert_int_equal(host.io_uring_error, ENOTSUP);
	assert_in_range(host.available_memory, 1, host.memory);
	assert_reserved_is_zero(&host);
}

TEST(a_snapshot_has_the_user_and_each_rank)
{
	struct shmbuf_status status;
	struct shmbuf_group *group;

	assert_ok(shmbuf_group_join("alone", 0, 1, 0, &group));
	assert_ok(shmbuf_group_barrier(group, 0));
	assert_ok(shmbuf_status_read(getpid(), 0, &status));
	assert_int_equal(status.user, geteuid());
	assert_int_equal(status.ranks.count, 1);

	const struct shmbuf_status_rank *rank = status.ranks.items;

	assert_string_equal(rank->name, "alone");
	assert_true(rank->group && rank->size == 1 && rank->calls == 1 && !rank->awaited);
	assert_int_equal(rank->lost_rank, -1);
	assert_reserved_is_zero(rank);
	shmbuf_status_release(&status);
	shmbuf_group_close(group);
	assert_ok(shmbuf_status_read(getpid(), 0, &status));
	assert_int_equal(status.ranks.count, 0);
	shmbuf_status_release(&status);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_snapshot_has_pools_segments_and_buffers),
		cmocka_unit_test(a_survey_shows_both_ends_of_a_link_to_a_stopped_process),
		cmocka_unit_test(a_survey_leaves_no_descriptor_open),
		cmocka_unit_test(failures_name_their_cause),
		cmocka_unit_test(the_probe_follows_the_wait_setting),
		cmocka_unit_test(a_snapshot_has_the_user_and_each_rank),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
