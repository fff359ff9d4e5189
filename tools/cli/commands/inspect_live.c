/* Processes, segments, queues and channels. */
#include "tools/cli/commands/inspect.h"
#include "tools/cli/files.h"
#include "tools/cli/proc/blocks.h"
#include "tools/cli/proc/pages.h"
#include "tools/cli/render/entries.h"
#include "tools/cli/render/holdings.h"
#include "tools/cli/render/links.h"
#include "tools/cli/render/statistics.h"

#include <inttypes.h>
#include <unistd.h>

#define REUSED "it was released while it was being read"

typedef bool block_test(const struct inspection *inspection, const struct block_seen *block);

static json_t *placement_asked(const struct status_segment *segment)
{
	switch (segment->placement) {
	case SHMBUF_PLACE_LOCAL:
		return json_format("local (node %d)", segment->node);
	case SHMBUF_PLACE_NODE:
		return json_format("node %d", segment->node);
	case SHMBUF_PLACE_INTERLEAVE:
		return json_string("interleave");
	default:
		return segment->node < 0 ? json_string("near a GPU")
					 : json_format("near a GPU (node %d)", segment->node);
	}
}

static json_t *describe_segment_fully(const struct survey *survey, const struct blocks *blocks,
				      const struct memory *memory)
{
	json_t *row = describe_segment(survey, memory);
	bool pinned = false;
	int fd = -1;

	put(row, "map", draw_block_map(blocks, memory));
	if (memory->segment && memory->segment->device != SHMBUF_CPU)
		return row;
	if (memory->owner) {
		put(row, "placement", placement_asked(memory->owner->segment));
		put(row, "huge", json_amount(memory->owner->segment->huge));
	}
	FOR_EACH(hold, memory->holds) {
		pinned |= hold->segment && hold->segment->pinned;
		if (fd < 0)
			fd = hold_open(hold);
	}
	put(row, "pinned", json_amount(pinned ? memory->size : 0));
	if (fd >= 0) {
		observe_pages(row, fd);
		close(fd);
	}
	return row;
}

static void add_block_statistics(json_t *row, const struct block_seen *block)
{
	struct shmbuf_tensor tensor = { 0 };
	const char *obstacle = block_map_tensor(block, &tensor);
	json_t *figures = json_object();

	if (!obstacle)
		add_statistics(figures, &tensor);
	if (!obstacle && !block_stands(block))
		obstacle = REUSED;
	if (obstacle)
		put(row, "stats_error", json_text(obstacle));
	else
		json_object_update(row, figures);
	json_decref(figures);
	shmbuf_tensor_release(&tensor);
}

/* The file appears only if no one can have reused the block meanwhile. */
static int export_block(const struct request *request, const struct block_seen *block)
{
	struct shmbuf_entry entry = { *block_name(block) ? block_name(block) : SHMBUF_UNNAMED };
	const char *obstacle = block_map_tensor(block, &entry.tensor);
	struct shmbuf_writer *writer = NULL;

	if (obstacle)
		return refuse("cannot export '%s': %s", entry.name, obstacle);

	int err = open_output(request, request->output, &writer);

	if (!err)
		err = check(shmbuf_writer_write(writer, &(struct shmbuf_message){ &entry, 1 }));
	if (!err)
		err = block_stands(block) ? check(shmbuf_writer_commit(writer))
					  : refuse("cannot export '%s': " REUSED, entry.name);
	shmbuf_writer_close(writer);
	shmbuf_tensor_release(&entry.tensor);
	return err;
}

static struct short_text address_of(const struct block_seen *block)
{
	return short_format("@%" PRIu64 "+%" PRIu64, block->memory->id, block->offset);
}

static bool is_asked_for(const struct request *request, const struct block_seen *block)
{
	return !request->tensor || !strcmp(request->tensor, block_name(block)) ||
	       !strcmp(request->tensor, address_of(block).text);
}

static int add_tensors(struct inspection *inspection, const struct blocks *blocks,
		       block_test *belongs)
{
	const struct request *request = inspection->request;
	const struct block_seen *last = NULL;
	json_t *rows = json_array();

	put(inspection->report, "tensors", rows);
	FOR_EACH(block, blocks->all) {
		if (!belongs(inspection, block) || !is_asked_for(request, block))
			continue;

		json_t *row = describe_block(&inspection->survey, block);

		put(row, "id", json_string(address_of(block).text));
		if (request->has[OPTION_STATS])
			add_block_statistics(row, block);
		json_array_append_new(rows, row);
		last = block;
	}
	sort_by_figure(rows, "bytes");
	if (!last && request->tensor)
		return refuse("'%s' has no tensor '%s'", request->operands[0], request->tensor);
	if (!request->output)
		return 0;
	if (!last)
		return refuse("'%s' has no tensor to export", request->operands[0]);
	if (json_array_size(rows) > 1)
		return refuse("-o exports one tensor, but there are %zu; choose with --tensor, by "
			      "name or by an ID such as %s",
			      json_array_size(rows), address_of(last).text);
	return export_block(request, last);
}

static void add_traffic(struct inspection *inspection, struct channel_filter filter)
{
	put(inspection->report, "channels", describe_channels(&inspection->survey, filter));
	put(inspection->report, "links", describe_flows(&inspection->survey, filter));
	put(inspection->report, "stalls", describe_stalls(&inspection->survey, filter));
}

static bool belongs_to_process(const struct inspection *inspection, const struct block_seen *block)
{
	FOR_EACH(handle, block->handles)
		if ((uint64_t)handle->process->pid == inspection->number)
			return true;
	return false;
}

int inspect_process(struct inspection *inspection)
{
	const struct survey *survey = &inspection->survey;
	const struct process *process = survey_find_process(survey, (int)inspection->number);
	json_t *report = inspection->report, *segments = json_array();
	json_t *own_row = describe_processes(survey, process);
	struct blocks blocks;

	blocks_gather(&blocks, survey);
	json_object_update(report, json_array_get(own_row, 0));
	json_decref(own_row);
	FOR_EACH(memory, survey->memories)
		if (memory->kind == SEEN_SEGMENT && is_kept_by(memory, process))
			json_array_append_new(segments,
					      describe_segment_fully(survey, &blocks, memory));
	sort_by_figure(segments, "size");
	put(report, "pools", describe_pools(survey, process));
	put(report, "segments", segments);
	put(report, "queues", describe_queues(survey, process));
	put(report, "entries", describe_mapped_entries(survey, process));
	add_traffic(inspection, (struct channel_filter){ .process = process });

	int err = add_tensors(inspection, &blocks, belongs_to_process);

	blocks_release(&blocks);
	return err;
}

static bool belongs_to_segment(const struct inspection *inspection, const struct block_seen *block)
{
	return block->memory->id == inspection->number;
}

int inspect_segment(struct inspection *inspection)
{
	const struct survey *survey = &inspection->survey;
	struct blocks blocks;

	blocks_gather(&blocks, survey);
	json_object_update_new(inspection->report,
			       describe_segment_fully(survey, &blocks,
						      survey_find_memory(survey, SEEN_SEGMENT,
									 inspection->number)));

	int err = add_tensors(inspection, &blocks, belongs_to_segment);

	blocks_release(&blocks);
	return err;
}

int inspect_queue(struct inspection *inspection)
{
	const struct request *request = inspection->request;

	if (request->output || request->tensor || request->has[OPTION_STATS])
		return refuse("a queue's items are pickles, which only its own processes can read");
	json_object_update_new(inspection->report,
			       describe_queue(survey_find_memory(&inspection->survey, SEEN_QUEUE,
								 inspection->number)));
	return 0;
}

/*
 * A block does not record its channel, so this takes what the channel's processes have passed on.
 */
static bool belongs_to_channel(const struct inspection *inspection, const struct block_seen *block)
{
	const struct handle *last = &block->handles.items[block->handles.count - 1];

	if (last->record->buffer.role == ROLE_HELD)
		return false;
	FOR_EACH_RECORD(record, last->process, STATUS_CHANNEL) {
		if (!strcmp(record->channel.name, inspection->name))
			return true;
	}
	return false;
}

int inspect_channel(struct inspection *inspection)
{
	struct blocks blocks;

	put(inspection->report, "name", json_text(inspection->name));
	add_traffic(inspection, (struct channel_filter){ .name = inspection->name });
	blocks_gather(&blocks, &inspection->survey);

	int err = add_tensors(inspection, &blocks, belongs_to_channel);

	blocks_release(&blocks);
	return err;
}
