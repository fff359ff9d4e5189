/* Parses the command line into a request, and runs its command. */
#include "cli/command.h"

#include <ctype.h>
#include <getopt.h>
#include <locale.h>
#include <pwd.h>
#include <signal.h>

#define MAX_PRODUCERS 64
#define MAX_NODE 1023
#define SHORTEST_INTERVAL 0.01
#define LONGEST_WAIT 1e9

const struct option_name option_names[OPTION_KINDS] = {
	[OPTION_BASE] = { "base", "FILE" },
	[OPTION_BATCH] = { "batch", NULL, 'b' },
	[OPTION_CODEC] = { "codec", "SPEC", 'c' },
	[OPTION_CONNECT] = { "connect" },
	[OPTION_COUNT] = { "count", "N", 'n' },
	[OPTION_DEVICE] = { "device", "N" },
	[OPTION_DTYPE] = { "dtype", "TYPE" },
	[OPTION_FORCE] = { "force", NULL, 'f' },
	[OPTION_FORMAT] = { "format", "FORMAT" },
	[OPTION_INTERVAL] = { "interval", "S", 'd' },
	[OPTION_JSON] = { "json" },
	[OPTION_KEEP_GOING] = { "keep-going" },
	[OPTION_MAN] = { "man" },
	[OPTION_NAME] = { "name", "NAME" },
	[OPTION_NODE] = { "node", "NODE" },
	[OPTION_NUMBERED] = { "numbered" },
	[OPTION_OUTPUT] = { "output", "FILE", 'o' },
	[OPTION_PID] = { "pid", "PID", 'p' },
	[OPTION_PRODUCERS] = { "producers", "N" },
	[OPTION_PROMETHEUS] = { "prometheus" },
	[OPTION_REDUCE] = { "reduce", "sum|mean" },
	[OPTION_SENDERS] = { "senders", "N" },
	[OPTION_SHARD_SIZE] = { "shard-size", "SIZE" },
	[OPTION_STATS] = { "stats" },
	[OPTION_TENSOR] = { "tensor", "NAME" },
	[OPTION_TIMEOUT] = { "timeout", "S", 't' },
	[OPTION_USER] = { "user", "USER", 'u' },
	[OPTION_VERBOSE] = { "verbose", NULL, 'v' },
	[OPTION_WAIT] = { "wait" },
	[OPTION_HELP] = { "help", NULL, 'h' },
};

static int wrong_value(enum option_id id, const char *text, const char *wanted)
{
	return refuse("--%s takes %s, not '%s'", option_names[id].name, wanted, text);
}

static int parse_count(enum option_id id, const char *text, uint64_t most, uint64_t *out)
{
	if (parse_number(text, out) && *out >= 1 && *out <= most)
		return 0;
	return wrong_value(id, text,
			   most == INT64_MAX ? "a whole number from 1 up"
					     : short_format("1 to %" PRIu64, most).text);
}

static int parse_seconds(enum option_id id, const char *text, double least, double *out)
{
	char *end;

	*out = strtod(text, &end);
	if (end == text || *end || !(*out >= least))
		return wrong_value(id, text, short_format("seconds, from %g up", least).text);
	*out = MIN(*out, LONGEST_WAIT);
	return 0;
}

/* As transformers reads sizes: 5GB is 5e9 bytes, and 5GiB is 5 times 2^30. */
static int parse_size(enum option_id id, const char *text, uint64_t *out)
{
	static const char prefixes[] = "KMGT";
	char *unit;
	double size = strtod(text, &unit);
	const char *prefix = *unit ? strchr(prefixes, toupper((unsigned char)*unit)) : NULL;
	bool binary = prefix && unit[1] == 'i';

	for (const char *step = prefixes; prefix && step <= prefix; step++)
		size *= binary ? 1024 : 1000;
	unit += !!prefix + binary;
	if ((*unit && strcasecmp(unit, "B") != 0) || !(size >= 1 && size < 0x1p63))
		return wrong_value(id, text, "a size such as 500MB or 2GiB");
	*out = (uint64_t)size;
	return 0;
}

static void add_tensor(struct request *request, const char *name)
{
	size_t count = ++request->tensors.count;
	const char **names =
		allocated(reallocarray(request->tensors.items, count + 1, sizeof(name)));

	names[count - 1] = name;
	names[count] = NULL;
	request->tensors.items = names;
}

static int parse_device(const char *text, int *out)
{
	uint64_t ordinal;

	if (!strcmp(text, "cpu"))
		*out = SHMBUF_CPU;
	else if (parse_number(starts_with(text, "cuda:") ? strchr(text, ':') + 1 : text,
			      &ordinal) &&
		 ordinal < INT16_MAX)
		*out = SHMBUF_CUDA((int)ordinal);
	else
		return wrong_value(OPTION_DEVICE, text, "a GPU's number, or cpu");
	return 0;
}

static int parse_node(const char *text, struct request *request)
{
	uint64_t node;

	if (!strcmp(text, "interleave")) {
		request->placement = SHMBUF_PLACE_INTERLEAVE;
		return 0;
	}
	request->placement = starts_with(text, "cuda:") ? SHMBUF_PLACE_GPU : SHMBUF_PLACE_NODE;
	if (!parse_number(request->placement == SHMBUF_PLACE_GPU ? strchr(text, ':') + 1 : text,
			  &node) ||
	    node > MAX_NODE)
		return wrong_value(OPTION_NODE, text, "a NUMA node's number, interleave or cuda:N");
	request->node = (int)node;
	return 0;
}

static int parse_user(const char *text, uid_t *out)
{
	const struct passwd *entry = getpwnam(text);
	uint64_t uid = entry ? entry->pw_uid : 0;

	if (!entry && (!parse_number(text, &uid) || uid >= (uid_t)-1))
		return wrong_value(OPTION_USER, text, "a user's name or number");
	*out = (uid_t)uid;
	return 0;
}

static int take_value(struct request *request, enum option_id id, const char *text)
{
	switch (id) {
	case OPTION_BASE:
		request->base_path = text;
		return 0;
	case OPTION_CODEC:
		request->codec = text;
		return check(shmbuf_codec_parse(text, &(struct shmbuf_codec_spec){ 0 }));
	case OPTION_COUNT:
		return parse_count(id, text, INT64_MAX, &request->count);
	case OPTION_DEVICE:
		return parse_device(text, &request->device);
	case OPTION_DTYPE:
		return check(shmbuf_dtype_parse(text, &request->dtype));
	case OPTION_FORMAT:
		return check(shmbuf_format_parse(text, &request->format));
	case OPTION_INTERVAL:
		return parse_seconds(id, text, SHORTEST_INTERVAL, &request->interval);
	case OPTION_NAME:
		request->name = text;
		return 0;
	case OPTION_NODE:
		return parse_node(text, request);
	case OPTION_OUTPUT:
		request->output = text;
		return *text ? 0 : wrong_value(id, text, "a file's name");
	case OPTION_PID:
		return parse_count(id, text, INT32_MAX, &request->pid);
	case OPTION_PRODUCERS:
		return parse_count(id, text, MAX_PRODUCERS, &request->producers);
	case OPTION_REDUCE:
		request->reduction = strcmp(text, "mean") ? SHMBUF_SUM : SHMBUF_MEAN;
		return request->reduction == SHMBUF_MEAN || !strcmp(text, "sum")
			       ? 0
			       : wrong_value(id, text, "sum or mean");
	case OPTION_SENDERS:
		return parse_count(id, text, INT64_MAX, &request->senders);
	case OPTION_SHARD_SIZE:
		return parse_size(id, text, &request->shard_size);
	case OPTION_TENSOR:
		add_tensor(request, text);
		return 0;
	case OPTION_TIMEOUT:
		return parse_seconds(id, text, 0, &request->timeout);
	case OPTION_USER:
		return parse_user(text, &request->user);
	default:
		return 0;
	}
}

struct grammar {
	struct option options[MAX_OPTIONS + 1];
	char letters[2 * MAX_OPTIONS + 2];
	size_t count;
};

/* Ids are below every letter, so getopt_long() can give either. */
_Static_assert(OPTION_KINDS < ':', "an option's id is no letter");

static void allow(struct grammar *grammar, enum option_id id)
{
	const struct option_name *option = &option_names[id];
	char *end = strchr(grammar->letters, '\0');

	grammar->options[grammar->count++] =
		(struct option){ option->name, option->value ? required_argument : no_argument,
				 NULL, id };
	if (option->letter) {
		end[0] = option->letter;
		end[1] = option->value ? ':' : '\0';
	}
}

static enum option_id id_of(int code)
{
	for (int id = OPTION_END + 1; id < OPTION_KINDS; id++)
		if (code == id || code == option_names[id].letter)
			return id;
	return OPTION_END;
}

static int check_operands(const struct command *command, const struct request *request)
{
	if (request->operand_count < command->fewest_operands)
		return misuse("%s needs %s; see 'shmbuf %s --help'", command->name,
			      command->operands, command->name);
	if (request->operand_count > command->most_operands)
		return misuse("%s does not take '%s'; see 'shmbuf %s --help'", command->name,
			      request->operands[command->most_operands], command->name);
	return 0;
}

/* `argv[0]` is the command's name. Returns 0, or EXIT_USAGE once it has said why. */
static int parse_request(const struct command *command, int argc, char **argv, struct request *out)
{
	struct grammar grammar = { .letters = ":" };

	FOR_EACH_OPTION(use, command)
		allow(&grammar, use->id);
	allow(&grammar, OPTION_HELP);
	*out = (struct request){ .timeout = SHMBUF_FOREVER };

	for (;;) {
		int code = getopt_long(argc, argv, grammar.letters, grammar.options, NULL);
		enum option_id id = id_of(code);

		if (code < 0)
			break;
		if (code == ':')
			return misuse("%s needs a value", argv[optind - 1]);
		if (!id)
			return misuse("%s has no option '%s'; see 'shmbuf %s --help'",
				      command->name,
				      isgraph(optopt) ? short_format("-%c", optopt).text
						      : argv[optind - 1],
				      command->name);
		if (take_value(out, id, optarg))
			return EXIT_USAGE;
		out->has[id] = true;
	}
	out->operands = argv + optind;
	out->operand_count = argc - optind;
	return out->has[OPTION_HELP] ? 0 : check_operands(command, out);
}

void remark(const struct request *request, const char *format, ...)
{
	va_list args;

	if (!request->has[OPTION_VERBOSE] && !owns_terminal())
		return;
	va_start(args, format);
	say_on_stderr("", format, args);
	va_end(args);
}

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

static int run_command(const struct command *command, struct request *request)
{
	struct shmbuf_message base = { 0 };
	int result = load_base(request, &base);

	if (!result)
		result = command->run(request);
	shmbuf_message_release(&base);
	return result;
}

static int dispatch(int argc, char **argv)
{
	if (argc < 2 || !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h")) {
		print_help(argc < 2 ? stderr : stdout, NULL, false);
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

	int result = parse_request(command, argc - 1, argv + 1, &request);

	if (!result && request.has[OPTION_HELP])
		print_help(stdout, command, false);
	else if (!result)
		result = run_command(command, &request);
	free(request.tensors.items);
	return result;
}

int main(int argc, char **argv)
{
	setlocale(LC_CTYPE, "C.UTF-8");
	signal(SIGXFSZ, SIG_IGN); /* so that a write past the limit is an error like any other */

	int result = dispatch(argc, argv);

	progress_clear();
	if ((fflush(stdout) || ferror(stdout)) && !result)
		result = refuse("cannot write to standard output: %s", strerror(errno));
	pass_on_stop_signal();
	return result < 0 ? EXIT_FAILURE : result;
}
