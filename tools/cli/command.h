/* A command's description, from which its parsing, help, man page and completion all come. */
#ifndef CLI_COMMAND_H
#define CLI_COMMAND_H

#include "cli/render/render.h"

#include <sys/stat.h>

enum option_id {
	OPTION_END,
	OPTION_BASE,
	OPTION_BATCH,
	OPTION_CODEC,
	OPTION_CONNECT,
	OPTION_COUNT,
	OPTION_DEVICE,
	OPTION_DTYPE,
	OPTION_FORCE,
	OPTION_FORMAT,
	OPTION_INTERVAL,
	OPTION_JSON,
	OPTION_KEEP_GOING,
	OPTION_MAN,
	OPTION_NAME,
	OPTION_NODE,
	OPTION_NUMBERED,
	OPTION_OUTPUT,
	OPTION_PID,
	OPTION_PRODUCERS,
	OPTION_PROMETHEUS,
	OPTION_REDUCE,
	OPTION_SENDERS,
	OPTION_SHARD_SIZE,
	OPTION_STATS,
	OPTION_TENSOR,
	OPTION_TIMEOUT,
	OPTION_USER,
	OPTION_VERBOSE,
	OPTION_WAIT,
	OPTION_HELP,
	OPTION_KINDS
};

struct option_name {
	const char *name;
	const char *value; /* what the help calls it; NULL for a flag */
	char letter;
};

extern const struct option_name option_names[OPTION_KINDS];

/* The command line, checked. What was not given is zero, but `timeout` is SHMBUF_FOREVER. */
struct request {
	char **operands;
	size_t operand_count;
	bool has[OPTION_KINDS];
	const char *base_path;
	const struct shmbuf_message *base; /* what that holds, or NULL */
	const char *codec, *name, *output;
	LIST(const char *) tensors; /* NULL follows the last */
	uint64_t count, pid, producers, senders, shard_size;
	uid_t user;
	int device, node;
	enum shmbuf_placement placement;
	enum shmbuf_dtype dtype;
	enum shmbuf_format format;
	enum shmbuf_reduction reduction;
	double timeout, interval;
};

/* What completion offers. */
enum operand_kind {
	OPERAND_NONE,
	OPERAND_FILE,
	OPERAND_CHANNEL,
	OPERAND_TRAFFIC, /* a channel, a group or a queue */
	OPERAND_ENTRY,
	OPERAND_ANYTHING,
	OPERAND_COMMAND,
};

#define MAX_OPTIONS 16

struct command {
	const char *name, *operands, *summary;
	const char *description; /* a paragraph to a line */
	const char *examples;	 /* a command to a line */
	size_t fewest_operands, most_operands;
	enum operand_kind first_operand, later_operands;
	struct option_use {
		enum option_id id;
		const char *help;
	} options[MAX_OPTIONS];

	/* Returns 0, or -1 or EXIT_USAGE once it has said why. */
	int (*run)(const struct request *request);
};

/* Ends with NULL. */
extern const struct command *const commands[];

extern const struct command completion_command, convert_command, demo_command, doctor_command,
	get_command, help_command, inspect_command, ls_command, put_command, recv_command,
	rm_command, send_command, top_command;

#define FOR_EACH_OPTION(use, command)                                                              \
	for (const struct option_use *(use) = (command)->options; (use)->id; (use)++)

/* NULL if there is none. */
const struct command *find_command(const char *name);

#define misuse(...) (complain(__VA_ARGS__), EXIT_USAGE)

/* A line on standard error about work that went well: with --verbose, or on a terminal. */
FORMATS(2) void remark(const struct request *request, const char *format, ...);

/* With NULL, the overview. */
void print_help(FILE *out, const struct command *command, bool as_man_page);

/* The fast paths that a transfer to `device` uses, a line for each. */
void print_paths_in_use(int device);

/* files.c: files as the command line names them, where "-" is standard input or output. */

static inline bool is_standard_stream(const char *name)
{
	return !strcmp(name, "-");
}

/* What can be read more than once. */
static inline bool is_file_or_folder(const struct stat *info)
{
	return S_ISREG(info->st_mode) || S_ISDIR(info->st_mode);
}

/* Both refuse a terminal. */
int input_end(const char *name, struct shmbuf_file_end *out);
int output_end(const char *name, struct shmbuf_file_end *out);

/* The reader has the tensors that --tensor names, or all. */
int open_input(const struct request *request, const char *name, struct shmbuf_reader **out);
int describe_input(const struct request *request, const char *name, struct shmbuf_file_info *out);
int open_output(const struct request *request, const char *name, struct shmbuf_writer **out);

/* Loads --base into `base`, which is zeroed, and gives the request that. */
int load_base(struct request *request, struct shmbuf_message *base);

/* Whether --codec is delta. */
bool encodes_delta(const struct request *request);

/* For a file that is opened twice. */
int check_unchanged(const char *path, const struct stat *before);

/* The request's codec, dtype and format, and a progress bar with this label. */
struct shmbuf_save_options save_options(const struct request *request, const char *label);

/* Without --force, refuses an `output` that looks like a second input, not an earlier result. */
int check_replacement(const struct request *request, const char *input, const char *output);

/* Streams those tensors of `input` into `output`. `stats` may be NULL. */
int convert_file(const struct request *request, const char *input, const char *output,
		 struct shmbuf_convert_stats *stats);

/* Writes `message` to the request's output. */
int save_message(const struct request *request, const struct shmbuf_message *message);

#endif
