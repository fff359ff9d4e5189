/* Puts a reader's parts together into tensors, or describes them. */
#include "codecs/files/load.h"

#include "codecs/delta/delta.h"
#include "codecs/files/base.h"
#include "codecs/files/run.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/memory/segment.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Touching memory past a cgroup's limit ends in an OOM kill, so headroom is read this often. */
#define HEADROOM_INTERVAL (16 * MIB)

/* A tensor that claims to be this many times as large as its file is checked before it is made. */
#define PLAUSIBLE_RATIO 16

static const struct shmbuf_load_options defaults;

struct loader {
	struct shmbuf_reader *reader;
	bool keep_encoded;
	struct shmbuf_pool *host_pool; /* NULL for private memory */
	struct shmbuf_pool *gpu_pool;
	struct shmbuf_codec_spec spec;
	uint64_t unchecked; /* bytes allocated since headroom was read */
	struct bytes arena;
	int64_t interrupt_due_ns;
};

/* Faulting in small pages costs several times the read. Smaller tensors would waste too much. */
static bool suits_arena(uint64_t size)
{
	return size >= 16 * (uint64_t)getpagesize() && size < HUGE_PAGE;
}

static void open_arena(struct loader *loader, struct cast_rule rule)
{
	const struct shmbuf_message *table = &loader->reader->table;
	uint64_t total = 0;

	for (size_t i = 0; i < table->count; i++) {
		const struct shmbuf_tensor *tensor = &table->entries[i].tensor;
		uint64_t size = shmbuf_tensor_count(tensor) *
				shmbuf_dtype_size(cast_rule_apply(rule, tensor->dtype));

		total += suits_arena(size) && !is_tied(loader->reader->ties, i)
				 ? round_up(size, getpagesize())
				 : 0;
	}
	if (total >= 2 * HUGE_PAGE && !loader->host_pool && !loader->reader->input.mapping.buffer)
		bytes_arena_open(&loader->arena, total);
}

static int attach(struct loader *loader, struct shmbuf_tensor *tensor)
{
	uint64_t size = shmbuf_tensor_nbytes(tensor);
	struct bytes bytes = { 0 };
	int err = 0;

	if (loader->host_pool)
		return tensor_attach(tensor, loader->host_pool, SHMBUF_CPU, size);
	loader->unchecked += size;
	if (loader->unchecked >= HEADROOM_INTERVAL) {
		loader->unchecked = 0;
		err = host_check_headroom(size);
	}
	if (!err)
		err = suits_arena(size) ? bytes_arena_take(&loader->arena, size, &bytes)
					: bytes_alloc_private(&bytes, size);
	tensor->data = bytes.data;
	tensor->buffer = bytes.buffer;
	return err;
}

/* Give `out` the bytes of a part that holds all of it: those in the mapping, or a copy. */
static int adopt(struct loader *loader, struct shmbuf_tensor *out, const struct shmbuf_tensor *part,
		 bool mapped)
{
	out->codec = part->codec;
	out->encoded_size = part->encoded_size;

	struct shmbuf_tensor source = *out;

	source.data = part->data;
	source.buffer = part->buffer;
	if (mapped) {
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

/* Decode and cast `part`, and those that follow it, into `out`. */
static int decode_parts(struct loader *loader, size_t index, struct shmbuf_tensor *out,
			struct shmbuf_tensor *part)
{
	int err = attach(loader, out);

	for (int64_t first = 0; !err;) {
		char *to = (char *)out->data + first * shmbuf_dtype_size(out->dtype);
		struct shmbuf_tensor target;

		err = shmbuf_tensor_wrap(&target, to, out->dtype, part->rank, part->shape);
		if (!err)
			err = reader_decode(loader->reader, index, first, &target, part);
		if (err || loader->reader->index != index)
			break;
		first += shmbuf_tensor_count(&target);
		err = next_part(loader, part);
		if (err)
			return err;
	}
	return reader_fail(loader->reader, index, err);
}

/* A sparse tensor may be far larger than its file. Believe that only after seeing every piece. */
static int check_claimed_size(const struct shmbuf_reader *reader,
			      const struct shmbuf_tensor *claimed)
{
	if (!reader->input.size || reader->extent.codec == SHMBUF_RAW ||
	    !reader->extent.checksummed ||
	    shmbuf_tensor_nbytes(claimed) / PLAUSIBLE_RATIO <= reader->input.size)
		return 0;

	/* Reading a frame from a file changes nothing outside this struct. */
	struct shmbuf_reader ahead = *reader;
	int err = 0;

	while (!err && ahead.index == reader->index) {
		struct shmbuf_tensor part;
		struct payload payload;

		err = reader_next(&ahead, &part);
		if (err)
			return err;
		err = payload_open(&payload, &part, 0, part.shape[0]);
		shmbuf_tensor_release(&part);
	}
	return reader_fail(reader, reader->index, err);
}

/* Encode the current tensor a part at a time, while each is in the cache. For fixed-size codecs. */
static int encode_parts(struct loader *loader, struct shmbuf_tensor *out)
{
	const struct codec *codec = codec_find(loader->spec.codec);
	size_t index = loader->reader->index;
	struct shmbuf_tensor part = { 0 };
	int err = check_claimed_size(loader->reader, out);

	if (err)
		return err;
	out->codec = codec->id;
	out->encoded_size = codec->size(codec, out->dtype, shmbuf_tensor_count(out));
	err = tensor_attach(out, loader->host_pool, SHMBUF_CPU, out->encoded_size);
	for (char *to = out->data; !err && loader->reader->index == index;) {
		struct shmbuf_tensor piece = { 0 };
		int64_t first = loader->reader->first;

		err = next_part(loader, &part);
		if (err)
			return err;
		err = reader_apply_base(loader->reader, index, first, &part);
		if (!err && (part.codec != SHMBUF_RAW || part.dtype != out->dtype))
			err = cast_in_place(&part, out->dtype, NULL);
		if (!err)
			err = codec_encode(&piece, &part, &loader->spec, NULL);
		if (!err) {
			struct bytes payload = run_bytes(&piece);
			struct shmbuf_tensor from = run_of_bytes(&payload, SHMBUF_UINT8);
			struct shmbuf_tensor place = from;

			place.data = to;
			place.buffer = out->buffer;
			to += piece.encoded_size;
			err = shmbuf_tensor_copy(&place, &from, NULL);
		}
		shmbuf_tensor_release(&piece);
	}
	shmbuf_tensor_release(&part);
	return reader_fail(loader->reader, index, err);
}

/* Make one encoded tensor of `part` and those that follow it. */
static int join_parts(struct loader *loader, size_t index, struct shmbuf_tensor *out,
		      struct shmbuf_tensor *part)
{
	struct shmbuf_tensor *parts = NULL, joined = { 0 };
	size_t count = 0;
	int err = 0;

	while (!err) {
		struct shmbuf_tensor *grown = reallocarray(parts, count + 1, sizeof(*parts));

		if (!grown) {
			err = fail_alloc();
			break;
		}
		parts = grown;
		shmbuf_tensor_share(&parts[count++], part);
		if (loader->reader->index != index)
			break;
		err = next_part(loader, part);
	}
	if (!err) {
		err = codec_join(&joined, parts, count, NULL);
		err = reader_fail(loader->reader, index,
				  err ? err : adopt(loader, out, &joined, false));
	}
	shmbuf_tensor_release(&joined);
	while (count)
		shmbuf_tensor_release(&parts[--count]);
	free(parts);
	return err;
}

/* `out` is described, with the dtype that it is to have. Release it after a failure too. */
static int load_tensor(struct loader *loader, struct shmbuf_tensor *out)
{
	struct shmbuf_reader *reader = loader->reader;
	size_t index = reader->index;
	struct shmbuf_tensor part = { 0 };
	int err = check_interrupt_when_due(&loader->interrupt_due_ns);

	if (!err)
		err = check_claimed_size(reader, out);
	if (err)
		return err;

	bool fortran = out->dtype == reader->extent.dtype && reader_keeps_fortran_order(reader);

	if (fortran)
		memcpy(out->strides, reader->extent.strides, out->rank * sizeof(*out->strides));
	if (out->dtype == reader->extent.dtype && reader_can_read_into(reader)) {
		err = attach(loader, out);
		return err ? reader_fail(reader, index, err) : reader_read_into(reader, out->data);
	}

	bool mapped = reader_is_in_place(reader);

	err = reader_next(reader, &part);
	if (err)
		return err;

	bool whole = reader->index != index;
	bool stays_encoded =
		loader->keep_encoded && !(reader->row_bases && part.codec == SHMBUF_CODEC_DELTA);
	bool as_stored = part.dtype == out->dtype &&
			 (fortran || shmbuf_tensor_is_contiguous(&part)) &&
			 (part.codec == SHMBUF_RAW ? whole : stays_encoded);

	if (!as_stored)
		err = decode_parts(loader, index, out, &part);
	else if (!whole)
		err = join_parts(loader, index, out, &part);
	else
		err = reader_fail(reader, index, adopt(loader, out, &part, mapped));
	shmbuf_tensor_release(&part);
	return err;
}

static int check_options(const struct shmbuf_load_options *options)
{
	if ((unsigned)options->mapping > SHMBUF_MAP_NEVER)
		return fail(EINVAL, "%d is not a choice of mapping", options->mapping);

	int err = check_reserved(options);

	return err ? err : check_cast_dtype(options->dtype);
}

static int loader_open(struct loader *loader, struct shmbuf_reader *reader,
		       const struct shmbuf_load_options *options)
{
	bool to_gpu = options->pool && shmbuf_pool_device(options->pool) != SHMBUF_CPU;
	int err = check_options(options);

	if (!err)
		err = reader_check_owner(reader);
	if (err)
		return err;
	*loader = (struct loader){ reader, options->encoded && !options->codec,
				   to_gpu ? NULL : options->pool, to_gpu ? options->pool : NULL };
	input_set_mapped(&reader->input,
			 options->mapping == SHMBUF_MAP_ALWAYS && !loader->host_pool);
	err = shmbuf_codec_parse(options->codec, &loader->spec);
	return err ? err : base_check(options->base, &loader->spec);
}

/* Load the reader's current tensor to where the options want it. `out` may be its description. */
static int load_next(struct loader *loader, enum shmbuf_dtype dtype, struct shmbuf_tensor *out)
{
	const struct shmbuf_tensor *described = reader_tensor(loader->reader);
	struct shmbuf_encode_options to_pool = { .pool = loader->gpu_pool ?: loader->host_pool };
	bool encodes = loader->spec.codec != SHMBUF_RAW &&
		       codec_applies_in_message(&loader->spec, dtype, described->rank);
	bool in_parts = encodes && !loader->gpu_pool && codec_find(loader->spec.codec)->size &&
			shmbuf_tensor_count(described) > RUN_ELEMENTS;
	size_t index = loader->reader->index, row = loader->reader->row;
	struct shmbuf_tensor loaded = { 0 };
	int err = tensor_describe(&loaded, dtype, described->rank, described->shape);

	if (!err)
		err = in_parts ? encode_parts(loader, &loaded) : load_tensor(loader, &loaded);
	if (!err && loader->gpu_pool) {
		struct shmbuf_tensor on_host = loaded;

		loaded = (struct shmbuf_tensor){ 0 };
		err = shmbuf_tensor_clone(&loaded, &on_host, loader->gpu_pool, NULL);
		shmbuf_tensor_release(&on_host);
	}
	if (loader->spec.codec == SHMBUF_CODEC_DELTA)
		to_pool.base = delta_base_for(&loaded, loader->reader->row_bases[row]);
	if (!err && encodes && !in_parts)
		err = reader_fail(loader->reader, index,
				  codec_encode(out, &loaded, &loader->spec, &to_pool));
	else if (!err)
		shmbuf_tensor_share(out, &loaded);
	shmbuf_tensor_release(&loaded);
	return err;
}

/* Leaves the message in the reader's table. */
static int load_tensors(struct shmbuf_reader *reader, const struct shmbuf_load_options *options,
			enum load_mode mode)
{
	struct loader loader;
	struct cast_rule rule;
	int err = loader_open(&loader, reader, options);

	if (err)
		return err;
	reader->trust_mapped = mode == LOAD_UNVERIFIED && !options->pool && !options->dtype;
	err = options->names ? shmbuf_reader_select(reader, options->names) : 0;
	if (!err)
		err = reader_begin(reader, mode == LOAD_NEXT);
	if (options->names)
		shmbuf_reader_select(reader, NULL);
	if (!err)
		err = reader_match_base(reader, options->base);
	if (err)
		return err;
	err = cast_rule_make_part(&rule, options->dtype, &reader->table, reader->has_floats);
	if (err)
		return reader_fail(reader, SIZE_MAX, err);
	open_arena(&loader, rule);
	for (size_t i = 0; i < reader->table.count && !err; i++) {
		struct shmbuf_tensor *entry = &reader->table.entries[i].tensor;

		if (is_tied(reader->ties, i))
			shmbuf_tensor_share(entry, &reader->table.entries[reader->ties[i]].tensor);
		else
			err = load_next(&loader, cast_rule_apply(rule, entry->dtype), entry);
	}
	bytes_arena_close(&loader.arena);
	return err;
}

int load_current(struct shmbuf_reader *reader, struct shmbuf_tensor *out)
{
	struct loader loader = { reader, .keep_encoded = true };

	return load_next(&loader, reader_tensor(reader)->dtype, out);
}

int load_message(struct shmbuf_reader *reader, const struct shmbuf_load_options *options,
		 enum load_mode mode, struct shmbuf_message *out)
{
	const struct input *input = &reader->input;
	int err = load_tensors(reader, options ? options : &defaults, mode);

	if (err)
		return err;
	if (mode != LOAD_NEXT && input->position < input->size && !reader->format->allows_trailer)
		return fail(EBADMSG,
			    "%s: %s follow its end; if it holds several messages, read them "
			    "in turn from an open file",
			    reader->name, format_size(input->size - input->position).text);
	*out = reader->table;
	reader->table = (struct shmbuf_message){ 0 };
	return 0;
}

int shmbuf_reader_read(struct shmbuf_reader *reader, const struct shmbuf_load_options *options,
		       struct shmbuf_message *out)
{
	int err = load_message(reader, options, LOAD_NEXT, out);

	if (err == -EPIPE && !reader->input.position)
		return fail(EBADMSG, "%s is empty", reader->name);
	return err;
}

/* The entry that holds the data of `name`, unless that has been passed; then the table's count. */
static size_t find_data(const struct shmbuf_reader *reader, const char *name)
{
	size_t i = reader->index;

	while (i < reader->table.count && strcmp(reader->table.entries[i].name, name) != 0)
		i++;
	return i < reader->table.count && reader->ties ? reader->ties[i] : i;
}

int shmbuf_reader_read_tensor(struct shmbuf_reader *reader, const char *name,
			      const struct shmbuf_load_options *options, struct shmbuf_tensor *out)
{
	const struct shmbuf_message *table = &reader->table;
	struct shmbuf_tensor loaded;
	struct loader loader;

	if (options && options->dtype)
		return fail(EINVAL,
			    "a tensor that is read by itself is not cast; use shmbuf_cast()");
	if (options && options->names)
		return fail(EINVAL, "a tensor that is read by itself takes no list of names");

	int err = loader_open(&loader, reader, options ? options : &defaults);

	if (!err && reader->index >= table->count)
		err = reader_begin(reader, reader->input.position);

	if (!err)
		err = reader_match_base(reader, options ? options->base : NULL);

	size_t wanted = err ? 0 : find_data(reader, name);

	while (!err && reader->index < table->count && reader->index != wanted)
		err = reader_skip(reader);
	if (err)
		return err;
	if (reader->index == table->count)
		return fail(ENOENT, "%s has no further tensor '%.256s'", reader->name, name);
	err = load_next(&loader, reader_tensor(reader)->dtype, &loaded);
	if (err)
		return err;
	err = input_check_unchanged(&reader->input, reader->format == &frame_format);
	if (err)
		shmbuf_tensor_release(&loaded);
	else
		*out = loaded;
	return reader_fail(reader, SIZE_MAX, err);
}

static int load_from(struct shmbuf_file_end from, const struct shmbuf_load_options *options,
		     double timeout, struct shmbuf_message *out)
{
	struct shmbuf_reader *reader;
	int err = shmbuf_reader_open(from, timeout, &reader);

	if (err)
		return err;
	err = load_message(reader, options, from.path ? LOAD_FILE : LOAD_NEXT, out);
	shmbuf_reader_close(reader);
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

int shmbuf_reader_describe(struct shmbuf_reader *reader, struct shmbuf_file_info *out)
{
	const struct extent *extent = &reader->extent;

	input_set_mapped(&reader->input, false);

	int err = reader_begin(reader, reader->input.position);

	if (err)
		return err;

	struct shmbuf_stored *stored =
		message_reserve(&reader->table, reader->table.count * sizeof(*stored));

	if (!stored)
		return fail_alloc();
	while (reader->index < reader->table.count) {
		if (!reader->first)
			stored[reader->index] = (struct shmbuf_stored){
				.codec = extent->scheme ? extent->scheme
							: shmbuf_codec_name(extent->codec),
				.lossy = extent->lossy,
				.size = shmbuf_tensor_nbytes(reader_tensor(reader)),
			};
		stored[reader->index].stored_size += extent->stored_size;
		err = reader_skip(reader);
		if (err)
			return err;
	}
	for (size_t i = 0; i < reader->table.count; i++) {
		if (!is_tied(reader->ties, i))
			continue;
		stored[i] = stored[reader->ties[i]];
		stored[i].stored_size = 0;
		stored[i].tied_to = reader->table.entries[reader->ties[i]].name;
	}
	*out = (struct shmbuf_file_info){
		.format = reader->format->id,
		.file_size = reader->earlier_size + MAX(reader->input.size, reader->input.position),
		.table = reader->table,
		.stored = stored,
		.message_size = reader_position(reader) - reader->start,
	};
	reader->table = (struct shmbuf_message){ 0 };
	return 0;
}

int shmbuf_file_describe(const char *path, struct shmbuf_file_info *out)
{
	struct shmbuf_reader *reader = NULL;
	int err = shmbuf_reader_open((struct shmbuf_file_end){ path, -1 }, SHMBUF_FOREVER, &reader);

	if (!err)
		err = shmbuf_reader_describe(reader, out);
	shmbuf_reader_close(reader);
	return err;
}

void shmbuf_file_info_release(struct shmbuf_file_info *info)
{
	if (!info)
		return;
	shmbuf_message_release(&info->table);
	*info = (struct shmbuf_file_info){ 0 };
}
