/* Streams a reader's messages into a writer. */
#include "codecs/files/base.h"
#include "codecs/files/load.h"
#include "codecs/files/writer.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>

/* For a format without ties: a tensor that is held until it has been written under each name. */
struct held {
	struct shmbuf_tensor tensor;
	size_t uses;
};

static int hold_ties(const struct shmbuf_reader *reader, struct held **out)
{
	*out = calloc(reader->table.count, sizeof(**out));
	if (!*out)
		return fail_alloc();
	for (size_t i = 0; i < reader->table.count; i++)
		(*out)[reader->ties[i]].uses++;
	return 0;
}

static int next_part(struct shmbuf_reader *reader, size_t index, struct held *all,
		     struct shmbuf_tensor *part)
{
	struct held *held = all ? &all[reader->ties[index]] : NULL;
	bool tie = is_tied(reader->ties, index);

	if (!held || (!tie && held->uses == 1))
		return reader_next(reader, part);

	int err = tie ? 0 : load_current(reader, &held->tensor);

	if (err)
		return err;
	shmbuf_tensor_share(part, &held->tensor);
	if (!--held->uses)
		shmbuf_tensor_release(&held->tensor);
	return 0;
}

static int convert_message(struct shmbuf_reader *reader, struct shmbuf_writer *writer)
{
	struct held *held = NULL;
	int err = reader_match_base(reader, writer->options.base);

	/* A stream cannot take back what it was given. */
	if (!err && writer->file.fd < 0)
		err = reader_try_base(reader);
	if (!err)
		err = writer_begin(writer, &reader->table, reader->ties);
	if (!err && reader->ties && !writer->ties)
		err = hold_ties(reader, &held);
	while (!err && writer->table) {
		size_t index = writer->index;
		int64_t first = writer->first + writer->gathered_count;
		struct shmbuf_tensor part;

		err = next_part(reader, index, held, &part);
		if (err)
			break;
		err = reader_apply_base(reader, index, first, &part);
		err = reader_fail(reader, index, err ? err : writer_add(writer, &part));
		shmbuf_tensor_release(&part);
	}
	for (size_t i = 0; held && i < reader->table.count; i++)
		shmbuf_tensor_release(&held[i].tensor);
	free(held);
	return err;
}

int shmbuf_reader_convert(struct shmbuf_reader *reader, struct shmbuf_file_end to,
			  const struct shmbuf_save_options *options, double timeout,
			  struct shmbuf_convert_stats *stats)
{
	struct shmbuf_writer *writer;
	uint64_t tensors = 0;
	int err = writer_open(to, options, reader, timeout, &writer);

	if (err)
		return err;
	while (!err) {
		err = reader_begin(reader, writer->messages);
		if (err == -EPIPE) {
			err = shmbuf_writer_commit(writer);
			break;
		}
		if (!err)
			err = convert_message(reader, writer);
		tensors += reader->table.count;
	}
	if (!err && stats)
		*stats = (struct shmbuf_convert_stats){ writer->messages, tensors,
							reader_position(reader),
							writer->earlier_size +
								writer->output.position };
	writer->aborted = err && writer->output.started;
	shmbuf_writer_close(writer);
	return err;
}

int shmbuf_file_convert(struct shmbuf_file_end from, struct shmbuf_file_end to,
			const struct shmbuf_save_options *options, double timeout,
			struct shmbuf_convert_stats *stats)
{
	struct shmbuf_reader *reader = NULL;
	int err = shmbuf_reader_open(from, timeout, &reader);

	if (!err)
		err = shmbuf_reader_convert(reader, to, options, timeout, stats);
	shmbuf_reader_close(reader);
	return err;
}
