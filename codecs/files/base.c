/* Matching a base to a table, and applying deltas to its runs. */
#include "codecs/files/base.h"

#include "codecs/delta/delta.h"
#include "codecs/files/run.h"
#include "codecs/match.h"
#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>

int base_check(const struct shmbuf_message *base, const struct shmbuf_codec_spec *spec)
{
	if (!base)
		return spec->codec == SHMBUF_CODEC_DELTA
			       ? fail(EINVAL, "the codec delta needs a base")
			       : 0;

	int err = shmbuf_message_check(base);

	return err ? fail_within(err, "the base") : 0;
}

int base_extract(struct shmbuf_tensor *out, const struct shmbuf_tensor *found,
		 const struct shmbuf_tensor *tensor, enum shmbuf_dtype dtype, int64_t first,
		 int64_t count, shmbuf_stream stream)
{
	*out = (struct shmbuf_tensor){ 0 };
	if (!found || found->dtype != dtype || !tensor_same_shape(found, tensor))
		return 0;

	int err = run_extract(out, found, first, count, dtype, stream);

	return err ? fail_within(err, "its base") : 0;
}

int reader_match_base(struct shmbuf_reader *reader, const struct shmbuf_message *base)
{
	struct shmbuf_message rows = { (struct shmbuf_entry *)reader->rows, reader->row_count,
				       .structure = reader->table.structure };

	if (!base) {
		free(reader->row_bases);
		reader->row_bases = NULL;
		return 0;
	}
	return message_match_bases(&rows, reader->row_ties, base, &reader->row_bases);
}

/* The run of the base that a delta applies to. It is zeroed for one that stands alone. */
static int find_run(const struct shmbuf_reader *reader, size_t index, int64_t first,
		    const struct shmbuf_tensor *part, struct shmbuf_tensor *out,
		    struct payload *payload)
{
	const struct shmbuf_tensor *tensor = &reader->table.entries[index].tensor;
	const struct shmbuf_tensor *found = reader->row_bases[reader_row_of(reader, index)];

	*out = (struct shmbuf_tensor){ 0 };
	payload_describe(payload, codec_find(SHMBUF_CODEC_DELTA), part);
	if (!delta_needs_base(payload))
		return 0;
	if (!found)
		return fail(EINVAL, "wrong base: it lacks this tensor");

	int err = base_extract(out, found, tensor, part->dtype, first, payload->count, NULL);

	if (!err && tensor_is_unset(out))
		return fail(EINVAL, "wrong base: it has %s %s, but the delta is of %s %s",
			    shmbuf_dtype_name(found->dtype), format_shape(found).text,
			    shmbuf_dtype_name(part->dtype), format_shape(tensor).text);
	return err;
}

static bool has_base(const struct shmbuf_reader *reader, const struct shmbuf_tensor *part)
{
	return reader->row_bases && part->codec == SHMBUF_CODEC_DELTA;
}

int reader_decode(const struct shmbuf_reader *reader, size_t index, int64_t first,
		  struct shmbuf_tensor *out, const struct shmbuf_tensor *part)
{
	struct shmbuf_tensor run;
	struct payload payload;

	if (!has_base(reader, part))
		return shmbuf_decode(out, part, NULL, NULL);

	int err = find_run(reader, index, first, part, &run, &payload);

	if (!err)
		err = shmbuf_decode_delta(out, part, &run, NULL, NULL);
	shmbuf_tensor_release(&run);
	return err;
}

int reader_apply_base(const struct shmbuf_reader *reader, size_t index, int64_t first,
		      struct shmbuf_tensor *part)
{
	struct shmbuf_tensor values = { 0 };

	if (!has_base(reader, part))
		return 0;
	flatten(part);

	int err = reader_decode(reader, index, first, &values, part);

	shmbuf_tensor_release(part);
	*part = values;
	return err;
}

int reader_try_base(const struct shmbuf_reader *reader)
{
	if (!reader->row_bases || !reader->input.size || reader->format != &frame_format)
		return 0;

	/* Reading a frame from a file changes nothing outside this struct. */
	struct shmbuf_reader ahead = *reader;
	int64_t interrupt_due_ns = 0;
	int err = 0;

	while (!err && ahead.index < ahead.table.count) {
		struct shmbuf_tensor part, run = { 0 };
		struct payload payload;
		size_t index = ahead.index;
		int64_t first = ahead.first;

		if (ahead.extent.codec != SHMBUF_CODEC_DELTA) {
			err = reader_skip(&ahead);
			continue;
		}
		err = reader_next(&ahead, &part);
		if (err)
			return err;
		err = find_run(reader, index, first, &part, &run, &payload);
		if (!err && !tensor_is_unset(&run))
			err = delta_check(&payload, run.data);
		shmbuf_tensor_release(&run);
		shmbuf_tensor_release(&part);
		err = err ? reader_fail(reader, index, err)
			  : check_interrupt_when_due(&interrupt_due_ns);
	}
	return err;
}
