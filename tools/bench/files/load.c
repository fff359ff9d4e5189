/* Loading a file that is in the page cache, beside one read() into new memory. */
#include "shmbuf/base/util.h"
#include "tools/bench/bench.h"

#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void load(void *path)
{
	struct shmbuf_message message;

	bench_check(shmbuf_file_load(path, NULL, &message));
	shmbuf_message_release(&message);
}

static void read_whole(void *path)
{
	int fd = open(path, O_RDONLY);
	off_t size = fd < 0 ? 0 : lseek(fd, 0, SEEK_END);
	void *data = size > 0 ? malloc(size) : NULL;

	if (!data || pread(fd, data, size, 0) != size)
		err(1, "%s", (char *)path);
	free(data);
	close(fd);
}

static void compare(const char *extension, const char *name, int count, int64_t size)
{
	const char *folder = getenv("TMPDIR");
	struct shmbuf_message message = { 0 };
	char path[PATH_MAX];

	if (!bench_case("load/%s/%s", extension, name))
		return;
	for (int i = 0; i < count; i++) {
		struct shmbuf_tensor tensor;
		char key[16];

		snprintf(key, sizeof(key), "w%d", i);
		bench_check(shmbuf_tensor_zeros(&tensor, NULL, SHMBUF_UINT8, 1, &size));
		bench_check(shmbuf_message_add(&message, key, &tensor));
	}
	snprintf(path, sizeof(path), "%s/shmbuf-bench-%d.%s", folder ? folder : P_tmpdir, getpid(),
		 extension);
	bench_check(shmbuf_file_save(path, &message, NULL));
	shmbuf_message_release(&message);
	bench_compare(load, "read()", read_whole, path);
	unlink(path);
}

BENCH_GROUP(load_files)
{
	static const char *const extensions[] = { "safetensors", "shmbuf" };

	for (size_t i = 0; i < ARRAY_SIZE(extensions); i++) {
		compare(extensions[i], "4KiB", 1, 4 * KIB);
		compare(extensions[i], "256x256KiB", 256, 256 * KIB);
		compare(extensions[i], "128MiB", 1, 128 * MIB);
	}
}
