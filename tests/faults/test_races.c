/* Orders of events that chance would seldom bring about. Each test forces one. */
#include "tests/faults/faults_support.h"

#include "ipc/channel/channel_private.h"
#include "ipc/common/control.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

static struct shmbuf_channel *listener, *peer;
static struct shmbuf_pool *pool;
static struct shmbuf_tensor tensor;

static int send_tensor(struct shmbuf_channel *channel, uint64_t number, struct shmbuf_tensor *sent)
{
	struct shmbuf_entry entry = { "x", *sent };
	struct shmbuf_message message = { &entry, 1, &number, sizeof(number) };

	return shmbuf_channel_send(channel, &message, NULL, PATIENCE);
}

/* ---- Inside a fork ---- */

static bool use_tensor_during_fork;

static void allocate_during_fork(void)
{
	if (use_tensor_during_fork)
		tensor = numbered_tensor(pool, 1, 100);
}

static void release_during_fork(void)
{
	if (use_tensor_during_fork)
		shmbuf_tensor_release(&tensor);
}

/* Registered before the library's handlers, these run between them, as another thread could. */
static void register_inner_handlers(void)
{
	pthread_atfork(allocate_during_fork, release_during_fork, NULL);
}

__attribute__((section(".preinit_array"),
	       used)) static void (*const preinit)(void) = register_inner_handlers;

static void check_tensor_later(void *gate)
{
	gate_wait(gate);
	assert_numbered(&tensor, 1);
}

TEST(a_block_that_comes_and_goes_during_a_fork_waits_for_the_child)
{
	struct gate gate = gate_open();

	assert_ok(shmbuf_pool_create(NULL, &pool));
	tensor = numbered_tensor(pool, 0, 100);
	shmbuf_tensor_release(&tensor);
	use_tensor_during_fork = true;

	pid_t child = child_start(check_tensor_later, &gate);

	use_tensor_during_fork = false;
	tensor = numbered_tensor(pool, 2, 100);
	gate_signal(&gate);
	child_join(child);
	shmbuf_tensor_release(&tensor);
	assert_int_equal(stats_of(pool).live, 0);
	shmbuf_pool_destroy(pool);
	gate_close(&gate);
}

/* ---- Between reading the socket and taking the message ---- */

static _Thread_local bool send_when_socket_is_empty;

int __real_control_peek(int socket, struct control *record, int *fd);
int __wrap_control_peek(int socket, struct control *record, int *fd)
{
	int err = __real_control_peek(socket, record, fd);

	if (err == -EAGAIN && send_when_socket_is_empty) {
		send_when_socket_is_empty = false;
		assert_ok(send_tensor(listener, 2, &tensor));
	}
	return err;
}

TEST(a_newer_message_in_a_new_segment_does_not_make_its_sender_seem_broken)
{
	struct shmbuf_tensor first = numbered_tensor(NULL, 1, 1);
	struct shmbuf_message message;

	assert_ok(shmbuf_pool_create(NULL, &pool));
	tensor = numbered_tensor(pool, 2, 1);
	listener = listen_fresh(&(struct shmbuf_channel_options){ .mode = SHMBUF_LATEST });
	peer = connect_to_current(NULL);
	assert_ok(shmbuf_channel_wait_peers(listener, 1, PATIENCE));
	hold_progress_thread();
	assert_ok(send_tensor(listener, 1, &first));
	send_when_socket_is_empty = true;

	int err = shmbuf_channel_recv(peer, &message, PATIENCE);

	release_progress_thread();
	assert_ok(err);
	assert_int_equal(number_of(&message), 2);
	shmbuf_message_release(&message);
	shmbuf_channel_close(peer);
	shmbuf_channel_close(listener);
	shmbuf_pool_destroy(pool);
}

/* ---- Between an accept and the hello ---- */

TEST(peers_are_numbered_in_the_order_that_their_connects_returned)
{
	struct deadline deadline = { PATIENCE };
	struct link *first;

	listener = listen_fresh(NULL);
	assert_ok(link_new(rendezvous_connect(channel_name, &deadline), 0, &first));
	assert_int_equal(shmbuf_channel_peers(listener, NULL, 0), 0);
	channel_lock(listener);
	assert_ok(link_send_hello(first, false, &deadline));
	peer = connect_to_current(NULL);
	assert_ok(channel_accept(listener));

	bool in_order = listener->links[0]->record->link.id == first->record->link.id;

	channel_unlock(listener);
	assert_true(in_order);
	link_free(first);
	shmbuf_channel_close(peer);
	shmbuf_channel_close(listener);
}

/* ---- While a sender waits ---- */

TEST(an_event_loop_sends_more_jobs_once_the_worker_waits_for_it)
{
	struct gate gate = gate_open();

	listener = listen_fresh(&(struct shmbuf_channel_options){ .mode = SHMBUF_SHARE });

	int writable = shmbuf_channel_send_fd(listener);
	struct shmbuf_message empty = { 0 };
	pid_t worker = fork();

	if (!worker) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		peer = connect_to_current(NULL);
		gate_wait(&gate);
		for (;;)
			shmbuf_channel_send(peer, &empty, NULL, -1);
	}
	assert_ok(shmbuf_channel_wait_peers(listener, 1, PATIENCE));
	assert_ok(shmbuf_channel_send(listener, &empty, NULL, 0));
	assert_fails(shmbuf_channel_send(listener, &empty, NULL, 0), ETIMEDOUT, "to take");
	gate_signal(&gate);
	do {
		assert_readable(writable);
		shmbuf_channel_clear_send_fd(listener);
	} while (shmbuf_channel_send(listener, &empty, NULL, 0) == -ETIMEDOUT);
	child_kill(worker);
	shmbuf_channel_close(listener);
	gate_close(&gate);
}

static float megabytes[3 * MIB / 2 / sizeof(float)];
static struct gate may_release;

static int send_megabytes(double timeout)
{
	struct shmbuf_entry entry = { "x" };

	assert_ok(shmbuf_tensor_wrap(&entry.tensor, megabytes, SHMBUF_FLOAT32, 1,
				     &(int64_t){ ARRAY_SIZE(megabytes) }));
	return shmbuf_channel_send(listener, &(struct shmbuf_message){ &entry, 1 }, NULL, timeout);
}

/* As a Python signal handler may. The second check lets the peer go on. */
static bool send_from_interrupt_check(void)
{
	static int checks;

	if (++checks == 1)
		assert_fails(send_megabytes(0), ETIMEDOUT, "waiting for memory");
	if (checks == 2)
		gate_signal(&may_release);
	return false;
}

static void take_two_when_told(void *unused)
{
	struct shmbuf_message message;

	(void)unused;
	peer = connect_to_current(NULL);
	gate_wait(&may_release);
	for (int i = 0; i < 2; i++) {
		assert_ok(shmbuf_channel_recv(peer, &message, PATIENCE));
		shmbuf_message_release(&message);
	}
}

TEST(a_send_inside_the_interrupt_check_does_not_end_the_wait_for_memory)
{
	may_release = gate_open();
	assert_ok(shmbuf_pool_create(&(struct shmbuf_pool_options){ .budget = 2 * MIB }, &pool));
	listener = listen_fresh(&(struct shmbuf_channel_options){ .pool = pool });

	pid_t child = child_start(take_two_when_told, NULL);

	assert_ok(send_megabytes(PATIENCE));
	shmbuf_set_interrupt_check(send_from_interrupt_check);
	assert_ok(send_megabytes(PATIENCE));
	shmbuf_set_interrupt_check(NULL);
	child_join(child);
	shmbuf_channel_close(listener);
	shmbuf_pool_destroy(pool);
	gate_close(&may_release);
}

/* ---- After the progress thread has started ---- */

static _Atomic long runs, sleeps;

static void count_sleeps(struct progress_task *task)
{
	struct rusage usage;

	getrusage(RUSAGE_THREAD, &usage);
	sleeps = usage.ru_nvcsw;
	runs++;
	progress_schedule(task, NS_PER_MS);
}

static void deny_io_uring_to_every_thread(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_enter, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	assert_int_equal(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
	assert_int_equal(syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC,
				 &(struct sock_fprog){ ARRAY_SIZE(rules), rules }),
			 0);
}

static void serve_in_a_late_sandbox(void *unused)
{
	static struct progress_task counter = { count_sleeps };

	(void)unused;
	assert_ok(progress_add(&counter, -1));
	progress_schedule(&counter, 0);
	assert_eventually(runs);
	deny_io_uring_to_every_thread();

	long runs_before = runs, sleeps_before = sleeps;

	assert_eventually(runs > runs_before + 12);
	assert_true(sleeps > sleeps_before + 6);
	listener = listen_fresh(&(struct shmbuf_channel_options){ .mode = SHMBUF_LATEST });
	send_numbered(listener, 7, 1);
	assert_int_equal(receive_number(connect_to_current(NULL)), 7);
}

TEST(a_filter_that_denies_io_uring_later_leaves_the_thread_working_and_not_spinning)
{
	child_join(child_start(serve_in_a_late_sandbox, NULL));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_block_that_comes_and_goes_during_a_fork_waits_for_the_child),
		cmocka_unit_test(
			a_newer_message_in_a_new_segment_does_not_make_its_sender_seem_broken),
		cmocka_unit_test(peers_are_numbered_in_the_order_that_their_connects_returned),
		cmocka_unit_test(an_event_loop_sends_more_jobs_once_the_worker_waits_for_it),
		cmocka_unit_test(
			a_send_inside_the_interrupt_check_does_not_end_the_wait_for_memory),
		cmocka_unit_test(
			a_filter_that_denies_io_uring_later_leaves_the_thread_working_and_not_spinning),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
