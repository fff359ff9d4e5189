/* put, get and rm: the named store. */
#include "cli/command.h"

static int load_input(const struct request *request, struct shmbuf_message *out)
{
	struct shmbuf_load_options options = { .encoded = true,
					       .names = request->tensors.items,
					       .base = request->base };
	const char *entry = request->operands[0];
	struct shmbuf_file_end end;
	struct stat file;

	if (!request->has[OPTION_FORCE] && strcmp(entry, request->operands[1]) != 0 &&
	    !shmbuf_format_of_path(entry, &(enum shmbuf_format){ 0 }) && !stat(entry, &file) &&
	    !S_ISDIR(file.st_mode))
		return refuse("'%s' is a file, so the entry's NAME seems to be missing; --force "
			      "takes it as the name",
			      entry);
	if (input_end(request->operands[1], &end))
		return -1;
	if (end.path)
		return check(shmbuf_file_load(end.path, &options, out));
	if (check(shmbuf_file_read(STDIN_FILENO, &options, SHMBUF_FOREVER, out)))
		return -1;
	if (read(STDIN_FILENO, &(char){ 0 }, 1) <= 0)
		return 0;
	shmbuf_message_release(out);
	return refuse("standard input goes on after its first message, but an entry holds one");
}

static int run_put(const struct request *request)
{
	struct shmbuf_put_options options = { .save = save_options(request, "storing"),
					      .placement = request->placement,
					      .near = request->node };
	struct shmbuf_message message;

	/* Only raw tensors can be shared by mapping, which is what the store is for. */
	if (!options.save.codec)
		options.save.codec = "raw";
	if (load_input(request, &message))
		return -1;
	catch_stop_signals();

	int err = check(shmbuf_store_put(request->operands[0], &message, &options));

	if (!err)
		remark(request, "stored %s as '%s'", counted(message.count, "tensor").text,
		       request->operands[0]);
	shmbuf_message_release(&message);
	return err;
}

static int run_get(const struct request *request)
{
	char path[SHMBUF_MAX_STORE_PATH];

	if (!request->output)
		return misuse("get needs -o FILE, or -o - for standard output");
	catch_stop_signals();
	if (check(shmbuf_store_path(request->operands[0], path)))
		return -1;
	return convert_file(request, path, request->output, NULL);
}

static int run_rm(const struct request *request)
{
	int err = 0;

	for (size_t i = 0; i < request->operand_count; i++)
		err |= check(shmbuf_store_remove(request->operands[i]));
	return err;
}

const struct command put_command = {
	.name = "put",
	.operands = "NAME FILE",
	.summary = "keep a file's tensors in the named store",
	.description =
		"Makes or replaces the entry NAME in one step. It stays until 'shmbuf rm', and any "
		"number of processes can map it with one copy in memory. Those who opened the old "
		"entry keep it. FILE may be a model's folder, or '-' for standard input.",
	.examples = "shmbuf put weights model.safetensors --dtype bfloat16 --node interleave\n"
		    "shmbuf put org/model path/to/model/",
	.fewest_operands = 2,
	.most_operands = 2,
	.first_operand = OPERAND_ENTRY,
	.later_operands = OPERAND_FILE,
	.options = {
		{ OPTION_CODEC, "store it encoded; each reader then decodes a copy of its own" },
		{ OPTION_DTYPE, "cast to this first" },
		{ OPTION_BASE, "what FILE's deltas apply to, and what --codec delta encodes against" },
		{ OPTION_FORCE, "accept a NAME that is also that of a tensor file here" },
		{ OPTION_NODE, "place it on a NUMA node: a number, interleave, or cuda:N for the "
			       "one nearest that GPU" },
		{ OPTION_TENSOR, "only this tensor; may be repeated" },
		{ OPTION_VERBOSE, "report what was done, also when not on a terminal" },
	},
	.run = run_put,
};

const struct command get_command = {
	.name = "get",
	.operands = "NAME -o FILE",
	.summary = "copy a stored entry to a file",
	.description = "Checks the entry NAME against its checksums, and writes it to FILE, which "
		       "appears whole or not at all.",
	.examples = "shmbuf get weights -o model.safetensors\n"
		    "shmbuf get weights --tensor wte.weight -o wte.npy",
	.fewest_operands = 1,
	.most_operands = 1,
	.first_operand = OPERAND_ENTRY,
	.options = {
		{ OPTION_OUTPUT, "write to FILE, or with '-' to standard output" },
		{ OPTION_TENSOR, "only this tensor; may be repeated" },
		{ OPTION_SHARD_SIZE, "write a folder of shards of at most this size, such as 5GB" },
		{ OPTION_CODEC, "encode with this" },
		{ OPTION_BASE, "what the entry's deltas apply to, and what --codec delta encodes against" },
		{ OPTION_DTYPE, "cast to this first" },
		{ OPTION_FORMAT, "write shmbuf, safetensors, npy or nd4j, whatever FILE is called" },
	},
	.run = run_get,
};

const struct command rm_command = {
	.name = "rm",
	.operands = "NAME...",
	.summary = "remove stored entries",
	.description =
		"Removes each entry. Its memory comes back when the last process that opened "
		"it lets go; 'shmbuf ls' shows those that have not.",
	.examples = "shmbuf rm weights",
	.fewest_operands = 1,
	.most_operands = SIZE_MAX,
	.first_operand = OPERAND_ENTRY,
	.later_operands = OPERAND_ENTRY,
	.run = run_rm,
};
