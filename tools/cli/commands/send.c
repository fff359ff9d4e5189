/*
 * send: connects to a channel, and sends the messages of files.
 *
 * A message is read straight into the pool, and sent from there with no further copy. But a read
 * cannot wait for memory, nor go on after a failure. So where earlier messages may fill the pool,
 * it is read into private memory, and the copy from there waits for the listener.
 */
#include "cli/command.h"

/* After so many seconds without a listener, the user is told what the wait is for. */
#define QUIET_WAIT 1.0

/* A stream is read straight into the pool while at most this part of the budget is in use. */
#define LITTLE_IN_USE (1.0 / 16)

#define RETRY_MICROSECONDS 2000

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
		if (!end.path || (!stat(name, &file) && !is_file_or_folder(&file)))
			continue;
		if (describe_input(request, name, &info))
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

static int send_message(struct sender *sender, struct shmbuf_message *message, const char *codec)
{
	if (stop_was_requested() || connect_once(sender))
		return -1;
	sender->messages++;
	return check(shmbuf_channel_send(sender->channel, message,
					 &(struct shmbuf_send_options){ .codec = codec },
					 sender->request->timeout));
}

/* Replaces the entry's tensor by its payload, or a copy, on the GPU. */
static int upload_once(const struct sender *sender, struct shmbuf_entry *entry)
{
	struct shmbuf_entry copy = { entry->name };
	struct shmbuf_message encoded = { 0 };
	int err = shmbuf_tensor_clone(&copy.tensor, &entry->tensor, sender->loading.pool, NULL);

	if (!err)
		err = shmbuf_message_encode(&encoded, &(struct shmbuf_message){ &copy, 1 },
					    sender->request->codec ?: "raw", sender->loading.pool,
					    NULL);
	if (!err) {
		shmbuf_tensor_release(&entry->tensor);
		shmbuf_tensor_share(&entry->tensor, &encoded.entries[0].tensor);
	}
	shmbuf_message_release(&encoded);
	shmbuf_tensor_release(&copy.tensor);
	return err;
}

/* Takes back what the listener has released, and gives the bytes that are still in use. */
static int reclaim(const struct sender *sender, uint64_t *live)
{
	struct shmbuf_pool_stats stats;
	int err = shmbuf_channel_flush(sender->channel, 0);

	if ((err != -ETIMEDOUT && check(err)) || stop_was_requested() ||
	    check(shmbuf_pool_get_stats(sender->loading.pool, &stats)))
		return -1;
	*live = stats.live;
	return 0;
}

/* After a try that gave `err`: 1 once it is time for another, or else 0 or -1. */
static int await_retry(const struct sender *sender, int err, bool memory_is_out, double start)
{
	double timeout = sender->request->timeout;

	if (err != -ENOMEM || !memory_is_out)
		return check(err);
	if (timeout >= 0 && seconds_now() - start >= timeout)
		return refuse("timed out after %g s, waiting for memory: %s", timeout,
			      shmbuf_last_error());
	usleep(RETRY_MICROSECONDS);
	return 1;
}

/* Waits for as long as the pool has more in use than `own`, the bytes of this message so far. */
static int upload_tensor(const struct sender *sender, struct shmbuf_entry *entry, uint64_t own)
{
	double start = seconds_now();
	int result;

	do {
		uint64_t live;

		if (reclaim(sender, &live))
			return -1;
		result = await_retry(sender, upload_once(sender, entry), live > own, start);
	} while (result > 0);
	return result;
}

/* A delta's size is known only once it is made, so at the budget this tries until memory is back.
 */
static int send_delta(struct sender *sender, const struct shmbuf_message *message)
{
	struct shmbuf_message encoded;
	double start = seconds_now();
	int result;

	do {
		uint64_t live;

		if (reclaim(sender, &live))
			return -1;
		result = shmbuf_message_encode_delta(&encoded, message, sender->request->base,
						     sender->loading.pool, NULL);
		result = await_retry(sender, result, live > 0, start);
	} while (result > 0);
	if (result)
		return -1;
	result = send_message(sender, &encoded, NULL);
	shmbuf_message_release(&encoded);
	return result;
}

/* The library's send copies a tensor only within its device, so the wait for a GPU's is here. */
static int send_private(struct sender *sender, struct shmbuf_message *message)
{
	const struct request *request = sender->request;
	uint64_t own = 0;

	if (encodes_delta(request))
		return send_delta(sender, message);
	if (request->device == SHMBUF_CPU)
		return send_message(sender, message, request->codec);

	size_t *ties = NEW_ARRAY(size_t, message->count);
	int err = check(shmbuf_file_find_ties(message, ties));

	for (size_t i = 0; i < message->count && !err; i++) {
		struct shmbuf_entry *entry = &message->entries[i];

		if (ties[i] != i) {
			shmbuf_tensor_release(&entry->tensor);
			shmbuf_tensor_share(&entry->tensor, &message->entries[ties[i]].tensor);
			continue;
		}
		err = upload_once(sender, entry);
		err = err == -ENOMEM ? upload_tensor(sender, entry, own) : check(err);
		if (!err)
			own += roundup(MAX(shmbuf_buffer_size(entry->tensor.buffer), 1),
				       SHMBUF_ALIGNMENT);
	}
	free(ties);
	return err ? err : send_message(sender, message, NULL);
}

static bool pool_is_little_used(struct shmbuf_pool *pool)
{
	struct shmbuf_pool_stats stats;

	return shmbuf_pool_get_stats(pool, &stats) || !stats.live ||
	       (double)(stats.size - stats.idle + stats.largest_segment) <=
		       (double)stats.budget * LITTLE_IN_USE;
}

struct input {
	const char *name;
	struct stat file;
	struct shmbuf_reader *reader;
	uint64_t messages; /* sent so far */
	bool can_reopen, reopened;
};

static int reopen_at_message(const struct sender *sender, struct input *input)
{
	shmbuf_reader_close(input->reader);
	input->reader = NULL;
	input->reopened = true;
	if (open_input(sender->request, input->name, &input->reader) ||
	    check_unchanged(input->name, &input->file))
		return -1;
	for (uint64_t i = 0; i < input->messages; i++) {
		struct shmbuf_file_info info;

		if (check(shmbuf_reader_describe(input->reader, &info)))
			return -1;
		shmbuf_file_info_release(&info);
	}
	return 0;
}

/* Returns 1 at the end of the input. */
static int send_next(struct sender *sender, struct input *input)
{
	struct shmbuf_load_options privately = { .dtype = sender->loading.dtype,
						 .mapping = SHMBUF_MAP_NEVER,
						 .encoded = !sender->loading.codec,
						 .base = sender->loading.base };
	bool straight =
		!sender->messages ||
		(input->can_reopen ? !input->reopened : pool_is_little_used(sender->loading.pool));
	struct shmbuf_message message = { 0 };
	int err = shmbuf_reader_read(input->reader, straight ? &sender->loading : &privately,
				     &message);

	if (err == -EPIPE)
		return 1;
	if (err == -ENOMEM && straight && input->can_reopen && sender->messages)
		return reopen_at_message(sender, input);
	if (check(err))
		return -1;
	input->messages++;
	err = straight ? send_message(sender, &message, NULL) : send_private(sender, &message);
	shmbuf_message_release(&message);
	return err;
}

static int send_file(struct sender *sender, const char *name)
{
	struct input input = { name };

	input.can_reopen = !is_standard_stream(name) && !stat(name, &input.file) &&
			   is_file_or_folder(&input.file);

	int result = open_input(sender->request, name, &input.reader);

	while (!result)
		result = send_next(sender, &input);
	shmbuf_reader_close(input.reader);
	return MIN(result, 0);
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
	struct sender sender = { request,
				 { .dtype = request->dtype,
				   .encoded = true,
				   .codec = request->codec,
				   .base = request->base } };
	size_t file_count = request->operand_count - 1;
	double start = seconds_now();

	catch_stop_signals();

	int err = check_files(&sender);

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
		"If it fails or is interrupted, it aborts, and the listener gets an error.\n"
		"It checks every file's header before it connects. At the pool's budget it waits "
		"for the listener, unless a message from a pipe needs over 15/16 of the budget "
		"while a small one is still out. Without --timeout, no wait has a limit.",
	.examples = "shmbuf send grads g0.safetensors --codec bf16\n"
		    "shmbuf send /run/job/grads *.npy --wait --timeout 60",
	.fewest_operands = 2,
	.most_operands = SIZE_MAX,
	.first_operand = OPERAND_CHANNEL,
	.later_operands = OPERAND_FILE,
	.options = {
		{ OPTION_CODEC, "encode with this; by default tensors go as they are stored" },
		{ OPTION_BASE, "what a FILE's deltas apply to, and what --codec delta encodes against" },
		{ OPTION_DTYPE, "cast to this first" },
		{ OPTION_DEVICE, "load onto GPU N, encode there, and send device memory" },
		{ OPTION_TENSOR, "only this tensor of each message; may be repeated" },
		{ OPTION_TIMEOUT, "give up after any one wait of S seconds" },
		{ OPTION_WAIT, "end only when the listener has taken every message" },
		{ OPTION_VERBOSE, "report what was done, also when not on a terminal" },
	},
	.run = run_send,
};
