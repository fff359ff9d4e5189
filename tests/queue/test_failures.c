/*
 * A queue's life runs once for every allocation and system call that it makes, and that one fails.
 * The call that it falls in must succeed, or say why not and then succeed when it is made again.
 */
#include "tests/faults/faults_support.h"
#include "tests/faults/injection.h"
#include "tests/queue/queue_support.h"

#include "shmbuf/base/error.h"

#include <fcntl.h>
#include <string.h>

#define STALE "no error has been recorded"

/* Of its commands, only taking a lock can run short of anything. */
int __real_fcntl64(int fd, int command, long argument);
int __wrap_fcntl64(int fd, int command, long argument)
{
	if (command != F_OFD_SETLK || !injection.armed || --injection.countdown)
		return __real_fcntl64(fd, command, argument);
	injection.failed = "fcntl";
	errno = ENOLCK;
	return -1;
}

static void arm(void)
{
	error_record(STALE);
	injection.armed = true;
}

/* A shortage is not to be blamed on the caller, the data or a peer. */
static bool must_repeat(int result, const char *call)
{
	const char *failed = atomic_exchange(&injection.failed, NULL), *text = shmbuf_last_error();
	bool is_shortage = result == -ENOMEM || result == -EMFILE || result == -ENOSPC ||
			   result == -ENOLCK || result == -EIO;

	injection.armed = false;
	if (result < 0 && (!failed || !is_shortage || strstr(text, STALE)))
		fail_msg("after a failed %s(), %s gave %d: %s", failed ? failed : "nothing", call,
			 result, text);
	return result < 0;
}

#define STEP(call)                                                                                 \
	while (arm(), must_repeat((call), #call))                                                  \
	continue

/* With the consumer's handle still there, a wait that cannot be served runs out. */
static int wait_briefly(struct shmbuf_queue *queue)
{
	int err = shmbuf_queue_wait(queue, SHMBUF_QUEUE_ITEM, true, 0);

	assert_int_not_equal(err, 0);
	return err == -ETIMEDOUT ? 0 : err;
}

static void live_once(void)
{
	static const int64_t words[] = { 1, 1024, 300000, 1 };
	struct shmbuf_queue *producer, *consumer;
	struct shmbuf_message got[ARRAY_SIZE(words)];
	struct shmbuf_queue_info info;

	STEP(shmbuf_queue_create(NULL, &producer));

	int fd = dup(shmbuf_queue_fd(producer));

	STEP(shmbuf_queue_attach(fd, &consumer));
	STEP(wait_briefly(producer));
	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		STEP(put_item(producer, i, words[i], 0));
	STEP(shmbuf_queue_describe(fd, &info));
	assert_int_equal(info.items, ARRAY_SIZE(words));
	for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
		STEP(shmbuf_queue_get(consumer, &got[i], 0));
		assert_int_equal(check_item(&got[i]), i);
	}
	STEP(shmbuf_queue_requeue(consumer, &got[1]));
	STEP((shmbuf_queue_close(consumer), 0));
	assert_int_equal(take_item(producer, 0), 1);
	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		STEP((shmbuf_message_release(&got[i]), 0));

	/* The wait that may have failed has left this process counting as a producer. */
	assert_ok(shmbuf_queue_attach(dup(shmbuf_queue_fd(producer)), &consumer));
	assert_ok(wait_briefly(consumer));
	shmbuf_queue_close(consumer);
	audit(producer);
	shmbuf_queue_close(producer);
}

TEST(a_failed_call_loses_no_item_block_or_descriptor)
{
	struct holdings before = queue_holdings();
	long count = 0;

	for (int lasting = 0; lasting < effort(1, 2); lasting++) {
		for (long nth = 1; nth == 1 || injection.countdown <= 0; nth++, count++) {
			injection = (struct injection){ .countdown = nth, .lasting = lasting };
			live_once();
			assert_holdings(before);
		}
	}
	print_message("%ld failures\n", count);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_failed_call_loses_no_item_block_or_descriptor),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
