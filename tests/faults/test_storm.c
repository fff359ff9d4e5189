/* Kills and stops at random moments. storm_roles.c has the processes, and their own checks. */
#include "tests/faults/storm.h"

#include "shmbuf/base/deadline.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define SPOKES 3
#define LONGEST_GAP_US 1500
#define FAULTS_PER_CHECK 4

static struct round {
	pid_t hub;
	pid_t spokes[SPOKES];
	size_t spoke_count;
} current;

static struct tally {
	long kills, stops;
	uint64_t messages;
} tally;

/* Fails if any process of the round has failed, since the wait would then never end. */
static void wait_a_moment(struct deadline *deadline, const char *what)
{
	siginfo_t ended = { 0 };

	for (size_t i = 0; i <= SPOKES && accounts->phase == STORM_INJECTING; i++) {
		waitid(P_PID, i < SPOKES ? current.spokes[i] : current.hub, &ended,
		       WEXITED | WNOHANG | WNOWAIT);
		assert_int_equal(ended.si_pid, 0);
	}
	if (!deadline_slice_ns(deadline))
		fail_msg("a hang, waiting for %s", what);
	usleep(200);
}

static int reap(pid_t child, const char *what)
{
	struct deadline deadline = { .timeout = PATIENCE };
	int status = 0;

	while (!waitpid(child, &status, WNOHANG))
		wait_a_moment(&deadline, what);
	return status;
}

static void start_spoke(size_t place)
{
	random_u64(); /* so that the child's seed is not its predecessor's */
	current.spokes[place] = child_start(run_spoke, &accounts->spokes[current.spoke_count++]);
}

static void count_traffic(uint64_t *up, uint64_t *down)
{
	*up = *down = 0;
	for (size_t i = 0; i < current.spoke_count; i++) {
		*up += accounts->spokes[i].arrived;
		*down += accounts->spokes[i].taken;
	}
}

static void await_traffic(bool down_too)
{
	struct deadline deadline = { .timeout = PATIENCE };
	uint64_t up_before, down_before, up, down;

	count_traffic(&up_before, &down_before);
	do {
		wait_a_moment(&deadline, "messages to flow");
		count_traffic(&up, &down);
	} while (up <= up_before + STORM_DEPTH || (down_too && down == down_before));
}

/* Only a broadcast has to wait for a stopped spoke. */
static void stop_for_a_while(pid_t victim)
{
	assert_int_equal(kill(victim, SIGSTOP), 0);
	if (victim == current.hub)
		usleep(random_below(LONGEST_GAP_US));
	else
		await_traffic(accounts->mode != SHMBUF_BROADCAST);
	tally.stops++;
}

/* No one reaps a forked reader before the round is over, so its pid is still its own. */
static void kill_newest_fork(void)
{
	unsigned count = MIN(accounts->fork_count, MAX_FORKS);
	pid_t victim = count ? accounts->forks[count - 1] : 0;

	if (!victim)
		return;
	assert_int_equal(kill(victim, SIGKILL), 0);
	accounts->forks[count - 1] = 0;
	tally.kills++;
}

static void strike(void)
{
	size_t place = random_below(SPOKES);
	uint64_t kind = random_below(8);

	usleep(random_below(LONGEST_GAP_US));
	if (kind == 0) {
		kill_newest_fork();
	} else if (kind == 1) {
		stop_for_a_while(current.hub);
		kill(current.hub, SIGCONT);
	} else if (kind == 2) {
		stop_for_a_while(current.spokes[place]);
		kill(current.spokes[place], SIGCONT);
	} else {
		if (kind == 3)
			stop_for_a_while(current.spokes[place]);
		child_kill(current.spokes[place]);
		tally.kills++;
		start_spoke(place);
	}
}

/* A spoke that was killed may have taken one message that it had yet to count. */
static void check_shared_messages(bool hub_killed)
{
	uint64_t missing = 0, dead = current.spoke_count - SPOKES;

	for (uint64_t number = 0; number < accounts->hub.safe; number++)
		missing += !accounts->times_taken[number];
	if (hub_killed)
		assert_in_range(missing, 0, accounts->undelivered + dead * (STORM_DEPTH + 1));
	else
		assert_in_range(missing, accounts->undelivered, accounts->undelivered + dead);
}

static void end_round(bool kill_hub)
{
	uint64_t up, down;
	int status;

	accounts->phase = kill_hub ? STORM_HUB_KILLED : STORM_DRAINING;
	if (kill_hub)
		child_kill(current.hub);
	tally.kills += kill_hub;
	for (size_t i = 0; i < SPOKES; i++)
		assert_int_equal(reap(current.spokes[i], "a spoke to end"), 0);
	while (accounts->phase == STORM_DRAINING && !waitpid(current.hub, NULL, WNOHANG))
		usleep(200);
	accounts->phase = STORM_SPOKES_EXITED;
	if (!kill_hub)
		assert_int_equal(reap(current.hub, "the hub to end"), 0);
	while (wait(&status) > 0)
		assert_true(status == 0 || status == SIGKILL);

	for (size_t i = 0; i < current.spoke_count && !kill_hub; i++)
		assert_in_range(accounts->spokes[i].arrived, accounts->spokes[i].sent.safe,
				accounts->spokes[i].sent.begun);
	if (accounts->mode == SHMBUF_SHARE)
		check_shared_messages(kill_hub);
	count_traffic(&up, &down);
	tally.messages += up + down;
}

static void run_round(enum shmbuf_mode mode, long faults, bool kill_hub)
{
	accounts = shared_memory(sizeof(*accounts));
	accounts->mode = mode;
	accounts->on_gpu = getenv("SHMBUF_TEST_STORM_GPU");
	fresh_name();
	current = (struct round){ .hub = child_start(run_hub, NULL) };
	for (size_t i = 0; i < SPOKES; i++)
		start_spoke(i);
	for (long fault = 0; fault < faults; fault++) {
		if (fault % FAULTS_PER_CHECK == 0)
			await_traffic(true);
		strike();
	}
	await_traffic(true);
	end_round(kill_hub);
	munmap(accounts, sizeof(*accounts));
}

/* A process of its own adopts the orphans, and takes the others with it if it fails. */
static void run_storm(void *mode)
{
	long faults = effort(24, 850);

	assert_int_equal(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
	for (int round = 0; round < 2 || tally.kills + tally.stops < faults; round++)
		run_round(*(enum shmbuf_mode *)mode, effort(12, 1 + (long)random_below(60)),
			  round % 2);
	print_message("%ld kills and %ld stops among %llu messages\n", tally.kills, tally.stops,
		      (unsigned long long)tally.messages);
}

static void storm(enum shmbuf_mode mode)
{
	random_u64();
	child_join(child_start(run_storm, &mode));
}

TEST(a_broadcast_weathers_kills_and_stops)
{
	storm(SHMBUF_BROADCAST);
}

TEST(shared_work_weathers_kills_and_stops)
{
	storm(SHMBUF_SHARE);
}

TEST(the_latest_message_weathers_kills_and_stops)
{
	storm(SHMBUF_LATEST);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_broadcast_weathers_kills_and_stops),
		cmocka_unit_test(shared_work_weathers_kills_and_stops),
		cmocka_unit_test(the_latest_message_weathers_kills_and_stops),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
