#include "codecs/files/writer.h"

#include "codecs/codec.h"
#include "shmbuf/base/error.h"

static int begin(struct writer *writer, const struct shmbuf_message *table)
{
	const struct format *format = writer->format;
	int err = cast_rule_make(&writer->cast, writer->options.dtype, table);

	if (err)
		return err;
	if (writer->messages && format != &frame_format)
		return fail(EINVAL, "there is a second message, but %s holds one; use .shmbuf",
			    format->title);
	if (table->count != 1 && !format->holds_several)
		return fail(EINVAL,
			    "there are %zu tensors, but %s holds one; use .safetensors or "
			    ".shmbuf",
			    table->count, format->title);
	writer->start = writer->output.position;
	writer->done = writer->total = 0;
	for (size_t i = 0; i < table->count; i++) {
		const struct shmbuf_tensor *tensor = &table->entries[i].tensor;

		writer->total += shmbuf_tensor_count(tensor) * shmbuf_dtype_size(tensor->dtype);
	}
	return format->write_table(writer, table);
}

int writer_begin(struct writer *writer, const struct shmbuf_message *table)
{
	int err = begin(writer, table);

	return err == -EINVAL || err == -E2BIG ? fail_within(err, "%s", writer->name) : err;
}

void writer_start_tensor(struct writer *writer, const struct shmbuf_tensor *described)
{
	writer->source_dtype = described->dtype;
	writer->dtype = written_dtype(writer, described);
	writer->count = shmbuf_tensor_count(described);
	writer->first = 0;
	writer->settled = writer->spec;
	if (!writer->format->holds_encoded || !shmbuf_codec_applies(&writer->spec, writer->dtype))
		writer->settled.codec = SHMBUF_CODEC_RAW;
}

bool writer_needs_whole(const struct writer *writer)
{
	return writer->settled.codec == SHMBUF_CODEC_FLEXIBLE ||
	       writer->settled.codec == SHMBUF_CODEC_ADAPTIVE;
}

int write_plain_run(struct writer *writer, const struct shmbuf_tensor *run)
{
	struct bytes bytes = run_bytes(run);

	return output_send(&writer->output, &bytes);
}

static int emit(struct writer *writer, const struct shmbuf_tensor *run)
{
	int err = writer->format->write_run(writer, run);

	if (err)
		return err;
	writer->first += run->shape[0];
	writer->done += run->shape[0] * shmbuf_dtype_size(writer->source_dtype);
	if (writer->options.progress)
		writer->options.progress(writer->options.progress_context, writer->done,
					 writer->total);
	return check_interrupt_when_due(&writer->interrupt_due_ns);
}

static int encode_and_emit(struct writer *writer, const struct shmbuf_tensor *run)
{
	struct shmbuf_tensor encoded;

	if (writer->settled.codec == SHMBUF_CODEC_RAW)
		return emit(writer, run);

	int err = codec_encode(&encoded, run, &writer->settled, NULL);

	if (err)
		return err;
	err = emit(writer, &encoded);
	shmbuf_tensor_release(&encoded);
	return err;
}

static int emit_runs(struct writer *writer, const struct shmbuf_tensor *part)
{
	int64_t count = shmbuf_tensor_count(part), first = 0;
	int err;

	do {
		struct shmbuf_tensor run;

		err = run_extract(&run, part, first, MIN(RUN_ELEMENTS, count - first),
				  writer->dtype, writer->options.stream);
		if (!err)
			err = encode_and_emit(writer, &run);
		shmbuf_tensor_release(&run);
		first += RUN_ELEMENTS;
	} while (first < count && !err);
	return err;
}

/* A payload that is to be stored is checked now, while its source is still there to be mended. */
static int emit_encoded(struct writer *writer, struct shmbuf_tensor *part)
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

	if (err || (err = shmbuf_tensor_clone(&copy, part, pool, stream)))
		return err;
	shmbuf_tensor_release(part);
	*part = copy;
	return 0;
}

/* An empty tensor has no run that would show a malformed payload. */
static bool decodes_in_runs(const struct shmbuf_tensor *part)
{
	const struct codec *codec = codec_find(part->codec);

	return codec && shmbuf_tensor_count(part) && (codec->read_tile || codec->read_values);
}

/* May replace `part`. */
static int add_own_part(struct writer *writer, struct shmbuf_tensor *part)
{
	shmbuf_stream stream = writer->options.stream;
	bool encoded = part->codec != SHMBUF_RAW, cast = part->dtype != writer->dtype;
	int err = encoded && part->device != SHMBUF_CPU ? move_to_host(part, stream) : 0;

	if (err)
		return err;
	if (encoded && !cast && writer->keep_encoded)
		return emit_encoded(writer, part);
	if (writer_needs_whole(writer) ? encoded || cast : encoded && !decodes_in_runs(part))
		err = cast_in_place(part, writer->dtype, stream);
	if (!err && writer_needs_whole(writer))
		err = codec_settle(&writer->settled, part, stream);
	return err ? err : emit_runs(writer, part);
}

int writer_add_part(struct writer *writer, const struct shmbuf_tensor *part)
{
	struct shmbuf_tensor own;

	shmbuf_tensor_share(&own, part);

	int err = add_own_part(writer, &own);

	shmbuf_tensor_release(&own);
	return err;
}

int writer_end(struct writer *writer)
{
	int err = writer->format->write_end ? writer->format->write_end(writer) : 0;

	if (!err)
		err = output_flush(&writer->output);
	if (err)
		return err;
	writer->messages++;
	writer->completed = writer->output.position;
	return 0;
}
