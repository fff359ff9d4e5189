/* The file formats: a read, a mapping, a pipe and a conversion must all make the same of an input.
 */
#include "codecs/files/formats/metadata.h"
#include "codecs/files/reader.h"
#include "codecs/files/shards/shards.h"
#include "tests/fuzz/fuzz.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static int file_of(const void *data, size_t size)
{
	int fd = memfd_create("fuzz", 0);

	require(fd >= 0 && pwrite(fd, data, size, 0) == (ssize_t)size);
	return fd;
}

static int rewound(int fd)
{
	require(!lseek(fd, 0, SEEK_SET));
	return fd;
}

static int pipe_of(const void *data, size_t size)
{
	int ends[2];

	require(!pipe2(ends, O_NONBLOCK) && write(ends[1], data, size) == (ssize_t)size);
	close(ends[1]);
	return ends[0];
}

static bool is_refusal(int err)
{
	return err == -EBADMSG || err == -E2BIG;
}

/* Whether the table is sound, and its tensors are small enough to load. */
static bool has_modest_table(int fd)
{
	struct shmbuf_reader *reader;
	double claimed = 0;

	require(!shmbuf_reader_open((struct shmbuf_file_end){ .fd = rewound(fd) }, 0, &reader));

	int err = reader_begin(reader, false);

	require(!err || is_refusal(err));
	for (size_t i = 0; i < reader->table.count; i++)
		claimed += (double)shmbuf_tensor_nbytes(&reader->table.entries[i].tensor);
	shmbuf_reader_close(reader);
	return !err && claimed <= FUZZ_MAX_DECODED;
}

static void describe(int fd)
{
	struct shmbuf_file_info info;
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);

	int err = shmbuf_file_describe(path, &info);

	require(!err || is_refusal(err));
	if (!err)
		shmbuf_file_info_release(&info);
}

/* `want` is NULL if the input is to be refused. */
static void check_read(int fd, const struct shmbuf_load_options *options,
		       const struct shmbuf_message *want)
{
	struct shmbuf_message got = { 0 };
	int err = shmbuf_file_read(fd, options, 0, &got);

	if (!err)
		err = shmbuf_message_decode(&got, SHMBUF_CPU, NULL);
	/* A pipe cannot show that a size is more than it holds. */
	require(want ? !err : is_refusal(err) || err == -ENOMEM);
	require(!want || (got.count == want->count && got.meta_size == want->meta_size));
	require(!want || !got.meta_size || !memcmp(got.meta, want->meta, got.meta_size));
	require(!want || !strcmp(got.structure ?: "", want->structure ?: ""));
	for (size_t i = 0; want && i < got.count; i++) {
		require(!strcmp(got.entries[i].name, want->entries[i].name));
		require(same_values(&got.entries[i].tensor, &want->entries[i].tensor));
	}
	shmbuf_message_release(&got);
}

static void check_conversion(int fd, const struct shmbuf_message *want)
{
	int out = file_of("", 0);
	int err = shmbuf_file_convert((struct shmbuf_file_end){ .fd = rewound(fd) },
				      (struct shmbuf_file_end){ .fd = out },
				      &(struct shmbuf_save_options){ .codec = "raw" }, 0, NULL);

	require(want ? !err : is_refusal(err));
	if (!err)
		check_read(rewound(out), NULL, want);
	close(out);
}

/* The last tensor is the likeliest to be a tie, and has the most to pass over. */
static void check_selection(int fd, const struct shmbuf_message *all)
{
	const struct shmbuf_entry *want = &all->entries[all->count - 1];
	struct shmbuf_load_options options = { .names = (const char *[]){ want->name, NULL } };
	struct shmbuf_message got;

	require(!shmbuf_file_read(rewound(fd), &options, 0, &got));
	require(got.count == 1 && !strcmp(got.entries->name, want->name));
	require(same_values(&got.entries->tensor, &want->tensor));
	shmbuf_message_release(&got);
}

static bool check_file(int fd, const uint8_t *data, size_t size)
{
	struct shmbuf_message loaded = { 0 };
	int err = shmbuf_file_read(rewound(fd), NULL, 0, &loaded), stream = pipe_of(data, size);
	const struct shmbuf_message *want = err ? NULL : &loaded;

	require(!err || is_refusal(err));
	/* What follows the first message may be a second one, of any size. */
	if (!err)
		require(!ftruncate(fd, lseek(fd, 0, SEEK_CUR)));
	check_read(stream, NULL, want);
	check_read(rewound(fd),
		   &(struct shmbuf_load_options){ .mapping = SHMBUF_MAP_ALWAYS, .encoded = true },
		   want);
	check_conversion(fd, want);
	if (want && want->count)
		check_selection(fd, want);
	close(stream);
	shmbuf_message_release(&loaded);
	return !err;
}

static bool run_file(const uint8_t *data, size_t size)
{
	int fd = file_of(data, size);

	describe(fd);

	bool accepted = has_modest_table(fd) && check_file(fd, data, size);

	close(fd);
	return accepted;
}

/* Frames */

struct sealer {
	uint8_t bytes[FUZZ_MAX_SIZE];
	size_t size, at;
	uint64_t checksum;
};

/* Extend the checksum by the next `first` and `second` bytes, and store it after them. */
static bool seal(struct sealer *s, uint64_t first, uint64_t second)
{
	if (first > s->size || second > s->size || s->at + first + second + 8 > s->size)
		return false;
	s->checksum = checksum_extend(s->checksum, s->bytes + s->at, first);
	s->checksum = checksum_extend(s->checksum, s->bytes + s->at + first, second);
	memcpy(s->bytes + s->at + first + second, &s->checksum, 8);
	s->at += first + second + 8;
	return true;
}

static uint64_t word_before(const struct sealer *s, size_t distance)
{
	uint64_t word;

	memcpy(&word, s->bytes + s->at - distance, 8);
	return word;
}

static bool is_at_padding(const struct sealer *s)
{
	static const uint8_t zeros[32];

	return s->at + sizeof(zeros) > s->size || !memcmp(s->bytes + s->at, zeros, sizeof(zeros));
}

/* No mutation would pass a checksum, so they are all put right first. */
static bool run_frame(const uint8_t *data, size_t size)
{
	static struct sealer s;

	s.size = size;
	s.at = s.checksum = 0;
	memcpy(s.bytes, data, size);
	for (bool more = seal(&s, 32, 0) && seal(&s, word_before(&s, 24), word_before(&s, 16));
	     more && !is_at_padding(&s) && seal(&s, 24, 0);) {
		uint64_t payload_size = word_before(&s, 24);

		s.at = round_up(s.at, 256);
		more = seal(&s, payload_size, 0);
	}
	return run_file(s.bytes, size);
}

/* An index of shards */

static bool run_index(const uint8_t *data, size_t size)
{
	struct shard_index index = { 0 };
	struct shmbuf_message table = { 0 };
	int err = index_parse(&index, (const char *)data, size);

	if (!err)
		err = read_structure(&table, index.metadata);
	require(!err || is_refusal(err));
	for (size_t i = 0; !err && i < index.count; i++) {
		const struct index_entry *entry = &index.entries[i];

		require(index_find(&index, entry->tensor) == entry);
		require(entry->shard < index.shard_count && *entry->file != '/');
		require(!strcmp(index.files[entry->shard], entry->file));
	}
	shmbuf_message_release(&table);
	index_release(&index);
	return !err;
}

/* Seeds */

static void emit_saved(fuzz_sink *sink, const struct shmbuf_message *message,
		       enum shmbuf_format format, const char *codec)
{
	static uint8_t bytes[FUZZ_MAX_SIZE];
	int fd = file_of("", 0);

	require(!shmbuf_file_write(
		fd, message, &(struct shmbuf_save_options){ .format = format, .codec = codec }, 0));
	sink(bytes, pread(fd, bytes, sizeof(bytes), 0));
	close(fd);
}

static void emit_message(fuzz_sink *sink, enum shmbuf_format format, const char *codec,
			 const char *meta)
{
	struct shmbuf_entry entries[] = { { "wé\"", seed_tensor(SHMBUF_BFLOAT16, 300, 0) },
					  { "ids", seed_tensor(SHMBUF_INT32, 3, 0) },
					  { "", seed_tensor(SHMBUF_FLOAT64, 0, 0) } };

	emit_saved(sink,
		   &(struct shmbuf_message){ entries, ARRAY_SIZE(entries), meta, strlen(meta) },
		   format, codec);
	for (size_t i = 0; i < ARRAY_SIZE(entries); i++)
		shmbuf_tensor_release(&entries[i].tensor);
}

static void emit_matrix(fuzz_sink *sink, enum shmbuf_format format, const char *codec,
			enum shmbuf_dtype dtype)
{
	struct shmbuf_tensor values = seed_tensor(dtype, 6, 0);
	struct shmbuf_entry entry = { SHMBUF_UNNAMED };

	require(!shmbuf_tensor_wrap(&entry.tensor, values.data, dtype, 2, (int64_t[]){ 2, 3 }));
	emit_saved(sink, &(struct shmbuf_message){ &entry, 1 }, format, codec);
	shmbuf_tensor_release(&values);
}

static void emit_tree(fuzz_sink *sink, enum shmbuf_format format, const char *codec,
		      const char *meta)
{
	struct shmbuf_tensor tied = seed_tensor(SHMBUF_FLOAT32, 20, 0);
	struct shmbuf_entry entries[] = { { "a.0", tied },
					  { "b", seed_tensor(SHMBUF_INT32, 3, 0) },
					  { "a.1", tied },
					  { "c", tied } };

	emit_saved(sink,
		   &(struct shmbuf_message){ entries, ARRAY_SIZE(entries), meta, strlen(meta),
					     .structure = "{\"dict\":[\"step\",3]}" },
		   format, codec);
	shmbuf_tensor_release(&entries[1].tensor);
	shmbuf_tensor_release(&tied);
}

static void seed_index(fuzz_sink *sink)
{
	static const char text[] =
		"{\"metadata\": {\"total_size\": 12, \"shmbuf.structure\": \"[\\u00e9]\"},\n"
		"\"weight_map\": {\"b\": \"1.st\", \"\\\"a\": \"./x/2.st\", \"c\": \"1.st\"}}";

	sink((const uint8_t *)text, sizeof(text) - 1);
}

static void seed_frame(fuzz_sink *sink)
{
	emit_tree(sink, SHMBUF_FORMAT_FRAME, NULL, "");
	emit_tree(sink, SHMBUF_FORMAT_FRAME, "lossless", "meta");
	for (size_t i = 0; i < ARRAY_SIZE(fuzz_specs); i++)
		emit_message(sink, SHMBUF_FORMAT_FRAME, fuzz_specs[i], "meta");
}

static void seed_safetensors(fuzz_sink *sink)
{
	static const char packed[] =
		"\x98\0\0\0\0\0\0\0"
		"{\"\\ud83d\\ude00\":{\"dtype\":\"F6_E2M3\",\"shape\":[4],\"data_offsets\":[0,3]},"
		"\"b\":{\"dtype\":\"F4\",\"shape\":[2,1],\"data_offsets\":[3,4],\"x\":[-1.5e+3,{"
		"\"y\":true}]}}    ";

	emit_message(sink, SHMBUF_FORMAT_SAFETENSORS, NULL, "{\"format\":\"pt\"}");
	emit_message(sink, SHMBUF_FORMAT_SAFETENSORS, NULL, "\xff bytes");
	emit_tree(sink, SHMBUF_FORMAT_SAFETENSORS, NULL, "");
	emit_tree(sink, SHMBUF_FORMAT_SAFETENSORS, NULL, "{\"format\":\"pt\"}");
	emit_matrix(sink, SHMBUF_FORMAT_SAFETENSORS, NULL, SHMBUF_FLOAT8_E5M2);
	emit_seed(sink, packed, sizeof(packed) - 1, "1234", 4);
}

static void seed_npy(fuzz_sink *sink)
{
	static const char fortran[] = "\x93NUMPY\2\0\x3a\0\0\0"
				      "{'descr':'>c8','fortran_order':True,'shape':(2L,1,3),}   \n";

	emit_matrix(sink, SHMBUF_FORMAT_NPY, NULL, SHMBUF_FLOAT32);
	emit_matrix(sink, SHMBUF_FORMAT_NPY, NULL, SHMBUF_BOOL);
	emit_seed(sink, fortran, sizeof(fortran) - 1, (char[48]){ 1, 2, 3 }, 48);
}

struct record_bytes {
	size_t size;
	uint8_t bytes[512];
};

static void add_integer(struct record_bytes *record, uint64_t value, size_t size)
{
	while (size--)
		record->bytes[record->size++] = (uint8_t)(value >> 8 * size);
}

static void add_text(struct record_bytes *record, const char *text)
{
	add_integer(record, strlen(text), 2);
	while (*text)
		add_integer(record, *text++, 1);
}

/* A 2 by 3 array in Fortran order, as ND4J wrote it before 1.0. */
static void emit_old_record(fuzz_sink *sink, const char *algorithm, const void *payload,
			    size_t size)
{
	static const uint32_t shape[] = { 2, 2, 3, 1, 2, 0, 1, 'f' };
	struct record_bytes record = { 0 };

	add_text(&record, "JAVACPP");
	add_integer(&record, ARRAY_SIZE(shape), 4);
	add_text(&record, "INT");
	for (size_t i = 0; i < ARRAY_SIZE(shape); i++)
		add_integer(&record, shape[i], 4);
	add_text(&record, "HEAP");
	add_integer(&record, size, 4);
	add_text(&record, "COMPRESSED");
	add_text(&record, algorithm);
	add_integer(&record, size, 8);
	add_integer(&record, 6 * sizeof(float), 8);
	add_integer(&record, 6, 8);
	emit_seed(sink, record.bytes, record.size, payload, size);
}

static void seed_nd4j(fuzz_sink *sink)
{
	static const int32_t words[] = { 2, 6, 0x3f800000, 0, -5, 2 };
	static const struct {
		const char *name;
		size_t size;
	} algorithms[] = { { "NOOP", 24 }, { "FLOAT16", 12 }, { "FLOAT8", 6 },	  { "INT8", 6 },
			   { "UINT8", 6 }, { "INT16", 12 },   { "THRESHOLD", 24 } };

	emit_matrix(sink, SHMBUF_FORMAT_ND4J, NULL, SHMBUF_INT32);
	emit_matrix(sink, SHMBUF_FORMAT_ND4J, "gzip", SHMBUF_FLOAT64);
	for (size_t i = 0; i < ARRAY_SIZE(algorithms); i++)
		emit_old_record(sink, algorithms[i].name, words, algorithms[i].size);
}

const struct fuzz_target frame_target = { "frame", run_frame, seed_frame };
const struct fuzz_target npy_target = { "npy", run_file, seed_npy };
const struct fuzz_target safetensors_target = { "safetensors", run_file, seed_safetensors };
const struct fuzz_target shard_index_target = { "shard_index", run_index, seed_index };
const struct fuzz_target nd4j_target = { "nd4j", run_file, seed_nd4j };
