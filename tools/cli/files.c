#include "tools/cli/files.h"

#include "tools/cli/render/progress.h"

#include <unistd.h>

struct shmbuf_file_end input_end(const char *name)
{
	return (struct shmbuf_file_end){ is_standard_stream(name) ? NULL : name, STDIN_FILENO };
}

int check_input(const char *name)
{
	if (is_standard_stream(name) && isatty(STDIN_FILENO))
		return refuse("standard input is a terminal; pipe a file into it, or name one");
	return 0;
}

int output_end(const char *name, struct shmbuf_file_end *out)
{
	*out = (struct shmbuf_file_end){ is_standard_stream(name) ? NULL : name, STDOUT_FILENO };
	if (is_standard_stream(name) && isatty(STDOUT_FILENO))
		return refuse("standard output is a terminal; redirect it, or name a file");
	return 0;
}

static void show_progress(void *context, uint64_t done, uint64_t total)
{
	(void)context;
	progress_show(done, total);
}

struct shmbuf_save_options save_options(const struct request *request, const char *label)
{
	progress_begin(label, PROGRESS_BYTES);
	return (struct shmbuf_save_options){
		.format = request->format,
		.dtype = request->dtype,
		.codec = request->codec,
		.progress = show_progress,
	};
}

int open_output(const struct request *request, const char *name, struct shmbuf_writer **out)
{
	struct shmbuf_save_options options = save_options(request, "writing");
	struct shmbuf_file_end end;

	if (output_end(name, &end))
		return -1;
	return check(shmbuf_writer_open(end, &options, request->timeout, out));
}

int select_tensors(const struct request *request, const struct shmbuf_message *message,
		   struct shmbuf_message *out)
{
	*out = *message;
	if (!request->tensor)
		return 0;

	struct shmbuf_tensor *tensor = shmbuf_message_find(message, request->tensor);

	if (!tensor)
		return refuse("'%s' has no tensor '%s'", request->operands[0], request->tensor);
	out->entries = container_of(tensor, struct shmbuf_entry, tensor);
	out->count = 1;
	return 0;
}

int save_message(const struct request *request, const struct shmbuf_message *message)
{
	struct shmbuf_message selected;
	struct shmbuf_writer *writer;

	if (select_tensors(request, message, &selected) ||
	    open_output(request, request->output, &writer))
		return -1;

	int err = check(shmbuf_writer_write(writer, &selected));

	if (!err)
		err = check(shmbuf_writer_commit(writer));
	shmbuf_writer_close(writer);
	return err;
}

struct message_size measure_message(const struct shmbuf_message *message)
{
	struct message_size size = { 0 };

	for (size_t i = 0; i < message->count; i++) {
		size.stored += shmbuf_tensor_nbytes(&message->entries[i].tensor);
		size.decoded += decoded_size(&message->entries[i].tensor);
	}
	return size;
}
