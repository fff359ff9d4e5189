#include "tools/cli/proc/survey.h"

#include "shmbuf/base/deadline.h"
#include "shmbuf/base/threads.h"

#include <dirent.h>
#include <malloc.h>
#include <unistd.h>

#define HEAP_STEP (4 << 20)

static void read_one(void *context, size_t index)
{
	struct survey *survey = context;

	process_read(&survey->processes.items[index], survey->detail);
}

static int compare_processes(const void *left, const void *right)
{
	return ORDER(((const struct process *)left)->pid, ((const struct process *)right)->pid);
}

static int read_processes(struct survey *survey)
{
	DIR *folder = opendir("/proc");
	uint64_t pid, own = getpid();
	size_t kept = 0;

	if (!folder)
		return refuse("cannot list /proc: %s", strerror(errno));
	for (const struct dirent *entry; (entry = readdir(folder));)
		if (parse_number(entry->d_name, &pid) && pid != own)
			APPEND(survey->processes, (struct process){ (int)pid });
	closedir(folder);

	/* Otherwise each thread's own heap would grow by a system call for every process. */
	mallopt(M_ARENA_MAX, 1);
	mallopt(M_TOP_PAD, HEAP_STEP);
	parallel_for(survey->processes.count, read_one, survey);

	FOR_EACH(process, survey->processes) {
		survey->denied += process->visibility == PROCESS_DENIED;
		survey->other_versions += process->visibility == PROCESS_OTHER_VERSION;
		if (process->visibility == PROCESS_SEEN)
			survey->processes.items[kept++] = *process;
		else
			process_release(process);
	}
	survey->processes.count = kept;
	SORT(survey->processes, compare_processes);
	return 0;
}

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

static void join_holds(struct survey *survey)
{
	struct memory *last = NULL;

	FOR_EACH(process, survey->processes) {
		FOR_EACH(hold, process->holds) {
			hold->process = process;
			APPEND(survey->holds, *hold);
		}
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

static int compare_link_ids(const void *left, const void *right)
{
	return ORDER((*(struct link_end *const *)left)->link->id,
		     (*(struct link_end *const *)right)->link->id);
}

static void join_links(struct survey *survey)
{
	LIST(struct link_end *) by_id = { 0 };

	FOR_EACH(process, survey->processes) {
		FOR_EACH_RECORD(record, process, STATUS_LINK) {
			const struct status_record *channel =
				&process->records.items[record->link.channel];

			APPEND(survey->ends,
			       (struct link_end){ process, &channel->channel, &record->link });
		}
	}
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

int survey_take(struct survey *out, enum detail detail)
{
	*out = (struct survey){ .detail = detail };
	if (read_processes(out))
		return -1;
	out->time_ns = now_ns();
	join_holds(out);
	join_links(out);
	return 0;
}

void survey_release(struct survey *survey)
{
	FOR_EACH(process, survey->processes)
		process_release(process);
	free(survey->processes.items);
	free(survey->holds.items);
	free(survey->memories.items);
	free(survey->ends.items);
	*survey = (struct survey){ 0 };
}

const struct process *survey_find_process(const struct survey *survey, int pid)
{
	return FIND(survey->processes, &(struct process){ pid }, compare_processes);
}

static int compare_memories(const void *left, const void *right)
{
	const struct memory *a = left, *b = right;

	return a->kind != b->kind ? ORDER(a->kind, b->kind) : ORDER(a->id, b->id);
}

const struct memory *survey_find_memory(const struct survey *survey, enum memory_kind_seen kind,
					uint64_t id)
{
	struct memory key = { kind, id };

	return FIND(survey->memories, &key, compare_memories);
}

static bool proc_hides_processes(void)
{
	return access("/proc/1", F_OK) != 0;
}

const char *remedy_for_denial(void)
{
	return geteuid() ? "run this as root" : "that needs CAP_SYS_PTRACE";
}

json_t *describe_blind_spots(const struct survey *survey)
{
	json_t *notes = json_array();

	if (survey->denied)
		json_array_append_new(notes, json_format("Not allowed to look into %s; %s.",
							 counted(survey->denied, "process").text,
							 remedy_for_denial()));
	if (proc_hides_processes())
		json_array_append_new(notes, json_text("/proc hides other users' processes."));
	if (survey->other_versions)
		json_array_append_new(notes,
				      json_format("Left out %s with another version of shmbuf.",
						  counted(survey->other_versions, "process").text));
	FOR_EACH(process, survey->processes)
		if (process->untracked)
			json_array_append_new(
				notes, json_format("%s[%d] has %s more than its status page holds.",
						   process->name, process->pid,
						   counted(process->untracked, "object").text));
	return notes;
}
