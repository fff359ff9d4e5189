/* convert: changes a file's format, dtype or codec. */
#include "cli/command.h"

static int run_convert(const struct request *request)
{
	struct shmbuf_convert_stats stats;
	double start = seconds_now();

	catch_stop_signals();
	if (check_replacement(request, request->operands[0], request->operands[1]))
		return -1;
	if (convert_file(request, request->operands[0], request->operands[1], &stats))
		return -1;
	remark(request, "converted %s: %s to %s in %.2f s", counted(stats.tensors, "tensor").text,
	       size_text(stats.bytes_read).text, size_text(stats.bytes_written).text,
	       seconds_now() - start);
	return 0;
}

const struct command convert_command = {
	.name = "convert",
	.operands = "IN OUT",
	.summary = "change a file's format, dtype or codec",
	.description =
		"Streams IN into OUT, in bounded memory. IN's format is known by its content, and "
		"OUT's by its extension: .shmbuf, .safetensors, .npy, or .bin for ND4J. OUT appears "
		"whole or not at all, and may be IN.\n"
		"Either may be a model's folder, or its index.json. OUT then gets safetensors shards: "
		"those of IN, or as --shard-size says. End it with '/' to make a new folder.\n"
		"Another file of tensors is replaced only if it could be an earlier result, so that "
		"a glob destroys no input: it has no tensor that IN lacks, and in IN's own format "
		"it differs only as --dtype or --codec would make it.\n"
		"'-' is standard input or output, which is written as .shmbuf. Only that format "
		"holds encoded tensors; for the others they are decoded.",
	.examples = "shmbuf convert w.safetensors w.shmbuf --codec lossless\n"
		    "shmbuf convert w.safetensors half.safetensors --dtype bfloat16\n"
		    "shmbuf convert new/ step.shmbuf --codec delta --base old/\n"
		    "shmbuf convert model/ small/ --dtype bfloat16 --shard-size 2GB\n"
		    "shmbuf convert w.shmbuf - | ssh host shmbuf convert - w.safetensors",
	.fewest_operands = 2,
	.most_operands = 2,
	.first_operand = OPERAND_FILE,
	.later_operands = OPERAND_FILE,
	.options = {
		{ OPTION_CODEC, "encode with this; by default, what is encoded stays so" },
		{ OPTION_BASE, "what IN's deltas apply to, and what --codec delta encodes against" },
		{ OPTION_DTYPE, "cast to this first, such as float16 or bfloat16; a float type "
				"leaves integer tensors alone in a file that has both" },
		{ OPTION_FORCE, "replace OUT whatever it holds" },
		{ OPTION_FORMAT, "write shmbuf, safetensors, npy or nd4j, whatever OUT is called" },
		{ OPTION_SHARD_SIZE, "write a folder of shards of at most this size, such as 5GB" },
		{ OPTION_TENSOR, "only this tensor; may be repeated" },
		{ OPTION_TIMEOUT, "give up when a pipe or socket stalls for S seconds" },
		{ OPTION_VERBOSE, "report what was done, also when not on a terminal" },
	},
	.run = run_convert,
};
