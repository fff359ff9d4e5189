/*
 * A traced peer is held at an instruction, or a system call, of a put, a get, a release and the
 * upkeep. There it is killed; or this process uses the queue, recycling the blocks that the peer
 * has in hand, and then lets it go on.
 */
#include "tests/faults/faults_support.h"
#include "tests/queue/queue_support.h"

#include "ipc/queue/queue_private.h"

#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <xxhash.h>

#define PEERS_ITEM 63
#define NOTHING (-1)
#define MAX_WRITES 1024

static struct progress {
	_Atomic bool put_done, get_done;
	_Atomic int64_t got;
} *peer;

static struct shmbuf_queue *queue;
static enum __ptrace_request stepping;
static uint64_t next_number, seen; /* `seen` has a bit for each item that was taken */

/* By system call the peer starts cold, with an item that needs its own pages. */
static int64_t words(void)
{
	return stepping == PTRACE_SYSCALL ? 1024 : 2;
}

static void traced_peer(void *unused)
{
	struct shmbuf_message message;

	(void)unused;
	if (stepping == PTRACE_SINGLESTEP) {
		assert_ok(put_item(queue, 0, words(), 0));
		assert_int_equal(take_item(queue, 0), 0);
	}
	if (ptrace(PTRACE_TRACEME, 0, NULL, NULL))
		return;
	raise(SIGSTOP);
	assert_ok(put_item(queue, PEERS_ITEM, words(), 0));
	peer->put_done = true;
	assert_ok(shmbuf_queue_get(queue, &message, 0));
	peer->got = (int64_t)check_item(&message);
	peer->get_done = true;
	shmbuf_message_release(&message);
	if (stepping == PTRACE_SYSCALL) {
		queue_upkeep(queue, true);
		shmbuf_queue_close(queue);
	}
	raise(SIGSTOP);
}

/* False once the peer has finished. */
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

static void note_taken(int64_t number)
{
	assert_false(seen >> number & 1);
	seen |= UINT64_C(1) << number;
}

static void put_next(void)
{
	assert_ok(put_item(queue, next_number++, words(), 0));
}

static void drain(void)
{
	int64_t last = -1;

	for (int64_t number; (number = take_item(queue, 0)) >= 0;) {
		note_taken(number);
		if (number != PEERS_ITEM) {
			assert_true(number > last);
			last = number;
		}
	}
}

/* Of the header, and of the slabs of the smallest blocks. */
static uint64_t hash_of(struct arena *arena)
{
	uint64_t hash = XXH3_64bits(arena->header,
				    sizeof(*arena->header) +
					    arena->header->slot_count * sizeof(struct lease_slot));
	struct arena_block unit;

	for (uint32_t size_class = 0; size_class < 4; size_class++) {
		for (uint32_t i = 0; i < arena->header->classes[size_class].count; i++) {
			assert_ok(arena_find_unit(arena, unit_id(size_class, i), &unit));
			hash = XXH3_64bits_withSeed(unit.data, unit.capacity, hash);
		}
	}
	return hash;
}

static pid_t set_up(void)
{
	int status;

	queue = new_queue((struct shmbuf_queue_options){ .cache_limit = 8 * KIB });
	*peer = (struct progress){ .got = NOTHING };
	next_number = seen = 0;

	pid_t child = child_start(traced_peer, NULL);

	assert_int_equal(waitpid(child, &status, 0), child);
	if (!status)
		skip(); /* ptrace is denied */
	put_next();
	return child;
}

/* Returns how many blocks were stranded until the sweep. */
static int check_aftermath(bool killed)
{
	for (int round = 0; round < 2; round++) {
		put_next();
		drain();
	}
	if (peer->got != NOTHING)
		note_taken(peer->got);

	uint64_t wanted = ((UINT64_C(1) << next_number) - 1) | (uint64_t)peer->put_done
								       << PEERS_ITEM;
	int lost = count_lost_blocks(queue);

	assert_in_range(__builtin_popcountll(wanted & ~seen), 0, peer->put_done && !peer->get_done);
	assert_true(killed || !lost);
	audit(queue);
	shmbuf_queue_close(queue);
	return lost;
}

static int run(long steps, bool killed)
{
	pid_t child = set_up();
	bool running = true;

	for (long i = 0; running && i < steps; i++)
		running = step(child, stepping);
	if (!killed) {
		drain();
		put_next();
		put_next();
		if (running)
			step(child, PTRACE_CONT);
		assert_true(peer->get_done);
	}
	child_kill(child);
	return check_aftermath(killed);
}

/* A death differs from one a step earlier only after a system call, or a write to the queue. */
static long find_writes(long *writes, long *count)
{
	pid_t child = set_up();
	struct arena *arena;
	uint64_t last = 0;
	long steps = 0;

	assert_ok(arena_attach(dup(shmbuf_queue_fd(queue)), &arena));
	for (bool running = true; running; running = step(child, stepping), steps++) {
		uint64_t hash = stepping == PTRACE_SYSCALL ? last + 1 : hash_of(arena);

		if (hash != last && *count < MAX_WRITES)
			writes[(*count)++] = steps;
		last = hash;
	}
	arena_close(arena);
	child_kill(child);
	check_aftermath(false);
	return steps;
}

static void stop_and_kill(enum __ptrace_request how, long quick_runs)
{
	struct holdings before = queue_holdings();
	long writes[MAX_WRITES], count = 0, kills = 0, stops = 0, leaks = 0;

	stepping = how;

	long steps = find_writes(writes, &count), stride = effort(MAX(count / quick_runs, 1), 1);

	/* The step before a write is the last at which what the peer has read can go stale. */
	for (long i = (long)random_below(stride); i < count; i += stride, kills++, stops++) {
		leaks += run(writes[i], true) > 0;
		run(writes[i] - 1, false);
	}
	for (long at = 0; at < effort(0, steps);
	     at += 1 + (long)random_below(1 + steps / 100), stops++)
		run(at, false);
	print_message("of %ld steps, stopped at %ld and killed at %ld; %ld kills stranded blocks\n",
		      steps, stops, kills, leaks);
	assert_holdings(before);
}

TEST(a_peer_may_stop_or_die_at_any_system_call)
{
	stop_and_kill(PTRACE_SYSCALL, 40);
}

TEST(a_peer_may_stop_or_die_at_any_instruction)
{
#ifndef __x86_64__
	skip(); /* a step between a load-exclusive and its store makes the store fail, for ever */
#endif
	stop_and_kill(PTRACE_SINGLESTEP, 4);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_peer_may_stop_or_die_at_any_system_call),
		cmocka_unit_test(a_peer_may_stop_or_die_at_any_instruction),
	};
	cpu_set_t one = { 0 };

	/* Tracer and traced take turns, which is several times quicker on one CPU. */
	CPU_SET(sched_getcpu(), &one);
	sched_setaffinity(0, sizeof(one), &one);
	peer = shared_memory(sizeof(*peer));
	return cmocka_run_group_tests(tests, NULL, NULL);
}
