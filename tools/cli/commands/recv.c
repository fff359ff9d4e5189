/* recv: listens on a channel or taps one, and saves, lists or adds up its messages. */
#include "cli/commands/receive.h"

struct receiver {
	const struct request *request;
	struct inbox inbox;
	struct shmbuf_pool *pool;     /* with --device */
	struct shmbuf_writer *writer; /* opened before its data comes, so a bad path loses none */
	bool holds_one;
	bool holds_no_meta, has_warned;
};

/* out.npy becomes out.3.npy. */
static int open_numbered(struct receiver *receiver)
{
	const char *path = receiver->request->output, *dot = strrchr(basename(path), '.');
	int stem = (int)(dot ? (size_t)(dot - path) : strlen(path));
	char *name =
		format_text("%.*s.%" PRIu64 "%s", stem, path, receiver->inbox.taken, path + stem);
	int err = open_output(receiver->request, name, &receiver->writer);

	free(name);
	return err;
}

static int commit(struct receiver *receiver)
{
	int err = check(shmbuf_writer_commit(receiver->writer));

	shmbuf_writer_close(receiver->writer);
	receiver->writer = NULL;
	return err;
}

static int check_format(struct receiver *receiver)
{
	const struct request *request = receiver->request;
	enum shmbuf_format format = request->format;

	if (!format && request->shard_size)
		format = SHMBUF_FORMAT_SAFETENSORS;
	if (!format && !is_standard_stream(request->output) &&
	    check(shmbuf_format_of_path(request->output, &format)))
		return -1;
	receiver->holds_no_meta = format == SHMBUF_FORMAT_NPY || format == SHMBUF_FORMAT_ND4J;
	if (!format || format == SHMBUF_FORMAT_FRAME || request->has[OPTION_REDUCE] ||
	    request->has[OPTION_NUMBERED])
		return 0;
	if (MAX(request->count, request->senders) > 1)
		return misuse("%s holds one message, not %" PRIu64 "; add --reduce or --numbered, "
			      "or write a .shmbuf file",
			      request->output, MAX(request->count, request->senders));
	receiver->holds_one = true;
	return 0;
}

static int prepare_output(struct receiver *receiver)
{
	static const enum option_id shaping[] = { OPTION_CODEC, OPTION_DTYPE, OPTION_FORMAT,
						  OPTION_NUMBERED, OPTION_SHARD_SIZE };
	const struct request *request = receiver->request;

	if (request->has[OPTION_CONNECT] && (request->senders || request->has[OPTION_KEEP_GOING]))
		return misuse("--connect has one sender, the listener, and so goes with neither "
			      "--senders nor --keep-going");
	if (request->has[OPTION_REDUCE] && !request->count && !request->senders)
		return misuse("--reduce needs --count N or --senders N, to know when it has "
			      "every message");
	if (request->has[OPTION_REDUCE] && request->dtype &&
	    !shmbuf_dtype_is_computable(request->dtype))
		return misuse("--reduce cannot give the --dtype %s, which is not computed on",
			      shmbuf_dtype_name(request->dtype));
	for (size_t i = 0; i < ARRAY_SIZE(shaping); i++)
		if (request->has[shaping[i]] && !request->output)
			return misuse("--%s is about the output, and so needs -o FILE",
				      option_names[shaping[i]].name);
	if (!request->output)
		return 0;
	if (request->has[OPTION_NUMBERED] &&
	    (request->has[OPTION_REDUCE] || is_standard_stream(request->output)))
		return misuse("--numbered goes with neither --reduce nor -o -");

	int err = check_format(receiver);

	if (err)
		return err;
	return request->has[OPTION_NUMBERED]
		       ? open_numbered(receiver)
		       : open_output(request, request->output, &receiver->writer);
}

/* To refuse the message would lose its tensor as well. */
static void report_meta(struct receiver *receiver, struct shmbuf_message *message)
{
	if ((!message->meta_size && !message->structure) || !receiver->holds_no_meta)
		return;
	if (!receiver->has_warned)
		complain("the format of %s holds no %s, so that is left out; .safetensors and "
			 ".shmbuf keep it",
			 receiver->request->output,
			 message->structure ? "meta or structure of a tree" : "meta");
	receiver->has_warned = true;
	message->structure = NULL;
}

static void print_arrival(const struct shmbuf_message *message)
{
	struct message_size size = measure_message(message);

	progress_clear();
	printf("message %" PRIu64 " from peer %" PRIu64 ": %s, %s sent as %s\n", message->seq,
	       message->peer, counted(message->count, "tensor").text, size_text(size.decoded).text,
	       size_text(size.stored).text);
	fflush(stdout);
}

static int deliver(struct receiver *receiver, struct shmbuf_message *message)
{
	const struct request *request = receiver->request;

	if (receiver->holds_one && !receiver->writer)
		return refuse("a second message came, but %s holds only the first; add --reduce or "
			      "--numbered, or write a .shmbuf file",
			      request->output);
	if (!receiver->writer)
		print_arrival(message);
	report_meta(receiver, message);
	if (receiver->pool && check(shmbuf_message_decode(message, request->device, NULL)))
		return -1;
	if (receiver->writer && check(shmbuf_writer_write(receiver->writer, message)))
		return -1;
	if (request->has[OPTION_NUMBERED])
		return commit(receiver) ? -1 : open_numbered(receiver);
	return receiver->holds_one ? commit(receiver) : 0;
}

static int receive_each(struct receiver *receiver)
{
	struct inbox *inbox = &receiver->inbox;

	for (;;) {
		struct shmbuf_message message;
		enum arrival arrival = inbox_next(inbox, -1, &message);

		if (arrival == ARRIVAL_FAILED)
			return -1;
		if (arrival == ARRIVAL_END)
			break;

		int err = deliver(receiver, &message);

		shmbuf_message_release(&message);
		if (err)
			return -1;
	}
	if (receiver->writer && !receiver->request->has[OPTION_NUMBERED] && commit(receiver))
		return -1;
	if (inbox->left_out)
		return refuse("more than %s came on '%s', and the rest are dropped; raise --count, "
			      "or give --senders",
			      counted(inbox->count, "message").text, inbox->name);
	return 0;
}

static void print_result(const struct reduction *reduction)
{
	json_t *report = allocated(json_pack("{s[]}", "tensors"));

	for (size_t i = 0; i < reduction->table.count; i++) {
		const struct shmbuf_entry *entry = &reduction->table.entries[i];

		append(json_object_get(report, "tensors"),
		       describe_tensor(entry->name, &entry->tensor, "raw",
				       decoded_size(&entry->tensor)));
	}
	progress_clear();
	printf("The %s of %s; -o FILE would keep it.\n",
	       reduction->op == SHMBUF_MEAN ? "mean" : "sum",
	       counted(reduction->count, "message").text);
	print_sections(stdout, report, "tensors", 0);
	json_decref(report);
}

static int receive_reduced(struct receiver *receiver)
{
	struct reduction reduction = { receiver->request->reduction, receiver->request->dtype,
				       receiver->pool };
	int err = inbox_reduce(&receiver->inbox, &reduction);

	report_meta(receiver, &reduction.table);
	progress_begin("writing", PROGRESS_BYTES);
	if (!err)
		err = reduction_finish(&reduction, receiver->writer);
	if (!err && receiver->writer)
		err = commit(receiver);
	else if (!err)
		print_result(&reduction);
	reduction_release(&reduction);
	return err;
}

static int run_recv(const struct request *request)
{
	struct receiver receiver = { request,
				     { request->operands[0], request->count, request->senders,
				       request->timeout, request->has[OPTION_KEEP_GOING],
				       request->has[OPTION_CONNECT], request->base } };
	struct inbox *inbox = &receiver.inbox;

	catch_stop_signals();

	int err = prepare_output(&receiver);

	if (!err && request->has[OPTION_DEVICE])
		err = check(device_pool(request->device, &receiver.pool));
	if (!err)
		err = inbox_open(inbox);
	if (!err)
		err = (request->has[OPTION_REDUCE] ? receive_reduced : receive_each)(&receiver);
	inbox_close(inbox);
	shmbuf_writer_abort(receiver.writer); /* one that succeeded has been committed and closed */
	if (!err)
		remark(request, "received %s on '%s': %s, sent as %s",
		       counted(inbox->taken, "message").text, inbox->name,
		       size_text(inbox->size.decoded).text, size_text(inbox->size.stored).text);
	return err;
}

const struct command recv_command = {
	.name = "recv",
	.operands = "NAME",
	.summary = "listen on a channel, and save or add up its messages",
	.description =
		"Listens on the channel NAME until --count messages have come, or --senders senders "
		"have come and closed, or else until those that have connected so far have closed. "
		"Without -o it only lists the messages. One past the count is an error.\n"
		"--connect taps a broadcast instead: it connects as one more peer, and takes what "
		"the listener sends from then on, until that closes or --count messages have come.\n"
		"--reduce adds the messages up as they come, tensor by tensor, and needs --count or "
		"--senders. They must agree in names, shapes and dtypes. The result has the dtype "
		"that they had before encoding, or --dtype, and must fit it.\n"
		"Without --reduce or --numbered, only a .shmbuf file or '-' takes several messages. "
		"The file appears whole or not at all.\n"
		"If a message past --count is queued, recv fails and aborts the channel. With "
		"--reduce it then writes nothing, and otherwise it keeps the first N. With both "
		"--count and --senders, the senders must send exactly the count. --reduce also "
		"fails if messages come from more senders than --senders says. When a sender "
		"dies, recv takes what is already queued, and fails unless that meets --count.\n"
		"A reduction has the first message's metadata and plain values, and a tie that "
		"is in every message stays one. Floats are added in float32, or in float64 if "
		"they are that, in the order of arrival. Integers are added exactly, and their "
		"mean is rounded to nearest even. An integer out of range, a sum of bools above "
		"1 and a float that overflows are errors, while a NaN or an infinity in an input "
		"carries through. Each input goes back to its sender once it is added. A large "
		"one waits up to half a second, so that one pass adds several.",
	.examples = "shmbuf recv grads --count 4 --reduce mean -o mean.safetensors\n"
		    "shmbuf recv batches --senders 2 --numbered -o batch.npy\n"
		    "shmbuf recv weights --connect --count 1 -o weights.safetensors",
	.fewest_operands = 1,
	.most_operands = 1,
	.first_operand = OPERAND_CHANNEL,
	.options = {
		{ OPTION_COUNT, "take N messages, from any number of senders" },
		{ OPTION_SENDERS, "take every message of N senders" },
		{ OPTION_CONNECT, "tap the listener on NAME, and do not listen" },
		{ OPTION_REDUCE, "keep only their sum or mean" },
		{ OPTION_OUTPUT, "write to FILE, or with '-' to standard output" },
		{ OPTION_NUMBERED, "write a file for each message: x.0.npy, x.1.npy, ..." },
		{ OPTION_CODEC, "encode the output with this" },
		{ OPTION_BASE, "what each delta that comes applies to, and what --codec delta encodes against" },
		{ OPTION_SHARD_SIZE, "write a folder of shards of at most this size, such as 5GB" },
		{ OPTION_DTYPE, "give the output this dtype" },
		{ OPTION_FORMAT, "write shmbuf, safetensors, npy or nd4j, whatever FILE is called" },
		{ OPTION_DEVICE, "decode and add up on GPU N" },
		{ OPTION_TIMEOUT, "give up when no message comes for S seconds" },
		{ OPTION_KEEP_GOING, "only warn when a sender dies" },
		{ OPTION_VERBOSE, "report what was done, also when not on a terminal" },
	},
	.run = run_recv,
};
