/*
 * .npy, safetensors, and what is neither. tests/python/test_file_formats.py checks them against
 * their packages.
 */
#include "tests/files/samples.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Takes over `blob`. */
static const char *write_with_data(struct blob blob, const char *header, const void *data,
				   size_t size)
{
	blob_append(&blob, header, strlen(header));
	blob_append(&blob, data, size);

	const char *path = write_whole("by_hand", blob.data, blob.size);

	free(blob.data);
	return path;
}

static const char *write_npy(char version, const char *header, const void *data, size_t size)
{
	struct blob blob = { 0 };

	blob_append(&blob, (char[]){ '\x93', 'N', 'U', 'M', 'P', 'Y', version, 0 }, 8);
	blob_append(&blob, &(uint32_t){ strlen(header) }, version == 1 ? 2 : 4);
	return write_with_data(blob, header, data, size);
}

static const char *write_safetensors(const char *header, const void *data, size_t size)
{
	struct blob blob = { 0 };

	blob_append(&blob, &(uint64_t){ strlen(header) }, 8);
	return write_with_data(blob, header, data, size);
}

TEST(npy_headers_of_every_version_and_spelling_are_read)
{
	static const struct {
		char version;
		const char *header, *data;
	} cases[] = {
		{ 1, "{'descr': '<i2', 'fortran_order': False, 'shape': (2, 3), }  \n",
		  "\1\0\2\0\3\0\4\0\5\0\6\0" },
		{ 2, "{\"shape\":(2L,3L),\"descr\":\">i2\",\"fortran_order\":False}",
		  "\0\1\0\2\0\3\0\4\0\5\0\6" },
		{ 3, " { 'fortran_order' : True , 'descr':'=i2','shape': ( 2 , 3 , ) } ",
		  "\1\0\4\0\2\0\5\0\3\0\6\0" },
		{ 1, "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3)}",
		  "\0\1\0\4\0\2\0\5\0\3\0\6" },
	};
	struct shmbuf_entry entry = { SHMBUF_UNNAMED };

	assert_ok(shmbuf_tensor_wrap(&entry.tensor, (int16_t[]){ 1, 2, 3, 4, 5, 6 }, SHMBUF_INT16,
				     SHAPE(2, 3)));
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const char *path = write_npy(cases[i].version, cases[i].header, cases[i].data, 12);

		assert_file_holds(path, &(struct shmbuf_message){ &entry, 1 });
		assert_every_cut_is_refused(path);
	}
}

TEST(bad_npy_headers_are_refused_with_their_cause)
{
#define NPY(descr, shape) "{'descr': " descr ", 'fortran_order': False, 'shape': " shape "}"
	static const char *const cases[][2] = {
		{ NPY("'|O'", "(1,)"), "pickle" },
		{ NPY("[('a', '<i4')]", "(1,)"), "named fields" },
		{ NPY("'<U3'", "(1,)"), "'<U3' is strings" },
		{ NPY("'<V2'", "(1,)"), "bfloat16" },
		{ NPY("'<f4'", "(-1,)"), "malformed" },
		{ NPY("'<f4'", "(1 1)"), "malformed" },
		{ NPY("'<f4'", "(1000000, 1000000)"), "cut short" },
		{ NPY("'<f4'", "(4294967296, 4294967296)"), "too large" },
		{ NPY("'<f4'", "(99999999999999999999999,)"), "too large" },
		{ NPY("'<m8[s]'", "(1,)"), "dates or durations" },
		{ NPY("'2i2'", "(1,)"), "'2i2' is not supported" },
		{ "{'descr': '<f4', 'shape': (1,)}", "malformed" },
		{ "{'descr': '<f4", "malformed" },
		{ "", "malformed" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_refused(write_npy(1, cases[i][0], "1234", 4), EBADMSG, cases[i][1]);
	assert_refused(write_npy(4, NPY("'<f4'", "(1,)"), "1234", 4), EBADMSG, "version 4.0");
	assert_refused(write_npy(1, NPY("'<f4'", "(1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1)"), "1234", 4),
		       E2BIG, "rank 17");
	assert_refused(write_whole("huge", "\x93NUMPY\2\0\xff\xff\xff\xff", 12), EBADMSG, "limit");
}

TEST(safetensors_keeps_order_names_and_metadata)
{
	const char *path = scratch_path("mixed.SafeTensors");
	struct shmbuf_message message = mixed_message();

	assert_ok(shmbuf_file_save(path, &message, NULL));
	assert_file_holds(path, &message);
	assert_every_cut_is_refused(path);
	shmbuf_message_release(&message);
}

TEST(meta_of_any_form_survives_safetensors)
{
	static const char *const metas[] = { "\xff\x01 bytes",
					     "{\"n\":1}",
					     "[]",
					     "{}",
					     "{ \"a\": \"\\u00e9\" }\n",
					     " {}",
					     "{\"shmbuf.meta.hex\":\"00\"}" };
	const char *path = scratch_path("meta.safetensors");

	for (size_t i = 0; i < ARRAY_SIZE(metas); i++) {
		struct shmbuf_message message = { .meta = metas[i], .meta_size = strlen(metas[i]) };

		assert_ok(shmbuf_file_save(path, &message, NULL));
		assert_file_holds(path, &message);
	}
}

TEST(safetensors_with_unaligned_data_and_keys_out_of_order_is_read)
{
	struct shmbuf_entry entries[2] = { { "é" }, { "b" } };
	const char *path = write_safetensors(
		" {\"b\":{\"dtype\":\"I32\",\"shape\":[],\"data_offsets\":[1,5]},\"__metadata__\":"
		"null,"
		"\"\\u00e9\":{\"data_offsets\":[0,1],\"dtype\":\"U8\",\"shape\":[1],\"extra\":0}}",
		"\7\1\2\0\0", 5);

	assert_ok(shmbuf_tensor_wrap(&entries[0].tensor, "\7", SHMBUF_UINT8, SHAPE(1)));
	assert_ok(shmbuf_tensor_wrap(&entries[1].tensor, &(int32_t){ 513 }, SHMBUF_INT32, 0, NULL));
	assert_file_holds(path, &(struct shmbuf_message){ entries, 2 });
}

TEST(bad_safetensors_headers_are_refused_with_their_cause)
{
#define ROW(name, dtype, shape, offsets)                                                           \
	"\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"
	static const char *const cases[][2] = {
		{ "{" ROW("a", "F32", "[2]", "[0,4]") "}", "takes 8 bytes" },
		{ "{" ROW("a", "F32", "[1]", "[4,8]") "}", "offset 4, where 0 is due" },
		{ "{" ROW("a", "F32", "[1]", "[-4,0]") "}", "offset -4" },
		{ "{" ROW("a", "F32", "[1]", "[0,-9223372036854775808]") "}", "takes 4 bytes" },
		{ "{" ROW("a", "F32", "[1]", "[0,4]") "," ROW("b", "U8", "[1]", "[3,4]") "}",
		  "offset 3" },
		{ "{" ROW("a", "U8", "[2]", "[0,2]") "," ROW("a", "U8", "[2]", "[2,4]") "}",
		  "two tensors are called 'a'" },
		{ "{" ROW("a", "U8", "[1099511627776]", "[0,1099511627776]") "}", "cut short" },
		{ "{" ROW("a", "U8", "[4294967296,4294967296]", "[0,0]") "}", "too large" },
		{ "{" ROW("a", "U8", "[-4]", "[0,4]") "}", "negative" },
		{ "{" ROW("a", "U8", "[4.0]", "[0,4]") "}", "list of integers" },
		{ "{" ROW("a", "U8", "4", "[0,4]") "}", "lacks" },
		{ "{" ROW("a", "F3", "[8]", "[0,4]") "}", "'F3' is not supported" },
		{ "{" ROW("a", "F4", "[7]", "[0,4]") "}", "whole bytes" },
		{ "{" ROW("a", "U8", "[4],\"shape\":[4]", "[0,4]") "}", "twice" },
		{ "{" ROW("\\ud800", "U8", "[4]", "[0,4]") "}", "malformed" },
		{ "{" ROW("a", "U8", "[4]", "[0,4]") ",}", "malformed" },
		{ "{" ROW("a", "U8", "[4]", "[0,4]") "} x", "malformed" },
		{ "{" ROW("a\\u0000", "U8", "[4]", "[0,4]") "}", "malformed" },
		{ "{" ROW("\xff", "U8", "[4]", "[0,4]") "}", "malformed" },
		{ "{\"a\":1}", "lacks" },
		{ "{\"__metadata__\":3}", "not a JSON object" },
		{ " []", "not a JSON object" },
		{ "{\"a\"", "malformed" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_refused(write_safetensors(cases[i][0], "1234", 4), EBADMSG, cases[i][1]);
	assert_refused(write_whole("huge", "\xff\xff\xff\xff\xff\xff\xff\xff{}", 10), EBADMSG,
		       "limit");
}

TEST(other_kinds_of_file_are_called_what_they_are)
{
	static const char *const cases[][2] = {
		{ "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer" },
		{ "PK\3\4 and then the member arr_0.npy", ".npz archive" },
		{ "PK\3\4 and then the member model/data.pkl", "PyTorch checkpoint" },
		{ "\x80\4\x95 a pickle of protocol 4", "Python pickle" },
		{ "<!DOCTYPE html>", "web page" },
		{ "some words that mean nothing", "is not a .shmbuf" },
		{ "", "is empty" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++)
		assert_refused(write_whole("model.bin", cases[i][0], strlen(cases[i][0])), EBADMSG,
			       cases[i][1]);
	assert_refused(scratch_path("absent.npy"), ENOENT, "No such file");
	assert_refused(scratch_folder("folder.npy"), EISDIR, "Is a directory");
}

TEST(what_a_format_cannot_hold_is_refused)
{
	const char *folder = scratch_folder("cannot"), *npy = scratch_path("cannot/a.npy");
	const char *safetensors = scratch_path("cannot/a.safetensors");
	struct shmbuf_message mixed = mixed_message(), one = { 0 };

	add_random(&one, "__metadata__", SHMBUF_BFLOAT16, SHAPE(2));
	assert_fails(shmbuf_file_save(npy, &mixed, NULL), EINVAL, "5 tensors");
	assert_fails(shmbuf_file_save(npy, &one, NULL), EINVAL, "NumPy has no bfloat16");
	assert_fails(shmbuf_file_save(safetensors, &one, NULL), EINVAL, "keeps that name");
	one.entries[0].name = "\xff";
	assert_fails(shmbuf_file_save(safetensors, &one, NULL), EINVAL, "UTF-8");
	assert_fails(shmbuf_file_save(safetensors, &mixed, SAVE(.codec = "bf16")), EINVAL,
		     "cannot hold the codec bf16");
	assert_fails(shmbuf_file_save(safetensors, &mixed, SAVE(.codec = "lz9")), EINVAL, "lz9");
	assert_fails(shmbuf_file_save(safetensors, &mixed, SAVE(.dtype = SHMBUF_COMPLEX64)), EINVAL,
		     "cannot be cast");
	assert_fails(shmbuf_file_save(scratch_path("cannot/a.pt"), &one, NULL), EINVAL,
		     "extension");
	assert_int_equal(count_files(folder), 0);
	shmbuf_message_release(&one);
	shmbuf_message_release(&mixed);
}

TEST(a_format_holds_a_dtype_bit_for_bit_or_refuses_it_by_name)
{
	const char *path = scratch_path("dtype");
	const int holds[] = { [SHMBUF_FORMAT_FRAME] = SHMBUF_DTYPE_END - 1, 16, 23, 13 };
	uint8_t bytes[8 * 32];

	for (size_t i = 0; i < sizeof(bytes); i++)
		bytes[i] = random_below(16);
	for (int format = SHMBUF_FORMAT_FRAME; format <= SHMBUF_FORMAT_ND4J; format++) {
		int held = 0;

		for (int dtype = SHMBUF_BOOL; dtype < SHMBUF_DTYPE_END; dtype++) {
			struct shmbuf_entry entry = { SHMBUF_UNNAMED };
			struct shmbuf_message message = { &entry, 1 };

			assert_ok(shmbuf_tensor_wrap(&entry.tensor, bytes, dtype, SHAPE(8, 1)));
			unlink(path);
			if (shmbuf_file_save(path, &message, SAVE(.format = format))) {
				assert_non_null(
					strstr(shmbuf_last_error(), shmbuf_dtype_name(dtype)));
				continue;
			}
			assert_file_holds(path, &message);
			held++;
		}
		assert_int_equal(held, holds[format]);
	}
}

TEST(small_floats_are_packed_from_the_low_bits_up)
{
	const char *path = scratch_path("packed.safetensors");
	struct shmbuf_entry entries[2] = { { "six" }, { "four" } };
	struct shmbuf_message message = { entries, 2 };
	uint8_t sixes[] = { 0x01, 0x22, 0x13, 0x3c }, fours[] = { 0x1, 0xe };

	assert_ok(shmbuf_tensor_wrap(&entries[0].tensor, sixes, SHMBUF_FLOAT6_E3M2FN, SHAPE(4)));
	assert_ok(shmbuf_tensor_wrap(&entries[1].tensor, fours, SHMBUF_FLOAT4_E2M1FN, SHAPE(2, 1)));
	assert_ok(shmbuf_file_save(path, &message, NULL));

	struct blob file = read_whole(path);

	assert_memory_equal(file.data + file.size - 4, "\x81\x38\xf1\xe1", 4);
	free(file.data);
	fours[1] = 0x1e;
	assert_fails(shmbuf_file_save(path, &message, NULL), EINVAL, "0x1e is not a value");
	entries[0].tensor.shape[0] = 3;
	assert_fails(shmbuf_file_save(path, &message, NULL), EINVAL, "whole bytes");
}

TEST(a_cast_to_a_float_leaves_integers_alone_only_beside_floats)
{
	const char *path = scratch_path("cast.safetensors"), *cast = scratch_path("cast.shmbuf");
	struct shmbuf_message message = mixed_message(), want = mixed_message(), got;

	for (size_t i = 0; i < message.count; i++) {
		struct shmbuf_tensor *from = &message.entries[i].tensor;
		bool floating = shmbuf_dtype_kind(from->dtype) == SHMBUF_KIND_FLOAT;

		shmbuf_tensor_release(&want.entries[i].tensor);
		assert_ok(shmbuf_cast(&want.entries[i].tensor, from,
				      floating ? SHMBUF_BFLOAT16 : from->dtype, NULL, NULL));
	}
	assert_ok(shmbuf_file_save(path, &message, NULL));
	assert_ok(shmbuf_file_load(path, LOAD(.dtype = SHMBUF_BFLOAT16), &got));
	assert_same_message(&got, &want);
	shmbuf_message_release(&got);
	assert_ok(shmbuf_file_convert(PATH(path), PATH(cast), SAVE(.dtype = SHMBUF_BFLOAT16), 0,
				      NULL));
	assert_file_holds(cast, &want);

	assert_ok(shmbuf_file_save(path, &(struct shmbuf_message){ message.entries, 1 }, NULL));
	assert_ok(shmbuf_file_load(path, LOAD(.dtype = SHMBUF_FLOAT32), &got));
	assert_int_equal(got.entries[0].tensor.dtype, SHMBUF_FLOAT32);
	shmbuf_message_release(&got);
	shmbuf_message_release(&want);
	shmbuf_message_release(&message);
}

/* Without a checksum, damage may go unseen. It must never take the reader out of bounds. */
TEST(random_damage_never_crashes_a_reader)
{
	static const char *const cases[][2] = {
		{ "a.npy" }, { "a.safetensors" }, { "a.bin" }, { "a.bin", "gzip" }
	};
	struct shmbuf_message message = { 0 }, loaded;
	int refused = 0;

	add_random(&message, "x", SHMBUF_INT32, SHAPE(2, 3, 2));
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		const char *path = scratch_path(cases[i][0]);

		assert_ok(shmbuf_file_save(path, &message, SAVE(.codec = cases[i][1])));

		struct blob file = read_whole(path);

		for (int round = 0; round < 1000; round++) {
			size_t at = random_below(file.size);
			char kept = file.data[at];

			file.data[at] =
				(char)(round % 2 ? random_u64() : kept ^ 1U << random_below(8));

			int err = shmbuf_file_load(write_whole("damaged", file.data, file.size),
						   NULL, &loaded);

			assert_true(!err || err == -EBADMSG || err == -E2BIG);
			if (err)
				refused++;
			else
				shmbuf_message_release(&loaded);
			file.data[at] = kept;
		}
		free(file.data);
	}
	assert_in_range(refused, 1000, 3999);
	shmbuf_message_release(&message);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(npy_headers_of_every_version_and_spelling_are_read),
		cmocka_unit_test(bad_npy_headers_are_refused_with_their_cause),
		cmocka_unit_test(safetensors_keeps_order_names_and_metadata),
		cmocka_unit_test(meta_of_any_form_survives_safetensors),
		cmocka_unit_test(safetensors_with_unaligned_data_and_keys_out_of_order_is_read),
		cmocka_unit_test(bad_safetensors_headers_are_refused_with_their_cause),
		cmocka_unit_test(other_kinds_of_file_are_called_what_they_are),
		cmocka_unit_test(what_a_format_cannot_hold_is_refused),
		cmocka_unit_test(a_format_holds_a_dtype_bit_for_bit_or_refuses_it_by_name),
		cmocka_unit_test(small_floats_are_packed_from_the_low_bits_up),
		cmocka_unit_test(a_cast_to_a_float_leaves_integers_alone_only_beside_floats),
		cmocka_unit_test(random_damage_never_crashes_a_reader),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
