/* Writing a message a piece at a time, and reading messages in turn. */
#include "tests/files/samples.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Each piece lies in the same memory, which is spoiled as soon as the call returns. */
static void append_in_pieces(struct shmbuf_writer *writer, const struct shmbuf_tensor *tensor,
			     int64_t length)
{
	int64_t count = shmbuf_tensor_count(tensor);
	size_t element_size = shmbuf_dtype_size(tensor->dtype);
	struct shmbuf_tensor reused, piece;

	assert_ok(shmbuf_tensor_alloc(&reused, NULL, tensor->dtype, SHAPE(MIN(length, count))));
	for (int64_t first = 0; first < count; first += length) {
		shmbuf_tensor_share(&piece, &reused);
		piece.shape[0] = MIN(length, count - first);
		memcpy(piece.data, (char *)tensor->data + first * element_size,
		       shmbuf_tensor_nbytes(&piece));
		assert_ok(shmbuf_writer_append(writer, &piece));
		assert_int_equal(piece.dtype, SHMBUF_NO_DTYPE);
		memset(reused.data, 0x55, shmbuf_tensor_nbytes(&reused));
	}
	shmbuf_tensor_release(&reused);
}

TEST(pieces_of_any_size_give_the_file_that_one_save_gives)
{
	const struct shmbuf_save_options ways[] = {
		{ .format = SHMBUF_FORMAT_FRAME },
		{ .format = SHMBUF_FORMAT_FRAME, .codec = "int8" },
		{ .format = SHMBUF_FORMAT_FRAME, .codec = "flexible:0.1" },
		{ .format = SHMBUF_FORMAT_SAFETENSORS, .dtype = SHMBUF_BFLOAT16 },
	};
	const int64_t lengths[] = { 1000, PIECE, PIECE + 3, 3 * PIECE };
	const char *whole = scratch_path("whole"), *pieces = scratch_path("pieces");
	struct shmbuf_message message = mixed_message();
	struct shmbuf_writer *writer;

	add_random(&message, "large", SHMBUF_FLOAT32, SHAPE(2, PIECE + 9));
	add_random(&message, "last", SHMBUF_FLOAT32, SHAPE(0));
	for (size_t way = 0; way < ARRAY_SIZE(ways); way++) {
		unlink(whole);
		assert_ok(shmbuf_file_save(whole, &message, &ways[way]));

		struct blob want = read_whole(whole);

		for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
			unlink(pieces);
			assert_ok(shmbuf_writer_open(PATH(pieces), &ways[way], 0, &writer));
			assert_ok(shmbuf_writer_begin(writer, &message));
			for (size_t j = 0; j < message.count; j++)
				append_in_pieces(writer, &message.entries[j].tensor, lengths[i]);
			assert_ok(shmbuf_writer_commit(writer));
			shmbuf_writer_close(writer);

			struct blob got = read_whole(pieces);

			assert_int_equal(got.size, want.size);
			assert_int_equal(memcmp(got.data, want.data, want.size), 0);
			free(got.data);
		}
		free(want.data);
	}
	shmbuf_message_release(&message);
}

static struct shmbuf_writer *begin_six_floats(const char *path)
{
	struct shmbuf_entry entry = { "x" };
	struct shmbuf_writer *writer;

	assert_ok(shmbuf_tensor_wrap(&entry.tensor, NULL, SHMBUF_FLOAT32, SHAPE(2, 3)));
	assert_ok(shmbuf_writer_open(PATH(path), NULL, 0, &writer));
	assert_ok(shmbuf_writer_begin(writer, &(struct shmbuf_message){ &entry, 1 }));
	return writer;
}

static int append_zeros(struct shmbuf_writer *writer, enum shmbuf_dtype dtype, int64_t count)
{
	struct shmbuf_tensor piece;

	assert_ok(shmbuf_tensor_zeros(&piece, NULL, dtype, 1, &count));
	return shmbuf_writer_append(writer, &piece);
}

TEST(pieces_that_do_not_fit_the_table_leave_no_file)
{
	const char *path = scratch_path("unfit.npy");
	struct shmbuf_writer *writer = begin_six_floats(path);

	assert_ok(append_zeros(writer, SHMBUF_FLOAT32, 4));
	assert_fails(shmbuf_writer_commit(writer), EINVAL, "'x' still lacks 2 elements");
	shmbuf_writer_close(writer);
	writer = begin_six_floats(path);
	assert_fails(append_zeros(writer, SHMBUF_FLOAT32, 7), EINVAL, "the piece has 7");
	assert_fails(shmbuf_writer_commit(writer), EBADF, "has failed");
	shmbuf_writer_close(writer);
	writer = begin_six_floats(path);
	assert_fails(append_zeros(writer, SHMBUF_INT32, 6), EINVAL, "6 of int32");
	shmbuf_writer_close(writer);
	writer = begin_six_floats(path);
	assert_ok(append_zeros(writer, SHMBUF_FLOAT32, 6));
	assert_fails(append_zeros(writer, SHMBUF_FLOAT32, 1), EINVAL, "no message is waiting");
	shmbuf_writer_close(writer);
	assert_int_equal(access(path, F_OK), -1);
}

TEST(a_reader_takes_messages_in_turn_until_the_end)
{
	struct shmbuf_message first = mixed_message(), second = random_floats(100), got;
	const char *path = scratch_path("two.shmbuf");
	struct shmbuf_file_info info;
	struct shmbuf_writer *writer;
	struct shmbuf_reader *reader;

	assert_ok(shmbuf_writer_open(PATH(path), NULL, 0, &writer));
	assert_ok(shmbuf_writer_write(writer, &first));
	assert_ok(shmbuf_writer_write(writer, &second));
	assert_ok(shmbuf_writer_commit(writer));
	shmbuf_writer_close(writer);

	assert_ok(shmbuf_reader_open(PATH(path), 0, &reader));
	assert_ok(shmbuf_reader_describe(reader, &info));
	assert_int_equal(info.table.count, first.count);
	assert_int_equal(info.file_size - info.message_size, 768);
	shmbuf_file_info_release(&info);
	assert_ok(shmbuf_reader_read(reader, NULL, &got));
	assert_same_message(&got, &second);
	shmbuf_message_release(&got);
	assert_fails(shmbuf_reader_read(reader, NULL, &got), EPIPE, "has ended");
	assert_fails(shmbuf_reader_describe(reader, &info), EPIPE, "has ended");
	shmbuf_reader_close(reader);

	assert_ok(shmbuf_reader_open(PATH("/dev/null"), 0, &reader));
	assert_fails(shmbuf_reader_read(reader, NULL, &got), EBADMSG, "is empty");
	shmbuf_reader_close(reader);
	shmbuf_message_release(&first);
	shmbuf_message_release(&second);
}

TEST(a_stream_that_was_given_up_between_messages_is_cut_short)
{
	struct shmbuf_message message = random_floats(5),
			      unnamed = { &(struct shmbuf_entry){ 0 }, 1 };
	struct shmbuf_message got;
	struct shmbuf_writer *writer;
	int ends[2];

	for (int way = 0; way < 3; way++) {
		assert_int_equal(pipe(ends), 0);
		assert_ok(shmbuf_writer_open(FD(ends[1]), NULL, 0, &writer));
		assert_ok(shmbuf_writer_write(writer, &message));
		if (way == 1)
			assert_fails(shmbuf_writer_write(writer, &unnamed), EINVAL, "no name");
		if (way == 2)
			assert_ok(shmbuf_writer_begin(writer, &message));
		(way ? shmbuf_writer_close : shmbuf_writer_abort)(writer);
		close(ends[1]);
		assert_ok(shmbuf_file_read(ends[0], NULL, 0, &got));
		shmbuf_message_release(&got);
		assert_fails(shmbuf_file_read(ends[0], NULL, 0, &got), EBADMSG, "cut short");
		close(ends[0]);
	}
	shmbuf_message_release(&message);
}

TEST(a_floating_cast_spares_the_other_tensors)
{
	struct shmbuf_entry entries[] = { { "w", { .dtype = SHMBUF_FLOAT32 } },
					  { "scales", { .dtype = SHMBUF_FLOAT8_E8M0FNU } },
					  { "ids", { .dtype = SHMBUF_INT64 } } };
	enum shmbuf_dtype got[3], want[] = { SHMBUF_FLOAT16, SHMBUF_FLOAT8_E8M0FNU, SHMBUF_INT64 };
	struct shmbuf_message all = { entries, 3 }, no_floats = { entries + 1, 2 };

	assert_ok(shmbuf_file_cast_dtypes(&all, SHMBUF_FLOAT16, got));
	assert_memory_equal(got, want, sizeof(want));
	assert_fails(shmbuf_file_cast_dtypes(&all, SHMBUF_INT32, got), EINVAL, "float8_e8m0fnu");
	assert_fails(shmbuf_file_cast_dtypes(&no_floats, SHMBUF_FLOAT16, got), EINVAL, "'scales'");
}

TEST(a_reader_takes_single_tensors_in_the_order_of_the_file)
{
	struct shmbuf_message message = mixed_message(), second;
	const struct shmbuf_entry *entries = message.entries;
	struct shmbuf_reader *reader;
	struct shmbuf_tensor got;
	int fd = memfd_create("messages", 0);

	for (int i = 0; i < 3; i++)
		assert_ok(shmbuf_file_write(fd, &message, SAVE(.codec = "lossless"), 0));
	lseek(fd, 0, SEEK_SET);
	assert_ok(shmbuf_reader_open(FD(fd), 0, &reader));
	for (size_t i = 1; i < 4; i += 2) {
		assert_ok(shmbuf_reader_read_tensor(reader, entries[i].name, NULL, &got));
		assert_same_tensor(&got, &entries[i].tensor);
		shmbuf_tensor_release(&got);
	}
	assert_ok(shmbuf_reader_read(reader, NULL, &second));
	assert_same_message(&second, &message);
	assert_fails(shmbuf_reader_read_tensor(reader, "absent", NULL, &got), ENOENT, "'absent'");
	assert_fails(shmbuf_reader_read_tensor(reader, entries->name, NULL, &got), EPIPE, "ended");
	shmbuf_reader_close(reader);
	shmbuf_message_release(&second);
	shmbuf_message_release(&message);
	close(fd);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(pieces_of_any_size_give_the_file_that_one_save_gives),
		cmocka_unit_test(pieces_that_do_not_fit_the_table_leave_no_file),
		cmocka_unit_test(a_reader_takes_messages_in_turn_until_the_end),
		cmocka_unit_test(a_reader_takes_single_tensors_in_the_order_of_the_file),
		cmocka_unit_test(a_stream_that_was_given_up_between_messages_is_cut_short),
		cmocka_unit_test(a_floating_cast_spares_the_other_tensors),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
