/* Ties, structures, selections and shards through the C interface. */
#include "tests/files/samples.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define NAMES(...) ((const char *[]){ __VA_ARGS__, NULL })

static void add_tie(struct shmbuf_message *message, const char *name, const char *first)
{
	struct shmbuf_tensor tie;

	shmbuf_tensor_share(&tie, shmbuf_message_find(message, first));
	assert_ok(shmbuf_message_add(message, name, &tie));
}

static struct shmbuf_message tied_model(void)
{
	struct shmbuf_message message = { 0 };

	add_random(&message, "embedding", SHMBUF_FLOAT32, SHAPE(30, 20));
	add_random(&message, "ids", SHMBUF_INT64, SHAPE(7));
	add_tie(&message, "head", "embedding");
	add_random(&message, "bias", SHMBUF_FLOAT32, SHAPE(20));
	assert_ok(shmbuf_message_set_structure(&message, "[\"any \\\" text é\"]"));
	return message;
}

static bool are_one_memory(const struct shmbuf_message *message, const char *a, const char *b)
{
	return shmbuf_message_find(message, a)->data == shmbuf_message_find(message, b)->data;
}

static uint32_t version_of(const char *path)
{
	struct blob file = read_whole(path);
	uint32_t version;

	memcpy(&version, file.data + 8, sizeof(version));
	free(file.data);
	return version;
}

TEST(the_sample_of_version_2_still_opens)
{
	const char *path = source_path("tests/files/version2.shmbuf");
	struct shmbuf_message message;

	assert_int_equal(version_of(path), 2);
	assert_ok(shmbuf_file_load(path, NULL, &message));
	assert_int_equal(message.count, 4);
	assert_true(are_one_memory(&message, "model.embedding", "model.head"));
	assert_memory_equal(shmbuf_message_find(&message, "model.head")->data,
			    ((float[]){ 0, 1, 2, 3, 4, 5 }), 6 * sizeof(float));
	assert_non_null(strstr(message.structure, "\"step\""));
	shmbuf_message_release(&message);
}

TEST(version_2_is_written_only_for_a_tie_or_a_structure)
{
	const char *path = scratch_path("m.shmbuf");
	struct shmbuf_message message = mixed_message();

	assert_ok(shmbuf_file_save(path, &message, NULL));
	assert_int_equal(version_of(path), 1);
	message.structure = "[]";
	assert_ok(shmbuf_file_save(path, &message, NULL));
	assert_int_equal(version_of(path), 2);
	message.structure = NULL;
	add_random(&message, "first", SHMBUF_INT8, SHAPE(3));
	add_tie(&message, "again", "first");
	assert_ok(shmbuf_file_save(path, &message, NULL));
	assert_int_equal(version_of(path), 2);
	assert_file_holds(path, &message);
	assert_every_cut_is_refused(path);
	shmbuf_message_release(&message);
}

TEST(a_tie_comes_back_as_one_memory_under_every_codec_and_way_of_loading)
{
	const struct shmbuf_load_options ways[] = { { 0 },
						    { .encoded = true },
						    { .mapping = SHMBUF_MAP_ALWAYS },
						    { .dtype = SHMBUF_FLOAT16 },
						    { .codec = "int8" } };
	const char *path = scratch_path("m.shmbuf");
	struct shmbuf_message message = tied_model(), got;

	for (size_t codec = 0; codec < ARRAY_SIZE(every_spec); codec++) {
		struct shmbuf_file_info info;

		assert_ok(shmbuf_file_save(path, &message, SAVE(.codec = every_spec[codec])));
		assert_ok(shmbuf_file_describe(path, &info));
		assert_string_equal(info.stored[2].tied_to, "embedding");
		assert_int_equal(info.stored[2].stored_size, 0);
		shmbuf_file_info_release(&info);
		for (size_t way = 0; way < ARRAY_SIZE(ways); way++) {
			assert_ok(shmbuf_file_load(path, &ways[way], &got));
			assert_true(are_one_memory(&got, "embedding", "head"));
			assert_string_equal(got.structure, message.structure);
			shmbuf_message_release(&got);
		}
	}
	shmbuf_message_release(&message);
}

TEST(a_selection_leaves_a_stream_at_its_next_message)
{
	const char *path = scratch_path("m.shmbuf");
	struct shmbuf_message message = tied_model(), got;

	assert_ok(shmbuf_file_save(path, &message, NULL));

	struct blob one = read_whole(path), two = read_whole(path);

	blob_append(&two, one.data, one.size);

	int fd = pipe_of(two.data, two.size);

	assert_ok(shmbuf_file_read(fd, LOAD(.names = NAMES("ids", "head", "ids")), 0, &got));
	assert_int_equal(got.count, 2);
	assert_null(got.structure);
	assert_same_tensor(shmbuf_message_find(&got, "head"), &message.entries[0].tensor);
	assert_same_tensor(shmbuf_message_find(&got, "ids"), &message.entries[1].tensor);
	shmbuf_message_release(&got);
	assert_ok(shmbuf_file_read(fd, NULL, 0, &got));
	assert_same_message(&got, &message);
	shmbuf_message_release(&got);
	assert_fails(shmbuf_file_load(path, LOAD(.names = NAMES("ids", "nothing")), &got), ENOKEY,
		     "has no tensor 'nothing'");
	close(fd);
	free(one.data);
	free(two.data);
	shmbuf_message_release(&message);
}

TEST(shards_are_read_as_one_message_whole_or_a_tensor_at_a_time)
{
	const char *folder = scratch_path("model");
	struct shmbuf_message message = tied_model(), got;
	struct shmbuf_reader *reader;
	struct shmbuf_tensor bias;

	assert_ok(shmbuf_message_set_meta(&message, "\xff", 1));
	assert_ok(shmbuf_file_save(folder, &message, SAVE(.shard_size = 2500)));
	assert_int_equal(count_files(folder), 3);
	assert_file_holds(folder, &message);
	assert_ok(shmbuf_file_load(folder, LOAD(.mapping = SHMBUF_MAP_ALWAYS), &got));
	assert_string_equal(got.structure, message.structure);
	assert_ptr_equal(got.entries[0].tensor.buffer, got.entries[1].tensor.buffer);
	assert_ptr_equal(got.entries[2].tensor.buffer, got.entries[3].tensor.buffer);
	shmbuf_message_release(&got);

	assert_ok(shmbuf_reader_open(PATH(folder), 0, &reader));
	assert_ok(shmbuf_reader_read_tensor(reader, "bias", NULL, &bias));
	assert_same_tensor(&bias, &message.entries[3].tensor);
	assert_fails(shmbuf_reader_read(reader, NULL, &got), EPIPE, "has ended");
	shmbuf_reader_close(reader);
	shmbuf_tensor_release(&bias);
	shmbuf_message_release(&message);
}

TEST(a_reader_never_mixes_the_shards_of_two_models)
{
	const char *folder = scratch_path("model");
	struct shmbuf_message old = tied_model(), new = tied_model();
	struct shmbuf_reader *reader;
	struct shmbuf_tensor tensor;

	assert_ok(shmbuf_file_save(folder, &old, SAVE(.shard_size = 2500)));
	assert_ok(shmbuf_reader_open(PATH(folder), 0, &reader));
	assert_ok(shmbuf_reader_read_tensor(reader, "embedding", NULL, &tensor));
	shmbuf_tensor_release(&tensor);
	assert_ok(shmbuf_message_set_meta(&new, "{}", 2));
	assert_ok(shmbuf_file_save(folder, &new, SAVE(.shard_size = 2500)));
	assert_fails(shmbuf_reader_read_tensor(reader, "bias", NULL, &tensor), EBADMSG,
		     "changed while it was being read");
	shmbuf_reader_close(reader);
	assert_file_holds(folder, &new);
	shmbuf_message_release(&old);
	shmbuf_message_release(&new);
}

static void save_and_die(void *folder)
{
	struct shmbuf_message message = tied_model();

	shmbuf_file_save(folder, &message, SAVE(.shard_size = 2500, .progress = die_halfway));
}

TEST(a_writer_that_is_killed_leaves_the_old_shards)
{
	const char *folder = scratch_path("model");
	struct shmbuf_message old = tied_model();

	assert_ok(shmbuf_message_set_meta(&old, "{}", 2));
	assert_ok(shmbuf_file_save(folder, &old, SAVE(.shard_size = 2500)));
	assert_killed(child_start(save_and_die, (void *)folder));
	assert_int_equal(count_files(folder), 3);
	assert_file_holds(folder, &old);
	shmbuf_message_release(&old);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(the_sample_of_version_2_still_opens),
		cmocka_unit_test(version_2_is_written_only_for_a_tie_or_a_structure),
		cmocka_unit_test(
			a_tie_comes_back_as_one_memory_under_every_codec_and_way_of_loading),
		cmocka_unit_test(a_selection_leaves_a_stream_at_its_next_message),
		cmocka_unit_test(shards_are_read_as_one_message_whole_or_a_tensor_at_a_time),
		cmocka_unit_test(a_reader_never_mixes_the_shards_of_two_models),
		cmocka_unit_test(a_writer_that_is_killed_leaves_the_old_shards),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
