/* Files as the command line names them, where "-" is standard input or output. */
#ifndef CLI_FILES_H
#define CLI_FILES_H

#include "tools/cli/command.h"

static inline bool is_standard_stream(const char *name)
{
	return !strcmp(name, "-");
}

struct shmbuf_file_end input_end(const char *name);

/* Both refuse a terminal. */
int check_input(const char *name);
int output_end(const char *name, struct shmbuf_file_end *out);

/* The request's codec, dtype and format, and a progress bar with this label. */
struct shmbuf_save_options save_options(const struct request *request, const char *label);

int open_output(const struct request *request, const char *name, struct shmbuf_writer **out);

/* Writes the request's output, with --tensor only that tensor. */
int save_message(const struct request *request, const struct shmbuf_message *message);

/* The one entry that --tensor names, or all of them: a view of `message`, not to be released. */
int select_tensors(const struct request *request, const struct shmbuf_message *message,
		   struct shmbuf_message *out);

struct message_size {
	uint64_t stored, decoded;
};

struct message_size measure_message(const struct shmbuf_message *message);

static inline uint64_t decoded_size(const struct shmbuf_tensor *tensor)
{
	return shmbuf_tensor_count(tensor) * shmbuf_dtype_size(tensor->dtype);
}

#endif
