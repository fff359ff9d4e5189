/* The progress thread neither calls CUDA nor waits for a thread that does. */
#include "tests/cuda/fixtures.h"

#include "shmbuf/base/progress.h"
#include "shmbuf/memory/fence.h"

#include <pthread.h>

/* Longer than it takes the progress thread to look at a channel that has loans, and at drain.c. */
#define VISIT_US 600000

static _Atomic bool task_ran;

static void note_run(struct progress_task *task)
{
	(void)task;
	task_ran = true;
}

static void *close_channel(void *channel)
{
	shmbuf_channel_close(channel);
	return NULL;
}

static void close_behind_a_busy_gpu(bool peer_leaves_first)
{
	struct shmbuf_channel *listener = listen_here(SHMBUF_BROADCAST), *peer = connect_here();
	struct shmbuf_tensor tensor = ramp_on(GPU0, 1000, 1);
	shmbuf_stream stream = new_stream(GPU0);
	struct progress_task task = { note_run };
	struct gate gate;
	pthread_t closer;

	assert_ok(progress_add(&task, -1));
	gate_close(&gate, GPU0, stream);
	assert_ok(send_tensor(listener, &tensor, stream));
	if (peer_leaves_first) {
		shmbuf_channel_close(peer);
		assert_eventually(!shmbuf_channel_peers(listener, NULL, 0));
	}
	assert_int_equal(pthread_create(&closer, NULL, close_channel, listener), 0);
	usleep(VISIT_US);
	progress_schedule(&task, 0);
	assert_eventually(task_ran);
	/* With no peer to fill the message for, it does not wait at all. */
	if (peer_leaves_first)
		pthread_join(closer, NULL);
	else
		assert_int_equal(pthread_tryjoin_np(closer, NULL), EBUSY);
	gate_open(&gate);
	if (!peer_leaves_first)
		pthread_join(closer, NULL);
	progress_remove(&task);
}

static void a_close_that_waits_for_the_gpu_holds_up_nothing_else(void)
{
	close_behind_a_busy_gpu(false);
}

static void nor_does_it_when_the_peer_has_left(void)
{
	close_behind_a_busy_gpu(true);
}

static void serve_one_peer(struct shmbuf_channel *listener)
{
	struct shmbuf_channel *peer = connect_here();
	struct shmbuf_tensor tensor = ramp_on(GPU0, 1000, 1);

	assert_ok(send_tensor(listener, &tensor, NULL));
	assert_ok(receive_tensor(peer, &tensor, PATIENCE));
	shmbuf_tensor_release(&tensor);
	shmbuf_channel_close(peer);

	/* The simulator aborts if the progress thread, which ends this link, calls it. */
	assert_eventually(shmbuf_channel_peers(listener, NULL, 0) == 1);
}

static void a_server_keeps_nothing_for_the_peers_that_it_has_sent_gpu_tensors(void)
{
	struct shmbuf_channel *listener = listen_here(SHMBUF_BROADCAST), *stays = connect_here();
	struct shmbuf_tensor tensor;

	for (int i = 0; i < 20; i++) {
		serve_one_peer(listener);
		assert_ok(receive_tensor(stays, &tensor, PATIENCE));
		shmbuf_tensor_release(&tensor);
	}

	fence_collect();
	/* The link that stays and the last that went, each in a few pieces. */
	assert_eventually(count_mappings("shmbuf-link") < 10);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(a_close_that_waits_for_the_gpu_holds_up_nothing_else, .gpus = 1),
		ON_MACHINE(nor_does_it_when_the_peer_has_left, .gpus = 1),
		ON_MACHINE(a_server_keeps_nothing_for_the_peers_that_it_has_sent_gpu_tensors,
			   .gpus = 1, .simulated = true),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
