/* Joins the snapshots of all processes by the memory and the links that they share. */
#include "cli/proc/survey.h"

#include <sys/stat.h>

static int compare_holds(const void *left, const void *right)
{
	const struct hold *a = left, *b = right;

	if (a->kind != b->kind)
		return ORDER(a->kind, b->kind);
	return a->id != b->id ? ORDER(a->id, b->id) : ORDER(a->process, b->process);
}

static void add_hold(struct memory *memory, const struct hold *hold)
{
	memory->holds.count++;
	if (hold->segment && hold->segment->pool && !memory->owner)
		memory->owner = hold;
	if (hold->segment && (!memory->segment || memory->owner == hold))
		memory->segment = hold->segment;
	memory->size = MAX(memory->size, hold->size);
}

/* Such a descriptor only watches the segment, and does not keep it alive. */
static bool is_dropped_segment(const struct shmbuf_status_file *file)
{
	return file->kind == SHMBUF_SHARED_SEGMENT && file->removed;
}

static void join_holds(struct survey *survey)
{
	struct memory *last = NULL;

	FOR_EACH(process, survey->all.processes) {
		FOR_EACH(segment, process->segments)
			APPEND(survey->holds,
			       (struct hold){ SHMBUF_SHARED_SEGMENT, segment->id, segment->size,
					      segment->fd, process, segment });
		FOR_EACH(file, process->files)
			if (!is_dropped_segment(file))
				APPEND(survey->holds,
				       (struct hold){ file->kind, file->id, file->size, file->fd,
						      process, .file = file });
	}
	SORT(survey->holds, compare_holds);
	FOR_EACH(hold, survey->holds) {
		if (!last || last->kind != hold->kind || last->id != hold->id) {
			APPEND(survey->memories,
			       (struct memory){ hold->kind, hold->id, .holds.items = hold });
			last = &survey->memories.items[survey->memories.count - 1];
		}
		add_hold(last, hold);
	}
}

/* An owner that drops a segment frees its pages, whoever still maps it. A pin keeps them all. */
static uint64_t resident_bytes(const struct survey *survey, const struct memory *memory)
{
	bool seems_dropped = true;
	struct stat info;

	if (memory->owner)
		return memory->size - memory->segment->released;
	FOR_EACH(hold, memory->holds) {
		const struct shmbuf_status_segment *segment = hold->segment;

		if (segment && (segment->pinned || segment->device != SHMBUF_CPU))
			return memory->size;
		seems_dropped &= segment && !segment->live &&
				 survey_find_process(survey, segment->owner_pid);
	}

	int fd = memory_open(memory);
	bool known = fd >= 0 && !fstat(fd, &info);

	if (fd >= 0)
		close(fd);
	if (known)
		return MIN((uint64_t)info.st_blocks * S_BLKSIZE, memory->size);
	return seems_dropped ? 0 : memory->size;
}

static void measure_segments(struct survey *survey)
{
	FOR_EACH(memory, survey->memories)
		if (memory->kind == SHMBUF_SHARED_SEGMENT)
			memory->resident = resident_bytes(survey, memory);
	FOR_EACH(process, survey->all.processes) {
		FOR_EACH(file, process->files) {
			const struct memory *memory =
				survey_find_memory(survey, SHMBUF_SHARED_SEGMENT, file->id);

			if (is_dropped_segment(file) && memory && !memory->owner)
				survey->memories.items[memory - survey->memories.items].dropped_by =
					process;
		}
	}
}

static int compare_handles(const void *left, const void *right)
{
	const struct handle *a = left, *b = right;
	const struct shmbuf_status_buffer *x = a->buffer, *y = b->buffer;

	if (x->segment->id != y->segment->id)
		return ORDER(x->segment->id, y->segment->id);
	if (x->offset != y->offset)
		return ORDER(x->offset, y->offset);
	return x->role != y->role ? ORDER(x->role, y->role) : ORDER(a->process, b->process);
}

/* A borrower of a view has only a part of the owner's block, at a later offset. */
static void join_handles(struct survey *survey)
{
	struct block *last = NULL;

	FOR_EACH(process, survey->all.processes)
		FOR_EACH(buffer, process->buffers)
			APPEND(survey->handles, (struct handle){ process, buffer });
	SORT(survey->handles, compare_handles);
	FOR_EACH(handle, survey->handles) {
		const struct shmbuf_status_buffer *buffer = handle->buffer;
		const struct memory *memory =
			survey_find_memory(survey, SHMBUF_SHARED_SEGMENT, buffer->segment->id);

		if (!last || last->memory != memory || buffer->role != SHMBUF_ROLE_BORROWED ||
		    buffer->offset >= last->buffer->offset + MAX(last->buffer->size, 1)) {
			APPEND(survey->blocks, (struct block){ memory, buffer, { handle } });
			last = &survey->blocks.items[survey->blocks.count - 1];
		}
		last->handles.count++;
	}
}

static int compare_link_ids(const void *left, const void *right)
{
	return ORDER((*(struct link_end *const *)left)->link->id,
		     (*(struct link_end *const *)right)->link->id);
}

static void join_links(struct survey *survey)
{
	LIST(struct link_end *) by_id = { 0 };

	FOR_EACH(process, survey->all.processes)
		FOR_EACH(link, process->links)
			APPEND(survey->ends, (struct link_end){ process, link });
	FOR_EACH(end, survey->ends)
		APPEND(by_id, end);
	SORT(by_id, compare_link_ids);
	for (size_t i = 1; i < by_id.count; i++) {
		struct link_end *a = by_id.items[i - 1], *b = by_id.items[i];

		if (a->link->id == b->link->id) {
			a->other = b;
			b->other = a;
		}
	}
	free(by_id.items);
}

static int compare_group_names(const struct member *a, const struct member *b)
{
	return strcmp(a->rank->name, b->rank->name) ?: ORDER(a->process->user, b->process->user);
}

int compare_groups(const struct member *a, const struct member *b)
{
	return compare_group_names(a, b) ?: ORDER(a->group, b->group);
}

static int compare_members(const void *left, const void *right)
{
	const struct member *a = left, *b = right;

	return compare_groups(a, b) ?: ORDER(a->rank->rank, b->rank->rank);
}

/* A rank that rank 0 has not answered knows the group only by its name. */
static void join_ranks(struct survey *survey)
{
	FOR_EACH(process, survey->all.processes)
		FOR_EACH(rank, process->ranks)
			APPEND(survey->members, (struct member){ process, rank, rank->group });
	FOR_EACH(member, survey->members) {
		if (member->group)
			continue;
		FOR_EACH(first, survey->members)
			if (!first->rank->rank && is_joining(first->rank) &&
			    !compare_group_names(member, first))
				member->group = first->group;
	}
	SORT(survey->members, compare_members);
}

int survey_take(struct survey *out, unsigned flags)
{
	*out = (struct survey){ 0 };
	if (check(shmbuf_survey_take(flags, &out->all)))
		return -1;
	join_holds(out);
	measure_segments(out);
	join_handles(out);
	join_links(out);
	join_ranks(out);
	return 0;
}

void survey_release(struct survey *survey)
{
	shmbuf_survey_release(&survey->all);
	free(survey->holds.items);
	free(survey->memories.items);
	free(survey->handles.items);
	free(survey->blocks.items);
	free(survey->ends.items);
	free(survey->members.items);
}

static int compare_processes(const void *left, const void *right)
{
	return ORDER(((const struct shmbuf_status *)left)->pid,
		     ((const struct shmbuf_status *)right)->pid);
}

const struct shmbuf_status *survey_find_process(const struct survey *survey, int pid)
{
	return FIND(survey->all.processes, &(struct shmbuf_status){ pid }, compare_processes);
}

static int compare_memories(const void *left, const void *right)
{
	const struct memory *a = left, *b = right;

	return a->kind != b->kind ? ORDER(a->kind, b->kind) : ORDER(a->id, b->id);
}

const struct memory *survey_find_memory(const struct survey *survey, enum shmbuf_shared_kind kind,
					uint64_t id)
{
	struct memory key = { kind, id };

	return FIND(survey->memories, &key, compare_memories);
}

bool has_channel(const struct shmbuf_status *process, const char *name)
{
	FOR_EACH(channel, process->channels)
		if (!strcmp(channel->name, name))
			return true;
	return false;
}

struct short_text memory_name(const struct memory *memory)
{
	const char *kind = memory->kind == SHMBUF_SHARED_QUEUE	   ? "queue"
			   : memory->kind == SHMBUF_SHARED_DATASET ? "dataset"
								   : "segment";

	return short_format("%s:%" PRIu64, kind, memory->id);
}

int memory_open(const struct memory *memory)
{
	int fd = -1;

	FOR_EACH(hold, memory->holds)
		if (fd < 0 && hold->fd >= 0)
			fd = shmbuf_status_open(hold->process, hold->fd, hold->id);
	return MAX(fd, -1);
}

json_t *describe_process(const struct shmbuf_status *process, int pid)
{
	json_t *row = json_object();

	pid = process ? process->pid : pid;
	put(row, "pid", pid > 0 ? json_integer(pid) : json_null());
	put(row, "name", process ? json_text(process->name) : json_null());
	return row;
}

struct short_text process_text(const struct shmbuf_status *process)
{
	return short_format("%s[%d]", process->name, process->pid);
}

const char *remedy_for_denial(void)
{
	return geteuid() ? "run this as root" : "that needs CAP_SYS_PTRACE";
}

json_t *describe_blind_spots(const struct survey *survey)
{
	json_t *notes = json_array();

	if (survey->all.denied)
		append(notes, json_format("Not allowed to look into %s; %s.",
					  counted(survey->all.denied, "process").text,
					  remedy_for_denial()));
	if (access("/proc/1", F_OK))
		append(notes, json_text("/proc hides other users' processes."));
	if (survey->all.other_versions)
		append(notes, json_format("Left out %s with another version of shmbuf.",
					  counted(survey->all.other_versions, "process").text));
	FOR_EACH(process, survey->all.processes)
		if (process->untracked)
			append(notes, json_format("%s[%d] has %s more than its status page holds.",
						  process->name, process->pid,
						  counted(process->untracked, "object").text));
	return notes;
}
