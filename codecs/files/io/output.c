/* Double-buffered writing. */
#include "codecs/files/io/output.h"

#include "shmbuf/base/error.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#define WRITE_BACK_UNIT (2 * MIB)
#define SMALLEST_PREALLOCATED (512 * KIB)
#define FARTHEST_AHEAD (64 * MIB)

int output_open(struct output *output, int fd, const char *name, double timeout)
{
	*output = (struct output){ .stages = malloc(2 * OUTPUT_STAGE_SIZE) };
	if (!output->stages)
		return fail_alloc();
	return transfer_open(&output->transfer, fd, name, true, timeout);
}

void output_close(struct output *output)
{
	transfer_close(&output->transfer);
	shmbuf_buffer_unref(output->in_flight);
	free(output->stages);
	output->in_flight = NULL;
	output->stages = NULL;
}

int output_wait(struct output *output)
{
	int err = transfer_finish(&output->transfer);

	if (err)
		return err;
	shmbuf_buffer_unref(output->in_flight);
	output->in_flight = NULL;
	return 0;
}

/* Only a hint, which does not wait for the disk. The sync reports any error. */
static void start_write_back(struct output *output, uint64_t written)
{
	uint64_t end = written / WRITE_BACK_UNIT * WRITE_BACK_UNIT;

	if (end > output->written_back)
		sync_file_range(output->transfer.fd, (off_t)output->written_back,
				(off_t)(end - output->written_back), SYNC_FILE_RANGE_WRITE);
	output->written_back = end;
}

/* Without this, a quarter of a write to ext4 goes to reserving blocks. The write reports errors. */
static void preallocate(struct output *output, uint64_t start, uint64_t end)
{
	int fd = output->transfer.fd;
	struct statfs system;

	if (!output->preallocates || end - start < SMALLEST_PREALLOCATED ||
	    end <= output->allocated)
		return;
	output->preallocates = !fstatfs(fd, &system) && system.f_type == EXT4_SUPER_MAGIC;
	if (!output->preallocates)
		return;
	output->allocated = end + MIN(start, FARTHEST_AHEAD);
	output->preallocates = !fallocate(fd, FALLOC_FL_KEEP_SIZE, (off_t)start,
					  (off_t)(output->allocated - start));
}

/* Start on what is staged, followed by `bytes`. */
static int start_write(struct output *output, const struct bytes *bytes)
{
	int err = output_wait(output);
	uint64_t written = output->transfer.moved;

	output->started += output->staged + bytes->size;
	if (!err && output->prepare)
		err = output->prepare(output->context, output->started);
	if (err)
		return err;
	preallocate(output, written, output->started);
	output->in_flight = shmbuf_buffer_ref(bytes->buffer);
	transfer_start(&output->transfer,
		       (struct iovec){ output->stages[output->stage], output->staged },
		       (struct iovec){ bytes->data, bytes->size });
	output->stage ^= 1;
	output->staged = 0;
	if (output->write_back)
		start_write_back(output, written);
	return 0;
}

int output_write(struct output *output, const void *data, uint64_t size)
{
	for (uint64_t done = 0, length; done < size; done += length) {
		int err = output->staged < OUTPUT_STAGE_SIZE
				  ? 0
				  : start_write(output, &(struct bytes){ 0 });

		if (err)
			return err;
		length = MIN(size - done, OUTPUT_STAGE_SIZE - output->staged);
		memcpy(output->stages[output->stage] + output->staged, (const char *)data + done,
		       length);
		output->staged += length;
	}
	output->position += size;
	return 0;
}

int output_send(struct output *output, const struct bytes *bytes)
{
	if (bytes->size < OUTPUT_STAGE_SIZE / 2)
		return output_write(output, bytes->data, bytes->size);
	output->position += bytes->size;
	return start_write(output, bytes);
}

int output_flush(struct output *output)
{
	int err = start_write(output, &(struct bytes){ 0 });

	if (!err)
		err = output_wait(output);
	if (err || output->allocated <= output->position)
		return err;
	/* This frees the blocks past the end. Later messages allocate their own. */
	output->allocated = output->position;
	return ftruncate(output->transfer.fd, (off_t)output->position)
		       ? fail_errno("cannot write to %s", output->transfer.name)
		       : 0;
}
