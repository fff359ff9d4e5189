/* The processes that a storm kills and stops. Each checks all that it sees, and aborts on a fault.
 */
#include "tests/faults/storm.h"

#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#define HELD 5
#define FORK_EVERY 150
#define FORK_CHECKS 10

/* A spoke's numbers start at its index in the accounts times this. */
#define SPOKE_STRIDE ((uint64_t)1 << 32)

struct accounts *accounts;

static struct {
	struct holdings at_start;
	struct shmbuf_pool *host, *device;
	struct shmbuf_channel *channel;
	struct shmbuf_message held[HELD];
} self;

static bool one_in(long chances)
{
	return random() % chances == 0;
}

static double brief_timeout(void)
{
	return one_in(2) ? 0 : (double)(random() % 1000) * 1e-6;
}

static struct shmbuf_channel_options begin(unsigned seed)
{
	struct shmbuf_message first;

	srandom(seed);
	if (accounts->on_gpu) {
		/* The driver and the staging buffers stay once they have been used. */
		assert_ok(shmbuf_pool_default(
			&(struct shmbuf_pool_options){ .device = SHMBUF_CUDA(0) }, &self.device));
		patterned_make(&first, 0, NULL, self.device);
		patterned_check(&first);
		shmbuf_message_release(&first);
		shmbuf_pool_trim(self.device);
	}
	self.at_start = holdings_count();
	assert_ok(shmbuf_pool_create(NULL, &self.host));
	if (accounts->on_gpu)
		assert_ok(shmbuf_pool_create(
			&(struct shmbuf_pool_options){ .device = SHMBUF_CUDA(0) }, &self.device));
	return (struct shmbuf_channel_options){ .depth = STORM_DEPTH,
						.pool = self.host,
						.stay_open = true };
}

static void let_go(struct shmbuf_message *message)
{
	if (message->count)
		patterned_check(message);
	shmbuf_message_release(message);
}

static void end(void)
{
	shmbuf_channel_close(self.channel);
	for (size_t i = 0; i < HELD; i++)
		let_go(&self.held[i]);
	shmbuf_pool_destroy(self.host);
	shmbuf_pool_destroy(self.device);
	assert_holdings(self.at_start);
}

/* The child outlives its parent's releases, and often its parent. The test reaps it. */
static void fork_a_reader(const struct shmbuf_message *about_to_be_sent)
{
	unsigned place = accounts->fork_count++;
	pid_t child = place < MAX_FORKS ? fork() : -1;

	if (child > 0)
		accounts->forks[place] = child;
	if (child)
		return;
	for (int check = 0; check < FORK_CHECKS; check++) {
		usleep(1000);
		patterned_check_host(about_to_be_sent);
		for (size_t i = 0; i < HELD; i++)
			if (self.held[i].count)
				patterned_check_host(&self.held[i]);
	}
	_exit(0);
}

static int send_next(struct sender_account *account, uint64_t first, uint64_t *count)
{
	struct shmbuf_message message;

	patterned_make(&message, first + *count, self.host, self.device);
	if (one_in(FORK_EVERY))
		fork_a_reader(&message);
	account->begun = *count + 1;

	int err = shmbuf_channel_send(self.channel, &message, NULL, brief_timeout());

	*count += !err;
	if (self.device && one_in(4)) {
		assert_ok(shmbuf_cuda_stream_synchronize(SHMBUF_CUDA(0), NULL));
		account->safe = *count;
	} else if (!self.device) {
		account->safe = *count;
	}
	shmbuf_message_release(&message);
	return err;
}

/* Each message is checked again when a later one takes its place. */
static int receive(double timeout, uint64_t *number)
{
	struct shmbuf_message message, *place = &self.held[random() % HELD];
	int err = shmbuf_channel_recv(self.channel, &message, timeout);

	if (err)
		return err;
	assert_int_equal(message.count, 1 + accounts->on_gpu);
	*number = patterned_check(&message);
	let_go(place);
	*place = message;
	return 0;
}

/* A send may report a death while the dead peer's messages are still queued. */
static void hub_accounts_for(int err, bool after_its_messages)
{
	struct shmbuf_peer dead = shmbuf_last_dead_peer();
	struct spoke_account *spoke = &accounts->spokes[MAX_SPOKES - 1];

	if (!err || err == -ETIMEDOUT)
		return;
	assert_fails(err, EOWNERDEAD, "died");
	while (spoke->pid != dead.pid)
		assert_true(spoke-- != accounts->spokes);
	assert_false(spoke->reported_dead);
	spoke->reported_dead = true;
	accounts->undelivered += dead.undelivered;
	if (after_its_messages)
		assert_in_range(spoke->arrived, spoke->sent.safe, spoke->sent.begun);
}

static int hub_receive(double timeout)
{
	uint64_t number;
	int err = receive(timeout, &number);

	if (!err)
		assert_int_equal(accounts->spokes[number / SPOKE_STRIDE].arrived++,
				 number % SPOKE_STRIDE);
	hub_accounts_for(err, true);
	return err;
}

static void hub_flush(void)
{
	for (int err = -EAGAIN; err;) {
		hub_receive(0);
		err = shmbuf_channel_flush(self.channel, 1e-3);
		hub_accounts_for(err, false);
	}
}

void run_hub(void *unused)
{
	struct shmbuf_channel_options options = begin(random_u64());
	uint64_t count = 0;

	(void)unused;
	options.mode = accounts->mode;
	assert_ok(shmbuf_channel_listen(channel_name, &options, &self.channel));
	while (accounts->phase != STORM_DRAINING) {
		if (count < MAX_DOWN - 1)
			hub_accounts_for(send_next(&accounts->hub, 0, &count), false);
		for (int i = 0; i < 3; i++)
			hub_receive(i ? 0 : brief_timeout());
	}
	hub_flush();
	accounts->hub.safe = count;
	accounts->phase = STORM_FLUSHED;
	while (accounts->phase != STORM_SPOKES_EXITED ||
	       shmbuf_channel_peers(self.channel, NULL, 0))
		hub_receive(1e-3);
	while (hub_receive(0) != -ETIMEDOUT)
		;
	/* Forked readers may still be at work. */
	if (accounts->mode != SHMBUF_LATEST)
		assert_eventually((shmbuf_pool_trim(self.host), stats_of(self.host).size == 0));
	end();
}

/* `*next` is one more than the last number seen, or 0. */
static int spoke_receive(struct spoke_account *account, double timeout, uint64_t *next)
{
	uint64_t number;
	int err = receive(timeout, &number);

	if (err)
		return err;
	assert_in_range(number, *next, accounts->hub.begun - 1);
	if (accounts->mode == SHMBUF_BROADCAST && *next)
		assert_int_equal(number, *next);
	if (accounts->mode == SHMBUF_SHARE)
		assert_int_equal(accounts->times_taken[number]++, 0);
	*next = number + 1;
	account->taken++;
	return 0;
}

/* Counts the deaths, which must be the hub's, and returns whether all has been read. */
static bool spoke_sees_end(int err, int *deaths)
{
	if (err == -EOWNERDEAD) {
		assert_fails(err, EOWNERDEAD, "died");
		assert_int_equal(accounts->phase, STORM_HUB_KILLED);
		assert_int_equal(++*deaths, 1);
	} else if (err == -EPIPE) {
		assert_int_equal(*deaths, 1);
	} else if (err != -ETIMEDOUT) {
		assert_ok(err);
	}
	return err == -EPIPE;
}

static void spoke_work(struct spoke_account *account)
{
	uint64_t first = (account - accounts->spokes) * SPOKE_STRIDE, count = 0, next = 0;
	int deaths = 0;

	do {
		if (accounts->phase == STORM_INJECTING)
			spoke_sees_end(send_next(&account->sent, first, &count), &deaths);
	} while (accounts->phase != STORM_FLUSHED &&
		 !spoke_sees_end(spoke_receive(account, brief_timeout(), &next), &deaths));

	/* In latest mode, a message that was never finished hides the ones before it. */
	bool hidden = accounts->mode == SHMBUF_LATEST && accounts->on_gpu && deaths;

	if (next && accounts->mode != SHMBUF_SHARE && !hidden)
		assert_in_range(next, accounts->hub.safe, accounts->hub.begun);
	if (!deaths)
		account->sent.safe = count;
}

void run_spoke(void *its_account)
{
	struct spoke_account *account = its_account;
	struct shmbuf_channel_options options = begin(random_u64());
	int err = -ETIMEDOUT;

	account->pid = getpid();
	while (err == -ETIMEDOUT && accounts->phase == STORM_INJECTING)
		err = shmbuf_channel_connect(channel_name, &options, 0.01, &self.channel);
	if (err != -ETIMEDOUT) {
		assert_ok(err);
		spoke_work(account);
	}
	end();
}
