/* Forks and dlclose() while the progress thread is at work. */
#include "tests/faults/faults_support.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#define NEWEST 7

static const struct shmbuf_channel_options latest = { .mode = SHMBUF_LATEST, .stay_open = true };
static _Atomic bool over;
static _Atomic long visits;

/* The listener makes no call, so its progress thread does all that a visit needs. */
static void *visit_until_over(void *name)
{
	while (!over) {
		struct shmbuf_channel *channel;

		assert_ok(shmbuf_channel_connect(name, NULL, PATIENCE, &channel));
		assert_int_equal(receive_number(channel), NEWEST);
		shmbuf_channel_close(channel);
		visits++;
	}
	return NULL;
}

static pthread_t start_visits(char *name)
{
	pthread_t thread;

	/* cmocka cannot catch a failure in another thread. */
	setenv("CMOCKA_TEST_ABORT", "1", 1);
	over = false;
	assert_int_equal(pthread_create(&thread, NULL, visit_until_over, name), 0);
	return thread;
}

static void await_a_visit(void)
{
	long before = visits;

	assert_eventually(visits > before);
}

static void stop_visits(pthread_t thread)
{
	over = true;
	pthread_join(thread, NULL);
}

/* It needs a progress thread, and every lock that the parent's threads may have held. */
static void serve_a_late_joiner(void *inherited)
{
	struct shmbuf_channel *listener = listen_fresh(&latest);

	send_numbered(listener, NEWEST + 1, 1);

	struct shmbuf_channel *peer = connect_to_current(NULL);

	assert_int_equal(receive_number(peer), NEWEST + 1);
	shmbuf_channel_close(peer);
	shmbuf_channel_close(listener);
	shmbuf_pool_trim(NULL);
	if (inherited)
		assert_numbered(inherited, 1);
}

TEST(children_forked_while_the_thread_admits_peers_have_a_working_library)
{
	struct holdings before = holdings_count();
	struct shmbuf_channel *listener = listen_fresh(&latest);

	send_numbered(listener, NEWEST, 1);

	pthread_t visitor = start_visits(channel_name);

	for (long i = 0; i < effort(30, 1000); i++) {
		struct shmbuf_pool *pool;

		assert_ok(shmbuf_pool_create(NULL, &pool));

		struct shmbuf_tensor tensor = numbered_tensor(pool, 1, 1000);
		pid_t child = child_start(serve_a_late_joiner, &tensor);

		/* So it is the progress thread that frees the pool, during a later fork. */
		shmbuf_pool_destroy(pool);
		shmbuf_tensor_release(&tensor);
		child_join(child);
	}
	await_a_visit();
	stop_visits(visitor);
	shmbuf_channel_close(listener);
	assert_holdings(before);
}

#define LOADED(library, function) ((__typeof__(&(function)))dlsym(library, #function))

static void *load(void)
{
	void *library = dlopen(getenv("SHMBUF_TEST_LIBRARY"), RTLD_NOW);

	if (!library)
		fail_msg("%s", dlerror());
	return library;
}

/* The shared library has its own progress thread and fork handlers, apart from this program's. */
TEST(the_thread_goes_on_after_dlclose)
{
	struct shmbuf_tensor source = numbered_tensor(NULL, NEWEST, 1);
	struct shmbuf_entry entry = { "x" };
	struct shmbuf_message message = { &entry, 1, &(uint64_t){ NEWEST }, sizeof(uint64_t) };
	struct shmbuf_channel *listener;
	void *library = load();

	assert_ok(LOADED(library, shmbuf_tensor_wrap)(&entry.tensor, source.data, source.dtype, 1,
						      source.shape));
	assert_ok(LOADED(library, shmbuf_channel_listen)(fresh_name(), &latest, &listener));
	assert_ok(LOADED(library, shmbuf_channel_send)(listener, &message, NULL, 0));

	pthread_t visitor = start_visits(channel_name);

	for (long i = 0; i < effort(5, 200); i++) {
		assert_int_equal(dlclose(library), 0);
		await_a_visit();
		child_join(child_start(serve_a_late_joiner, NULL));
		library = load();
	}
	stop_visits(visitor);
	LOADED(library, shmbuf_channel_close)(listener);
	assert_int_equal(dlclose(library), 0);
	shmbuf_tensor_release(&source);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			children_forked_while_the_thread_admits_peers_have_a_working_library),
		cmocka_unit_test(the_thread_goes_on_after_dlclose),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
