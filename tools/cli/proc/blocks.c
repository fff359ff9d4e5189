#include "tools/cli/proc/blocks.h"

#include "codecs/files/bytes.h"
#include "shmbuf/tensor/tensor.h"
#include "tools/cli/render/tensors.h"

#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAP_CELLS 48

static int compare_handles(const void *left, const void *right)
{
	const struct handle *a = left, *b = right;
	const struct status_buffer *x = &a->record->buffer, *y = &b->record->buffer;

	if (a->segment != b->segment)
		return ORDER(a->segment, b->segment);
	if (x->offset != y->offset)
		return ORDER(x->offset, y->offset);
	return x->role != y->role ? ORDER(x->role, y->role) : ORDER(a->process, b->process);
}

static void gather_handles(struct blocks *blocks, const struct process *process)
{
	FOR_EACH_RECORD(record, process, STATUS_BUFFER) {
		const struct status_buffer *buffer = &record->buffer;
		const struct status_segment *segment =
			&process->records.items[buffer->segment].segment;

		if (buffer->offset < segment->size &&
		    buffer->size <= segment->size - buffer->offset)
			APPEND(blocks->handles, (struct handle){ process, record, segment->id });
	}
}

/* A borrower of a view has only a part of the owner's block. */
void blocks_gather(struct blocks *out, const struct survey *survey)
{
	struct block_seen *last = NULL;

	*out = (struct blocks){ 0 };
	FOR_EACH(process, survey->processes)
		gather_handles(out, process);
	SORT(out->handles, compare_handles);
	FOR_EACH(handle, out->handles) {
		const struct status_buffer *buffer = &handle->record->buffer;

		if (!last || last->memory->id != handle->segment || buffer->role != ROLE_BORROWED ||
		    buffer->offset >= last->offset + MAX(last->size, 1)) {
			APPEND(out->all,
			       (struct block_seen){
				       survey_find_memory(survey, SEEN_SEGMENT, handle->segment),
				       { handle },
				       buffer->offset,
				       buffer->size });
			last = &out->all.items[out->all.count - 1];
		}
		last->handles.count++;
	}
}

void blocks_release(struct blocks *blocks)
{
	free(blocks->handles.items);
	free(blocks->all.items);
}

/* The owner's if there is one, which is also the first. */
static const struct status_buffer *description_of(const struct block_seen *block)
{
	return &block->handles.items->record->buffer;
}

const char *block_name(const struct block_seen *block)
{
	return description_of(block)->name;
}

/* Plain bytes, and a record caught in mid-change, are described as uint8. */
static bool describe_as_tensor(const struct status_buffer *buffer, struct shmbuf_tensor *out)
{
	if (!tensor_describe(out, buffer->dtype, buffer->rank, buffer->shape)) {
		out->codec = buffer->codec;
		if (buffer->codec != SHMBUF_RAW)
			out->encoded_size = MIN(buffer->encoded_size, buffer->size);
		return !shmbuf_tensor_nbytes(out) || (buffer->encoded_size != STATUS_VIEW &&
						      shmbuf_tensor_nbytes(out) <= buffer->size);
	}
	return !tensor_describe(out, SHMBUF_UINT8, 1, &(int64_t){ (int64_t)buffer->size });
}

static const char *state_of(const struct block_seen *block)
{
	enum status_role role = description_of(block)->role;

	if (role == ROLE_HELD)
		return block->handles.count > 1 ? "shared" : "own";
	return role == ROLE_BORROWED || block->handles.count > 1 ? "borrowed" : "in transit";
}

json_t *describe_block(const struct survey *survey, const struct block_seen *block)
{
	const struct status_buffer *buffer = description_of(block);
	struct shmbuf_tensor tensor = { 0 };
	json_t *holders = json_array();

	describe_as_tensor(buffer, &tensor);
	FOR_EACH(handle, block->handles) {
		if (handle->record->buffer.role == ROLE_LENT)
			continue;

		json_t *holder = describe_process(handle->process, 0);

		put(holder, "seconds",
		    json_real(survey_seconds_since(survey, handle->record->buffer.since_ns)));
		json_array_append_new(holders, holder);
	}
	sort_by_figure(holders, "seconds");

	json_t *row = describe_tensor(buffer->name, &tensor, shmbuf_codec_name(tensor.codec),
				      shmbuf_tensor_nbytes(&tensor));

	if (!*buffer->name)
		put(row, "name", json_null());
	put(row, "segment", json_format("segment:%" PRIu64, block->memory->id));
	put(row, "offset", json_amount(block->offset));
	put(row, "state", json_string(state_of(block)));
	put(row, "seconds",
	    json_real(json_array_size(holders) ? figure_at(json_array_get(holders, 0), "seconds")
					       : survey_seconds_since(survey, buffer->since_ns)));
	put(row, "holders", holders);
	return row;
}

json_t *draw_block_map(const struct blocks *blocks, const struct memory *memory)
{
	uint64_t cell = MAX(div_round_up(memory->size, MAP_CELLS), 1);
	char map[MAP_CELLS + 1] = "";

	memset(map, memory->owner && !memory->owner->segment->retired ? '.' : 'x', MAP_CELLS);
	FOR_EACH(block, blocks->all) {
		if (block->memory != memory)
			continue;

		uint64_t last = (block->offset + MAX(block->size, 1) - 1) / cell;

		for (uint64_t i = block->offset / cell; i <= MIN(last, MAP_CELLS - 1); i++)
			map[i] = description_of(block)->role == ROLE_HELD ? '#' : '+';
	}
	return json_string(map);
}

const char *block_map_tensor(const struct block_seen *block, struct shmbuf_tensor *out)
{
	struct bytes mapped;
	int fd = -1;

	if (block->memory->segment->device != SHMBUF_CPU)
		return "it is on a GPU";
	if (!describe_as_tensor(description_of(block), out))
		return "it is a view, whose strides only its process knows";
	if (!shmbuf_tensor_nbytes(out))
		return NULL;
	FOR_EACH(hold, block->memory->holds)
		if (fd < 0)
			fd = hold_open(hold);
	if (fd < 0)
		return "no process has a descriptor for its segment any more";

	int err = bytes_map(&mapped, fd, block->offset, shmbuf_tensor_nbytes(out), MAP_PRIVATE);

	close(fd);
	if (err)
		return shmbuf_last_error();
	out->data = mapped.data;
	out->buffer = mapped.buffer;
	return NULL;
}

bool block_stands(const struct block_seen *block)
{
	FOR_EACH(handle, block->handles)
		if (process_record_stands(handle->process, handle->record))
			return true;
	return false;
}
