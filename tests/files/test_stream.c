/* Frames on pipes and sockets. */
#include "tests/files/samples.h"

#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#define PATIENCE 60.0

enum kind {
	PIPE,
	NONBLOCKING_PIPE,
	SOCKET,
	NONBLOCKING_SOCKET,
	KINDS
};

struct stream {
	int in, out;
	struct shmbuf_message messages[3];
	const char *codec;
	const char *path;
};

static void connect_ends(struct stream *stream, enum kind kind)
{
	int flags = kind == NONBLOCKING_PIPE || kind == NONBLOCKING_SOCKET ? O_NONBLOCK : 0,
	    ends[2];

	assert_int_equal(kind < SOCKET ? pipe2(ends, flags)
				       : socketpair(AF_UNIX, SOCK_STREAM | flags, 0, ends),
			 0);
	stream->in = ends[0];
	stream->out = ends[1];
}

static void close_ends(struct stream *stream)
{
	close(stream->in);
	close(stream->out);
}

static void release_messages(struct stream *stream)
{
	for (size_t i = 0; i < ARRAY_SIZE(stream->messages); i++)
		shmbuf_message_release(&stream->messages[i]);
}

static pid_t start_writer(void (*body)(void *context), struct stream *stream)
{
	pid_t child = child_start(body, stream);

	close(stream->out);
	return child;
}

static void write_messages(void *context)
{
	struct stream *stream = context;

	for (size_t i = 0; i < ARRAY_SIZE(stream->messages); i++)
		assert_ok(shmbuf_file_write(stream->out, &stream->messages[i],
					    SAVE(.codec = stream->codec),
					    i ? PATIENCE : SHMBUF_FOREVER));
}

static void read_messages(const struct stream *stream)
{
	struct shmbuf_message got;

	for (size_t i = 0; i < ARRAY_SIZE(stream->messages); i++) {
		struct shmbuf_message want = through_codec(&stream->messages[i], stream->codec);

		assert_ok(shmbuf_file_read(stream->in, LOAD(.encoded = i == 1), PATIENCE, &got));
		assert_same_message(&got, &want);
		shmbuf_message_release(&got);
		shmbuf_message_release(&want);
	}
	assert_fails(shmbuf_file_read(stream->in, NULL, PATIENCE, &got), EPIPE, "has ended");
}

TEST(frames_in_a_row_arrive_whole_and_in_order)
{
	struct stream stream = { .messages = { random_floats(PIECE + 5), mixed_message() } };

	add_random(&stream.messages[1], "large", SHMBUF_FLOAT32, SHAPE(2, PIECE + 1));
	for (int round = 0; round < 2 * KINDS; round++) {
		stream.codec = round < KINDS ? "raw" : "int8";
		connect_ends(&stream, round % KINDS);

		pid_t child = start_writer(write_messages, &stream);

		read_messages(&stream);
		child_join(child);
		close(stream.in);
	}
	release_messages(&stream);
}

TEST(a_read_takes_no_byte_past_its_message)
{
	struct shmbuf_message message = random_floats(5), got;
	struct stream stream;
	char rest[8];

	for (int format = SHMBUF_FORMAT_FRAME; format <= SHMBUF_FORMAT_ND4J; format++) {
		connect_ends(&stream, PIPE);
		assert_ok(shmbuf_file_write(stream.out, &message, SAVE(.format = format), 0));
		assert_int_equal(write(stream.out, "rest", 4), 4);
		assert_ok(shmbuf_file_read(stream.in, NULL, 0, &got));
		assert_same_message(&got, &message);
		assert_int_equal(read(stream.in, rest, sizeof(rest)), 4);
		shmbuf_message_release(&got);
		close_ends(&stream);
	}
	shmbuf_message_release(&message);
}

TEST(a_conversion_passes_on_every_frame_of_a_stream)
{
	struct stream stream = { .messages = { mixed_message(), random_floats(PIECE + 1) },
				 .codec = "lossless" };
	const char *path = scratch_path("several.shmbuf");
	struct shmbuf_convert_stats stats;

	connect_ends(&stream, PIPE);

	pid_t child = start_writer(write_messages, &stream);

	assert_ok(shmbuf_file_convert(FD(stream.in), PATH(path), SAVE(.codec = "raw"), PATIENCE,
				      &stats));
	child_join(child);
	close(stream.in);
	assert_int_equal(stats.messages, 3);
	assert_int_equal(stats.tensors, 6);
	stream.in = open(path, O_RDONLY);
	read_messages(&stream);
	close(stream.in);
	release_messages(&stream);
}

static void convert_to_stream(void *context)
{
	struct stream *stream = context;

	assert_fails(shmbuf_file_convert(PATH(stream->path), FD(stream->out), NULL, PATIENCE, NULL),
		     EBADMSG, "damaged");
}

TEST(damage_never_leaves_a_conversion_as_a_whole_frame)
{
	struct stream stream = { .messages = { random_floats(2 * PIECE) },
				 .path = scratch_path("damaged.shmbuf") };
	struct shmbuf_message got;

	assert_ok(shmbuf_file_save(stream.path, &stream.messages[0], NULL));

	int fd = open(stream.path, O_WRONLY);

	assert_int_equal(pwrite(fd, "damage", 6, 1000), 6);
	close(fd);
	connect_ends(&stream, PIPE);

	pid_t child = start_writer(convert_to_stream, &stream);

	assert_fails(shmbuf_file_read(stream.in, NULL, PATIENCE, &got), EBADMSG, "cut short");
	child_join(child);
	close(stream.in);
	release_messages(&stream);
}

static void write_and_die(void *context)
{
	struct stream *stream = context;

	shmbuf_file_write(stream->out, &stream->messages[0], SAVE(.progress = die_halfway),
			  PATIENCE);
}

TEST(a_writer_that_dies_leaves_a_cut_stream_and_no_file)
{
	struct stream stream = { .messages = { random_floats(3 * PIECE) } };
	const char *folder = scratch_folder("died");

	for (int kind = 0; kind < KINDS; kind++) {
		connect_ends(&stream, kind);

		pid_t child = start_writer(write_and_die, &stream);

		assert_fails(shmbuf_file_convert(FD(stream.in), PATH(scratch_path("died/a.npy")),
						 NULL, PATIENCE, NULL),
			     EBADMSG, "cut short");
		assert_killed(child);
		assert_int_equal(count_files(folder), 0);
		close(stream.in);
	}
	release_messages(&stream);
}

static bool always(void)
{
	return true;
}

TEST(silence_ends_in_a_timeout_or_an_interrupt)
{
	struct shmbuf_message small = mixed_message(), large = random_floats(PIECE), got;
	struct stream stream;

	for (int round = 0; round < 2 * KINDS; round++) {
		double timeout = round < KINDS ? 0 : 0.02;

		connect_ends(&stream, round % KINDS);
		assert_fails(shmbuf_file_read(stream.in, NULL, timeout, &got), ETIMEDOUT,
			     "gave nothing");
		assert_ok(shmbuf_file_write(stream.out, &small, NULL, timeout));
		assert_ok(shmbuf_file_read(stream.in, NULL, timeout, &got));
		shmbuf_message_release(&got);
		assert_fails(shmbuf_file_write(stream.out, &large, NULL, timeout), ETIMEDOUT,
			     "took nothing");
		/* Its bytes would pass for the rest of that message. */
		assert_fails(shmbuf_file_write(stream.out, &small, NULL, timeout), EPIPE,
			     "an earlier message on it was cut short");
		assert_fails(shmbuf_file_read(stream.in, NULL, timeout, &got), ETIMEDOUT,
			     "gave nothing");
		close_ends(&stream);
	}
	connect_ends(&stream, PIPE);
	shmbuf_set_interrupt_check(always);
	assert_fails(shmbuf_file_write(stream.out, &large, NULL, SHMBUF_FOREVER), EINTR,
		     "interrupted");
	assert_fails(shmbuf_file_read(stream.in, NULL, SHMBUF_FOREVER, &got), EINTR, "interrupted");
	shmbuf_set_interrupt_check(NULL);
	close_ends(&stream);
	shmbuf_message_release(&small);
	shmbuf_message_release(&large);
}

TEST(a_reader_that_has_gone_is_an_error)
{
	struct shmbuf_message large = random_floats(PIECE);
	struct stream stream;

	for (int kind = 0; kind < KINDS; kind++) {
		signal(SIGPIPE, kind < SOCKET ? SIG_IGN : SIG_DFL);
		connect_ends(&stream, kind);
		close(stream.in);
		assert_fails(shmbuf_file_write(stream.out, &large, NULL, PATIENCE), EPIPE,
			     "Broken pipe");
		close(stream.out);
	}
	shmbuf_message_release(&large);
}

#define LONG_STREAM (16 * PIECE)

static void write_long_stream(void *context)
{
	struct stream *stream = context;
	struct shmbuf_entry entry = { "x", stream->messages[0].entries[0].tensor };

	entry.tensor.rank = 2;
	entry.tensor.shape[0] = LONG_STREAM / PIECE;
	entry.tensor.shape[1] = PIECE;
	entry.tensor.strides[0] = 0;
	entry.tensor.strides[1] = 1;
	assert_ok(shmbuf_file_write(stream->out, &(struct shmbuf_message){ &entry, 1 },
				    SAVE(.codec = "int8"), PATIENCE));
}

static void note_progress(void *context, uint64_t done, uint64_t total)
{
	uint64_t *last = context;

	assert_int_equal(total, 4 * LONG_STREAM);
	assert_in_range(done, *last + 1, total);
	*last = done;
}

static void convert_long_stream(void *context)
{
	uint64_t done = 0;
	struct stream *stream = context;

	assert_ok(shmbuf_file_convert(
		FD(stream->in), PATH("/dev/null"),
		SAVE(.codec = "raw", .progress = note_progress, .progress_context = &done),
		PATIENCE, NULL));
	assert_int_equal(done, 4 * LONG_STREAM);
}

TEST(a_long_stream_is_converted_with_steady_progress)
{
	struct stream stream = { .messages = { random_floats(PIECE) } };

	connect_ends(&stream, PIPE);

	pid_t writer = start_writer(write_long_stream, &stream);

	child_join(child_start(convert_long_stream, &stream));
	child_join(writer);
	close(stream.in);
	release_messages(&stream);
}

static void assert_wait_is_not_interrupted(void)
{
	sigset_t none;

	sigemptyset(&none);
	assert_int_equal(sigtimedwait(&none, NULL, &(struct timespec){ .tv_nsec = 60000000 }), -1);
	assert_int_equal(errno, EAGAIN);
}

static void drain_slowly(void *context)
{
	struct stream *stream = context;
	static char data[1 << 20];

	close(stream->out);
	while (read(stream->in, data, sizeof(data)) > 0)
		usleep(5000);
}

TEST(the_programs_own_waits_are_never_interrupted)
{
	struct stream stream = { .messages = { random_floats(PIECE) } };
	struct shmbuf_message *message = stream.messages;
	struct shmbuf_writer *writer;
	int file = memfd_create("file", 0);

	assert_ok(shmbuf_file_write(file, message, NULL, PATIENCE));
	close(file);
	assert_wait_is_not_interrupted();
	for (enum kind kind = PIPE; kind < KINDS; kind += SOCKET) {
		struct shmbuf_tensor piece;

		connect_ends(&stream, kind);

		pid_t reader = child_start(drain_slowly, &stream);

		assert_ok(shmbuf_writer_open((struct shmbuf_file_end){ .fd = stream.out }, NULL,
					     PATIENCE, &writer));
		assert_ok(shmbuf_writer_begin(writer, message));
		assert_ok(shmbuf_tensor_clone(&piece, &message->entries[0].tensor, NULL, NULL));
		assert_ok(shmbuf_writer_append(writer, &piece));
		shmbuf_writer_close(writer);
		assert_wait_is_not_interrupted();
		close_ends(&stream);
		child_join(reader);
	}
	release_messages(&stream);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(frames_in_a_row_arrive_whole_and_in_order),
		cmocka_unit_test(a_read_takes_no_byte_past_its_message),
		cmocka_unit_test(a_conversion_passes_on_every_frame_of_a_stream),
		cmocka_unit_test(damage_never_leaves_a_conversion_as_a_whole_frame),
		cmocka_unit_test(a_writer_that_dies_leaves_a_cut_stream_and_no_file),
		cmocka_unit_test(silence_ends_in_a_timeout_or_an_interrupt),
		cmocka_unit_test(a_reader_that_has_gone_is_an_error),
		cmocka_unit_test(a_long_stream_is_converted_with_steady_progress),
		cmocka_unit_test(the_programs_own_waits_are_never_interrupted),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
