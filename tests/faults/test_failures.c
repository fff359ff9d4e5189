/*
 * Each scenario runs once for every allocation and system call that it makes, and that one fails.
 * The call that it falls in must succeed, or say why not and then succeed when it is made again.
 * One that falls on the progress thread must not show at all.
 */
#include "tests/faults/faults_support.h"
#include "tests/faults/injection.h"

#include "shmbuf/base/error.h"
#include "shmbuf/status/layout.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define COUNT 3000
#define STALE "no error has been recorded"

static const char *failed_call, *folder;
static struct shmbuf_pool *pool;
static struct shmbuf_message sample; /* "a" and "b" are floats, and "c" integers */

static void arm(void)
{
	error_record(STALE);
	injection.armed = true;
}

/* A shortage is not to be blamed on the caller, the data or a peer. */
static bool must_repeat(int result, const char *call)
{
	const char *failed = atomic_exchange(&injection.failed, NULL), *text = shmbuf_last_error();
	static const int wrong[] = { EINVAL, EBADMSG, EOWNERDEAD, EPIPE, ETIMEDOUT, ENOENT, EPERM };
	bool misleading = strstr(text, STALE) || strstr(text, "Success");

	injection.armed = false;
	failed_call = failed ? failed : failed_call;
	for (size_t i = 0; i < ARRAY_SIZE(wrong); i++)
		misleading |= result == -wrong[i];
	if (result < 0 && (!failed || misleading))
		fail_msg("after a failed %s(), %s gave %d: %s", failed_call, call, result, text);
	return result < 0;
}

#define ATTEMPT(call) (arm(), must_repeat((call), #call))
#define STEP(call)                                                                                 \
	while (ATTEMPT(call))                                                                      \
	continue

static int count_files(const char *path)
{
	DIR *listing = opendir(path);
	int count = 0;

	if (!listing)
		return 0;
	while (readdir(listing))
		count++;
	closedir(listing);
	return count - 2;
}

static void run_once(void *scenario)
{
	((void (*)(void))scenario)();
	assert_int_equal(stats_of(pool).live, 0);
	assert_int_equal(count_files(folder), 0);
	shmbuf_pool_destroy(pool);
}

static void fail_each_call(void **state)
{
	struct holdings before = holdings_count();
	uint64_t live = stats_of(NULL).live;
	long count = 0;

	for (int lasting = 0; lasting < effort(1, 2); lasting++) {
		for (long nth = 1; nth == 1 || injection.countdown <= 0; nth++, count++) {
			injection = (struct injection){ .countdown = nth, .lasting = lasting };
			failed_call = "nothing";
			assert_ok(shmbuf_pool_create(NULL, &pool));
			run_once(*state);

			struct holdings now = holdings_count();

			if (memcmp(&now, &before, sizeof(now)) != 0 || stats_of(NULL).live != live)
				fail_msg("a failed %s(), call %ld, leaks", failed_call, nth);
		}
	}
	print_message("%ld failures\n", count);
}

static void assert_same(const struct shmbuf_tensor *got, const struct shmbuf_tensor *want)
{
	assert_int_equal(shmbuf_tensor_nbytes(got), shmbuf_tensor_nbytes(want));
	assert_memory_equal(got->data, want->data, shmbuf_tensor_nbytes(want));
}

static void release_sample(struct shmbuf_message *got, size_t count)
{
	assert_int_equal(got->count, count);
	for (size_t i = 0; i < count; i++)
		assert_same(&got->entries[i].tensor,
			    shmbuf_message_find(&sample, count > 1 ? got->entries[i].name : "a"));
	shmbuf_message_release(got);
}

static void pools(void)
{
	struct shmbuf_pool_options options = { .placement = SHMBUF_PLACE_NODE };
	struct shmbuf_tensor small, large, private;
	struct shmbuf_message message = { 0 };
	struct shmbuf_pool *placed;

	STEP(shmbuf_pool_create(&options, &placed));
	STEP(shmbuf_tensor_clone(&small, &sample.entries[0].tensor, placed, NULL));
	STEP(shmbuf_tensor_zeros(&large, pool, SHMBUF_UINT8, 1, &(int64_t){ 300 * KIB }));
	large.flags |= SHMBUF_READ_ONLY;
	STEP(shmbuf_tensor_writable(&private, &large, NULL));
	assert_same(&private, &large);
	STEP(shmbuf_message_add(&message, "a", &small));
	STEP(shmbuf_message_set_meta(&message, "meta", 4));
	release_sample(&message, 1);
	shmbuf_tensor_release(&large);
	shmbuf_tensor_release(&private);
	shmbuf_pool_destroy(placed);
}

static void receive_patterned(struct shmbuf_channel *channel, uint64_t number)
{
	struct shmbuf_message message;

	STEP(shmbuf_channel_recv(channel, &message, PATIENCE));
	assert_int_equal(patterned_check(&message), number);
	shmbuf_message_release(&message);
}

static void send_patterned(struct shmbuf_channel *channel, uint64_t number)
{
	struct shmbuf_message message;

	patterned_make(&message, number, pool, NULL);
	STEP(shmbuf_channel_send(channel, &message, NULL, PATIENCE));
	shmbuf_message_release(&message);
}

/* The first peer has come and gone before the accept, so nothing can be asked for again. */
static void talk(const char *name, enum shmbuf_mode mode)
{
	struct shmbuf_channel_options options = { .mode = mode, .pool = pool };
	struct shmbuf_channel *listener, *peer;

	STEP(shmbuf_channel_listen(name, &options, &listener));
	if (mode == SHMBUF_LATEST)
		STEP(shmbuf_channel_fd(listener));
	options.mode = SHMBUF_BROADCAST;
	STEP(shmbuf_channel_connect(name, &options, PATIENCE, &peer));
	send_patterned(peer, 2);
	send_patterned(peer, 3);
	ATTEMPT((shmbuf_channel_close(peer), 0));
	STEP(shmbuf_channel_connect(name, &options, PATIENCE, &peer));
	receive_patterned(listener, 2);
	receive_patterned(listener, 3);
	STEP(shmbuf_channel_wait_peers(listener, 1, PATIENCE));
	send_patterned(listener, 8);
	receive_patterned(peer, 8);
	/* This one needs no new segment, so only its doorbell can wake the loop. */
	STEP(shmbuf_channel_prepare_poll(peer));
	send_patterned(listener, 9);
	assert_readable(shmbuf_channel_fd(peer));
	receive_patterned(peer, 9);
	STEP(shmbuf_channel_flush(listener, PATIENCE));
	ATTEMPT((shmbuf_channel_close(listener), 0));
	assert_stream_ends(peer);
	shmbuf_channel_close(peer);
}

static void a_channel_by_name(void)
{
	talk(fresh_name(), SHMBUF_BROADCAST);
}

static void a_channel_by_path_in_an_event_loop(void)
{
	static const char *path;

	path = path ? path : scratch_path("files/socket");
	talk(path, SHMBUF_LATEST);
	/* One that could not be removed is stale, and the next listener replaces it. */
	if (injection.lasting || !strcmp(failed_call, "fstatat64") ||
	    !strcmp(failed_call, "lstat64"))
		unlink(path);
}

static void assert_same_message(struct shmbuf_message *got, const struct shmbuf_message *want)
{
	assert_int_equal(got->count, want->count);
	for (size_t i = 0; i < want->count; i++)
		assert_same(&got->entries[i].tensor, &want->entries[i].tensor);
}

/* The integers in the sample are multiples of the threshold, so undoing a step does not round. */
static void one_codec(const char *spec)
{
	struct shmbuf_encoder *tried, *plain;
	struct shmbuf_message got, want, saved;

	STEP(shmbuf_encoder_create(spec, NULL, &tried));
	assert_ok(shmbuf_encoder_create(spec, NULL, &plain));
	for (int round = 0; round < 2; round++) {
		STEP(shmbuf_encoder_encode_message(tried, &got, &sample, pool, NULL));
		assert_ok(shmbuf_encoder_encode_message(plain, &want, &sample, pool, NULL));
		STEP(shmbuf_message_decode(&got, SHMBUF_CPU, NULL));
		assert_ok(shmbuf_message_decode(&want, SHMBUF_CPU, NULL));
		assert_same_message(&got, &want);
		shmbuf_message_release(&got);
		shmbuf_message_release(&want);
	}
	STEP(shmbuf_encoder_save(tried, &saved, NULL));
	STEP(shmbuf_encoder_load(plain, &saved, NULL));
	shmbuf_message_release(&saved);
	shmbuf_encoder_destroy(tried);
	shmbuf_encoder_destroy(plain);
}

static void lossy_codecs(void)
{
	one_codec("bf16");
	one_codec("threshold:4");
	one_codec("bitmap:4");
}

static void exact_codecs(void)
{
	one_codec("lossless");
	one_codec("zstd:1");
	one_codec("gzip:1");
}

static void accumulate(void)
{
	static const char *const specs[] = { "raw", "int8", "adaptive", "lossless", "zstd:1" };
	struct shmbuf_tensor inputs[ARRAY_SIZE(specs)], got = { 0 }, want = { 0 };
	struct shmbuf_accumulate_options options = { .pool = pool };

	for (size_t i = 0; i < ARRAY_SIZE(specs); i++)
		STEP(shmbuf_encode(&inputs[i], &sample.entries[i % 2].tensor, specs[i],
				   &(struct shmbuf_encode_options){ .pool = pool }));
	for (int round = 0; round < 2; round++, options.add = true) {
		STEP(shmbuf_accumulate(&got, inputs, ARRAY_SIZE(specs), &options));
		assert_ok(shmbuf_accumulate(&want, inputs, ARRAY_SIZE(specs), &options));
		assert_same(&got, &want);
	}
	for (size_t i = 0; i < ARRAY_SIZE(specs); i++)
		shmbuf_tensor_release(&inputs[i]);
	shmbuf_tensor_release(&got);
	shmbuf_tensor_release(&want);
}

static void load_sample(const char *path, size_t count)
{
	struct shmbuf_message loaded;

	assert_ok(shmbuf_file_load(path, NULL, &loaded));
	release_sample(&loaded, count);
}

static void one_file(const char *name, const char *codec, size_t count)
{
	struct shmbuf_message message = { sample.entries, count, "{\"k\":\"v\"}",
					  count > 1 ? 9 : 0 };
	struct shmbuf_save_options options = { .codec = codec };
	struct shmbuf_message loaded;
	struct shmbuf_file_info info;
	char path[256];

	snprintf(path, sizeof(path), "%s/%s", folder, name);
	while (ATTEMPT(shmbuf_file_save(path, &message, &options)))
		assert_int_equal(count_files(folder), 0);
	/* A file that was there outlasts a failure to replace it. */
	ATTEMPT(shmbuf_file_convert((struct shmbuf_file_end){ path },
				    (struct shmbuf_file_end){ path }, &options, PATIENCE, NULL));
	load_sample(path, count);
	STEP(shmbuf_file_load(path, NULL, &loaded));
	release_sample(&loaded, count);
	STEP(shmbuf_file_describe(path, &info));
	assert_int_equal(info.table.count, count);
	shmbuf_file_info_release(&info);
	assert_int_equal(unlink(path), 0);
}

static void frames(void)
{
	one_file("file.shmbuf", "lossless", sample.count);
}

static void safetensors(void)
{
	one_file("file.safetensors", NULL, 2);
}

static void npy_and_nd4j(void)
{
	one_file("file.npy", NULL, 1);
	one_file("file.bin", "gzip:1", 1);
}

/* A failure leaves a stream in mid-message, so each try has a new one. */
static void streams(void)
{
	struct shmbuf_load_options options = { .pool = pool };
	struct shmbuf_message loaded;
	int ends[2];

	for (bool failed = true; failed;) {
		assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
		failed = ATTEMPT(shmbuf_file_write(ends[0], &sample, NULL, PATIENCE)) ||
			 ATTEMPT(shmbuf_file_read(ends[1], &options, PATIENCE, &loaded));
		close(ends[0]);
		close(ends[1]);
	}
	release_sample(&loaded, sample.count);
}

static void the_store(void)
{
	struct shmbuf_store_entry *entries;
	struct shmbuf_message opened;
	size_t count;

	STEP(shmbuf_store_put("entry", &sample, NULL));
	ATTEMPT(shmbuf_store_put("entry", &sample, NULL));
	STEP(shmbuf_store_list(&entries, &count));
	assert_int_equal(count, 1);
	free(entries);
	STEP(shmbuf_store_open("entry", NULL, &opened));
	STEP(shmbuf_store_remove("entry"));
	release_sample(&opened, sample.count);
}

static void use_library_for_the_first_time(void *ran_out)
{
	struct shmbuf_tensor tensor;

	STEP(shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_UINT8, 0, NULL));
	shmbuf_tensor_release(&tensor);
	STEP(shmbuf_pool_create(NULL, &pool));
	*(bool *)ran_out = injection.countdown > 0;
	run_once(a_channel_by_name);
}

/* The status page and the default pool are made once in each process. */
TEST(a_process_starts)
{
	bool *ran_out = shared_memory(sizeof(*ran_out));

	for (long nth = 1; !*ran_out; nth++) {
		injection = (struct injection){ .countdown = nth };
		child_join(child_start(use_library_for_the_first_time, ran_out));
	}
}

/* Only the progress thread can make the descriptor readable, since the test makes no call. */
static void receive_in_event_loop(struct shmbuf_channel *channel, uint64_t number)
{
	struct shmbuf_message message;
	int ready;

	while (!(ready = shmbuf_channel_prepare_poll(channel)))
		assert_readable(shmbuf_channel_fd(channel));
	assert_int_equal(ready, 1);
	assert_ok(shmbuf_channel_recv(channel, &message, PATIENCE));
	assert_int_equal(patterned_check(&message), number);
	shmbuf_message_release(&message);
}

static void send_without_failures(struct shmbuf_channel *channel, uint64_t number)
{
	struct shmbuf_message message;

	patterned_make(&message, number, pool, NULL);
	assert_ok(shmbuf_channel_send(channel, &message, NULL, PATIENCE));
	shmbuf_message_release(&message);
}

/* It admits a late joiner, relays a doorbell, reads a hang-up, and in the long form drops memory.
 */
static void work_for_the_progress_thread(void)
{
	struct shmbuf_channel_options options = { .mode = SHMBUF_LATEST,
						  .pool = pool,
						  .stay_open = true };
	struct shmbuf_channel *listener = listen_fresh(&options);

	send_without_failures(listener, 3);

	struct shmbuf_channel *peer = connect_to_current(NULL);

	receive_in_event_loop(peer, 3);
	assert_int_equal(shmbuf_channel_prepare_poll(listener), 0);
	send_without_failures(peer, 4);
	assert_readable(shmbuf_channel_fd(listener));
	receive_in_event_loop(listener, 4);
	shmbuf_channel_close(listener);
	while (!shmbuf_channel_prepare_poll(peer))
		assert_readable(shmbuf_channel_fd(peer));
	assert_stream_ends(peer);
	shmbuf_channel_close(peer);
	shmbuf_pool_destroy(pool);
	if (effort(false, true))
		assert_eventually(!count_mappings(SEGMENT_NAME) && !count_mappings(LINK_NAME));
}

TEST(a_channel_goes_on_when_a_call_of_the_progress_thread_fails)
{
	struct holdings before = holdings_count();
	long count = 0;

	/* The number of its calls depends on the scheduler, so one short run does not end this. */
	for (int short_runs = 0; short_runs < 3; short_runs += injection.countdown > 0) {
		assert_ok(shmbuf_pool_create(NULL, &pool));
		injection.on_progress_thread = true;
		injection.lasting = false;
		injection.countdown = ++count;
		injection.armed = true;
		work_for_the_progress_thread();
		injection.armed = false;
		assert_holdings(before);
	}
	print_message("%ld failures\n", count);
}

static int set_up(void **state)
{
	static float floats[2][COUNT];
	static int32_t integers[COUNT];
	static struct shmbuf_entry entries[] = { { "a" }, { "b" }, { "c" } };

	(void)state;
	for (size_t i = 0; i < COUNT; i++) {
		integers[i] = (int32_t)random_below(1000);
		floats[0][i] = (float)(integers[i] % 11 - 5);
		floats[1][i] = (float)(integers[i] % 7 * 4);
	}
	for (size_t i = 0; i < ARRAY_SIZE(entries); i++)
		assert_ok(shmbuf_tensor_wrap(
			&entries[i].tensor, i < 2 ? (void *)floats[i] : integers,
			i < 2 ? SHMBUF_FLOAT32 : SHMBUF_INT32, 1, &(int64_t){ COUNT }));
	sample = (struct shmbuf_message){ entries, ARRAY_SIZE(entries) };
	folder = scratch_path("files");
	setenv("SHMBUF_DIR", folder, 1);
	return mkdir(folder, 0700);
}

#define SCENARIO(scenario) { #scenario, fail_each_call, .initial_state = (scenario) }

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_process_starts),
		SCENARIO(pools),
		SCENARIO(a_channel_by_name),
		SCENARIO(a_channel_by_path_in_an_event_loop),
		cmocka_unit_test(a_channel_goes_on_when_a_call_of_the_progress_thread_fails),
		SCENARIO(lossy_codecs),
		SCENARIO(exact_codecs),
		SCENARIO(accumulate),
		SCENARIO(frames),
		SCENARIO(safetensors),
		SCENARIO(npy_and_nd4j),
		SCENARIO(streams),
		SCENARIO(the_store),
	};

	/* The second back end adds to the channels alone. */
	if (getenv("SHMBUF_WAIT"))
		cmocka_set_test_filter("a_channel_*");
	return cmocka_run_group_tests(tests, set_up, NULL);
}
