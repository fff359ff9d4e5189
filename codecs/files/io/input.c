#include "codecs/files/io/input.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/memory/segment.h"

#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define WINDOW (32 * MIB)
#define LARGEST_POOLED (32 * MIB)
#define SKIP_STEP (4 * MIB)

/* Writable and private, so that PyTorch may write to a tensor. What cannot be mapped is read. */
static void map_file(struct input *input, int fd)
{
	off_t offset = lseek(fd, 0, SEEK_CUR);
	struct stat info;

	if (offset >= 0 && !fstat(fd, &info) && offset < info.st_size &&
	    !bytes_map(&input->file, fd, offset, info.st_size - offset, MAP_PRIVATE))
		input->file_offset = offset;
}

int input_open(struct input *input, int fd, const char *name, double timeout)
{
	*input = (struct input){ 0 };

	int err = transfer_open(&input->transfer, fd, name, false, timeout);

	if (!err && S_ISREG(input->transfer.type))
		map_file(input, fd);
	return err;
}

void input_close(struct input *input)
{
	if (input_is_mapped(input))
		lseek(input->transfer.fd, (off_t)(input->file_offset + input->position), SEEK_SET);
	transfer_close(&input->transfer);
	bytes_release(&input->ahead);
	bytes_release(&input->file);
}

static int cut_short(uint64_t size, uint64_t missing)
{
	return fail(EBADMSG,
		    "it is cut short: it ends after %" PRIu64 " bytes, and needs at least "
		    "%" PRIu64 " more",
		    size, missing);
}

int input_expect(const struct input *input, uint64_t size)
{
	uint64_t left = input->file.size - input->position;

	return input_is_mapped(input) && size > left ? cut_short(input->file.size, size - left) : 0;
}

static void start_reading(struct input *input, void *data, uint64_t size)
{
	transfer_start(&input->transfer, (struct iovec){ data, size }, (struct iovec){ 0 });
}

int input_peek(struct input *input, size_t size, struct bytes *out)
{
	if (input_is_mapped(input)) {
		*out = (struct bytes){ input->file.data + input->position,
				       input->file.size - input->position };
		return 0;
	}

	size_t wanted = size - MIN(size, input->peeked_size);

	start_reading(input, input->peeked + input->peeked_size, wanted);

	int err = transfer_finish(&input->transfer);

	input->peeked_size += wanted - transfer_left(&input->transfer);
	*out = (struct bytes){ input->peeked, input->peeked_size };
	return err;
}

static void start_stream_read(struct input *input, char *data, uint64_t size)
{
	size_t known = MIN(size, input->peeked_size);

	memcpy(data, input->peeked, known);
	input->peeked_size -= known;
	memmove(input->peeked, input->peeked + known, input->peeked_size);
	start_reading(input, data + known, size - known);
}

static int finish_stream_read(struct input *input, uint64_t size)
{
	int err = transfer_finish(&input->transfer);
	size_t missing = transfer_left(&input->transfer);

	if (err) /* the caller's memory is about to go */
		transfer_close(&input->transfer);
	input->position += size - missing;
	return err || !missing ? err : cut_short(input->position, missing);
}

int input_read(struct input *input, void *data, uint64_t size)
{
	int err = input_expect(input, size);

	if (err || !size)
		return err;
	if (!input_is_mapped(input)) {
		start_stream_read(input, data, size);
		return finish_stream_read(input, size);
	}
	memcpy(data, input->file.data + input->position, size);
	input->position += size;
	return 0;
}

/* A pool commits its memory at once, and a stream may claim far more than it brings. */
static int make_room(struct bytes *out, uint64_t size)
{
	if (size <= LARGEST_POOLED)
		return bytes_alloc(out, size);

	int err = host_check_headroom(size);

	return err ? err : bytes_map(out, -1, 0, size, MAP_PRIVATE | MAP_ANONYMOUS);
}

int input_prefetch(struct input *input, uint64_t size)
{
	if (input_is_mapped(input) || input->ahead.buffer)
		return 0;

	int err = make_room(&input->ahead, size);

	if (!err)
		start_stream_read(input, input->ahead.data, size);
	return err;
}

int input_take(struct input *input, uint64_t size, struct bytes *out)
{
	int err = input_expect(input, size);

	if (err)
		return err;
	if (input_is_mapped(input)) {
		*out = (struct bytes){ input->file.data + input->position, size,
				       shmbuf_buffer_ref(input->file.buffer) };
		input->position += size;
		return 0;
	}
	if ((err = input_prefetch(input, size)) || (err = finish_stream_read(input, size)))
		return err;
	*out = input->ahead;
	input->ahead = (struct bytes){ 0 };
	return 0;
}

int input_skip(struct input *input, uint64_t size)
{
	while (size) {
		struct bytes skipped;
		int err = input_take(input, input_is_mapped(input) ? size : MIN(size, SKIP_STEP),
				     &skipped);

		if (err)
			return err;
		size -= skipped.size;
		bytes_release(&skipped);
	}
	return 0;
}

/* Both calls are advice: pages that are missing, or that are needed again, fault in as usual. */
void input_slide_window(struct input *input, const struct bytes *bytes)
{
	if (bytes->buffer != input->file.buffer || bytes->size < CHECKSUM_BLOCK)
		return;

	char *pages = input->file.data - input->file_offset % HUGE_PAGE;
	uint64_t offset = bytes->data - pages;
	size_t lead = offset % getpagesize();

	if (offset >= input->dropped + 2 * WINDOW) {
		uint64_t size = (offset - input->dropped) / WINDOW * WINDOW - WINDOW;

		madvise(pages + input->dropped, size, MADV_DONTNEED);
		input->dropped += size;
	}
	madvise(bytes->data - lead, MIN(bytes->size + lead, WINDOW), MADV_POPULATE_READ);
}
