#include "codecs/files/load.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/codec.h>

static int describe_tensor(struct reader *reader, struct shmbuf_stored *out)
{
	size_t index = reader->index;
	const struct extent *extent = &reader->extent;
	int err = 0;

	*out = (struct shmbuf_stored){
		.codec = extent->scheme ? extent->scheme : shmbuf_codec_name(extent->codec),
		.lossy = extent->lossy,
		.size = shmbuf_tensor_nbytes(&reader->table.entries[index].tensor),
	};
	while (reader->index == index && !err) {
		out->stored_size += extent->stored_size;
		err = reader_skip(reader);
	}
	return err;
}

int describe_next_message(struct reader *reader, struct shmbuf_file_info *out)
{
	int err = reader_begin(reader, !reader->input.position);

	if (err)
		return err;

	struct shmbuf_stored *stored =
		message_reserve(&reader->table, reader->table.count * sizeof(*stored));

	if (!stored)
		return fail_alloc();
	for (size_t i = 0; i < reader->table.count; i++)
		if ((err = describe_tensor(reader, &stored[i])))
			return err;
	*out = (struct shmbuf_file_info){
		.format = reader->format_id,
		.file_size = MAX(reader->input.file.size, reader->input.position),
		.table = reader->table,
		.stored = stored,
		.message_size = reader->input.position - reader->start,
	};
	reader->table = (struct shmbuf_message){ 0 };
	return 0;
}

int shmbuf_file_describe(const char *path, struct shmbuf_file_info *out)
{
	struct reader reader;
	int err = reader_open(&reader, (struct shmbuf_file_end){ path, -1 }, SHMBUF_FOREVER);

	if (!err)
		err = describe_next_message(&reader, out);
	reader_close(&reader);
	return err;
}

void shmbuf_file_info_release(struct shmbuf_file_info *info)
{
	if (!info)
		return;
	shmbuf_message_release(&info->table);
	*info = (struct shmbuf_file_info){ 0 };
}
