#include "tests/files/samples.h"

#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

static void add_number(struct blob *blob, uint64_t value, size_t size)
{
	value = __builtin_bswap64(value);
	blob_append(blob, (char *)&value + 8 - size, size);
}

static void add_text(struct blob *blob, const char *text)
{
	add_number(blob, strlen(text), 2);
	blob_append(blob, text, strlen(text));
}

/* In the first generation's form. */
static void add_head(struct blob *blob, uint64_t length, const char *type)
{
	add_text(blob, "JAVACPP");
	add_number(blob, length, 4);
	add_text(blob, type);
}

static void add_ints(struct blob *blob, int count, const int64_t *words)
{
	add_head(blob, count, "INT");
	for (int i = 0; i < count; i++)
		add_number(blob, words[i], 4);
}

static const char *finish(struct blob *blob)
{
	const char *path = write_whole("by_hand.bin", blob->data, blob->size);

	free(blob->data);
	*blob = (struct blob){ 0 };
	return path;
}

static const char *write_compressed(const char *algorithm, int64_t count, const void *payload,
				    size_t size)
{
	struct blob blob = { 0 };

	add_ints(&blob, SHAPE(1, count, 1, 0, 1, 'c'));
	add_head(&blob, size, "COMPRESSED");
	add_text(&blob, algorithm);
	add_number(&blob, size, 8);
	add_number(&blob, 4 * count, 8);
	add_number(&blob, count, 8);
	blob_append(&blob, payload, size);
	return finish(&blob);
}

static struct shmbuf_message load(const char *path)
{
	struct shmbuf_message message;

	assert_ok(shmbuf_file_load(path, NULL, &message));
	return message;
}

static void check_reference_file(const char *path)
{
	const char *converted = scratch_path("converted.npy");
	struct blob file = read_whole(path);
	struct shmbuf_tensor wide = { 0 };
	struct shmbuf_message got;
	char *npy;

	assert_true(asprintf(&npy, "%.*s.npy", (int)strlen(path) - 4, path) > 0);

	struct shmbuf_message want = load(npy);

	assert_file_holds(path, &want);
	unlink(converted);
	assert_ok(shmbuf_file_convert(PATH(path), PATH(converted), NULL, 0, NULL));
	assert_file_holds(converted, &want);
	assert_ok(shmbuf_file_load(path, LOAD(.dtype = SHMBUF_FLOAT64), &got));
	assert_ok(shmbuf_cast(&wide, &want.entries[0].tensor, SHMBUF_FLOAT64, NULL, NULL));
	assert_same_tensor(&got.entries[0].tensor, &wide);
	shmbuf_message_release(&got);
	if (file.size < 60000) {
		int fd = pipe_of(file.data, file.size);

		assert_ok(shmbuf_file_read(fd, NULL, 0, &got));
		assert_same_message(&got, &want);
		shmbuf_message_release(&got);
		close(fd);
	}
	if (file.size < 400)
		assert_every_cut_is_refused(path);
	shmbuf_tensor_release(&wide);
	shmbuf_message_release(&want);
	free(file.data);
	free(npy);
}

TEST(every_reference_array_has_its_values)
{
	char pattern[4096];
	glob_t found;

	snprintf(pattern, sizeof(pattern), "%s/{real,rebuilt}/*.bin", data_path("nd4j"));
	assert_int_equal(glob(pattern, GLOB_BRACE, NULL, &found), 0);
	assert_true(found.gl_pathc >= 38);
	for (size_t i = 0; i < found.gl_pathc; i++)
		check_reference_file(found.gl_pathv[i]);
	globfree(&found);
}

/* ND4J's NaNs have other bits. */
static void assert_record_gives(const char *algorithm, const struct shmbuf_tensor *codes,
				const char *values)
{
	int64_t count = shmbuf_tensor_count(codes);
	struct shmbuf_message want = load(data_path(values));
	struct shmbuf_message got =
		load(write_compressed(algorithm, count, codes->data, shmbuf_tensor_nbytes(codes)));
	const float *a = got.entries[0].tensor.data, *b = want.entries[0].tensor.data;

	assert_int_equal(shmbuf_tensor_count(&want.entries[0].tensor), count);
	for (int64_t i = 0; i < count; i++)
		if (isnan(b[i]) ? !isnan(a[i]) : a[i] != b[i] || signbit(a[i]) != signbit(b[i]))
			fail_msg("%s element %d is %g, not %g", algorithm, (int)i, a[i], b[i]);
	shmbuf_message_release(&got);
	shmbuf_message_release(&want);
}

TEST(narrow_records_decode_as_nd4j_converts_them)
{
	static const char *const names[][2] = {
		{ "FLOAT16", "float16" }, { "FLOAT8", "float8" }, { "INT8", "int8" },
		{ "UINT8", "uint8" },	  { "INT16", "int16" },
	};
	struct shmbuf_tensor all;
	uint8_t codes[256];
	char path[64];

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		snprintf(path, sizeof(path), "nd4j/convert/%s.encoded.npy", names[i][1]);

		struct shmbuf_message encoded = load(data_path(path));

		snprintf(path, sizeof(path), "nd4j/convert/%s.decoded.npy", names[i][1]);
		assert_record_gives(names[i][0], &encoded.entries[0].tensor, path);
		shmbuf_message_release(&encoded);
	}
	for (int code = 0; code < 256; code++)
		codes[code] = code;
	assert_ok(shmbuf_tensor_wrap(&all, codes, SHMBUF_UINT8, SHAPE(256)));
	assert_record_gives("FLOAT8", &all, "nd4j/convert/float8.table.npy");
}

TEST(plain_arrays_are_written_byte_for_byte_as_nd4j_writes_them)
{
	static const char *const paths[] = {
		"nd4j/real/2020-04_float_20_c.bin",   "nd4j/real/2020-04_float_8x3x3x3x3_c.bin",
		"nd4j/real/beta6_half_3x8_c.bin",     "nd4j/rebuilt/M1_plain_bool_c.bin",
		"nd4j/rebuilt/M1_plain_byte_c.bin",   "nd4j/rebuilt/M1_plain_int_c.bin",
		"nd4j/rebuilt/M1_plain_long_c.bin",   "nd4j/rebuilt/M1_plain_ubyte_c.bin",
		"nd4j/rebuilt/M1_plain_uint16_c.bin",
	};
	const char *path = scratch_path("rewritten.bin");

	for (size_t i = 0; i < ARRAY_SIZE(paths); i++) {
		assert_ok(
			shmbuf_file_convert(PATH(data_path(paths[i])), PATH(path), NULL, 0, NULL));

		struct blob got = read_whole(path), want = read_whole(data_path(paths[i]));

		assert_int_equal(got.size, want.size);
		assert_memory_equal(got.data, want.data, want.size);
		free(got.data);
		free(want.data);
	}
}

/* The two payload sizes are blanked and the payload is inflated, as deflaters differ. */
static struct blob normalise_gzip(const char *path)
{
	struct blob file = read_whole(path);
	char *name = memmem(file.data, file.size, "COMPRESSED", 10), inflated[1024];
	size_t head_size = name + 10 + 6 + 3 * 8 + 4 - file.data;
	gzFile gzip = gzopen(
		write_whole("payload.gz", file.data + head_size, file.size - head_size), "r");
	uint64_t size = __builtin_bswap64(file.size - head_size);

	assert_memory_equal(name - 10, &size, 8);
	assert_memory_equal(name + 16, &size, 8);
	memset(name - 10, 0, 8);
	memset(name + 16, 0, 8);
	file.size = head_size;
	assert_false(gzdirect(gzip));
	blob_append(&file, inflated, gzread(gzip, inflated, sizeof(inflated)));
	gzclose(gzip);
	return file;
}

TEST(gzip_records_are_written_as_nd4j_writes_them)
{
	const char *reference = data_path("nd4j/rebuilt/M1_gzip_float_c.bin");
	const char *path = scratch_path("gzip.bin");

	assert_ok(shmbuf_file_convert(PATH(reference), PATH(path), SAVE(.codec = "gzip"), 0, NULL));

	struct blob got = normalise_gzip(path), want = normalise_gzip(reference);

	assert_int_equal(got.size, want.size);
	assert_memory_equal(got.data, want.data, want.size);
	free(got.data);
	free(want.data);
}

static void check_round_trip(enum shmbuf_dtype dtype, int rank, const int64_t *shape)
{
	const char *path = scratch_path("round.BIN");
	struct shmbuf_message message = { 0 };
	struct shmbuf_file_info info;

	add_random(&message, SHMBUF_UNNAMED, dtype, rank, shape);
	for (int gzip = 0; gzip < 2; gzip++) {
		assert_ok(shmbuf_file_save(path, &message, SAVE(.codec = gzip ? "gzip:1" : NULL)));
		assert_file_holds(path, &message);
		assert_ok(shmbuf_file_describe(path, &info));
		assert_int_equal(info.format, SHMBUF_FORMAT_ND4J);
		assert_string_equal(info.stored[0].codec, gzip ? "GZIP" : "raw");
		shmbuf_file_info_release(&info);
		unlink(path);
	}
	shmbuf_message_release(&message);
}

TEST(what_is_written_comes_back)
{
	for (int dtype = SHMBUF_BOOL; dtype <= SHMBUF_FLOAT64; dtype++)
		check_round_trip(dtype, SHAPE(3, 1, 5));
	check_round_trip(SHMBUF_FLOAT32, 0, NULL);
	check_round_trip(SHMBUF_FLOAT32, SHAPE(4, 0));
	check_round_trip(SHMBUF_FLOAT16, SHAPE(PIECE + 7));
}

TEST(an_old_message_in_the_shape_of_its_array_loads_as_its_words)
{
	struct shmbuf_tensor imported;
	struct blob blob = { 0 };

	add_ints(&blob, SHAPE(2, 3, 4, 4, 1, 0, 1, 'c'));
	add_ints(&blob, SHAPE(2, 12, 0x3f000000, 0, 12, -1));

	struct shmbuf_message message = load(finish(&blob));
	const struct shmbuf_tensor *words = &message.entries[0].tensor;

	assert_int_equal(words->rank, 1);
	assert_ok(shmbuf_nd4j_import(&imported, words->data, shmbuf_tensor_nbytes(words),
				     SHMBUF_FLOAT32, NULL));
	assert_int_equal(imported.shape[0], 12);
	shmbuf_tensor_release(&imported);
	shmbuf_message_release(&message);
}

static void assert_shape_refused(int count, const int64_t *words, const char *text)
{
	struct blob blob = { 0 };

	add_ints(&blob, count, words);
	add_ints(&blob, SHAPE(1, 2, 3, 4, 5, 6));
	assert_refused(finish(&blob), EBADMSG, text);
}

TEST(hostile_arrays_are_refused)
{
	struct blob blob = { 0 };

	assert_shape_refused(SHAPE(2, 2, 3, 4, 1, 0, 1, 'c'), "strides reach outside");
	assert_shape_refused(SHAPE(2, 2, 3, -3, 1, 0, 1, 'c'), "strides reach outside");
	assert_shape_refused(SHAPE(2, 99999, 99999, 0, 0, 0, 1, 'c'), "6 elements for the shape");
	assert_shape_refused(SHAPE(2, -2, -3, 3, 1, 0, 1, 'c'), "negative");
	assert_shape_refused(SHAPE(3, 2, 3, 3, 1, 0, 1, 'c'), "shape is malformed");
	assert_shape_refused(SHAPE(-1), "shape is malformed");

	add_ints(&blob, SHAPE(1, INT32_MAX, 1, 0, 1, 'c'));
	add_head(&blob, INT32_MAX, "DOUBLE");
	assert_refused(finish(&blob), EBADMSG, "cut short");
	add_ints(&blob, SHAPE(1, 1, 1, 0, 1, 'c'));
	add_head(&blob, 1, "UTF8");
	assert_refused(finish(&blob), EBADMSG, "UTF8 is not supported");

	assert_refused(write_compressed("FTHRESHOLD", 4, "1234", 4), EBADMSG, "not supported");
	assert_refused(write_compressed("INT16", 4, "1234", 4), EBADMSG, "malformed");
	assert_refused(write_compressed("GZIP", 4, "1234", 4), EBADMSG, "GZIP data is damaged");
	assert_refused(write_compressed("THRESHOLD", 4, (int32_t[]){ 1, 4, 0x3f000000, 0, 5 }, 20),
		       EBADMSG, "");
	assert_refused(write_compressed("THRESHOLD", 4, (int32_t[]){ 1, 9, 0x3f000000, 0, 5 }, 20),
		       EBADMSG, "threshold message");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_reference_array_has_its_values),
		cmocka_unit_test(narrow_records_decode_as_nd4j_converts_them),
		cmocka_unit_test(plain_arrays_are_written_byte_for_byte_as_nd4j_writes_them),
		cmocka_unit_test(gzip_records_are_written_as_nd4j_writes_them),
		cmocka_unit_test(what_is_written_comes_back),
		cmocka_unit_test(an_old_message_in_the_shape_of_its_array_loads_as_its_words),
		cmocka_unit_test(hostile_arrays_are_refused),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
