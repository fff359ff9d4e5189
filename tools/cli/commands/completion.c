/* completion: the candidates for the last of some words, for the shell. */
#include "cli/command.h"

#include <pwd.h>

#define EXIT_OFFER_FILES 3

/* A name with control characters is not offered. */
static void offer(const char *typed, const char *candidate)
{
	char *shown = printable(candidate);

	if (starts_with(candidate, typed) && !strcmp(shown, candidate))
		puts(candidate);
	free(shown);
}

static void offer_commands(const char *typed)
{
	for (const struct command *const *command = commands; *command; command++)
		offer(typed, (*command)->name);
}

static void offer_entries(const char *typed)
{
	struct shmbuf_store_entry *entries;
	size_t count;

	if (shmbuf_store_list(&entries, &count))
		return;
	for (size_t i = 0; i < count; i++)
		offer(typed, entries[i].name);
	free(entries);
}

enum live_names {
	LIVE_PIDS = 1 << 0,
	LIVE_USERS = 1 << 1,
	LIVE_CHANNELS = 1 << 2,
	LIVE_GROUPS_AND_QUEUES = 1 << 3,
	LIVE_QUEUE_NUMBERS = 1 << 4, /* what follows "queue:" */
};

static void offer_names_of(const char *typed, const struct shmbuf_status *process, unsigned which)
{
	const struct passwd *user = which & LIVE_USERS ? getpwuid(process->user) : NULL;

	if (which & LIVE_PIDS)
		offer(typed, short_format("%d", process->pid).text);
	if (user)
		offer(typed, user->pw_name);
	if (which & LIVE_CHANNELS)
		FOR_EACH(channel, process->channels)
			offer(typed, channel->name);
	if (which & LIVE_GROUPS_AND_QUEUES)
		FOR_EACH(rank, process->ranks)
			offer(typed, rank->name);
	FOR_EACH(file, process->files) {
		if (file->kind != SHMBUF_SHARED_QUEUE || file->fd < 0)
			continue;
		if (which & LIVE_GROUPS_AND_QUEUES)
			offer(typed, short_format("queue:%" PRIu64, file->id).text);
		if (which & LIVE_QUEUE_NUMBERS)
			offer(typed, short_format("%" PRIu64, file->id).text);
	}
}

static void offer_live(const char *typed, unsigned which)
{
	struct shmbuf_survey survey;

	if (shmbuf_survey_take(0, &survey))
		return;
	FOR_EACH(process, survey.processes)
		offer_names_of(typed, process, which);
	shmbuf_survey_release(&survey);
}

static int offer_operand(const char *typed, enum operand_kind kind)
{
	if (kind == OPERAND_COMMAND)
		offer_commands(typed);
	if (kind == OPERAND_ENTRY || kind == OPERAND_ANYTHING)
		offer_entries(typed);
	if (kind == OPERAND_CHANNEL)
		offer_live(typed, LIVE_CHANNELS);
	if (kind == OPERAND_TRAFFIC)
		offer_live(typed, LIVE_CHANNELS | LIVE_GROUPS_AND_QUEUES);
	if (kind == OPERAND_ANYTHING)
		offer_live(typed, LIVE_PIDS | LIVE_CHANNELS | LIVE_GROUPS_AND_QUEUES);
	return kind == OPERAND_FILE || kind == OPERAND_ANYTHING ? EXIT_OFFER_FILES : 0;
}

static int offer_value(const char *typed, enum option_id id)
{
	for (int codec = 0; id == OPTION_CODEC && codec < SHMBUF_CODEC_END; codec++)
		if (shmbuf_codec_info(codec))
			offer(typed, shmbuf_codec_name(codec));
	for (int dtype = SHMBUF_BOOL; id == OPTION_DTYPE && dtype < SHMBUF_DTYPE_END; dtype++)
		offer(typed, shmbuf_dtype_name(dtype));
	for (int format = SHMBUF_FORMAT_FRAME; id == OPTION_FORMAT && format <= SHMBUF_FORMAT_ND4J;
	     format++)
		offer(typed, shmbuf_format_name(format));
	if (id == OPTION_REDUCE) {
		offer(typed, "sum");
		offer(typed, "mean");
	}
	if (id == OPTION_PID || id == OPTION_USER)
		offer_live(typed, id == OPTION_PID ? LIVE_PIDS : LIVE_USERS);
	if (id == OPTION_NAME) {
		offer_operand(typed, OPERAND_TRAFFIC);
		offer_operand(typed, OPERAND_ENTRY);
	}
	if (id == OPTION_NODE)
		offer(typed, "interleave");
	return id == OPTION_OUTPUT || id == OPTION_BASE ? EXIT_OFFER_FILES : 0;
}

/* OPTION_END unless `word` is an option that takes a value. */
static enum option_id option_with_value(const struct command *command, const char *word)
{
	FOR_EACH_OPTION(use, command) {
		const struct option_name *option = &option_names[use->id];

		if (option->value &&
		    (!strcmp(word, short_format("--%s", option->name).text) ||
		     (option->letter && !strcmp(word, short_format("-%c", option->letter).text))))
			return use->id;
	}
	return OPTION_END;
}

/* Bash makes words of their own of '=' and ':', as in --codec=threshold:1e-3. */
static int offer_argument(const struct command *command, char *const *words, size_t count)
{
	const char *typed = words[count - 1];
	enum option_id pending = OPTION_END;
	size_t operands = 0, after_colon = strcmp(typed, ":") != 0;

	if (count >= 2 + after_colon && !strcmp(words[count - 1 - after_colon], ":") &&
	    !strcmp(words[count - 2 - after_colon], "queue")) {
		offer_live(after_colon ? typed : "", LIVE_QUEUE_NUMBERS);
		return 0;
	}
	for (size_t i = 0; i < count - 1; i++) {
		if (!strcmp(words[i], ":"))
			i++;
		else if (pending)
			pending = strcmp(words[i], "=") ? OPTION_END : pending;
		else if (words[i][0] == '-' && words[i][1])
			pending = option_with_value(command, words[i]);
		else
			operands++;
	}
	if (pending)
		return offer_value(strcmp(typed, "=") ? typed : "", pending);
	if (*typed != '-' && operands < command->most_operands)
		return offer_operand(typed,
				     operands ? command->later_operands : command->first_operand);
	FOR_EACH_OPTION(use, command)
		offer(typed, short_format("--%s", option_names[use->id].name).text);
	offer(typed, "--help");
	return 0;
}

static int run_completion(const struct request *request)
{
	const char *first = request->operands[0];

	if (request->operand_count > 1)
		return find_command(first)
			       ? offer_argument(find_command(first), request->operands + 1,
						request->operand_count - 1)
			       : 0;
	if (*first == '-') {
		offer(first, "--help");
		offer(first, "--version");
	}
	offer_commands(first);
	return 0;
}

const struct command completion_command = {
	.name = "completion",
	.operands = "-- WORD...",
	.summary = "list the ways to finish a word, for the shell",
	.description =
		"Prints the candidates for the last WORD of a shmbuf command line, and exits "
		"with 3 if a file's name would do too. The installed bash completion calls it.",
	.examples = "shmbuf completion -- send grads g0.npy --codec fp",
	.fewest_operands = 1,
	.most_operands = SIZE_MAX,
	.run = run_completion,
};
