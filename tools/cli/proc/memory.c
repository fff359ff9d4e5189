/* Processes, pools and segments, as rows of a report. */
#include "cli/proc/survey.h"

#include <pwd.h>
#include <sys/stat.h>

#define COMMANDS_SHOWN 20
#define LONGEST_COMMAND 120

json_t *describe_keepers(const struct memory *memory)
{
	json_t *rows = json_array();

	FOR_EACH(hold, memory->holds)
		if (is_first_hold(memory, hold))
			append(rows, describe_process(hold->process, 0));
	return rows;
}

struct share {
	uint64_t owned, idle, held, borrowed, orphaned;
};

static uint64_t unused_bytes(const struct shmbuf_status_segment *segment)
{
	return segment->size - MIN(segment->size, segment->released + segment->live);
}

static void add_shares(const struct survey *survey, const struct memory *memory,
		       struct share *shares)
{
	FOR_EACH(hold, memory->holds) {
		struct share *share = &shares[hold->process - survey->all.processes.items];

		share->held += hold->segment ? hold->segment->held : 0;
		if (hold == memory->owner) {
			share->owned += memory->resident;
			share->idle += memory->segment->retired ? 0 : unused_bytes(memory->segment);
		} else if (memory->owner && hold->segment) {
			share->borrowed += hold->segment->live;
		} else if (!memory->owner && is_first_hold(memory, hold)) {
			share->orphaned += memory->resident;
		}
	}
}

/* A lookup may ask a server, and one user has most of the processes. */
static void put_user(json_t *row, uid_t uid)
{
	static uid_t last_uid;
	static struct short_text last;

	if (uid != last_uid || !*last.text) {
		const struct passwd *entry = getpwuid(uid);

		last = entry ? short_format("%s", entry->pw_name) : short_format("%u", uid);
		last_uid = uid;
	}
	put(row, "uid", json_amount(uid));
	put(row, "user", json_text(last.text));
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

json_t *describe_processes(const struct survey *survey, const struct filter *filter)
{
	struct share *shares = NEW_ARRAY(struct share, survey->all.processes.count);
	json_t *rows = json_array();

	FOR_EACH(memory, survey->memories)
		if (memory->kind == SHMBUF_SHARED_SEGMENT)
			add_shares(survey, memory, shares);
	FOR_EACH(process, survey->all.processes) {
		if (!filter_takes_process(filter, process))
			continue;

		struct share *share = &shares[process - survey->all.processes.items];
		uint64_t holds = share->held + share->borrowed + share->orphaned;
		json_t *row = describe_process(process, 0);

		FOR_EACH(pool, process->pools)
			share->owned += pool->dropped;
		put_user(row, process->user);
		put(row, "stopped", json_boolean(process->stopped));
		put(row, "holds", json_amount(holds));
		put(row, "idle", json_amount(share->idle));
		put(row, "holds_and_idle", json_amount(holds + share->idle));
		put(row, "owns", json_amount(share->owned));
		put(row, "borrows", json_amount(share->borrowed));
		put(row, "keeps_alive", json_amount(share->orphaned));
		append(rows, row);
	}
	free(shares);
	sort_by_figure(rows, "owns");
	sort_by_figure(rows, "holds_and_idle");
	for (size_t i = 0; i < MIN(json_array_size(rows), COMMANDS_SHOWN); i++)
		put_command_line(json_array_get(rows, i));
	return rows;
}

static void add_holder(json_t *holders, const struct shmbuf_status *process, uint64_t bytes)
{
	if (!bytes)
		return;
	FOR_EACH_ROW(row, holders) {
		if (amount_at(row, "pid") == (uint64_t)process->pid) {
			put(row, "bytes", json_amount(amount_at(row, "bytes") + bytes));
			return;
		}
	}

	json_t *row = describe_process(process, 0);

	put(row, "bytes", json_amount(bytes));
	append(holders, row);
}

static json_t *json_uuid(const uint8_t uuid[16])
{
	char text[48] = "GPU", *end = text + strlen(text);

	for (int i = 0; i < 16; i++)
		end += sprintf(end, i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-%02x" : "%02x",
			       uuid[i]);
	return json_string(text);
}

/* A GPU's number holds only within one process, so its UUID is given too. */
static void put_device(json_t *row, int device, const struct shmbuf_status_segment *segment)
{
	put(row, "device", json_string(device_text(device).text));
	if (segment && device != SHMBUF_CPU)
		put(row, "device_uuid", json_uuid(segment->device_uuid));
}

static json_t *describe_pool(const struct survey *survey, const struct shmbuf_status *process,
			     const struct shmbuf_status_pool *pool)
{
	struct shmbuf_pool_stats stats = { .size = pool->dropped, .retired = pool->dropped };
	const struct shmbuf_status_segment *last = NULL;
	json_t *row = json_object(), *holders = json_array();

	FOR_EACH(segment, process->segments) {
		if (segment->pool != pool)
			continue;
		add_holder(holders, process, segment->held);

		const struct memory *memory =
			survey_find_memory(survey, SHMBUF_SHARED_SEGMENT, segment->id);

		/* Between a vfork() and its exec, two processes show the same page. */
		if (!memory || !memory->owner || memory->owner->process != process)
			continue;
		last = segment;
		stats.size += last->size - last->released;
		stats.live += last->live;
		*(last->retired ? &stats.retired : &stats.idle) += unused_bytes(last);
		stats.segments++;
		FOR_EACH(hold, memory->holds)
			if (hold->segment && !hold->segment->pool)
				add_holder(holders, hold->process, hold->segment->live);
	}
	sort_by_figure(holders, "bytes");
	put(row, "owner", describe_process(process, 0));
	put(row, "index", json_integer(pool->index));
	put(row, "label", json_text(pool->label));
	put_device(row, pool->device, last);
	put(row, "size", json_amount(stats.size));
	put(row, "live", json_amount(stats.live));
	put(row, "idle", json_amount(stats.idle));
	put(row, "retired", json_amount(stats.retired));
	put(row, "dropped", json_amount(pool->dropped));
	put(row, "budget", json_amount(pool->budget));
	put(row, "segments", json_amount(stats.segments));
	put(row, "holders", holders);
	return row;
}

json_t *describe_pools(const struct survey *survey, const struct filter *filter)
{
	json_t *rows = json_array();

	FOR_EACH(process, survey->all.processes)
		if (filter_takes_process(filter, process))
			FOR_EACH(pool, process->pools)
				append(rows, describe_pool(survey, process, pool));
	sort_by_figure(rows, "size");
	return rows;
}

static bool shares_our_pids(const struct shmbuf_status *process)
{
	struct stat ours, theirs;

	return !stat("/proc/thread-self/ns/pid", &ours) &&
	       !stat(short_format("/proc/%d/ns/pid", process->pid).text, &theirs) &&
	       ours.st_ino == theirs.st_ino;
}

static void put_lost_owner(json_t *row, const struct survey *survey, const struct memory *memory)
{
	struct shmbuf_status owner = { memory->dropped_by ? memory->dropped_by->pid : 0 };

	FOR_EACH(hold, memory->holds)
		if (hold->segment && !owner.pid && shares_our_pids(hold->process))
			owner.pid = hold->segment->owner_pid;

	struct shmbuf_status now = { 0 };
	bool alive = owner.pid > 0 && shmbuf_status_read(owner.pid, 0, &now) != -ESRCH;

	shmbuf_status_release(&now);
	if (alive && read_text(owner.name, sizeof(owner.name), "/proc/%d/comm", owner.pid))
		*strchrnul(owner.name, '\n') = '\0';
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
	put(row, "id", json_string(memory_name(memory).text));
	put_device(row, memory->segment ? memory->segment->device : SHMBUF_CPU, memory->segment);
	put(row, "size", json_amount(memory->resident));
	put(row, "released", json_amount(memory->size - memory->resident));
	put(row, "live", json_amount(owner ? owner->segment->live : MIN(live, memory->size)));
	if (owner) {
		put(row, "owner", describe_process(owner->process, 0));
		put(row, "pool", json_text(owner->segment->pool->label));
		put(row, "retired", json_boolean(owner->segment->retired));
	} else {
		put_lost_owner(row, survey, memory);
	}
	put(row, "kept_alive_by", describe_keepers(memory));
	return row;
}

json_t *describe_orphan(const struct survey *survey, const struct memory *memory)
{
	bool is_orphan = !memory->owner && !memory->dropped_by && memory->resident;

	return is_orphan ? describe_segment(survey, memory) : NULL;
}

json_t *describe_dropped(const struct survey *survey, const struct memory *memory)
{
	return memory->dropped_by ? describe_segment(survey, memory) : NULL;
}

const char *dataset_name(const struct shmbuf_status_file *file)
{
	const char *colon = strchr(file->path, ':');

	return colon ? colon + 1 : "";
}

json_t *describe_dataset(const struct survey *survey, const struct memory *memory)
{
	const struct shmbuf_status_file *file = memory->holds.items->file;
	json_t *row = json_object();

	(void)survey;
	put(row, "id", json_string(memory_name(memory).text));
	put(row, "name", *dataset_name(file) ? json_text(dataset_name(file)) : json_null());
	put(row, "type",
	    json_string(starts_with(file->path, "list:") ? "SharedList" : "CachedDataset"));
	put(row, "size", json_amount(memory->size));
	put(row, "kept_alive_by", describe_keepers(memory));
	return row;
}

json_t *describe_each(const struct survey *survey, enum shmbuf_shared_kind kind,
		      const struct filter *filter, memory_row *describe)
{
	json_t *rows = json_array();

	FOR_EACH(memory, survey->memories)
		if (memory->kind == kind && filter_takes_memory(filter, memory))
			append(rows, describe(survey, memory));
	sort_by_figure(rows, "size");
	return rows;
}
