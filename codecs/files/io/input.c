/* Reading files and streams. */
#include "codecs/files/io/input.h"

#include "shmbuf/base/error.h"

#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SKIP_SIZE (4 * MIB)

/* Enough for what lies between two payloads, of which the next may be passed over too. */
#define READ_AFTER_JUMP 512

int input_open(struct input *input, int fd, const char *name, double timeout)
{
	const struct transfer *transfer = &input->transfer;
	int err = transfer_open(&input->transfer, fd, name, false, timeout);

	if (err || transfer->origin < 0 || transfer->origin >= transfer->opened.st_size)
		return err;
	input->size = transfer->opened.st_size - transfer->origin;
	/*
	 * A write() sets the file's times when it starts, so one in progress would go unseen. This
	 * call takes the inode's lock, and so waits for it.
	 */
	lseek(fd, 0, SEEK_DATA);
	return 0;
}

void input_close(struct input *input)
{
	if (input->size)
		lseek(input->transfer.fd, input->transfer.origin + (off_t)input->position,
		      SEEK_SET);
	transfer_close(&input->transfer);
	bytes_release(&input->prefetched);
	bytes_release(&input->mapping);
}

/* The mapping is writable and private, so that PyTorch may write to a tensor. */
void input_set_mapped(struct input *input, bool mapped)
{
	if (!input->size || mapped == !!input->mapping.buffer)
		return;
	bytes_release(&input->mapping);
	input->available = 0;
	if (mapped && !bytes_mappings_are_scarce() &&
	    !bytes_map(&input->mapping, input->transfer.fd, input->transfer.origin, input->size,
		       MAP_PRIVATE)) {
		input->next = input->mapping.data + input->position;
		input->available = input->size - input->position;
	}
}

static bool same_time(struct timespec a, struct timespec b)
{
	return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

/* Replacing a file by a rename leaves its data alone, but changes its link count and its ctime. */
static bool has_changed(const struct transfer *transfer, bool may_grow)
{
	const struct stat *then = &transfer->opened;
	struct stat now;

	if (!S_ISREG(then->st_mode) || fstat(transfer->fd, &now))
		return false;
	if (now.st_size != then->st_size)
		return !may_grow || now.st_size < then->st_size;
	return !same_time(now.st_mtim, then->st_mtim) ||
	       (!same_time(now.st_ctim, then->st_ctim) && now.st_nlink == then->st_nlink &&
		now.st_nlink);
}

int input_check_unchanged(const struct input *input, bool may_grow)
{
	/* fstat() takes no lock: during a rename, it can pair the old link count with the new time.
	 */
	for (int tries = 0; tries < 2; tries++)
		if (!has_changed(&input->transfer, may_grow))
			return 0;
	return fail(EBADMSG, "it changed while it was being read");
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
	uint64_t left = input->size - input->position;

	return input->size && size > left ? cut_short(input->size, size - left) : 0;
}

static int report(const struct input *input, int code)
{
	if (code == ENODATA)
		return fail(EBADMSG, "it was cut short while it was being read");
	errno = code;
	return code ? fail_errno("cannot read %s", input->transfer.name) : 0;
}

static int read_file(struct input *input, void *data, uint64_t size, uint64_t *checksum)
{
	const struct transfer *transfer = &input->transfer;

	input->available = 0;
	return report(input, read_at(transfer->fd, transfer->origin + input->position, data, size,
				     checksum));
}

static void consume(struct input *input, uint64_t size)
{
	uint64_t known = MIN(size, input->available);

	if (known)
		input->next += known;
	input->available -= known;
	input->position += size;
}

static void start_stream_read(struct input *input, char *data, uint64_t size)
{
	uint64_t known = MIN(size, input->available);

	if (known)
		memmove(data, input->next, known);
	transfer_start(&input->transfer, (struct iovec){ data + known, size - known },
		       (struct iovec){ 0 });
}

static int finish_stream_read(struct input *input, uint64_t size)
{
	int err = transfer_finish(&input->transfer);
	size_t missing = transfer_left(&input->transfer);

	if (err) /* the kernel must stop writing to the caller's memory */
		transfer_close(&input->transfer);
	consume(input, size - missing);
	return err || !missing ? err : cut_short(input->position, missing);
}

int input_peek(struct input *input, size_t size)
{
	uint64_t wanted = input->jumped ? MAX(size, READ_AFTER_JUMP) : INPUT_BUFFER_SIZE;
	uint64_t filled = MIN(wanted, input->size - input->position);
	int err;

	if (input->available >= size || input->mapping.buffer)
		return 0;
	input->jumped = false;
	if (input->size) {
		err = read_file(input, input->buffer, filled, NULL);
	} else {
		start_stream_read(input, input->buffer, size);
		err = transfer_finish(&input->transfer);
		filled = size - transfer_left(&input->transfer);
	}
	input->next = input->buffer;
	input->available = filled;
	return err;
}

int input_read_summed(struct input *input, void *data, uint64_t size, uint64_t *checksum)
{
	int err = input_expect(input, size);

	if (err || !size)
		return err;
	if (!input->size) {
		start_stream_read(input, data, size);
		err = finish_stream_read(input, size);
	} else if (size > MAX(input->available, INPUT_BUFFER_SIZE / 2)) {
		err = read_file(input, data, size, checksum);
		consume(input, size);
		return err;
	} else {
		err = input_peek(input, size);
		memcpy(data, input->next, size);
		consume(input, size);
	}
	if (!err && checksum)
		*checksum = checksum_extend(*checksum, data, size);
	return err;
}

int input_read_swapped(struct input *input, void *data, uint64_t size, size_t word_size)
{
	const struct transfer *transfer = &input->transfer;
	int code = read_swapped_at(transfer->fd, transfer->origin + input->position, data, size,
				   word_size);

	consume(input, size);
	return report(input, code);
}

int input_prefetch(struct input *input, uint64_t size)
{
	if (input->size || input->prefetched.buffer)
		return 0;

	int err = bytes_alloc(&input->prefetched, size);

	if (!err)
		start_stream_read(input, input->prefetched.data, size);
	return err;
}

int input_take(struct input *input, uint64_t size, uint64_t *checksum, struct bytes *out)
{
	int err = input->size ? input_expect(input, size) : input_prefetch(input, size);

	if (err)
		return err;
	if (input->mapping.buffer) {
		*out = (struct bytes){ input->mapping.data + input->position, size,
				       shmbuf_buffer_ref(input->mapping.buffer) };
		consume(input, size);
	} else if (input->size) {
		err = bytes_alloc(out, size);
		return err ? err : input_read_summed(input, out->data, size, checksum);
	} else {
		err = finish_stream_read(input, size);
		*out = input->prefetched;
		input->prefetched = (struct bytes){ 0 };
	}
	if (!err && checksum)
		*checksum = checksum_extend(*checksum, out->data, size);
	return err;
}

int input_skip(struct input *input, uint64_t size)
{
	int err = 0;

	input->jumped = size > INPUT_BUFFER_SIZE / 2;
	if (input->size)
		consume(input, size);
	for (uint64_t done = 0; !input->size && done < size && !err; done += SKIP_SIZE) {
		struct bytes skipped = { 0 };

		err = input_take(input, MIN(size - done, SKIP_SIZE), NULL, &skipped);
		bytes_release(&skipped);
	}
	return err;
}
