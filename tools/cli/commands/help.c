/* help: a command's description, set as terminal text or as a man page. */
#include "cli/command.h"

#define TERM_COLUMNS 22

#define SUMMARY "move tensors between processes through shared memory"

static const char overview[] =
	"Hands tensors from one process to another without copying them, on the host or on a GPU, "
	"compresses them where that pays, and adds them up. There is no daemon.\n"
	"To learn who holds shared memory, or why a pipeline has stalled, run 'shmbuf ls'. Every "
	"command takes --help. The exit status is 0 for success, 1 for a failure, and 2 for a "
	"mistake in the command line.";

static const char *const variables[][2] = {
	{ "SHMBUF_BUDGET", "the most that a pool may hold, such as 8G" },
	{ "SHMBUF_CACHE", "the most idle memory that a pool keeps" },
	{ "SHMBUF_DIR", "the directory of the named store" },
	{ "SHMBUF_ISA", "avx512, avx2 or portable" },
	{ "SHMBUF_NUM_THREADS", "threads for copies, codecs and sums" },
	{ "SHMBUF_PEER_ACCESS", "0 keeps GPUs from reading each other directly" },
	{ "SHMBUF_WAIT", "poll turns io_uring off" },
};

struct typesetter {
	FILE *out;
	bool roff;
};

static void put_roff_line(FILE *out, const char *text)
{
	if (*text == '.' || *text == '\'')
		fputs("\\&", out);
	for (; *text; text++) {
		if (*text == '-')
			fputs("\\-", out);
		else if (*text == '\'')
			fputs("\\(aq", out);
		else if (*text == '\\')
			fputs("\\e", out);
		else
			fputc(*text, out);
	}
	fputc('\n', out);
}

static void set_heading(struct typesetter page, const char *heading)
{
	fprintf(page.out, page.roff ? ".SH %s\n" : "\n%s\n", heading);
}

static void set_item(struct typesetter page, const char *term, const char *text)
{
	if (page.roff) {
		fputs(".TP\n.B\n", page.out);
		put_roff_line(page.out, term);
		put_roff_line(page.out, text);
	} else {
		fprintf(page.out, "  %-*s ", TERM_COLUMNS - 1, term);
		print_wrapped(page.out, text, TERM_COLUMNS + 2);
	}
}

static void set_paragraph(struct typesetter page, const char *text)
{
	fputs(page.roff ? ".PP\n" : "\n", page.out);
	if (page.roff)
		put_roff_line(page.out, text);
	else
		print_wrapped(page.out, text, 0);
}

static void set_example(struct typesetter page, const char *text)
{
	if (page.roff)
		put_roff_line(page.out, text);
	else
		fprintf(page.out, "  %s\n", text);
}

static void set_lines(struct typesetter page, const char *text,
		      void (*set)(struct typesetter page, const char *line))
{
	char *copy = format_text("%s", text);

	for (char *rest = copy; rest;)
		set(page, strsep(&rest, "\n"));
	free(copy);
}

static void set_opening(struct typesetter page, const char *title, const char *summary,
			const char *usage, const char *description)
{
	if (page.roff) {
		fprintf(page.out, ".TH %s 1 \"\" \"shmbuf %s\"\n.nh\n.ad l\n.SH NAME\n%s \\- %s\n",
			title, shmbuf_version(), title, summary);
		set_heading(page, "SYNOPSIS");
		put_roff_line(page.out, usage);
		set_heading(page, "DESCRIPTION");
	} else {
		fprintf(page.out, "Usage: %s\n", usage);
	}
	set_lines(page, description, set_paragraph);
}

static void set_option(struct typesetter page, enum option_id id, const char *help)
{
	const struct option_name *option = &option_names[id];
	char letter[] = { '-', option->letter, ',', ' ', '\0' };

	set_item(page,
		 short_format("%s--%s%s%s", option->letter ? letter : "", option->name,
			      option->value ? " " : "", option->value ? option->value : "")
			 .text,
		 help);
}

static void set_command(struct typesetter page, const struct command *command)
{
	const char *options = command->options[0].id ? " [OPTION]..." : "";
	bool takes_codec = false;

	set_opening(page, short_format("shmbuf-%s", command->name).text, command->summary,
		    short_format("shmbuf %s%s%s%s", command->name, *command->operands ? " " : "",
				 command->operands, options)
			    .text,
		    command->description);
	set_heading(page, "OPTIONS");
	FOR_EACH_OPTION(use, command) {
		set_option(page, use->id, use->help);
		takes_codec |= use->id == OPTION_CODEC;
	}
	set_option(page, OPTION_HELP, "show this text");
	if (takes_codec)
		set_heading(page, "CODECS");
	for (int codec = 0; takes_codec && codec < SHMBUF_CODEC_END; codec++)
		if (shmbuf_codec_info(codec))
			set_item(page, shmbuf_codec_info(codec)->usage,
				 shmbuf_codec_info(codec)->summary);
	set_heading(page, "EXAMPLES");
	fputs(page.roff ? ".EX\n" : "", page.out);
	set_lines(page, command->examples, set_example);
	fputs(page.roff ? ".EE\n.SH SEE ALSO\n.BR shmbuf (1)\n" : "", page.out);
}

static void set_overview(struct typesetter page)
{
	set_opening(page, "shmbuf", SUMMARY, "shmbuf COMMAND [ARGUMENT]...", overview);
	set_heading(page, "COMMANDS");
	for (const struct command *const *command = commands; *command; command++)
		set_item(page, (*command)->name, (*command)->summary);
	set_heading(page, "OPTIONS");
	set_option(page, OPTION_HELP, "show this text");
	set_item(page, "-V, --version", "show the version");
	set_heading(page, "ENVIRONMENT");
	for (size_t i = 0; i < ARRAY_SIZE(variables); i++)
		set_item(page, variables[i][0], variables[i][1]);
	if (!page.roff)
		return;
	set_heading(page, "SEE ALSO");
	for (const struct command *const *command = commands; *command; command++)
		fprintf(page.out, ".BR shmbuf\\-%s (1)%s\n", (*command)->name,
			command[1] ? "," : "");
}

void print_help(FILE *out, const struct command *command, bool as_man_page)
{
	if (command)
		set_command((struct typesetter){ out, as_man_page }, command);
	else
		set_overview((struct typesetter){ out, as_man_page });
}

static int run_help(const struct request *request)
{
	const struct command *command =
		request->operand_count ? find_command(request->operands[0]) : NULL;

	if (request->operand_count && !command)
		return misuse("there is no command '%s'; see 'shmbuf --help'",
			      request->operands[0]);
	print_help(stdout, command, request->has[OPTION_MAN]);
	return 0;
}

const struct command help_command = {
	.name = "help",
	.operands = "[COMMAND]",
	.summary = "describe a command",
	.description = "Describes COMMAND, or lists the commands.",
	.examples = "shmbuf help recv --man | man -l -",
	.most_operands = 1,
	.first_operand = OPERAND_COMMAND,
	.options = { { OPTION_MAN, "write the text as a man page" } },
	.run = run_help,
};
