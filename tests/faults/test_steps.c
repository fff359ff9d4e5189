/*
 * A traced peer is held at each instruction, or each system call, of its work, and there the other
 * end goes on with its own, or kills it.
 */
#include "tests/faults/faults_support.h"

#include "ipc/channel/channel_private.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#include <xxhash.h>

#define DEPTH 2
#define WARM_UP 8
#define MESSAGES 2
#define ANY_STEP (-1)
#define MAX_KILL_POINTS 4096

/* A newer latest message at every instruction would spoil every claim. */
#define STEPS_PER_SEND 499

/* Counts of messages. */
static struct progress {
	_Atomic uint64_t begun, sent, received;
} *peer;

static struct script {
	enum shmbuf_mode mode;
	bool traced_listens;
	bool whole_life; /* by system call from start to close; else by instruction, once warm */
} script;

/* The tracer's end. */
static struct shmbuf_channel *channel;
static struct shmbuf_pool *pool;
static struct shmbuf_message held;
static uint64_t sent, received, undelivered;
static bool peer_died;

static long kill_points[MAX_KILL_POINTS];
static long kill_point_count;

static bool clock_is_slowed;

/*
 * The vDSO starts again after each tick, and so would never get through its steps. The coarse clock
 * stands still, or every call would be the one that makes the channel's periodic poll.
 */
int __real_clock_gettime(clockid_t clock, struct timespec *now);
int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
	if (!clock_is_slowed)
		return __real_clock_gettime(clock, now);
	*now = (struct timespec){ 1 };
	return clock == CLOCK_MONOTONIC_COARSE ? 0 : (int)syscall(SYS_clock_gettime, clock, now);
}

static void skip_unless_traceable(bool by_instruction)
{
	pid_t child = fork();
	int status;

	if (!child)
		_exit(ptrace(PTRACE_TRACEME, 0, NULL, NULL) != 0);
	assert_int_equal(waitpid(child, &status, 0), child);
	if (status)
		skip();
#ifndef __x86_64__
	/* A step between a load-exclusive and its store makes the store fail, for ever. */
	if (by_instruction)
		skip();
#endif
	(void)by_instruction;
}

static void mark(void)
{
	kill(getpid(), SIGSTOP);
}

/* Runs the child for one step. False at its next mark(). */
static bool step(pid_t child, enum __ptrace_request how)
{
	int status;

	assert_int_equal(ptrace(how, child, NULL, NULL), 0);
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_true(WIFSTOPPED(status));
	if (WSTOPSIG(status) != SIGSTOP)
		assert_int_equal(WSTOPSIG(status), SIGTRAP);
	return WSTOPSIG(status) == SIGTRAP;
}

static pid_t start_traced(void (*body)(void *context))
{
	int status;

	peer = peer ? peer : shared_memory(sizeof(*peer));
	*peer = (struct progress){ 0 };

	pid_t child = child_start(body, NULL);

	assert_int_equal(waitpid(child, &status, 0), child);
	assert_true(WIFSTOPPED(status));
	return child;
}

static void become_traced(void)
{
	assert_int_equal(ptrace(PTRACE_TRACEME, 0, NULL, NULL), 0);
	mark();
}

static struct shmbuf_channel_options options_for(bool listens)
{
	return (struct shmbuf_channel_options){ .mode = listens ? script.mode : SHMBUF_BROADCAST,
						.depth = DEPTH };
}

/* Only a listener in latest mode skips messages. */
static void check_order(uint64_t number, uint64_t expected, bool from_listener)
{
	if (from_listener && script.mode == SHMBUF_LATEST)
		assert_true(number >= expected);
	else
		assert_int_equal(number, expected);
}

static void traced_exchange(struct shmbuf_channel *own)
{
	struct shmbuf_message message;

	peer->begun++;
	send_numbered(own, peer->sent, 1);
	peer->sent++;
	assert_ok(shmbuf_channel_recv(own, &message, PATIENCE));

	uint64_t number = *(const uint64_t *)message.meta;

	check_order(number, peer->received, !script.traced_listens);
	assert_numbered(&message.entries[0].tensor, number);
	peer->received = number + 1;
	shmbuf_message_release(&message);
}

static void traced_peer(void *unused)
{
	struct shmbuf_channel_options options = options_for(script.traced_listens);
	struct shmbuf_channel *own;

	(void)unused;
	clock_is_slowed = !script.whole_life;
	become_traced();
	if (script.traced_listens) {
		assert_ok(shmbuf_channel_listen(channel_name, &options, &own));
		mark();
		assert_ok(shmbuf_channel_wait_peers(own, 1, PATIENCE));
	} else {
		own = connect_to_current(&options);
	}
	for (int i = 0; i < WARM_UP && !script.whole_life; i++) {
		traced_exchange(own);
		mark();
	}
	for (int i = 0; i < (script.whole_life ? MESSAGES : 1); i++)
		traced_exchange(own);
	if (script.whole_life)
		shmbuf_channel_close(own);
	mark();
}

static int note_result(int err)
{
	if (err == -EOWNERDEAD) {
		assert_false(peer_died);
		assert_fails(err, EOWNERDEAD, "died");
		peer_died = true;
		undelivered = shmbuf_last_dead_peer().undelivered;
	} else if (err != -ETIMEDOUT && err != -EPIPE) {
		assert_ok(err);
	}
	return err;
}

static int take(double timeout)
{
	struct shmbuf_message message;
	int err = note_result(shmbuf_channel_recv(channel, &message, timeout));

	if (err)
		return err;
	check_order(number_of(&message), received, script.traced_listens);
	received = number_of(&message) + 1;
	if (held.count)
		number_of(&held);
	shmbuf_message_release(&held);
	held = message;
	return 0;
}

static void send_one(void)
{
	struct shmbuf_entry entry = { "x", numbered_tensor(pool, sent, 1) };
	struct shmbuf_message message = { &entry, 1, &sent, sizeof(sent) };

	sent += !note_result(shmbuf_channel_send(channel, &message, NULL, 0));
	shmbuf_tensor_release(&entry.tensor);
}

/* The peer is stopped, so whatever it has sent must be here already. */
static void exchange(bool may_send)
{
	while (!take(0))
		;
	assert_in_range(received, peer->sent, peer->begun);
	if (may_send)
		send_one();
}

static pid_t set_up(void)
{
	struct shmbuf_channel_options options = options_for(!script.traced_listens);

	sent = received = undelivered = 0;
	peer_died = false;
	assert_ok(shmbuf_pool_create(NULL, &pool));
	fresh_name();

	pid_t child = start_traced(traced_peer);

	if (script.traced_listens) {
		step(child, PTRACE_CONT);
		channel = connect_to_current(&options);
	} else {
		assert_ok(shmbuf_channel_listen(channel_name, &options, &channel));
	}
	while (!script.whole_life && peer->begun < WARM_UP)
		do
			exchange(true);
		while (step(child, PTRACE_SYSCALL));
	return child;
}

static void check_after_death(void)
{
	/* A connector that died before its hello was never a peer, and so ends no stream. */
	bool never_came = !script.traced_listens && !peer->begun;
	int err;

	while ((err = take(never_came ? 0 : PATIENCE)) != -EPIPE && err != -ETIMEDOUT)
		;
	assert_true(err == -EPIPE || never_came);
	assert_in_range(received, peer->sent, peer->begun);
	if (!script.whole_life)
		assert_true(peer_died);
	if (peer_died && (script.traced_listens || script.mode != SHMBUF_LATEST))
		assert_in_range(sent - undelivered, peer->received, peer->received + 1);
	if (held.count)
		number_of(&held);
}

/* Of all that the peer writes in this test. */
static uint64_t hash_peers_half(void)
{
	const struct link_half *half = channel->links[0]->other;
	size_t returns = return_index((struct return_cursor){ 0 });

	return XXH3_64bits(half, offsetof(struct link_half, queue[DEPTH])) ^
	       XXH3_64bits((const void *)&half->returns[returns], returns * sizeof(*half->returns));
}

/* A death differs from one a step earlier only after a system call, or a write to the link. */
static void note_kill_point(long step_number)
{
	static uint64_t last_hash;
	uint64_t hash = script.whole_life ? last_hash + 1 : hash_peers_half();

	if (hash != last_hash && kill_point_count < MAX_KILL_POINTS)
		kill_points[kill_point_count++] = step_number;
	last_hash = hash;
}

/* Returns how many steps the peer made before it was killed. */
static long run_until_killed(long last_step)
{
	struct holdings before = holdings_count();
	pid_t child = set_up();
	long steps = 0;

	for (;; steps++) {
		exchange(script.whole_life || steps % STEPS_PER_SEND == 0);
		if (last_step == ANY_STEP)
			note_kill_point(steps);
		if (steps == last_step ||
		    !step(child, script.whole_life ? PTRACE_SYSCALL : PTRACE_SINGLESTEP))
			break;
	}
	child_kill(child);
	check_after_death();
	shmbuf_message_release(&held);
	shmbuf_channel_close(channel);
	assert_int_equal(stats_of(pool).live, 0);
	shmbuf_pool_destroy(pool);
	assert_holdings(before);
	return steps;
}

static void run_scripts(bool whole_life, long kills_each)
{
	static const struct script scripts[] = {
		{ SHMBUF_BROADCAST, false },
		{ SHMBUF_SHARE, true },
		{ SHMBUF_LATEST, false },
		{ SHMBUF_LATEST, true },
	};
	long stops = 0, kills = 0;

	skip_unless_traceable(!whole_life);
	for (size_t i = 0; i < ARRAY_SIZE(scripts); i += whole_life ? 1 : effort(3, 1)) {
		script = scripts[i];
		script.whole_life = whole_life;
		kill_point_count = 0;
		stops += run_until_killed(ANY_STEP);

		long stride = MAX(kill_point_count / kills_each, 1);

		for (long at = (long)random_below(stride); at < kill_point_count;
		     at += stride, kills++)
			run_until_killed(kill_points[at]);
	}
	print_message("stopped at %ld steps, and killed at %ld\n", stops, kills);
}

TEST(a_peer_may_stop_or_die_at_any_system_call)
{
	run_scripts(true, effort(12, MAX_KILL_POINTS));
}

TEST(a_peer_may_stop_or_die_at_any_instruction_of_a_send_a_receive_and_a_release)
{
	run_scripts(false, effort(2, MAX_KILL_POINTS));
}

static void expect_a_close(void *unused)
{
	struct shmbuf_channel *own;

	(void)unused;
	become_traced();
	if (!shmbuf_channel_connect(channel_name, NULL, 0, &own))
		assert_stream_ends(own);
	mark();
}

TEST(a_listener_that_closes_at_any_point_of_a_connect_has_not_died)
{
	skip_unless_traceable(false);
	for (long at = 0, connected = 0; !connected; at++) {
		channel = listen_fresh(NULL);

		pid_t child = start_traced(expect_a_close);

		for (long i = 0; i < at; i++)
			step(child, PTRACE_SYSCALL);
		connected = shmbuf_channel_peers(channel, NULL, 0);
		shmbuf_channel_close(channel);
		step(child, PTRACE_CONT);
		child_kill(child);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_peer_may_stop_or_die_at_any_system_call),
		cmocka_unit_test(
			a_peer_may_stop_or_die_at_any_instruction_of_a_send_a_receive_and_a_release),
		cmocka_unit_test(a_listener_that_closes_at_any_point_of_a_connect_has_not_died),
	};

	cpu_set_t one = { 0 };

	/* Tracer and traced take turns, which is several times quicker on one CPU. */
	CPU_SET(sched_getcpu(), &one);
	sched_setaffinity(0, sizeof(one), &one);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
