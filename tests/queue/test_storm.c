/* Several producers and consumers at once: as threads, and as processes that are killed. */
#include "tests/faults/faults_support.h"
#include "tests/queue/queue_support.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>

#define EACH 3 /* producers, and consumers */
#define MAX_NUMBERS (1 << 24)
#define SHORT_WAIT 0.002

/* Each producer's numbers are its index modulo EACH, and rise. */
static struct ledger {
	_Atomic bool stopping;
	_Atomic uint64_t rounds[EACH];
	struct {
		_Atomic bool put, taken;
	} items[MAX_NUMBERS];
} *ledger;

static struct shmbuf_queue *queue;
static int indices[EACH] = { 0, 1, 2 };

static void produce(void *context)
{
	int index = *(int *)context;

	while (!ledger->stopping && ledger->rounds[index] < MAX_NUMBERS / EACH - 1) {
		uint64_t number = ledger->rounds[index]++ * EACH + index;
		int err = put_item(queue, number, 1 + (int64_t)(number * 37 % 2000), SHORT_WAIT);

		if (err != -ETIMEDOUT)
			assert_ok(err);
		ledger->items[number].put = !err;
	}
}

/* It keeps each item until it has the next, to see that no one else has written there. */
static void consume(void *unused)
{
	struct shmbuf_message held = { 0 }, message;
	uint64_t least[EACH] = { 0 }, number = 0;

	(void)unused;
	while (!ledger->stopping) {
		int err = shmbuf_queue_get(queue, &message, SHORT_WAIT);

		if (err == -ETIMEDOUT)
			continue;
		assert_ok(err);
		if (held.count)
			assert_int_equal(check_item(&held), number);
		shmbuf_message_release(&held);
		held = message;
		number = check_item(&held);
		assert_true(number >= least[number % EACH]);
		least[number % EACH] = number + 1;
		assert_false(atomic_exchange(&ledger->items[number].taken, true));
	}
	shmbuf_message_release(&held);
}

static void set_up(uint32_t max_items)
{
	ledger = shared_memory(sizeof(*ledger));
	queue = new_queue((struct shmbuf_queue_options){ max_items, 640 * KIB, 64 * KIB });
}

static void check_aftermath(long consumer_kills, long kills)
{
	long put = 0, missing = 0;
	uint64_t rounds = MAX(MAX(ledger->rounds[0], ledger->rounds[1]), ledger->rounds[2]);

	for (int64_t number; (number = take_item(queue, 0)) >= 0;)
		assert_false(atomic_exchange(&ledger->items[number].taken, true));
	for (uint64_t i = 0; i < rounds * EACH; i++) {
		put += ledger->items[i].put;
		missing += ledger->items[i].put && !ledger->items[i].taken;
	}

	int lost = count_lost_blocks(queue);

	print_message("%ld items; %ld kills took %ld of them, and left %d blocks to sweep\n", put,
		      kills, missing, lost);
	assert_true(put > 0);
	assert_in_range(missing, 0, consumer_kills);
	audit(queue);
	assert_in_range(info_of(queue).memory, 0, MIB);
	shmbuf_queue_close(queue);
	munmap(ledger, sizeof(*ledger));
}

static void *producing_thread(void *context)
{
	produce(context);
	return NULL;
}

static void *consuming_thread(void *context)
{
	consume(context);
	return NULL;
}

TEST(threads_share_a_handle_and_see_each_item_once_and_in_order)
{
	pthread_t threads[2 * EACH];

	set_up(4);
	for (int i = 0; i < 2 * EACH; i++)
		assert_ok(pthread_create(&threads[i], NULL,
					 i < EACH ? producing_thread : consuming_thread,
					 &indices[i % EACH]));
	while (ledger->rounds[0] < (uint64_t)effort(2000, 200000))
		usleep(1000);
	ledger->stopping = true;
	for (int i = 0; i < 2 * EACH; i++)
		assert_ok(pthread_join(threads[i], NULL));
	check_aftermath(0, 0);
}

static pid_t start_role(int role)
{
	return child_start(role < EACH ? produce : consume, &indices[role % EACH]);
}

TEST(kills_and_stops_at_random_cost_only_what_a_consumer_was_taking)
{
	struct holdings before = queue_holdings();
	long kills = effort(200, 10000), consumer_kills = 0;
	pid_t children[2 * EACH];

	set_up(16);
	for (int role = 0; role < 2 * EACH; role++)
		children[role] = start_role(role);
	for (long i = 0; i < kills; i++) {
		int stopped = (int)random_below(ARRAY_SIZE(children));
		int victim = (int)random_below(ARRAY_SIZE(children));

		kill(children[stopped], SIGSTOP);
		usleep(random_below(1000));
		kill(children[stopped], SIGCONT);
		child_kill(children[victim]);
		children[victim] = start_role(victim);
		consumer_kills += victim >= EACH;
	}
	ledger->stopping = true;
	for (int role = 0; role < 2 * EACH; role++)
		child_join(children[role]);
	check_aftermath(consumer_kills, kills);
	assert_holdings(before);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(threads_share_a_handle_and_see_each_item_once_and_in_order),
		cmocka_unit_test(kills_and_stops_at_random_cost_only_what_a_consumer_was_taking),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
