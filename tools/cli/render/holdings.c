#include "tools/cli/render/holdings.h"

#include "ipc/queue/queue.h"
#include "tools/cli/render/table.h"

#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#define COMMANDS_SHOWN 20
#define LONGEST_COMMAND 120

bool is_kept_by(const struct memory *memory, const struct process *process)
{
	FOR_EACH(hold, memory->holds)
		if (hold->process == process)
			return true;
	return false;
}

json_t *describe_keepers(const struct memory *memory)
{
	json_t *rows = json_array();

	FOR_EACH(hold, memory->holds)
		if (hold == memory->holds.items || hold->process != hold[-1].process)
			json_array_append_new(rows, describe_process(hold->process, 0));
	return rows;
}

/* In `pool`, or with 0 in any. */
static uint64_t bytes_with_handles(const struct process *process, uint32_t pool)
{
	uint64_t bytes = 0;

	FOR_EACH(hold, process->holds)
		if (hold->segment && (!pool || hold->segment->pool == pool))
			bytes += hold->in_hand;
	return bytes;
}

struct share {
	uint64_t owned, borrowed, orphaned;
};

static void add_shares(const struct survey *survey, const struct memory *memory,
		       struct share *shares)
{
	FOR_EACH(hold, memory->holds) {
		struct share *share = &shares[hold->process - survey->processes.items];

		if (hold == memory->owner)
			share->owned += memory->size;
		else if (memory->owner && hold->segment)
			share->borrowed += hold->segment->live;
		else if (!memory->owner &&
			 (hold == memory->holds.items || hold->process != hold[-1].process))
			share->orphaned += memory->size;
	}
}

/* Most holders are called "python", so only the arguments tell them apart. */
static void put_command_line(json_t *row)
{
	char text[LONGEST_COMMAND + 1] = "";

	read_text(text, sizeof(text), "/proc/%d/cmdline", (int)amount_at(row, "pid"));
	for (size_t i = LONGEST_COMMAND - 1; i--;)
		if (!text[i] && text[i + 1])
			text[i] = ' ';
	if (*text)
		put(row, "command", json_text(text));
}

json_t *describe_processes(const struct survey *survey, const struct process *only)
{
	struct share *shares = allocated(calloc(survey->processes.count + 1, sizeof(*shares)));
	json_t *rows = json_array();

	FOR_EACH(memory, survey->memories)
		if (memory->kind == SEEN_SEGMENT)
			add_shares(survey, memory, shares);
	FOR_EACH(process, survey->processes) {
		if (only && process != only)
			continue;

		const struct share *share = &shares[process - survey->processes.items];
		uint64_t held = bytes_with_handles(process, 0) + share->borrowed;
		json_t *row = describe_process(process, 0);

		put(row, "stopped", json_boolean(process_is_stopped(process)));
		put(row, "holds", json_amount(held + share->orphaned));
		put(row, "owns", json_amount(share->owned));
		put(row, "borrows", json_amount(share->borrowed));
		put(row, "keeps_alive", json_amount(share->orphaned));
		json_array_append_new(rows, row);
	}
	free(shares);
	sort_by_figure(rows, "owns");
	sort_by_figure(rows, "holds");
	for (size_t i = 0; i < MIN(json_array_size(rows), COMMANDS_SHOWN); i++)
		put_command_line(json_array_get(rows, i));
	return rows;
}

static void add_holder(json_t *holders, const struct process *process, uint64_t bytes)
{
	size_t index;
	json_t *row;

	if (!bytes)
		return;
	json_array_foreach(holders, index, row) {
		if (amount_at(row, "pid") == (uint64_t)process->pid) {
			add_amount(row, "bytes", bytes);
			return;
		}
	}
	row = describe_process(process, 0);
	put(row, "bytes", json_amount(bytes));
	json_array_append_new(holders, row);
}

static void add_borrowers(json_t *holders, const struct memory *memory)
{
	FOR_EACH(hold, memory->holds)
		if (hold->segment && !hold->segment->pool)
			add_holder(holders, hold->process, hold->segment->live);
}

static json_t *json_uuid(const uint8_t uuid[16])
{
	char text[48] = "GPU", *end = text + strlen(text);

	for (int i = 0; i < 16; i++)
		end += sprintf(end, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x",
			       uuid[i]);
	return json_string(text);
}

/* The number is the one that the record's process has for the GPU. The UUID is everyone's. */
static void put_device(json_t *row, int device, const struct status_segment *segment)
{
	put(row, "device", json_string(device_text(device).text));
	if (segment && device != SHMBUF_CPU)
		put(row, "device_uuid", json_uuid(segment->device_uuid));
}

static json_t *describe_pool(const struct survey *survey, const struct process *process,
			     const struct status_record *pool)
{
	uint32_t index = pool - process->records.items;
	struct shmbuf_pool_stats stats = { 0 };
	const struct status_segment *last = NULL;
	json_t *row = json_object(), *holders = json_array();

	add_holder(holders, process, bytes_with_handles(process, index));
	FOR_EACH(hold, process->holds) {
		if (!hold->segment || hold->segment->pool != index)
			continue;

		const struct memory *memory = survey_find_memory(survey, SEEN_SEGMENT, hold->id);

		/* Between a vfork() and its exec, two processes show the same page. */
		if (!memory || !memory->owner || memory->owner->process != process)
			continue;
		last = hold->segment;
		stats.size += last->size;
		stats.live += last->live;
		*(last->retired ? &stats.retired : &stats.idle) += last->size - last->live;
		stats.segments++;
		add_borrowers(holders, memory);
	}
	sort_by_figure(holders, "bytes");
	put(row, "owner", describe_process(process, 0));
	put(row, "index", json_integer(index));
	put(row, "label", json_text(pool->pool.label));
	put_device(row, pool->pool.device, last);
	put(row, "size", json_amount(stats.size));
	put(row, "live", json_amount(stats.live));
	put(row, "idle", json_amount(stats.idle));
	put(row, "retired", json_amount(stats.retired));
	put(row, "budget", json_amount(pool->pool.budget));
	put(row, "segments", json_amount(stats.segments));
	put(row, "holders", holders);
	return row;
}

json_t *describe_pools(const struct survey *survey, const struct process *only)
{
	json_t *rows = json_array();

	FOR_EACH(process, survey->processes) {
		FOR_EACH_RECORD(record, process, STATUS_POOL) {
			if (!only || process == only)
				json_array_append_new(rows, describe_pool(survey, process, record));
		}
	}
	sort_by_figure(rows, "size");
	return rows;
}

static bool shares_our_pids(const struct process *process)
{
	struct stat ours, theirs;

	return !stat("/proc/self/ns/pid", &ours) &&
	       !stat(short_format("/proc/%d/ns/pid", process->pid).text, &theirs) &&
	       ours.st_ino == theirs.st_ino;
}

static void put_lost_owner(json_t *row, const struct survey *survey, const struct memory *memory)
{
	struct process owner = { 0 };

	FOR_EACH(hold, memory->holds)
		if (hold->segment && !owner.pid && shares_our_pids(hold->process))
			owner.pid = hold->segment->owner_pid;

	bool alive = owner.pid > 0 && process_read_identity(&owner);

	put(row, "owner", describe_process(alive ? &owner : NULL, owner.pid));
	put(row, "owner_state",
	    json_string(owner.pid <= 0				 ? "unknown"
			: !alive				 ? "dead"
			: survey_find_process(survey, owner.pid) ? "let go"
								 : "hidden"));
}

json_t *describe_segment(const struct survey *survey, const struct memory *memory)
{
	const struct hold *owner = memory->owner;
	json_t *row = json_object();
	uint64_t live = 0;

	FOR_EACH(hold, memory->holds)
		live += hold->segment ? hold->segment->live : 0;
	put(row, "id", json_format("segment:%" PRIu64, memory->id));
	put_device(row, memory->segment ? memory->segment->device : SHMBUF_CPU, memory->segment);
	put(row, "size", json_amount(memory->size));
	put(row, "live", json_amount(owner ? owner->segment->live : MIN(live, memory->size)));
	if (owner) {
		put(row, "owner", describe_process(owner->process, 0));
		put(row, "pool",
		    json_text(owner->process->records.items[owner->segment->pool].pool.label));
		put(row, "retired", json_boolean(owner->segment->retired));
	} else {
		put_lost_owner(row, survey, memory);
	}
	put(row, "kept_alive_by", describe_keepers(memory));
	return row;
}

json_t *describe_orphans(const struct survey *survey)
{
	json_t *rows = json_array();

	FOR_EACH(memory, survey->memories)
		if (memory->kind == SEEN_SEGMENT && !memory->owner)
			json_array_append_new(rows, describe_segment(survey, memory));
	sort_by_figure(rows, "size");
	return rows;
}

static bool summarise_queue(const struct memory *memory, struct queue_summary *out)
{
	FOR_EACH(hold, memory->holds) {
		int fd = hold_open(hold);

		if (fd < 0)
			continue;

		int err = queue_describe(fd, out);

		close(fd);
		if (!err)
			return true;
	}
	return false;
}

json_t *describe_queue(const struct memory *memory)
{
	json_t *row = json_object();
	struct queue_summary summary;
	bool known = summarise_queue(memory, &summary);

	put(row, "id", json_format("queue:%" PRIu64, memory->id));
	put(row, "size", json_amount(known ? summary.memory : memory->size));
	if (known) {
		put(row, "idle", json_amount(summary.idle));
		put(row, "items", json_amount(summary.items));
		put(row, "max_items",
		    summary.max_items ? json_amount(summary.max_items) : json_null());
	}
	put(row, "kept_alive_by", describe_keepers(memory));
	return row;
}

json_t *describe_queues(const struct survey *survey, const struct process *only)
{
	json_t *rows = json_array();

	FOR_EACH(memory, survey->memories)
		if (memory->kind == SEEN_QUEUE && (!only || is_kept_by(memory, only)))
			json_array_append_new(rows, describe_queue(memory));
	sort_by_figure(rows, "size");
	return rows;
}

void print_processes(const json_t *rows)
{
	static const struct column columns[] = {
		{ "PID", "pid", CELL_COUNT },
		{ "NAME", "name" },
		{ "HOLDS", "holds", CELL_BYTES },
		{ "OWNS", "owns", CELL_BYTES },
		{ "BORROWS", "borrows", CELL_BYTES },
		{ "KEEPS ALIVE", "keeps_alive", CELL_BYTES },
		{ "STOPPED", "stopped" },
		{ "COMMAND", "command" },
		{ 0 },
	};

	print_table(stdout, "Processes (HOLDS: what each keeps from being reused or freed)",
		    columns, rows, 0);
}

void print_pools(const json_t *rows)
{
	static const struct column columns[] = {
		{ "OWNER", "owner", CELL_PROCESSES },
		{ "LABEL", "label" },
		{ "ON", "device" },
		{ "LIVE", "live", CELL_BYTES },
		{ "IDLE", "idle", CELL_BYTES },
		{ "RETIRED", "retired", CELL_BYTES },
		{ "HELD BY", "holders", CELL_PROCESSES },
		{ 0 },
	};

	print_table(stdout,
		    "Pools (IDLE: kept for reuse. RETIRED: freed once its segment is empty)",
		    columns, rows, 0);
}

void print_orphans(const json_t *rows)
{
	static const struct column columns[] = {
		{ "SEGMENT", "id" },
		{ "ON", "device" },
		{ "SIZE", "size", CELL_BYTES },
		{ "OWNER", "owner", CELL_PROCESSES },
		{ "IS", "owner_state" },
		{ "KEPT ALIVE BY", "kept_alive_by", CELL_PROCESSES },
		{ 0 },
	};

	print_table(stdout, "Segments without an owner (freed when the last keeper lets go)",
		    columns, rows, 0);
}

void print_queues(FILE *out, const json_t *rows, size_t width)
{
	static const struct column columns[] = {
		{ "QUEUE", "id" },
		{ "SIZE", "size", CELL_BYTES },
		{ "IDLE", "idle", CELL_BYTES },
		{ "ITEMS", "items", CELL_COUNT },
		{ "LIMIT", "max_items", CELL_COUNT },
		{ "KEPT ALIVE BY", "kept_alive_by", CELL_PROCESSES },
		{ 0 },
	};

	print_table(out, "PyTorch queues", columns, rows, width);
}
