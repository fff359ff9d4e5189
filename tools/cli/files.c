/* Opens the files that the command line names, and keeps inputs from being overwritten. */
#include "cli/command.h"

int input_end(const char *name, struct shmbuf_file_end *out)
{
	*out = (struct shmbuf_file_end){ is_standard_stream(name) ? NULL : name, STDIN_FILENO };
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

bool encodes_delta(const struct request *request)
{
	struct shmbuf_codec_spec spec;

	return !shmbuf_codec_parse(request->codec, &spec) && spec.codec == SHMBUF_CODEC_DELTA;
}

/* It is mapped, so that memory stays bounded. Each delta holds a checksum of what it was made from.
 */
int load_base(struct request *request, struct shmbuf_message *base)
{
	struct shmbuf_load_options options = { .mapping = SHMBUF_MAP_ALWAYS };

	if (!request->base_path)
		return encodes_delta(request) ? misuse("--codec delta needs --base FILE") : 0;
	request->base = base;
	return shmbuf_file_load(request->base_path, &options, base)
		       ? refuse("--base: %s", shmbuf_last_error())
		       : 0;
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
		.base = encodes_delta(request) ? request->base : NULL,
		.shard_size = request->shard_size,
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

int open_input(const struct request *request, const char *name, struct shmbuf_reader **out)
{
	struct shmbuf_file_end end;

	if (input_end(name, &end) || check(shmbuf_reader_open(end, request->timeout, out)))
		return -1;
	return check(shmbuf_reader_select(*out, request->tensors.items));
}

int describe_input(const struct request *request, const char *name, struct shmbuf_file_info *out)
{
	struct shmbuf_reader *reader = NULL;
	int err = open_input(request, name, &reader);

	if (!err)
		err = check(shmbuf_reader_describe(reader, out));
	shmbuf_reader_close(reader);
	return err;
}

int convert_file(const struct request *request, const char *input, const char *output,
		 struct shmbuf_convert_stats *stats)
{
	struct shmbuf_save_options options = save_options(request, "converting");
	struct shmbuf_reader *reader = NULL;
	struct shmbuf_file_end to;
	int err = output_end(output, &to);

	options.base = request->base;
	if (!err)
		err = open_input(request, input, &reader);
	if (!err)
		err = check(shmbuf_reader_convert(reader, to, &options, request->timeout, stats));
	shmbuf_reader_close(reader);
	return err;
}

int check_unchanged(const char *path, const struct stat *before)
{
	struct stat now;

	if (stat(path, &now) || now.st_ino != before->st_ino || now.st_size != before->st_size ||
	    memcmp(&now.st_mtim, &before->st_mtim, sizeof(now.st_mtim)) != 0)
		return refuse("'%s' changed while it was being read", path);
	return 0;
}

/* A result has its tensors in the order of its input. */
static bool have_same_values(const char *input, const char *output,
			     const struct shmbuf_file_info *out)
{
	const struct shmbuf_message *table = &out->table;
	struct shmbuf_load_options options = { .encoded = true };
	struct shmbuf_reader *a = NULL, *b = NULL;
	bool same = !shmbuf_reader_open((struct shmbuf_file_end){ input }, SHMBUF_FOREVER, &a) &&
		    !shmbuf_reader_open((struct shmbuf_file_end){ output }, SHMBUF_FOREVER, &b);

	for (size_t i = 0; i < table->count && same; i++) {
		struct shmbuf_tensor x = { 0 }, y = { 0 };

		if (out->stored[i].tied_to)
			continue;
		same = !shmbuf_reader_read_tensor(a, table->entries[i].name, &options, &x) &&
		       !shmbuf_reader_read_tensor(b, table->entries[i].name, &options, &y);

		uint64_t size = same ? shmbuf_tensor_nbytes(&y) : 0;

		same = same && x.dtype == y.dtype && shmbuf_tensor_nbytes(&x) == size &&
		       (!size || !memcmp(x.data, y.data, size));
		shmbuf_tensor_release(&x);
		shmbuf_tensor_release(&y);
	}
	shmbuf_reader_close(a);
	shmbuf_reader_close(b);
	return same;
}

/* What shows that `output` was not made from `input`, as a new string; NULL if nothing does. */
static char *find_difference(const struct request *request, const char *input,
			     const struct shmbuf_file_info *in, const char *output,
			     const struct shmbuf_file_info *out)
{
	bool same_format = in->format == out->format, converted = false;
	char *found = NULL;

	if (!same_format && (out->format == SHMBUF_FORMAT_NPY || out->format == SHMBUF_FORMAT_ND4J))
		return NULL; /* these store no name */

	json_t *positions = index_by_name(&in->table);

	for (size_t i = 0; i < out->table.count && !found; i++) {
		const struct shmbuf_entry *old = &out->table.entries[i];
		size_t at = amount_at(positions, old->name);

		if (!json_object_get(positions, old->name))
			found = format_text("another tensor, '%s'", old->name);
		else if (same_format && !same_shape(&old->tensor, &in->table.entries[at].tensor))
			found = format_text("'%s' in another shape", old->name);
		else
			converted |= old->tensor.dtype != in->table.entries[at].tensor.dtype ||
				     strcmp(out->stored[i].codec, in->stored[at].codec) != 0;
	}
	json_decref(positions);
	if (found || !same_format ||
	    (converted && (request->dtype || request->codec || request->base)))
		return found;
	return have_same_values(input, output, out) ? NULL : format_text("other values");
}

int check_replacement(const struct request *request, const char *input, const char *output)
{
	struct shmbuf_file_info in = { 0 }, out = { 0 };
	struct stat from, to;
	char *difference = NULL;

	if (request->has[OPTION_FORCE] || is_standard_stream(input) || is_standard_stream(output) ||
	    stat(input, &from) || stat(output, &to) || !is_file_or_folder(&from) ||
	    !is_file_or_folder(&to) || (from.st_dev == to.st_dev && from.st_ino == to.st_ino))
		return 0;

	/* An update of the base replaces it. A delta that did could never be applied. */
	if (request->base && !stat(request->base_path, &from) && from.st_dev == to.st_dev &&
	    from.st_ino == to.st_ino)
		return encodes_delta(request) ? refuse("will not overwrite %s: the delta needs it "
						       "as its base; --force replaces it",
						       output)
					      : 0;

	int err = describe_input(request, input, &in);
	int unreadable = err ? 0 : shmbuf_file_describe(output, &out);

	/* What is no tensor file is no input either, but one that may not be read could be. */
	if (unreadable && unreadable != -EBADMSG && unreadable != -EISDIR)
		err = refuse("%s; --force replaces it unseen", shmbuf_last_error());
	if (!err && !unreadable)
		difference = find_difference(request, input, &in, output, &out);
	if (difference)
		err = refuse("will not overwrite %s: it holds %s, so it looks like a second input, "
			     "not an earlier result of %s; --force replaces it",
			     output, difference, input);
	free(difference);
	shmbuf_file_info_release(&in);
	shmbuf_file_info_release(&out);
	return err;
}

int save_message(const struct request *request, const struct shmbuf_message *message)
{
	struct shmbuf_writer *writer;

	if (open_output(request, request->output, &writer))
		return -1;

	int err = check(shmbuf_writer_write(writer, message));

	if (!err)
		err = check(shmbuf_writer_commit(writer));
	(err ? shmbuf_writer_abort : shmbuf_writer_close)(writer);
	return err;
}
