/* The ranks of groups, and those that hold a group up, as rows of a report. */
#include "cli/proc/survey.h"

#define RANK_BIT(rank) ((uint64_t)1 << (rank))

static json_t *describe_rank(const struct survey *survey, const struct member *member)
{
	const struct shmbuf_status_rank *rank = member->rank;
	json_t *row = json_object(), *awaited = json_array();

	for (int other = 0; other < rank->size; other++)
		if (rank->awaited & RANK_BIT(other))
			append(awaited, json_integer(other));
	put(row, "id", json_format("%" PRIu64 ":%d", member->group, rank->rank));
	put(row, "name", json_text(rank->name));
	put(row, "process", describe_process(member->process, 0));
	put(row, "rank", json_integer(rank->rank));
	put(row, "size", json_integer(rank->size));
	put(row, "calls", json_amount(rank->calls));
	put(row, "waits_in", rank->awaited ? json_text(rank->call) : json_null());
	put(row, "waits_for", awaited);
	put(row, "waited_seconds",
	    rank->awaited ? json_real(survey_seconds_since(survey, rank->since_ns)) : json_null());
	put(row, "failed", json_boolean(rank->lost_rank >= 0));
	put(row, "lost_rank", rank->lost_rank >= 0 ? json_integer(rank->lost_rank) : json_null());
	return row;
}

json_t *describe_groups(const struct survey *survey, const struct filter *filter)
{
	json_t *rows = json_array();

	FOR_EACH(member, survey->members)
		if (filter_takes(filter, member->process, member->rank->name))
			append(rows, describe_rank(survey, member));
	return rows;
}

/* The visible ranks of one group. */
struct group {
	LIST(const struct member) members;
	uint64_t visible;
};

static bool is_waiting(const struct member *member)
{
	return member->rank->awaited && !member->process->stopped;
}

/* The rank that has waited longest for one of `ranks`, or NULL. */
static const struct shmbuf_status_rank *first_waiter(const struct group *group, uint64_t ranks)
{
	const struct shmbuf_status_rank *first = NULL;

	FOR_EACH(member, group->members)
		if (is_waiting(member) && member->rank->awaited & ranks &&
		    (!first || member->rank->since_ns < first->since_ns))
			first = member->rank;
	return first;
}

static void add_stall(json_t *notes, const struct survey *survey,
		      const struct shmbuf_status_rank *waiter, char *cause)
{
	append(notes,
	       json_format("The group '%s' has waited %s in %s%s.", waiter->name,
			   duration_text(survey_seconds_since(survey, waiter->since_ns)).text,
			   waiter->call, cause));
	free(cause);
}

/* For free(). Another thread may be the one that waits elsewhere, so that is only a hint. */
static char *state_of_late_rank(const struct member *late, const struct shmbuf_status_rank *waiter)
{
	if (late->process->stopped)
		return format_text("is stopped");
	FOR_EACH(rank, late->process->ranks)
		if (rank->awaited && rank->group != late->rank->group)
			return format_text("is waiting in the group '%s'", rank->name);
	FOR_EACH(channel, late->process->channels)
		if (channel->waiting)
			return format_text("is waiting on the channel '%s'", channel->name);
	return format_text("is busy or hung: it has not %s the call",
			   late->rank->calls < waiter->calls ? "made" : "finished");
}

static void add_late_rank(json_t *notes, const struct survey *survey, const struct group *group,
			  const struct member *late)
{
	const struct shmbuf_status_rank *waiter = first_waiter(group, RANK_BIT(late->rank->rank));

	if (!waiter || is_waiting(late) ||
	    !(late->process->stopped || is_long_wait(survey, waiter->since_ns)))
		return;

	char *state = state_of_late_rank(late, waiter);

	add_stall(notes, survey, waiter,
		  format_text(" for rank %d, %s, which %s", late->rank->rank,
			      process_text(late->process).text, state));
	free(state);
}

/* Until rank 0 has come, the others wait for it alone, whoever else is missing. */
static void add_absent_ranks(json_t *notes, const struct survey *survey, const struct group *group)
{
	const struct shmbuf_status_rank *waiter = first_waiter(group, ~group->visible);
	char list[SHMBUF_MAX_GROUP_SIZE * sizeof(", rank 63")] = "";
	int count = 0;

	if (!waiter || !is_long_wait(survey, waiter->since_ns))
		return;

	uint64_t absent = ~group->visible & (waiter->group ? waiter->awaited : UINT64_MAX);

	for (int rank = 0; rank < waiter->size; rank++)
		if (absent & RANK_BIT(rank))
			sprintf(strchr(list, '\0'), "%srank %d", count++ ? ", " : "", rank);
	add_stall(notes, survey, waiter,
		  format_text(" for %s, which %s", list,
			      is_joining(waiter)
				      ? (count > 1 ? "have not joined" : "has not joined")
			      : count > 1 ? "are not visible"
					  : "is not visible"));
}

/* The only wait that ranks can have for one another is that for room to pass a descriptor. */
static void add_standstill(json_t *notes, const struct survey *survey, const struct group *group)
{
	FOR_EACH(member, group->members)
		if (!is_waiting(member) || member->rank->awaited & ~group->visible ||
		    !is_long_wait(survey, member->rank->since_ns))
			return;
	add_stall(notes, survey, group->members.items->rank,
		  format_text(", with every rank waiting. Its user may have as many descriptors in "
			      "flight as `ulimit -n` allows"));
}

void add_group_stalls(json_t *notes, const struct survey *survey, const struct filter *filter)
{
	for (size_t next = 0; next < survey->members.count;) {
		struct group group = { { &survey->members.items[next] } };
		bool taken = false;

		for (; next < survey->members.count &&
		       !compare_groups(group.members.items, &survey->members.items[next]);
		     next++) {
			const struct member *member = &survey->members.items[next];

			group.members.count++;
			group.visible |= RANK_BIT(member->rank->rank);
			taken |= filter_takes(filter, member->process, member->rank->name);
		}
		if (!taken)
			continue;
		FOR_EACH(member, group.members)
			add_late_rank(notes, survey, &group, member);
		add_absent_ranks(notes, survey, &group);
		add_standstill(notes, survey, &group);
	}
}
