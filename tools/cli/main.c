#include "tools/cli/command.h"
#include "tools/cli/render/progress.h"

#include <locale.h>
#include <signal.h>
#include <unistd.h>

const struct command *const commands[] = {
	&demo_command,	  &send_command, &recv_command,	  &convert_command,
	&put_command,	  &get_command,	 &rm_command,	  &ls_command,
	&inspect_command, &top_command,	 &doctor_command, &completion_command,
	&help_command,	  NULL,
};

const struct command *find_command(const char *name)
{
	const struct command *const *command = commands;

	while (*command && strcmp((*command)->name, name) != 0)
		command++;
	return *command;
}

/* Input files are mapped, and nothing else here can raise SIGBUS. */
static void report_vanished_input(int number)
{
	static const char text[] = "shmbuf: an input file was cut short, or its disk failed, while "
				   "it was being read\n";

	(void)number;
	(void)!write(STDERR_FILENO, text, sizeof(text) - 1);
	_exit(EXIT_FAILURE);
}

static int dispatch(int argc, char **argv)
{
	if (argc < 2 || !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h")) {
		print_help(argc < 2 ? stderr : stdout, NULL);
		return argc < 2 ? EXIT_USAGE : 0;
	}
	if (!strcmp(argv[1], "--version") || !strcmp(argv[1], "-V")) {
		printf("shmbuf %s\n", shmbuf_version());
		return 0;
	}

	const struct command *command = find_command(argv[1]);
	struct request request;

	if (!command)
		return misuse("there is no command '%s'; see 'shmbuf --help'", argv[1]);
	if (parse_request(command, argc - 1, argv + 1, &request))
		return EXIT_USAGE;
	if (!request.has[OPTION_HELP])
		return command->run(&request);
	print_help(stdout, command);
	return 0;
}

int main(int argc, char **argv)
{
	setlocale(LC_CTYPE, "C.UTF-8");
	signal(SIGBUS, report_vanished_input);
	signal(SIGXFSZ, SIG_IGN); /* so that a write past the limit is an error like any other */

	int result = dispatch(argc, argv);

	progress_clear();
	if ((fflush(stdout) || ferror(stdout)) && !result)
		result = refuse("cannot write to standard output: %s", strerror(errno));
	pass_on_stop_signal();
	return result < 0 ? EXIT_FAILURE : result;
}
