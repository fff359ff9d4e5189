#include "tests/faults/faults_support.h"

#include "shmbuf/base/progress.h"
#include "shmbuf/status/status.h"

#include <poll.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

/* More than a slot holds, so that the table travels in a block of its own. */
#define LONG_META_WORDS 64
#define DEVICE_WORDS 100

long effort(long quick, long slow)
{
	const char *wanted = getenv("SHMBUF_TEST_SLOW");

	return wanted && !strcmp(wanted, "1") ? slow : quick;
}

/* Mostly small, and now and then of the next size class, so that segments come and go. */
static int64_t words_in(uint64_t number)
{
	return number % 61 == 60 ? 33000 : 1 + (int64_t)(number * 37 % 700);
}

static size_t meta_words_in(uint64_t number)
{
	return number % 5 == 3 ? LONG_META_WORDS : 1;
}

/* A copy from the host is over on return, so it takes a second to leave the stream with work. */
static void add_device_tensor(struct shmbuf_message *out, uint64_t number, struct shmbuf_pool *host,
			      struct shmbuf_pool *device)
{
	struct shmbuf_tensor source = numbered_tensor(host, ~number, DEVICE_WORDS), staged, filling;

	assert_ok(shmbuf_tensor_clone(&staged, &source, device, NULL));
	assert_ok(shmbuf_tensor_clone(&filling, &staged, device, NULL));
	assert_ok(shmbuf_message_add(out, "device", &filling));
	shmbuf_tensor_release(&staged);
	shmbuf_tensor_release(&source);
}

void patterned_make(struct shmbuf_message *out, uint64_t number, struct shmbuf_pool *host,
		    struct shmbuf_pool *device)
{
	struct shmbuf_tensor tensor = numbered_tensor(host, number, words_in(number));
	uint64_t meta[LONG_META_WORDS];

	for (size_t i = 0; i < LONG_META_WORDS; i++)
		meta[i] = number + i;
	*out = (struct shmbuf_message){ 0 };
	assert_ok(shmbuf_message_set_meta(out, meta, meta_words_in(number) * sizeof(*meta)));
	assert_ok(shmbuf_message_add(out, "host", &tensor));
	if (device)
		add_device_tensor(out, number, host, device);
}

uint64_t patterned_check_host(const struct shmbuf_message *message)
{
	const uint64_t *meta = message->meta;

	assert_true(message->count >= 1 && message->meta_size >= sizeof(*meta));
	assert_int_equal(message->meta_size, meta_words_in(meta[0]) * sizeof(*meta));
	for (size_t i = 0; i < meta_words_in(meta[0]); i++)
		assert_int_equal(meta[i], meta[0] + i);
	assert_string_equal(message->entries[0].name, "host");
	assert_int_equal(message->entries[0].tensor.shape[0], words_in(meta[0]));
	assert_numbered(&message->entries[0].tensor, meta[0]);
	return meta[0];
}

uint64_t patterned_check(const struct shmbuf_message *message)
{
	uint64_t number = patterned_check_host(message), words[DEVICE_WORDS];
	struct shmbuf_tensor copy;

	if (message->count == 1)
		return number;
	assert_ok(shmbuf_tensor_wrap(&copy, words, SHMBUF_UINT64, 1, &(int64_t){ DEVICE_WORDS }));
	assert_ok(shmbuf_tensor_copy(&copy, &message->entries[1].tensor, NULL));
	assert_numbered(&copy, ~number);
	return number;
}

struct holdings holdings_count(void)
{
	/* The status page stays for the life of the process. */
	status_free(status_claim());
	shmbuf_pool_trim(NULL);

	int fds = count_open_fds();

	return (struct holdings){ fds, count_mappings("/memfd:") + count_mappings("[io_uring]") };
}

/* A peer that has yet to be reaped keeps a closed link's memory for a few seconds. */
void assert_holdings(struct holdings before)
{
	struct holdings now = holdings_count();

	for (int tries = 0; memcmp(&now, &before, sizeof(now)) != 0; now = holdings_count()) {
		if (++tries == 1000)
			fail_msg("%d descriptors and %d shared mappings have become %d and %d",
				 before.fds, before.shared_mappings, now.fds, now.shared_mappings);
		usleep(10000);
	}
}

void assert_readable(int fd)
{
	assert_int_equal(poll(&(struct pollfd){ fd, POLLIN }, 1, PATIENCE * 1000), 1);
}

static sem_t thread_is_held, thread_may_go;

static void wait_for_release(struct progress_task *task)
{
	(void)task;
	sem_post(&thread_is_held);
	TEMP_FAILURE_RETRY(sem_wait(&thread_may_go));
}

static struct progress_task holder = { wait_for_release };

void hold_progress_thread(void)
{
	sem_init(&thread_is_held, false, 0);
	sem_init(&thread_may_go, false, 0);
	assert_ok(progress_add(&holder, -1));
	progress_schedule(&holder, 0);
	TEMP_FAILURE_RETRY(sem_wait(&thread_is_held));
}

void release_progress_thread(void)
{
	sem_post(&thread_may_go);
	progress_remove(&holder);
}
