/* Feeds a reader's parts to a writer. */
#include "codecs/files/load.h"
#include "codecs/files/writer.h"

#include <errno.h>

static int convert_tensor(struct reader *reader, struct writer *writer)
{
	size_t index = reader->index;
	int err = 0;

	writer_start_tensor(writer, &reader->table.entries[index].tensor);
	reader->whole_parts = writer_needs_whole(writer);
	while (reader->index == index && !err) {
		struct shmbuf_tensor part;

		err = reader->whole_parts ? load_next_tensor(reader, writer->dtype, &part)
					  : reader_next(reader, &part);
		if (err)
			break;
		if ((err = writer_add_part(writer, &part)))
			err = reader_blame(reader, index, err);
		shmbuf_tensor_release(&part);
	}
	return err;
}

static int convert_messages(struct reader *reader, struct writer *writer,
			    struct shmbuf_convert_stats *stats)
{
	int err;

	while (!(err = reader_begin(reader, !stats->messages))) {
		err = writer_begin(writer, &reader->table);
		while (!err && reader->index < reader->table.count)
			err = convert_tensor(reader, writer);
		if (err || (err = writer_end(writer)))
			return err;
		stats->messages++;
		stats->tensors += reader->table.count;
	}
	stats->bytes_read = reader->input.position;
	stats->bytes_written = writer->output.position;
	return err == -EPIPE ? 0 : err;
}

int shmbuf_file_convert(struct shmbuf_file_end from, struct shmbuf_file_end to,
			const struct shmbuf_save_options *options, double timeout,
			struct shmbuf_convert_stats *stats)
{
	struct shmbuf_convert_stats counted = { 0 };
	struct shmbuf_writer *output = NULL;
	struct reader reader;
	int err = reader_open(&reader, from, timeout);

	if (!err && !(err = shmbuf_writer_open(to, options, timeout, &output)) &&
	    !(err = convert_messages(&reader, &output->writer, &counted)))
		err = shmbuf_writer_commit(output);
	if (err && counted.messages)
		shmbuf_writer_abort(output);
	else
		shmbuf_writer_close(output);
	reader_close(&reader);
	if (!err && stats)
		*stats = counted;
	return err;
}
