/* Puts a reader's parts together into tensors. */
#include "codecs/files/load.h"

#include "codecs/codec.h"
#include "codecs/files/run.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/memory/segment.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <sys/mman.h>

/* A smaller file is copied, which is quicker, and spares one of the process's limited mappings. */
#define SMALLEST_MAPPED (64 * KIB)

#define SMALLEST_CHECKED (16 * MIB)
#define PLAUSIBLE_RATIO 16

struct loader {
	struct reader *reader;
	bool may_map;
	bool keep_encoded;
	struct shmbuf_pool *host_pool; /* NULL for private memory */
	int64_t interrupt_due_ns;
};

static int attach_private(struct shmbuf_tensor *tensor, uint64_t size)
{
	int err = size < SMALLEST_CHECKED ? 0 : host_check_headroom(size);
	void *data;

	if (err)
		return err;
	if (posix_memalign(&data, size < HUGE_PAGE ? SHMBUF_ALIGNMENT : HUGE_PAGE, MAX(size, 1)))
		return fail_alloc();
	if (size >= HUGE_PAGE)
		madvise(data, size, MADV_HUGEPAGE);
	if ((err = shmbuf_buffer_wrap(data, size, SHMBUF_CPU, free, data, &tensor->buffer)))
		free(data);
	else
		tensor->data = data;
	return err;
}

static int attach(const struct loader *loader, struct shmbuf_tensor *tensor)
{
	uint64_t size = shmbuf_tensor_nbytes(tensor);

	return loader->host_pool ? tensor_attach(tensor, loader->host_pool, SHMBUF_CPU, size)
				 : attach_private(tensor, size);
}

/* Give `out` the bytes of a part that holds all of it: those in the mapping, or a copy. */
static int adopt(const struct loader *loader, struct shmbuf_tensor *out,
		 const struct shmbuf_tensor *part)
{
	struct shmbuf_tensor source = *out;

	source.data = part->data;
	source.buffer = part->buffer;
	out->codec = source.codec = part->codec;
	out->encoded_size = source.encoded_size = part->encoded_size;
	if (loader->may_map && part->buffer == loader->reader->input.file.buffer) {
		shmbuf_tensor_share(out, &source);
		return 0;
	}

	int err = attach(loader, out);

	return err ? err : shmbuf_tensor_copy(out, &source, NULL);
}

/* Replace `part` by the one that follows it. */
static int next_part(struct loader *loader, struct shmbuf_tensor *part)
{
	int err = check_interrupt_when_due(&loader->interrupt_due_ns);

	shmbuf_tensor_release(part);
	return err ? err : reader_next(loader->reader, part);
}

/* Takes `part` and those that follow it. The reader words its own failures. */
static int decode_parts(struct loader *loader, size_t index, struct shmbuf_tensor *out,
			struct shmbuf_tensor *part)
{
	int err = attach(loader, out);

	for (char *to = out->data; !err;) {
		struct shmbuf_tensor target;

		if ((err = shmbuf_tensor_wrap(&target, to, out->dtype, part->rank, part->shape)) ||
		    (err = shmbuf_decode(&target, part, NULL, NULL)))
			break;
		to += shmbuf_tensor_nbytes(&target);
		if (loader->reader->index != index)
			return 0;
		if ((err = next_part(loader, part)))
			return err;
	}
	return reader_blame(loader->reader, index, err);
}

static int join_parts(struct loader *loader, size_t index, struct shmbuf_tensor *out,
		      struct shmbuf_tensor *part)
{
	struct shmbuf_tensor *parts = NULL, joined = { 0 };
	size_t count = 0;
	int err = 0;

	for (bool more = true; more && !err;) {
		struct shmbuf_tensor *grown = reallocarray(parts, count + 1, sizeof(*parts));

		if (!grown) {
			err = fail_alloc();
			break;
		}
		parts = grown;
		shmbuf_tensor_share(&parts[count++], part);
		if ((more = loader->reader->index == index))
			err = next_part(loader, part);
	}
	if (!err && ((err = codec_join(&joined, parts, count, NULL)) ||
		     (err = adopt(loader, out, &joined))))
		err = reader_blame(loader->reader, index, err);
	shmbuf_tensor_release(&joined);
	while (count)
		shmbuf_tensor_release(&parts[--count]);
	free(parts);
	return err;
}

/* A sparse tensor may be far larger than its file. Believe that only after seeing every piece. */
static int check_claimed_size(const struct reader *reader, const struct shmbuf_tensor *claimed)
{
	if (!input_is_mapped(&reader->input) || !reader->extent.checksummed ||
	    shmbuf_tensor_nbytes(claimed) / PLAUSIBLE_RATIO <= reader->input.file.size)
		return 0;

	struct reader ahead = *reader; /* on a mapped frame, reading changes nothing outside it */
	int err = 0;

	while (!err && ahead.index == reader->index) {
		struct shmbuf_tensor part;
		struct payload payload;

		if ((err = reader_next(&ahead, &part)))
			break;
		if (part.codec != SHMBUF_RAW &&
		    (err = payload_open(&payload, &part, 0, part.shape[0])))
			err = reader_blame(reader, reader->index, err);
		shmbuf_tensor_release(&part);
	}
	return err;
}

/* `out` is described, with the dtype that it is to have. Release it after a failure too. */
static int load_tensor(struct loader *loader, struct shmbuf_tensor *out)
{
	struct reader *reader = loader->reader;
	size_t index = reader->index;
	struct shmbuf_tensor part = { 0 };
	int err = check_claimed_size(reader, out);

	if (err || (err = next_part(loader, &part)))
		return err;

	bool whole = reader->index != index;
	bool as_it_is = part.dtype == out->dtype && shmbuf_tensor_is_contiguous(&part) &&
			(part.codec == SHMBUF_RAW ? whole : loader->keep_encoded);

	if (!as_it_is)
		err = decode_parts(loader, index, out, &part);
	else if (!whole)
		err = join_parts(loader, index, out, &part);
	else if ((err = adopt(loader, out, &part)))
		err = reader_blame(reader, index, err);
	shmbuf_tensor_release(&part);
	return err;
}

static int load_as(struct loader *loader, enum shmbuf_dtype dtype, struct shmbuf_tensor *out)
{
	const struct reader *reader = loader->reader;
	const struct shmbuf_tensor *stored = &reader->table.entries[reader->index].tensor;
	int err = tensor_describe(out, dtype, stored->rank, stored->shape);

	if (!err && (err = load_tensor(loader, out)))
		shmbuf_tensor_release(out);
	return err;
}

int load_next_tensor(struct reader *reader, enum shmbuf_dtype dtype, struct shmbuf_tensor *out)
{
	return load_as(&(struct loader){ .reader = reader, .may_map = true }, dtype, out);
}

static bool may_map(const struct reader *reader, const struct shmbuf_load_options *options)
{
	if (options->pool) /* a GPU's pool is filled straight from the mapping */
		return shmbuf_pool_device(options->pool) != SHMBUF_CPU;
	if (options->mapping != SHMBUF_MAP_AUTO)
		return options->mapping == SHMBUF_MAP_ALWAYS;
	return !reader->format->rewritten_in_place && reader->input.file.size >= SMALLEST_MAPPED;
}

static int load_tensors(struct reader *reader, const struct shmbuf_load_options *options,
			bool verify)
{
	bool to_gpu = options->pool && shmbuf_pool_device(options->pool) != SHMBUF_CPU;
	struct loader loader = {
		.reader = reader,
		.may_map = may_map(reader, options),
		.keep_encoded = options->encoded,
		.host_pool = to_gpu ? NULL : options->pool,
	};
	struct cast_rule rule;
	int err = cast_rule_make(&rule, options->dtype, &reader->table);

	reader->whole_parts = true;
	reader->trust_mapped = !verify && loader.may_map && !options->pool && !options->dtype;
	for (size_t i = 0; i < reader->table.count && !err; i++) {
		struct shmbuf_tensor *entry = &reader->table.entries[i].tensor, loaded;

		if ((err = load_as(&loader, cast_rule_apply(rule, entry->dtype), &loaded)))
			break;
		if (to_gpu)
			err = shmbuf_tensor_clone(entry, &loaded, options->pool, NULL);
		else
			shmbuf_tensor_share(entry, &loaded);
		shmbuf_tensor_release(&loaded);
	}
	return err;
}

static int load_message(struct reader *reader, const struct shmbuf_load_options *options,
			bool verify, bool only, struct shmbuf_message *out)
{
	const struct input *input = &reader->input;
	int err = reader_begin(reader, only);

	if (err ||
	    (err = load_tensors(reader, options ? options : &(struct shmbuf_load_options){ 0 },
				verify)))
		return err;
	if (only && input->position < input->file.size)
		return fail(EBADMSG,
			    "%s: %s follow its end; if it holds several messages, read them "
			    "in turn from an open file",
			    reader->name, format_size(input->file.size - input->position).text);
	*out = reader->table;
	reader->table = (struct shmbuf_message){ 0 };
	return 0;
}

int load_only_message(struct reader *reader, const struct shmbuf_load_options *options, bool verify,
		      struct shmbuf_message *out)
{
	return load_message(reader, options, verify, true, out);
}

int load_next_message(struct reader *reader, const struct shmbuf_load_options *options,
		      struct shmbuf_message *out)
{
	return load_message(reader, options, true, false, out);
}

struct shmbuf_reader {
	struct reader reader;
};

int shmbuf_reader_open(struct shmbuf_file_end from, double timeout, struct shmbuf_reader **out)
{
	struct shmbuf_reader *handle = malloc(sizeof(*handle));

	if (!handle)
		return fail_alloc();

	int err = reader_open(&handle->reader, from, timeout);

	if (err)
		shmbuf_reader_close(handle);
	else
		*out = handle;
	return err;
}

int shmbuf_reader_read(struct shmbuf_reader *reader, const struct shmbuf_load_options *options,
		       struct shmbuf_message *out)
{
	int err = load_next_message(&reader->reader, options, out);

	if (err == -EPIPE && !reader->reader.input.position)
		return fail(EBADMSG, "%s is empty", reader->reader.name);
	return err;
}

int shmbuf_reader_describe(struct shmbuf_reader *reader, struct shmbuf_file_info *out)
{
	return describe_next_message(&reader->reader, out);
}

void shmbuf_reader_close(struct shmbuf_reader *reader)
{
	if (reader)
		reader_close(&reader->reader);
	free(reader);
}

int load_from(struct shmbuf_file_end from, const struct shmbuf_load_options *options,
	      double timeout, struct shmbuf_message *out)
{
	struct reader reader;
	int err = reader_open(&reader, from, timeout);

	if (!err)
		err = load_message(&reader, options, true, from.path, out);
	reader_close(&reader);
	return err;
}

int shmbuf_file_load(const char *path, const struct shmbuf_load_options *options,
		     struct shmbuf_message *out)
{
	return load_from((struct shmbuf_file_end){ path, -1 }, options, SHMBUF_FOREVER, out);
}

int shmbuf_file_read(int fd, const struct shmbuf_load_options *options, double timeout,
		     struct shmbuf_message *out)
{
	return load_from((struct shmbuf_file_end){ .fd = fd }, options, timeout, out);
}
