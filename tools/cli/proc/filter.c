/* Which processes, and which of their objects, a report is about. */
#include "cli/proc/survey.h"

#include <fnmatch.h>

bool filter_matches_name(const struct filter *filter, const char *name)
{
	return !filter->pattern || !strcmp(filter->pattern, name) ||
	       !fnmatch(filter->pattern, name, 0);
}

bool filter_takes(const struct filter *filter, const struct shmbuf_status *process,
		  const char *name)
{
	return (!filter->pid || filter->pid == process->pid) &&
	       (!filter->has_user || filter->user == process->user) &&
	       (!filter->name || !strcmp(filter->name, name)) &&
	       (filter_matches_name(filter, name) || filter_matches_name(filter, process->name));
}

bool filter_takes_process(const struct filter *filter, const struct shmbuf_status *process)
{
	bool taken = filter_takes(filter, process, process->name);

	if (taken || !(filter->pattern || filter->name))
		return taken;
	FOR_EACH(pool, process->pools)
		taken |= filter_takes(filter, process, pool->label);
	FOR_EACH(channel, process->channels)
		taken |= filter_takes(filter, process, channel->name);
	FOR_EACH(rank, process->ranks)
		taken |= filter_takes(filter, process, rank->name);
	FOR_EACH(file, process->files)
		taken |= filter_takes(filter, process,
				      memory_name(&(struct memory){ file->kind, file->id }).text);
	FOR_EACH(file, process->files)
		if (file->kind == SHMBUF_SHARED_DATASET)
			taken |= filter_takes(filter, process, dataset_name(file));
	return taken;
}

bool filter_takes_memory(const struct filter *filter, const struct memory *memory)
{
	struct short_text name = memory_name(memory);

	FOR_EACH(hold, memory->holds)
		if (filter_takes(filter, hold->process, name.text) ||
		    (filter->pattern && filter_takes_process(filter, hold->process)))
			return true;
	return memory->dropped_by && !filter->name &&
	       filter_takes_process(filter, memory->dropped_by);
}
