#include "tests/files/samples.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <xxhash.h>

/* A writer that follows docs/formats.md, and that can lie under valid checksums. */
struct by_hand {
	struct blob bytes;
	uint64_t checksum;
};

static void hand_checked(struct by_hand *frame, const void *data, size_t size)
{
	for (size_t at = 0; at < size; at += 256 * KIB) {
		uint64_t hash = XXH3_64bits((const char *)data + at, MIN(256 * KIB, size - at));

		frame->checksum = XXH3_64bits_withSeed(&hash, 8, frame->checksum);
	}
	blob_append(&frame->bytes, data, size);
}

static void hand_seal(struct by_hand *frame)
{
	blob_append(&frame->bytes, &frame->checksum, 8);
}

static void hand_pad(struct by_hand *frame)
{
	blob_append(&frame->bytes, (char[256]){ 0 }, -frame->bytes.size % 256);
}

static struct by_hand hand_header(uint64_t version, uint64_t count, uint64_t table, uint64_t meta)
{
	uint64_t words[4] = { 0, version | count << 32, table, meta };
	struct by_hand frame = { 0 };

	memcpy(words, "\x89SHMBUF\n", 8);
	hand_checked(&frame, words, sizeof(words));
	hand_seal(&frame);
	return frame;
}

static struct by_hand hand_table(uint32_t count, const void *rows, size_t size, const char *meta)
{
	struct by_hand frame = hand_header(1, count, size, strlen(meta));

	hand_checked(&frame, rows, size);
	hand_checked(&frame, meta, strlen(meta));
	hand_seal(&frame);
	return frame;
}

/* One tensor, called "x", of one axis. */
static struct by_hand hand_vector(uint8_t dtype, int64_t count, const char *meta)
{
	char row[13] = { (char)dtype, 1, 1, 0, [12] = 'x' };

	memcpy(row + 4, &count, 8);
	return hand_table(1, row, sizeof(row), meta);
}

static void hand_head(struct by_hand *frame, uint64_t count, uint64_t size,
		      uint64_t codec_and_flags)
{
	hand_checked(frame, (uint64_t[]){ count, size, codec_and_flags }, 24);
	hand_seal(frame);
	hand_pad(frame);
}

static void hand_piece(struct by_hand *frame, uint64_t count, const void *payload, uint64_t size,
		       uint64_t codec_and_flags)
{
	hand_head(frame, count, size, codec_and_flags);
	hand_checked(frame, payload, size);
	hand_seal(frame);
}

static const char *hand_finish(struct by_hand *frame)
{
	hand_pad(frame);

	const char *path = write_whole("by_hand.shmbuf", frame->bytes.data, frame->bytes.size);

	free(frame->bytes.data);
	return path;
}

static void assert_same_bytes(const char *path, const char *other)
{
	struct blob a = read_whole(path), b = read_whole(other);

	assert_int_equal(a.size, b.size);
	assert_true(!memcmp(a.data, b.data, a.size));
	free(a.data);
	free(b.data);
}

TEST(frames_are_written_as_documented)
{
	const char *path = scratch_path("documented.shmbuf");
	struct shmbuf_message message = { .meta = "note", .meta_size = 4 };
	struct shmbuf_tensor *x = add_random(&message, "x", SHMBUF_FLOAT32, SHAPE(PIECE + 3));
	struct shmbuf_tensor halves = { 0 };
	struct by_hand frame = hand_vector(SHMBUF_FLOAT32, PIECE + 3, "note");

	hand_piece(&frame, PIECE + 3, x->data, 4 * (PIECE + 3), SHMBUF_RAW);
	assert_ok(shmbuf_file_save(path, &message, NULL));
	assert_same_bytes(path, hand_finish(&frame));

	assert_ok(shmbuf_cast(&halves, x, SHMBUF_FLOAT16, NULL, NULL));
	frame = hand_vector(SHMBUF_FLOAT32, PIECE + 3, "note");
	hand_piece(&frame, PIECE, halves.data, 2 * PIECE, SHMBUF_CODEC_FP16 | 1 << 8);
	hand_piece(&frame, 3, (uint16_t *)halves.data + PIECE, 6, SHMBUF_CODEC_FP16 | 1 << 8);
	assert_ok(shmbuf_file_save(path, &message, SAVE(.codec = "fp16")));
	assert_same_bytes(path, hand_finish(&frame));
	shmbuf_tensor_release(&halves);
	shmbuf_message_release(&message);
}

/* Every tensor of the sample is followed by a raw one that holds what it decodes to. */
static void check_sample_pairs(const struct shmbuf_message *message)
{
	bool seen[SHMBUF_CODEC_END] = {
		[SHMBUF_CODEC_FLEXIBLE] = true, [SHMBUF_CODEC_ADAPTIVE] = true
	};
	const struct shmbuf_tensor *ramp = shmbuf_message_find(message, "rámp");

	assert_int_equal(message->meta_size, 5);
	assert_memory_equal(message->meta, "one\0\xff", 5);
	assert_int_equal(ramp->dtype, SHMBUF_INT16);
	assert_memory_equal(ramp->shape, ((int64_t[]){ 2, 3 }), 2 * sizeof(int64_t));
	assert_memory_equal(ramp->data, ((int16_t[]){ -2, -1, 0, 1, 2, 3 }), 6 * sizeof(int16_t));
	for (size_t i = 0; i < message->count; i += 2) {
		seen[message->entries[i].tensor.codec] = true;
		assert_int_equal(message->entries[i + 1].tensor.codec, SHMBUF_RAW);
		assert_same_tensor(&message->entries[i].tensor, &message->entries[i + 1].tensor);
	}
	assert_null(memchr(seen, false, SHMBUF_CODEC_GZIP + 1));
}

/* The file never changes. It holds two frames, of which the second has a tensor in two pieces. */
TEST(the_sample_of_version_1_still_loads)
{
	int fd = open(source_path("tests/files/version1.shmbuf"), O_RDONLY);
	struct shmbuf_message message;

	assert_ok(shmbuf_file_read(fd, LOAD(.encoded = true), 0, &message));
	check_sample_pairs(&message);
	shmbuf_message_release(&message);

	assert_ok(shmbuf_file_read(fd, NULL, 0, &message));

	const struct shmbuf_tensor *sparse = shmbuf_message_find(&message, "sparse");

	assert_int_equal(shmbuf_tensor_count(sparse), PIECE + 5);
	for (int64_t i = 0; i < PIECE + 5; i++)
		if (((float *)sparse->data)[i] != (i == 7 ? 0.5F : i == PIECE + 1 ? -0.5F : 0))
			fail_msg("element %ld is wrong", i);
	shmbuf_message_release(&message);
	assert_fails(shmbuf_file_read(fd, NULL, 0, &message), EPIPE, "has ended");
	close(fd);
}

TEST(every_dtype_and_an_empty_message_come_back)
{
	const char *path = scratch_path("dtypes.SHMBUF");
	struct shmbuf_message message = { 0 };

	assert_ok(shmbuf_file_save(path, &message, NULL));
	assert_file_holds(path, &message);
	for (int dtype = SHMBUF_BOOL; dtype < SHMBUF_DTYPE_END; dtype++)
		add_random(&message, shmbuf_dtype_name(dtype), dtype, SHAPE(3, 1000 + dtype));
	assert_ok(shmbuf_message_set_meta(&message, "\0\xff", 2));
	assert_ok(shmbuf_file_save(path, &message, NULL));
	assert_file_holds(path, &message);
	assert_ok(shmbuf_file_save(path, &message, SAVE(.codec = "lossless")));
	assert_file_holds(path, &message);
	shmbuf_message_release(&message);
}

TEST(pieces_decode_and_join_to_what_the_whole_tensor_gives)
{
	const char *path = scratch_path("pieces.shmbuf"), *again = scratch_path("again.shmbuf");
	const char *plain = scratch_path("plain.safetensors");
	struct shmbuf_message message = mixed_message();

	add_random(&message, "large", SHMBUF_BFLOAT16, SHAPE(3, PIECE / 3 + 50));
	assert_ok(shmbuf_file_save(plain, &message, NULL));
	for (size_t i = 0; i < ARRAY_SIZE(every_spec); i++) {
		struct shmbuf_message want = through_codec(&message, every_spec[i]), encoded;

		assert_ok(shmbuf_file_convert(PATH(plain), PATH(path), SAVE(.codec = every_spec[i]),
					      0, NULL));
		assert_file_holds(path, &want);

		assert_ok(shmbuf_file_load(path, LOAD(.encoded = true), &encoded));
		assert_int_equal(encoded.entries[1].tensor.codec == SHMBUF_RAW,
				 !i || !every_spec[i]);
		assert_same_message(&encoded, &want);

		/* Now each tensor is one piece, which a conversion decodes run by run. */
		assert_ok(shmbuf_file_save(again, &encoded, NULL));
		assert_ok(shmbuf_file_convert(PATH(again), PATH(again), SAVE(.codec = "raw"), 0,
					      NULL));
		assert_file_holds(again, &want);
		shmbuf_message_release(&encoded);
		shmbuf_message_release(&want);
		unlink(path);
		unlink(again);
	}
	shmbuf_message_release(&message);
}

TEST(converting_keeps_payloads_unless_a_codec_is_named)
{
	const char *path = scratch_path("int8.shmbuf"), *copy = scratch_path("copy.shmbuf");
	struct shmbuf_message message = random_floats(PIECE + 9);
	struct shmbuf_message once = through_codec(&message, "int8");
	struct shmbuf_message twice = through_codec(&once, "bf16");
	struct shmbuf_convert_stats stats;
	struct shmbuf_file_info info;

	assert_ok(shmbuf_file_save(path, &message, SAVE(.codec = "int8")));
	assert_ok(shmbuf_file_convert(PATH(path), PATH(copy), NULL, 0, &stats));
	assert_same_bytes(path, copy);
	assert_ok(shmbuf_file_describe(copy, &info));
	assert_int_equal(stats.bytes_read, info.file_size);
	assert_int_equal(stats.bytes_written, info.file_size);
	assert_ok(shmbuf_file_convert(PATH(path), PATH(copy), SAVE(.codec = "bf16"), 0, NULL));
	assert_file_holds(copy, &twice);
	shmbuf_file_info_release(&info);
	shmbuf_message_release(&twice);
	shmbuf_message_release(&once);
	shmbuf_message_release(&message);
}

TEST(describe_gives_codecs_and_sizes)
{
	const char *path = scratch_path("described.shmbuf");
	struct shmbuf_message message = mixed_message();
	struct shmbuf_file_info info;

	add_random(&message, "large", SHMBUF_FLOAT32, SHAPE(PIECE + 1));
	assert_ok(shmbuf_file_save(path, &message, SAVE(.codec = "bf16")));
	assert_ok(shmbuf_file_describe(path, &info));
	assert_int_equal(info.format, SHMBUF_FORMAT_FRAME);
	assert_int_equal(info.table.count, 6);
	assert_int_equal(info.table.meta_size, message.meta_size);
	assert_string_equal(info.stored[0].codec, "raw");
	assert_false(info.stored[0].lossy);
	assert_string_equal(info.table.entries[5].name, "large");
	assert_string_equal(info.stored[5].codec, "bf16");
	assert_true(info.stored[5].lossy);
	assert_int_equal(info.stored[5].size, 4 * (PIECE + 1));
	assert_int_equal(info.stored[5].stored_size, 2 * (PIECE + 1));
	shmbuf_file_info_release(&info);
	shmbuf_message_release(&message);
}

static void flip(int fd, off_t offset, int bit)
{
	unsigned char byte;

	assert_int_equal(pread(fd, &byte, 1, offset), 1);
	byte ^= 1 << bit;
	assert_int_equal(pwrite(fd, &byte, 1, offset), 1);
}

TEST(every_flipped_bit_and_every_cut_is_reported)
{
	const char *path = scratch_path("flipped.shmbuf");
	struct shmbuf_message message = mixed_message(), loaded;

	assert_ok(shmbuf_file_save(path, &message, SAVE(.codec = "int8")));

	int fd = open(path, O_RDWR);

	if (fd < 0)
		fail_msg("cannot open %s", path);
	for (off_t offset = lseek(fd, 0, SEEK_END) - 1; offset >= 0; offset--) {
		for (int bit = 0; bit < 8; bit++) {
			flip(fd, offset, bit);
			assert_fails(shmbuf_file_load(path, NULL, &loaded), EBADMSG, "damaged");
			flip(fd, offset, bit);
		}
	}
	close(fd);
	assert_every_cut_is_refused(path);
	shmbuf_message_release(&message);
}

TEST(a_flipped_bit_in_a_large_tensor_is_reported_with_its_name)
{
	const char *path = scratch_path("large.shmbuf");
	struct shmbuf_message message = { 0 };

	add_random(&message, "weights", SHMBUF_FLOAT32, SHAPE(2 * PIECE + 100));
	for (int round = 0; round < 4; round++) {
		unlink(path);
		assert_ok(shmbuf_file_save(path, &message,
					   SAVE(.codec = round % 2 ? "fp16" : "raw")));

		int fd = open(path, O_RDWR);

		flip(fd, 256 + (off_t)random_below(4 * PIECE), (int)random_below(8));
		close(fd);
		assert_refused(path, EBADMSG, "tensor 'weights': it is damaged");
	}
	shmbuf_message_release(&message);
}

TEST(hostile_headers_with_valid_checksums_are_refused)
{
	static const struct {
		uint64_t version, count, table, meta;
		const char *text;
	} cases[] = {
		{ 3, 0, 0, 0, "format version 3" },
		{ 2, 0, (1 << 26) + 1, 0, "past the limits" },
		{ 1, UINT32_MAX, 0, 0, "past the limits" },
		{ 1, 1, UINT64_MAX, 9, "past the limits" },
		{ 1, 0, 0, UINT64_MAX - 7, "past the limits" },
		{ 1, 0, 0, GIB, "cut short" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct by_hand frame = hand_header(cases[i].version, cases[i].count, cases[i].table,
						   cases[i].meta);

		assert_refused(hand_finish(&frame), EBADMSG, cases[i].text);
	}
}

TEST(hostile_tables_with_valid_checksums_are_refused)
{
#define ROWS(count, text) count, text, sizeof(text) - 1
	static const struct {
		uint32_t count;
		const char *rows;
		size_t size;
		const char *text;
	} cases[] = {
		{ ROWS(2, "\6\0\1\0a"), "malformed" },
		{ ROWS(1, "\6\0\1\0ab"), "malformed" },
		{ ROWS(1, "\6\0\2\0a"), "malformed" },
		{ ROWS(1, "\6\0\2\0a\0"), "malformed" },
		{ ROWS(1, "\6\x11\0\0"), "malformed" },
		{ ROWS(1, "\x63\0\0\0"), "dtype 99" },
		{ ROWS(2, "\6\0\1\0a\6\0\1\0a"), "two tensors are called 'a'" },
		{ ROWS(1, "\6\1\0\0\xff\xff\xff\xff\xff\xff\xff\xff"), "negative" },
		{ ROWS(1, "\6\1\0\0\xff\xff\xff\xff\xff\xff\xff\x7f"), "too large" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct by_hand frame = hand_table(cases[i].count, cases[i].rows, cases[i].size, "");

		assert_refused(hand_finish(&frame), EBADMSG, cases[i].text);
	}
}

TEST(hostile_pieces_with_valid_checksums_are_refused)
{
	static const struct {
		int64_t elements;
		uint64_t count, size, codec;
		const char *text;
	} cases[] = {
		{ 4, 4, 15, SHMBUF_RAW, "does not fit" },
		{ 4, 5, 10, SHMBUF_CODEC_FP16, "does not fit" },
		{ 4, 2, 4, SHMBUF_CODEC_FP16, "does not fit" },
		{ 4, 0, 0, SHMBUF_CODEC_FP16, "does not fit" },
		{ 4, 4, 6, SHMBUF_CODEC_FP16, "fp16 payload" },
		{ 0, 0, 6, SHMBUF_CODEC_FP16, "fp16 payload" },
		{ 4, 4, 16, SHMBUF_CODEC_ADAPTIVE, "no codec" },
		{ 4, 4, 16, 200, "codec 200" },
		{ 4, 4, 16, 2 << 8, "later release" },
		{ 4, 4, UINT64_MAX, SHMBUF_CODEC_FP16, "cut short" },
		{ 1L << 50, 1L << 50, 1L << 52, SHMBUF_RAW, "cut short" },
		{ 1L << 50, 1L << 50, 16, SHMBUF_CODEC_FP16, "fp16 payload" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		struct by_hand frame = hand_vector(SHMBUF_FLOAT32, cases[i].elements, "");

		hand_head(&frame, cases[i].count, cases[i].size, cases[i].codec);
		hand_checked(&frame, (char[16]){ 0 }, MIN(cases[i].size, 16));
		hand_seal(&frame);
		assert_refused(hand_finish(&frame), EBADMSG, cases[i].text);
	}
}

TEST(a_table_that_claims_more_than_its_pieces_hold_is_refused_before_allocation)
{
	struct by_hand frame = hand_vector(SHMBUF_FLOAT32, 1L << 50, "");
	void *halves = calloc(PIECE, 2);

	hand_piece(&frame, PIECE, halves, 2 * PIECE, SHMBUF_CODEC_FP16);
	hand_piece(&frame, PIECE, halves, 2 * PIECE, SHMBUF_CODEC_FP16);
	assert_refused(hand_finish(&frame), EBADMSG, "");
	free(halves);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(frames_are_written_as_documented),
		cmocka_unit_test(the_sample_of_version_1_still_loads),
		cmocka_unit_test(every_dtype_and_an_empty_message_come_back),
		cmocka_unit_test(pieces_decode_and_join_to_what_the_whole_tensor_gives),
		cmocka_unit_test(converting_keeps_payloads_unless_a_codec_is_named),
		cmocka_unit_test(describe_gives_codecs_and_sizes),
		cmocka_unit_test(every_flipped_bit_and_every_cut_is_reported),
		cmocka_unit_test(a_flipped_bit_in_a_large_tensor_is_reported_with_its_name),
		cmocka_unit_test(hostile_headers_with_valid_checksums_are_refused),
		cmocka_unit_test(hostile_tables_with_valid_checksums_are_refused),
		cmocka_unit_test(hostile_pieces_with_valid_checksums_are_refused),
		cmocka_unit_test(
			a_table_that_claims_more_than_its_pieces_hold_is_refused_before_allocation),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
