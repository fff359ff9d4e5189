/*
 * A server outlives clients that restart, die and stop. All of them fork while they hold tensors,
 * whose sizes drift across the size classes, and compare their pool's size with the kernel's count.
 * The long form lasts ten minutes.
 */
#include "tests/faults/faults_support.h"

#include "shmbuf/base/deadline.h"
#include "shmbuf/base/process.h"
#include "shmbuf/status/layout.h"

#include <fcntl.h>
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define CLIENTS 3
#define SERVER CLIENTS
#define HELD 6
#define BUDGET (effort(32, 64) * MIB)
#define SMALLEST 64
#define LARGEST (20 * MIB)
#define MAX_WITNESSES 256

/* Only this often is a word of a tensor written and checked, which still covers every page. */
#define WORD_STRIDE 500

static struct soak {
	int64_t start_ns, drift_ns;
	_Atomic bool over;
	_Atomic long audits_wanted, listens_wanted;
	struct role {
		_Atomic bool should_leave;
		_Atomic long audits_done;
	} roles[CLIENTS + 1];
	_Atomic long messages, forks, audits, waits_at_budget;
	_Atomic uint64_t servers_peak;
} *soak;

static struct {
	struct role *role;
	struct shmbuf_pool *pool;
	struct shmbuf_channel *channel;
	struct shmbuf_message held[HELD];
	int witnesses[MAX_WITNESSES];
	size_t witness_count;
} self;

/* ---- The kernel's count ---- */

/*
 * Each segment gets a second open file, its witness. A lock on the first lasts for as long as any
 * process or socket has that one open or mapped.
 */
int __real_memfd_create(const char *name, unsigned flags);
int __wrap_memfd_create(const char *name, unsigned flags)
{
	int fd = __real_memfd_create(name, flags);
	char path[64];

	if (fd < 0 || strcmp(name, SEGMENT_NAME) != 0)
		return fd;
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	assert_int_equal(flock(fd, LOCK_SH), 0);
	assert_true(self.witness_count < MAX_WITNESSES);
	self.witnesses[self.witness_count++] = OWNED_FD(open(path, O_RDONLY | O_CLOEXEC));
	return fd;
}

static uint64_t kernel_bytes(void)
{
	uint64_t bytes = 0;

	for (size_t i = self.witness_count; i--;) {
		struct stat info;

		assert_int_equal(fstat(self.witnesses[i], &info), 0);
		if (flock(self.witnesses[i], LOCK_EX | LOCK_NB)) {
			bytes += (uint64_t)info.st_blocks * 512;
			continue;
		}
		fd_close(self.witnesses[i]);
		self.witnesses[i] = self.witnesses[--self.witness_count];
	}
	return bytes;
}

/*
 * With no segment part way through being dropped, the kernel never has more than the pool counts.
 * It has less only if another process lets go between the two readings.
 */
static void audit(void)
{
	long wanted = soak->audits_wanted;
	uint64_t counted, bytes;

	if (self.role->audits_done == wanted)
		return;
	hold_progress_thread();
	for (int tries = 0;; tries++) {
		counted = stats_of(self.pool).size;
		bytes = kernel_bytes();
		if (bytes >= counted || tries == 100)
			break;
	}
	release_progress_thread();
	assert_int_equal(bytes, counted);
	assert_true(bytes <= BUDGET);
	if (self.role == &soak->roles[SERVER])
		soak->servers_peak = MAX(soak->servers_peak, bytes);
	soak->audits++;
	self.role->audits_done = wanted;
}

/* ---- What every process does ---- */

static bool one_in(long chances)
{
	return random() % chances == 0;
}

/* Up and down again in each `drift_ns`, evenly in its logarithm. */
static int64_t drifting_words(void)
{
	double phase =
		(double)((now_ns() - soak->start_ns) % soak->drift_ns) / (double)soak->drift_ns;
	double bytes = SMALLEST * pow((double)LARGEST / SMALLEST, 1 - fabs(2 * phase - 1));

	return (int64_t)(bytes * (double)(600 + random() % 400) / 1000) / 8;
}

static void write_pattern(struct shmbuf_tensor *tensor)
{
	uint64_t first = random() + 1;

	for (int64_t i = 0; i < tensor->shape[0]; i += WORD_STRIDE)
		((uint64_t *)tensor->data)[i] = first + i;
}

/* The meta has the first word. */
static void check(const struct shmbuf_message *message)
{
	for (size_t entry = 0; entry < message->count; entry++) {
		const struct shmbuf_tensor *tensor = &message->entries[entry].tensor;

		for (int64_t i = 0; i < tensor->shape[0]; i += WORD_STRIDE)
			assert_int_equal(((const uint64_t *)tensor->data)[i],
					 *(const uint64_t *)message->meta + i);
	}
}

static void let_go(struct shmbuf_message *message)
{
	check(message);
	shmbuf_message_release(message);
}

/* The first place is seldom taken, so its message outlasts its connection and its segment's use. */
static void hold(struct shmbuf_message *message)
{
	struct shmbuf_message *place = &self.held[one_in(2000) ? 0 : 1 + random() % (HELD - 1)];

	check(message);
	let_go(place);
	*place = *message;
}

/* The reader is an orphan, which the test reaps. It outlives the releases, and often its parent. */
static void fork_a_reader(void)
{
	long checks = 1 + random() % effort(10, 100);
	pid_t child = fork();

	if (!child && !fork()) {
		for (; checks; checks--) {
			usleep(20000);
			for (size_t i = 0; i < HELD; i++)
				check(&self.held[i]);
		}
	}
	if (!child)
		_exit(0);
	child_join(child);
	soak->forks++;
}

/* With no room in the pool, it sends a copy of private memory, and so waits at the budget. */
static int send_one(void)
{
	static uint64_t private[LARGEST / sizeof(uint64_t)];
	struct shmbuf_send_options keep = { .transfer = SHMBUF_KEEP };
	struct shmbuf_message message = { 0 };
	struct shmbuf_tensor tensor;
	int64_t words = drifting_words();
	int full = shmbuf_tensor_alloc(&tensor, self.pool, SHMBUF_UINT64, 1, &words);

	if (full) {
		assert_fails(full, ENOMEM, "its budget is");
		assert_ok(shmbuf_tensor_wrap(&tensor, private, SHMBUF_UINT64, 1, &words));
		soak->waits_at_budget++;
	}
	write_pattern(&tensor);
	assert_ok(shmbuf_message_set_meta(&message, tensor.data, sizeof(uint64_t)));
	assert_ok(shmbuf_message_add(&message, "x", &tensor));

	int err = shmbuf_channel_send(self.channel, &message, &keep, 0.002);

	if (!full && one_in(8))
		hold(&message);
	else
		shmbuf_message_release(&message);
	usleep(effort(200, 3000) + words / effort(1024, 64));
	return full && err == -ENOMEM ? 0 : err;
}

static int receive_one(void)
{
	struct shmbuf_message message;
	int err = shmbuf_channel_recv(self.channel, &message, 0);

	if (!err) {
		hold(&message);
		soak->messages++;
	}
	return err;
}

static void assert_expected(int err)
{
	if (err == -EOWNERDEAD)
		assert_fails(err, EOWNERDEAD, "died");
	else if (err != -ETIMEDOUT && err != -EPIPE)
		assert_ok(err);
}

/* Returns whether the stream goes on. */
static bool work(void)
{
	int err = 0;

	audit();
	if (one_in(effort(50, 300)))
		fork_a_reader();
	assert_expected(send_one());
	for (int i = 0; i < 2 * CLIENTS && !err; i++)
		err = receive_one();
	assert_expected(err);
	return err != -EPIPE;
}

static struct shmbuf_channel_options begin(struct role *role)
{
	srandom(random_u64());
	self.role = role;
	assert_ok(
		shmbuf_pool_create(&(struct shmbuf_pool_options){ .budget = BUDGET }, &self.pool));
	return (struct shmbuf_channel_options){ .pool = self.pool, .depth = 4 };
}

static void run_client(void *role)
{
	struct shmbuf_channel_options options = begin(role);

	while (!self.role->should_leave) {
		self.channel = connect_to_current(&options);
		while (!self.role->should_leave && work() && !one_in(effort(100, 500)))
			continue;
		shmbuf_channel_close(self.channel);
	}
	for (size_t i = 0; i < HELD && !one_in(HELD); i++)
		let_go(&self.held[i]);
}

static void run_server(void *role)
{
	struct holdings before = holdings_count();
	struct shmbuf_channel_options options = begin(role);

	options.stay_open = true;
	while (!soak->over) {
		long listens = soak->listens_wanted;

		options.mode = listens % (SHMBUF_LATEST + 1);
		assert_ok(shmbuf_channel_listen(channel_name, &options, &self.channel));
		while (!soak->over && soak->listens_wanted == listens)
			assert_true(work());
		shmbuf_channel_close(self.channel);
	}
	for (size_t i = 0; i < HELD; i++)
		let_go(&self.held[i]);
	/* The long form makes no call, and waits for the memory to have been idle for long enough.
	 */
	assert_eventually((effort(true, false) ? shmbuf_pool_trim(self.pool) : 0, !kernel_bytes()));
	assert_int_equal(stats_of(self.pool).size, 0);
	shmbuf_pool_destroy(self.pool);
	assert_eventually((kernel_bytes(), !self.witness_count));
	assert_holdings(before);
}

/* ---- The test's own process ---- */

static pid_t pids[CLIENTS + 1];

static void start(size_t index)
{
	random_u64(); /* so that the child's seed is not its predecessor's */
	soak->roles[index].should_leave = false;
	pids[index] = child_start(index == SERVER ? run_server : run_client, &soak->roles[index]);
}

/* Only a forked reader may end by itself, and only by passing its checks. */
static void reap_readers(void)
{
	int status;

	while (waitpid(-1, &status, WNOHANG) > 0)
		assert_int_equal(status, 0);
}

static void audit_all_but(size_t stopped)
{
	long wanted = ++soak->audits_wanted;

	/* With the server stopped, a client may be waiting to connect. */
	for (size_t i = 0; i <= SERVER && stopped != SERVER; i++)
		assert_eventually(
			(reap_readers(), i == stopped || soak->roles[i].audits_done >= wanted));
}

/* Some stops outlast the silence after which a closed link's peer counts as gone. */
static void stop_for_a_while(size_t victim)
{
	assert_int_equal(kill(pids[victim], SIGSTOP), 0);
	usleep(random_below(random_below(16) ? effort(20000, 500000) : effort(20000, 5000000)));
	audit_all_but(victim);
	assert_int_equal(kill(pids[victim], SIGCONT), 0);
}

static void ask_to_leave(size_t client)
{
	soak->roles[client].should_leave = true;
	child_join(pids[client]);
}

static void run_soak(void *unused)
{
	struct deadline deadline = { .timeout = (double)effort(2, 600) };
	long restarts = 0, stops = 0;

	(void)unused;
	assert_int_equal(prctl(PR_SET_CHILD_SUBREAPER, 1), 0);
	for (size_t i = 0; i <= SERVER; i++)
		start(i);
	while (deadline_slice_ns(&deadline)) {
		size_t client = random_below(CLIENTS);
		uint64_t kind = random_below(8);

		usleep(random_below(effort(30000, 600000)));
		if (kind < 4) {
			kind < 2 ? child_kill(pids[client]) : ask_to_leave(client);
			start(client);
			restarts++;
		} else if (kind < 7) {
			stop_for_a_while(kind == 6 ? SERVER : client);
			stops++;
		} else {
			soak->listens_wanted++;
		}
		audit_all_but(SIZE_MAX);
	}
	for (size_t client = 0; client < CLIENTS; client++)
		ask_to_leave(client);
	soak->over = true;
	for (int status; wait(&status) > 0;)
		assert_int_equal(status, 0);
	assert_true(soak->messages > 0 && soak->audits > 0);
	print_message(
		"%ld messages, %ld restarts, %ld new listeners, %ld stops, %ld forks, %ld waits "
		"at a budget and %ld audits; the server's pool peaked at %llu MiB\n",
		soak->messages, restarts, soak->listens_wanted, stops, soak->forks,
		soak->waits_at_budget, soak->audits,
		(unsigned long long)(soak->servers_peak / MIB));
}

TEST(pools_count_what_the_kernel_holds_through_restarts_forks_and_stops)
{
	soak = shared_memory(sizeof(*soak));
	soak->start_ns = now_ns();
	soak->drift_ns = effort(1, 75) * NS_PER_S;
	fresh_name();
	random_u64();
	child_join(child_start(run_soak, NULL));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(
			pools_count_what_the_kernel_holds_through_restarts_forks_and_stops),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
