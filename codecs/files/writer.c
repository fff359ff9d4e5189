/* The part of writing that all formats share: messages, and their tensors in runs. */
#include "codecs/files/writer.h"

#include "codecs/codec.h"
#include "codecs/files/base.h"
#include "codecs/match.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/memory/buffer.h"
#include "shmbuf/tensor/tensor.h"

#include <shmbuf/view.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const struct shmbuf_entry *current_entry(const struct shmbuf_writer *writer)
{
	return &writer->table->entries[writer->index];
}

static int64_t elements_left(const struct shmbuf_writer *writer)
{
	return writer->count - writer->first - writer->gathered_count;
}

static int end_message(struct shmbuf_writer *writer)
{
	int err = writer->format->write_end ? writer->format->write_end(writer) : 0;

	if (!err)
		err = output_flush(&writer->output);
	if (err)
		return err;
	writer->messages++;
	writer->table = NULL;
	writer->start = writer->output.position;
	return 0;
}

/* Go on to the table's tensor `index`, or past the last one end the message. */
static int begin_tensor(struct shmbuf_writer *writer, size_t index)
{
	while (index < writer->table->count && is_tied(writer->ties, index))
		index++;
	writer->index = index;
	if (index == writer->table->count)
		return end_message(writer);
	writer->dtype = written_dtype(writer, &current_entry(writer)->tensor);
	writer->count = shmbuf_tensor_count(&current_entry(writer)->tensor);
	writer->first = 0;
	writer->tensor_spec = writer->spec;
	if (writer->format != &frame_format ||
	    !codec_applies_in_message(&writer->spec, writer->dtype,
				      current_entry(writer)->tensor.rank))
		writer->tensor_spec.codec = SHMBUF_CODEC_RAW;
	return 0;
}

static int check_format_holds(const struct shmbuf_writer *writer,
			      const struct shmbuf_message *table)
{
	const struct format *format = writer->format;

	if (writer->messages && format != &frame_format)
		return fail(EINVAL, "there is a second message, but %s holds one; use .shmbuf",
			    format->title);
	if (table->count != 1 && !format->holds_several)
		return fail(EINVAL,
			    "there are %zu tensors, but %s holds one; use .safetensors or .shmbuf",
			    table->count, format->title);
	if (!message_is_flat(table) && !format->holds_several)
		return fail(EINVAL,
			    "it is a tree, but %s holds neither nesting nor other values; use "
			    ".safetensors or .shmbuf, or take the tensor by its name",
			    format->title);
	return 0;
}

int writer_begin(struct shmbuf_writer *writer, const struct shmbuf_message *table,
		 const uint32_t *ties)
{
	int err = check_format_holds(writer, table);

	writer->ties = writer->format == &frame_format ? ties : NULL;
	if (!err)
		err = cast_rule_make_part(&writer->cast, writer->options.dtype, table,
					  writer->source && writer->source->has_floats);
	if (!err && writer->spec.codec == SHMBUF_CODEC_DELTA)
		err = message_match_bases(table, writer->ties, writer->options.base,
					  &writer->bases);
	if (!err)
		err = writer->format->write_table(writer, table);
	if (err)
		return err == -EINVAL || err == -E2BIG ? fail_within(err, "%s", writer->name) : err;
	writer->table = table;
	writer->done = writer->total = 0;
	for (size_t i = 0; i < table->count; i++) {
		const struct shmbuf_tensor *tensor = &table->entries[i].tensor;

		if (!is_tied(writer->ties, i))
			writer->total +=
				shmbuf_tensor_count(tensor) * shmbuf_dtype_size(tensor->dtype);
	}
	return begin_tensor(writer, 0);
}

/* Whether the codec has to see the current tensor as one part. */
static bool needs_whole(const struct shmbuf_writer *writer)
{
	return writer->tensor_spec.codec == SHMBUF_CODEC_FLEXIBLE ||
	       writer->tensor_spec.codec == SHMBUF_CODEC_ADAPTIVE;
}

int write_plain_run(struct shmbuf_writer *writer, const struct shmbuf_tensor *run)
{
	struct bytes bytes = run_bytes(run);

	return output_send(&writer->output, &bytes);
}

static int emit(struct shmbuf_writer *writer, const struct shmbuf_tensor *run)
{
	int err = writer->format->write_run(writer, run);

	if (err)
		return err;
	writer->first += run->shape[0];
	writer->done += run->shape[0] * shmbuf_dtype_size(current_entry(writer)->tensor.dtype);
	if (writer->options.progress)
		writer->options.progress(writer->options.progress_context, writer->done,
					 writer->total);
	return check_interrupt_when_due(&writer->interrupt_due_ns);
}

static int encode_run(const struct shmbuf_writer *writer, struct shmbuf_tensor *out,
		      const struct shmbuf_tensor *run)
{
	struct shmbuf_tensor base;

	if (writer->tensor_spec.codec != SHMBUF_CODEC_DELTA)
		return codec_encode(out, run, &writer->tensor_spec, NULL);

	int err = base_extract(&base, writer->bases[writer->index], &current_entry(writer)->tensor,
			       writer->dtype, writer->first, run->shape[0], writer->options.stream);

	if (!err)
		err = codec_encode(out, run, &writer->tensor_spec,
				   &(struct shmbuf_encode_options){ .base = &base });
	shmbuf_tensor_release(&base);
	return err;
}

static int emit_runs(struct shmbuf_writer *writer, const struct shmbuf_tensor *part)
{
	int64_t count = shmbuf_tensor_count(part), first = 0;
	bool encode = writer->tensor_spec.codec != SHMBUF_CODEC_RAW;
	int err;

	do {
		struct shmbuf_tensor run, encoded = { 0 };

		err = run_extract(&run, part, first, MIN(RUN_ELEMENTS, count - first),
				  writer->dtype, writer->options.stream);
		if (!err && encode)
			err = encode_run(writer, &encoded, &run);
		if (!err)
			err = emit(writer, encode ? &encoded : &run);
		shmbuf_tensor_release(&encoded);
		shmbuf_tensor_release(&run);
		first += RUN_ELEMENTS;
	} while (first < count && !err);
	return err;
}

/* A malformed payload is refused now, while the caller still has its source. */
static int emit_encoded(struct shmbuf_writer *writer, struct shmbuf_tensor *part)
{
	struct payload payload;

	flatten(part);

	int err = payload_open(&payload, part, 0, part->shape[0]);

	return err ? err : emit(writer, part);
}

static int move_to_host(struct shmbuf_tensor *part, shmbuf_stream stream)
{
	struct shmbuf_tensor copy;
	struct shmbuf_pool *pool;
	int err = shmbuf_pool_default(NULL, &pool);

	if (!err)
		err = shmbuf_tensor_clone(&copy, part, pool, stream);
	if (err)
		return err;
	shmbuf_tensor_release(part);
	*part = copy;
	return 0;
}

/* An empty tensor has no run that would show a malformed payload. */
static bool decodes_in_runs(const struct shmbuf_tensor *part)
{
	const struct codec *codec = codec_of(part);

	return codec && shmbuf_tensor_count(part) && (codec->read_tile || codec->read_values);
}

/* Write a part that is whole runs, or that ends its tensor. May replace it. */
static int emit_part(struct shmbuf_writer *writer, struct shmbuf_tensor *part)
{
	shmbuf_stream stream = writer->options.stream;
	bool encoded = part->codec != SHMBUF_RAW, cast = part->dtype != writer->dtype;
	int err = encoded && part->device != SHMBUF_CPU ? move_to_host(part, stream) : 0;

	if (err)
		return err;
	if (encoded && !cast && writer->keep_encoded)
		return emit_encoded(writer, part);
	if (needs_whole(writer) ? encoded || cast : encoded && !decodes_in_runs(part))
		err = cast_in_place(part, writer->dtype, stream);
	if (!err && needs_whole(writer))
		err = codec_resolve(&writer->tensor_spec, part, stream);
	return err ? err : emit_runs(writer, part);
}

/* Append `run` to the `size` elements that are being gathered, and write those once complete. */
static int gather(struct shmbuf_writer *writer, const struct shmbuf_tensor *run, int64_t size)
{
	size_t element_size = shmbuf_dtype_size(run->dtype);
	int err = writer->gathered_count ? 0 : bytes_alloc(&writer->gathered, size * element_size);

	if (err)
		return err;
	memcpy(writer->gathered.data + writer->gathered_count * element_size, run->data,
	       shmbuf_tensor_nbytes(run));
	writer->gathered_count += run->shape[0];
	if (writer->gathered_count < size)
		return 0;

	struct shmbuf_tensor whole = run_of_bytes(&writer->gathered, run->dtype);

	writer->gathered = (struct bytes){ 0 };
	writer->gathered_count = 0;
	err = emit_part(writer, &whole);
	shmbuf_tensor_release(&whole);
	return err;
}

/* Write a part of any length. May replace it. */
static int regroup_part(struct shmbuf_writer *writer, struct shmbuf_tensor *part)
{
	shmbuf_stream stream = writer->options.stream;
	int64_t count = shmbuf_tensor_count(part);
	int err = part->codec == SHMBUF_RAW ? 0 : cast_in_place(part, part->dtype, stream);

	for (int64_t done = 0, length; done < count && !err; done += length) {
		int64_t left = writer->count - writer->first;
		int64_t size = needs_whole(writer) ? left : MIN(left, RUN_ELEMENTS);
		struct shmbuf_tensor run;

		length = MIN(count - done, size - writer->gathered_count);
		err = run_extract(&run, part, done, length, part->dtype, stream);
		if (!err)
			err = length == size ? emit_part(writer, &run) : gather(writer, &run, size);
		shmbuf_tensor_release(&run);
	}
	return err;
}

int writer_add(struct shmbuf_writer *writer, const struct shmbuf_tensor *part)
{
	int64_t count = shmbuf_tensor_count(part);
	bool last = count == elements_left(writer);
	bool whole_runs = !writer->gathered_count &&
			  (last || (count % RUN_ELEMENTS == 0 && !needs_whole(writer)));
	struct shmbuf_tensor own;

	shmbuf_tensor_share(&own, part);

	int err = writer->reversed ? shmbuf_tensor_permute(&own, &own, NULL) : 0;

	if (!err)
		err = whole_runs ? emit_part(writer, &own) : regroup_part(writer, &own);
	shmbuf_tensor_release(&own);
	return err || !last ? err : begin_tensor(writer, writer->index + 1);
}

static int check_usable(const struct shmbuf_writer *writer)
{
	if (is_inherited(writer->fork_stamp))
		return fail(EBADF, "the writer of %s belongs to the parent process", writer->name);
	if (writer->committed || writer->failed)
		return fail(EBADF,
			    "the writer of %s has failed or committed, and can only be closed",
			    writer->name);
	return 0;
}

static int check_between_messages(const struct shmbuf_writer *writer)
{
	int err = check_usable(writer);

	if (err || !writer->table)
		return err;
	return fail(EINVAL, "%s: tensor '%.256s' still lacks %" PRId64 " elements", writer->name,
		    current_entry(writer)->name, elements_left(writer));
}

/* Every public call ends here. A write in flight may still be reading the caller's memory. */
static int finish_call(struct shmbuf_writer *writer, int err)
{
	if (err && !writer->committed && !is_inherited(writer->fork_stamp)) {
		output_close(&writer->output);
		writer->failed = true;
	}
	return err;
}

int shmbuf_writer_write(struct shmbuf_writer *writer, const struct shmbuf_message *message)
{
	uint32_t *ties = NULL;
	int err = check_between_messages(writer);

	if (!err)
		err = shmbuf_message_check(message);
	if (!err)
		err = message_find_ties(message, &ties);
	if (!err)
		err = writer_begin(writer, message, ties);
	while (!err && writer->table) {
		const struct shmbuf_entry *entry = current_entry(writer);

		err = writer_add(writer, &entry->tensor);
		if (err == -EBADMSG || err == -EINVAL)
			error_prefix("tensor '%.256s'", entry->name);
	}
	free(ties);
	return finish_call(writer, err);
}

int shmbuf_file_find_ties(const struct shmbuf_message *message, size_t *out)
{
	uint32_t *ties;
	int err = message_find_ties(message, &ties);

	for (size_t i = 0; i < message->count && !err; i++)
		out[i] = ties ? ties[i] : i;
	free(ties);
	return err;
}

static int copy_table(struct shmbuf_message *to, const struct shmbuf_message *from)
{
	int err = message_check_table(from);

	shmbuf_message_release(to);
	for (size_t i = 0; i < from->count && !err; i++) {
		const struct shmbuf_entry *entry = &from->entries[i];
		struct shmbuf_tensor described;

		err = tensor_describe(&described, entry->tensor.dtype, entry->tensor.rank,
				      entry->tensor.shape);
		if (err)
			return fail_within(err, "tensor '%.256s'", entry->name);
		err = shmbuf_message_add(to, entry->name, &described);
	}
	if (!err)
		err = shmbuf_message_set_structure(to, from->structure);
	return err ? err : shmbuf_message_set_meta(to, from->meta, from->meta_size);
}

static int add_empty_tensors(struct shmbuf_writer *writer)
{
	int err = 0;

	while (!err && writer->table && !writer->count)
		err = writer_add(writer, &current_entry(writer)->tensor);
	return err;
}

int shmbuf_writer_begin(struct shmbuf_writer *writer, const struct shmbuf_message *table)
{
	int err = check_between_messages(writer);

	if (!err)
		err = copy_table(&writer->own_table, table);
	if (!err)
		err = writer_begin(writer, &writer->own_table, NULL);
	return finish_call(writer, err ? err : add_empty_tensors(writer));
}

static int add_piece(struct shmbuf_writer *writer, struct shmbuf_tensor *piece)
{
	/* The acquire pairs with the release by which another thread dropped its handle. */
	bool last_handle = piece->buffer &&
			   atomic_load_explicit(&piece->buffer->refs, memory_order_acquire) == 1;
	int64_t count = shmbuf_tensor_count(piece);
	int err = 0;

	if (!writer->table)
		return fail(EINVAL, "%s: no message is waiting for elements", writer->name);

	const struct shmbuf_entry *entry = current_entry(writer);

	if (piece->dtype != entry->tensor.dtype || count > elements_left(writer))
		return fail(EINVAL,
			    "%s: tensor '%.256s' lacks %" PRId64
			    " elements of %s, but the piece has %" PRId64 " of %s",
			    writer->name, entry->name, elements_left(writer),
			    shmbuf_dtype_name(entry->tensor.dtype), count,
			    shmbuf_dtype_name(piece->dtype));
	/* A frame's tensor has one codec, which the other pieces may not share. */
	if (piece->codec != SHMBUF_RAW && count < writer->count)
		err = cast_in_place(piece, piece->dtype, writer->options.stream);
	if (!err)
		err = writer_add(writer, piece);
	if (!err && !last_handle)
		err = output_wait(&writer->output);
	return err ? err : add_empty_tensors(writer);
}

int shmbuf_writer_append(struct shmbuf_writer *writer, struct shmbuf_tensor *piece)
{
	int err = check_usable(writer);

	if (!err)
		err = shmbuf_tensor_check(piece);
	if (!err && shmbuf_tensor_count(piece))
		err = add_piece(writer, piece);
	finish_call(writer, err);
	shmbuf_tensor_release(piece);
	return err;
}

int shmbuf_writer_commit(struct shmbuf_writer *writer)
{
	int err = finish_call(writer, check_between_messages(writer));

	writer->committed = true;
	if (err || writer->file.fd < 0)
		return err;
	if (!writer->messages)
		return fail(EINVAL, "%s: there is no message to save", writer->name);
	if (writer->format->commit)
		return writer->format->commit(writer);
	return atomic_file_commit(&writer->file) ? fail_errno("cannot write %s", writer->name) : 0;
}
