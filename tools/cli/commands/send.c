/* send: connects to a channel, and sends the messages of files. */
#include "cli/command.h"

/* After so many seconds without a listener, the user is told what the wait is for. */
#define QUIET_WAIT 1.0

struct sender {
	const struct request *request;
	struct shmbuf_load_options loading;
	struct shmbuf_channel *channel;
	uint64_t messages;
	bool connects_first; /* the first file has no checksum that could still fail */
};

/* Reads every header first, so that a bad last file sends nothing. Pipes are left out. */
static int check_files(struct sender *sender)
{
	const struct request *request = sender->request;

	for (size_t i = 1; i < request->operand_count; i++) {
		const char *name = request->operands[i];
		struct shmbuf_file_info info;
		struct shmbuf_file_end end;
		struct stat file;

		if (input_end(name, &end))
			return -1;
		if (!end.path ||
		    (!stat(name, &file) && !S_ISREG(file.st_mode) && !S_ISDIR(file.st_mode)))
			continue;
		if (check(shmbuf_file_describe(name, &info)))
			return -1;
		if (i == 1)
			sender->connects_first = info.format == SHMBUF_FORMAT_NPY ||
						 info.format == SHMBUF_FORMAT_SAFETENSORS;

		enum shmbuf_dtype *dtypes = NEW_ARRAY(enum shmbuf_dtype, info.table.count);
		int err = shmbuf_file_cast_dtypes(&info.table, request->dtype, dtypes);

		free(dtypes);
		shmbuf_file_info_release(&info);
		if (err)
			return refuse("%s: %s", name, shmbuf_last_error());
	}
	return 0;
}

static int connect_once(struct sender *sender)
{
	const struct request *request = sender->request;
	const char *name = request->operands[0];

	if (sender->channel)
		return 0;
	if (request->timeout < 0) {
		int err = shmbuf_channel_connect(name, NULL, QUIET_WAIT, &sender->channel);

		if (err != -ETIMEDOUT)
			return check(err);
		remark(request, "waiting for a listener on '%s'", name);
	}
	return check(shmbuf_channel_connect(name, NULL, request->timeout, &sender->channel));
}

static int send_message(struct sender *sender, struct shmbuf_message *message)
{
	if (stop_was_requested() || connect_once(sender))
		return -1;
	sender->messages++;
	return check(shmbuf_channel_send(sender->channel, message, NULL, sender->request->timeout));
}

static int send_file(struct sender *sender, const char *name)
{
	struct shmbuf_reader *reader = NULL;
	int err = open_input(sender->request, name, &reader);

	while (!err) {
		struct shmbuf_message message = { 0 };
		int result = shmbuf_reader_read(reader, &sender->loading, &message);

		if (result == -EPIPE)
			break;
		err = check(result) ? -1 : send_message(sender, &message);
		shmbuf_message_release(&message);
	}
	shmbuf_reader_close(reader);
	return err;
}

/* Even without --wait, a loss that is already known is reported. */
static int finish(const struct sender *sender)
{
	const struct request *request = sender->request;
	bool waits = request->has[OPTION_WAIT];

	if (request->device != SHMBUF_CPU &&
	    check(shmbuf_cuda_stream_synchronize(request->device, NULL)))
		return -1;

	int err = shmbuf_channel_flush(sender->channel, waits ? request->timeout : 0);

	return err == -ETIMEDOUT && !waits ? 0 : check(err);
}

static int run_send(const struct request *request)
{
	struct sender sender = {
		request, { .dtype = request->dtype, .encoded = true, .codec = request->codec }
	};
	size_t file_count = request->operand_count - 1;
	double start = seconds_now();

	catch_stop_signals();

	int err = check_files(&sender);

	/* What is read into a pool is sent from there, with no further copy. */
	if (!err)
		err = check(device_pool(request->device, &sender.loading.pool));
	/* A listener that reduces waits for those that have connected, to save a pass. */
	if (!err && sender.connects_first)
		err = connect_once(&sender);
	progress_begin("sending", PROGRESS_MESSAGES);
	for (size_t i = 1; i <= file_count && !err; i++) {
		err = send_file(&sender, request->operands[i]);
		progress_show(i, file_count);
	}
	if (!err)
		err = finish(&sender);
	if (err)
		shmbuf_channel_abort(sender.channel);
	else
		remark(request, "sent %s to '%s' in %.2f s",
		       counted(sender.messages, "message").text, request->operands[0],
		       seconds_now() - start);
	shmbuf_channel_close(sender.channel);
	return err;
}

const struct command send_command = {
	.name = "send",
	.operands = "NAME FILE...",
	.summary = "send files to a channel's listener",
	.description =
		"Connects to the channel NAME, waiting for its listener to appear, and sends each "
		"FILE as a message, or as several if it holds several in a row. A NAME with a '/' "
		"is a socket path, and '-' is standard input.\n"
		"It ends once the messages are queued: they arrive even though the sender is gone. "
		"If it fails or is interrupted, it aborts, and the listener gets an error.",
	.examples = "shmbuf send grads g0.safetensors --codec bf16\n"
		    "shmbuf send /run/job/grads *.npy --wait --timeout 60",
	.fewest_operands = 2,
	.most_operands = SIZE_MAX,
	.first_operand = OPERAND_CHANNEL,
	.later_operands = OPERAND_FILE,
	.options = {
		{ OPTION_CODEC, "encode with this; by default tensors go as they are stored" },
		{ OPTION_DTYPE, "cast to this first" },
		{ OPTION_DEVICE, "load onto GPU N, encode there, and send device memory" },
		{ OPTION_TIMEOUT, "give up after any one wait of S seconds" },
		{ OPTION_WAIT, "end only when the listener has taken every message" },
		{ OPTION_VERBOSE, "report what was done, also when not on a terminal" },
	},
	.run = run_send,
};
