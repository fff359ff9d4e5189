#include "tests/files/samples.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

const char *const every_spec[SHMBUF_CODEC_END] = {
	"raw",	    "fp16",  "bf16",	      "fp8e4m3",    "fp8e5m2",	    "int8",
	"uint8",    "int16", "threshold:0.9", "bitmap:0.5", "flexible:0.1", "adaptive",
	"lossless", "zstd",  "gzip:1",	      "int4",
};

struct shmbuf_tensor *add_random(struct shmbuf_message *message, const char *name,
				 enum shmbuf_dtype dtype, int rank, const int64_t *shape)
{
	bool floating = shmbuf_dtype_kind(dtype) == SHMBUF_KIND_FLOAT;
	struct shmbuf_tensor tensor, cast = { 0 };
	uint64_t state = random_u64();

	assert_ok(
		shmbuf_tensor_alloc(&tensor, NULL, floating ? SHMBUF_FLOAT32 : dtype, rank, shape));

	uint64_t count =
		floating ? (uint64_t)shmbuf_tensor_count(&tensor) : shmbuf_tensor_nbytes(&tensor);

	for (uint64_t i = 0; i < count; i++) {
		state = state * 6364136223846793005 + 1442695040888963407;
		if (floating)
			((float *)tensor.data)[i] = (float)(int16_t)(state >> 48) * 0x1p-15F;
		else
			((uint8_t *)tensor.data)[i] = state >> (dtype == SHMBUF_BOOL ? 63 : 56);
	}
	assert_ok(shmbuf_cast(&cast, &tensor, dtype, NULL, NULL));
	shmbuf_tensor_release(&tensor);
	assert_ok(shmbuf_message_add(message, name, &cast));
	return &message->entries[message->count - 1].tensor;
}

struct shmbuf_message random_floats(int64_t count)
{
	struct shmbuf_message message = { 0 };

	add_random(&message, SHMBUF_UNNAMED, SHMBUF_FLOAT32, 1, &count);
	return message;
}

struct shmbuf_message mixed_message(void)
{
	static const char meta[] = "{\"step\":\"7\",\"é\":\"\\\"\"}";
	struct shmbuf_message message = { 0 };

	add_random(&message, "mask", SHMBUF_BOOL, SHAPE(3));
	add_random(&message, "权重/\"w\"\n", SHMBUF_FLOAT32, SHAPE(5, 7));
	add_random(&message, "", SHMBUF_FLOAT64, 0, NULL);
	add_random(&message, "empty", SHMBUF_FLOAT16, SHAPE(2, 0, 3));
	add_random(&message, "ids", SHMBUF_INT64, SHAPE(4));
	assert_ok(shmbuf_message_set_meta(&message, meta, strlen(meta)));
	return message;
}

struct shmbuf_message through_codec(const struct shmbuf_message *message, const char *spec)
{
	struct shmbuf_message out;

	assert_ok(shmbuf_message_encode(&out, message, spec, NULL, NULL));
	assert_ok(shmbuf_message_decode(&out, SHMBUF_CPU, NULL));
	return out;
}

void assert_same_tensor(const struct shmbuf_tensor *got, const struct shmbuf_tensor *want)
{
	struct shmbuf_tensor a = { 0 }, b = { 0 };

	assert_int_equal(got->dtype, want->dtype);
	assert_int_equal(got->rank, want->rank);
	assert_memory_equal(got->shape, want->shape, want->rank * sizeof(int64_t));
	assert_ok(shmbuf_decode(&a, got, NULL, NULL));
	assert_ok(shmbuf_decode(&b, want, NULL, NULL));
	if (shmbuf_tensor_nbytes(&b) && memcmp(a.data, b.data, shmbuf_tensor_nbytes(&b)) != 0)
		fail_msg("the elements of a %s tensor differ", shmbuf_dtype_name(want->dtype));
	shmbuf_tensor_release(&a);
	shmbuf_tensor_release(&b);
}

void assert_same_message(const struct shmbuf_message *got, const struct shmbuf_message *want)
{
	assert_int_equal(got->count, want->count);
	assert_int_equal(got->meta_size, want->meta_size);
	assert_memory_equal(got->meta, want->meta, want->meta_size);
	for (size_t i = 0; i < want->count; i++) {
		assert_string_equal(got->entries[i].name, want->entries[i].name);
		assert_same_tensor(&got->entries[i].tensor, &want->entries[i].tensor);
	}
}

void assert_file_holds(const char *path, const struct shmbuf_message *want)
{
	struct shmbuf_message got;

	assert_ok(shmbuf_file_load(path, NULL, &got));
	assert_same_message(&got, want);
	for (size_t i = 0; i < got.count; i++) {
		const struct shmbuf_tensor *tensor = &got.entries[i].tensor;

		assert_int_equal(tensor->codec, SHMBUF_RAW);
		assert_int_equal(tensor->flags, 0);
		assert_true(shmbuf_tensor_is_contiguous(tensor));
		assert_int_equal((uintptr_t)tensor->data % shmbuf_dtype_size(tensor->dtype), 0);
		assert_null(shmbuf_buffer_pool(tensor->buffer));
	}
	shmbuf_message_release(&got);
}

void assert_refused(const char *path, int code, const char *text)
{
	const char *output = scratch_path("refused.shmbuf");
	struct shmbuf_message message;

	assert_fails(shmbuf_file_load(path, NULL, &message), code, text);
	assert_non_null(strstr(shmbuf_last_error(), path));
	assert_fails(shmbuf_file_convert(PATH(path), PATH(output), SAVE(.codec = "raw"), 0, NULL),
		     code, text);
	assert_int_equal(access(output, F_OK), -1);
}

void assert_every_cut_is_refused(const char *path)
{
	struct blob file = read_whole(path);
	const char *cut = write_whole("cut", file.data, file.size);
	struct shmbuf_message message;

	for (size_t size = file.size - 1; size > 0; size--) {
		int fd = pipe_of(file.data, size);

		assert_int_equal(truncate(cut, (off_t)size), 0);
		assert_fails(shmbuf_file_load(cut, NULL, &message), EBADMSG, "cut short");
		assert_fails(shmbuf_file_read(fd, NULL, 0, &message), EBADMSG, "cut short");
		close(fd);
	}
	free(file.data);
}

void blob_append(struct blob *blob, const void *data, size_t size)
{
	char *grown = realloc(blob->data, blob->size + size + 1);

	if (!grown)
		fail_msg("out of memory");
	if (size)
		memcpy(grown + blob->size, data, size);
	*blob = (struct blob){ grown, blob->size + size };
}

struct blob read_whole(const char *path)
{
	int fd = open(path, O_RDONLY);
	struct stat info;

	if (fd < 0 || fstat(fd, &info))
		fail_msg("cannot read %s", path);

	struct blob blob = { malloc(info.st_size + 1), info.st_size };

	assert_int_equal(read(fd, blob.data, blob.size), blob.size);
	close(fd);
	return blob;
}

const char *write_whole(const char *name, const void *data, size_t size)
{
	const char *path = scratch_path(name);

	/* A new file is quicker than one that is emptied, which ext4 flushes when it is closed. */
	unlink(path);

	int fd = open(path, O_WRONLY | O_CREAT, 0600);

	assert_int_equal(write(fd, data, size), size);
	close(fd);
	return path;
}

int pipe_of(const void *data, size_t size)
{
	int ends[2];

	assert_int_equal(pipe2(ends, O_NONBLOCK), 0);
	assert_int_equal(write(ends[1], data, size), size);
	close(ends[1]);
	return ends[0];
}

const char *scratch_folder(const char *name)
{
	const char *path = scratch_path(name);

	assert_int_equal(mkdir(path, 0700), 0);
	return path;
}

int count_files(const char *folder)
{
	struct dirent **files;
	int count = scandir(folder, &files, NULL, NULL);

	if (count < 0)
		fail_msg("cannot list %s", folder);
	for (int i = 0; i < count; i++)
		free(files[i]);
	free(files);
	return count - 2;
}

void die_halfway(void *context, uint64_t done, uint64_t total)
{
	(void)context;
	if (done >= total / 2)
		raise(SIGKILL);
}

void assert_killed(pid_t child)
{
	int status;

	assert_int_equal(waitpid(child, &status, 0), child);
	assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}
