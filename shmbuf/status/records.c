/* Copies another process's status records, and turns them into the public structs. */
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/status/snapshot.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RECORDS_PER_READ 128

/* A reader would take one layout for another, and so a label for a device. */
_Static_assert(STATUS_VERSION == 2 && sizeof(struct status_pool) == 96 &&
		       sizeof(struct status_segment) == 96 && sizeof(struct status_buffer) == 248 &&
		       sizeof(struct status_channel) == 216 && sizeof(struct status_link) == 88 &&
		       sizeof(struct status_rank) == 248 && sizeof(struct status_queue_wait) == 24,
	       "a change to a record needs a new STATUS_VERSION");

#define COPY_TEXT(to, from) memcpy(to, from, strnlen(from, MIN(sizeof(to), sizeof(from)) - 1))

static bool read_records(int fd, struct status_record *out, size_t first, size_t count)
{
	ssize_t size = (ssize_t)(count * sizeof(*out));

	return pread(fd, out, size, (off_t)(first * sizeof(*out))) == size;
}

/*
 * The reader's side of the sequence lock of status_show() and status_hide(). A read copies bytes in
 * no promised order, so the states are read before the copy that is kept and, unless the two reads
 * agree, after it. A record whose state changed is dropped.
 */
static bool read_stable_records(int fd, struct status_record *out, size_t first, size_t count)
{
	struct status_record other[RECORDS_PER_READ];
	uint32_t states[RECORDS_PER_READ];

	if (!read_records(fd, other, first, count) || !read_records(fd, out, first, count))
		return false;
	if (!memcmp((char *)other, (char *)out, count * sizeof(*out)))
		return true;
	for (size_t i = 0; i < count; i++)
		states[i] = other[i].state;
	if (!read_records(fd, other, first, count))
		return false;
	for (size_t i = 0; i < count; i++)
		atomic_init(&out[i].state, other[i].state == states[i] ? states[i] : STATUS_UNUSED);
	return true;
}

int page_copy(struct page *page, int fd, struct shmbuf_status *status)
{
	struct status_header header;

	if (pread(fd, &header, sizeof(header), 0) != sizeof(header) || header.magic != STATUS_MAGIC)
		return -ENODATA;
	if (header.version != STATUS_VERSION || !header.records ||
	    header.records > STATUS_MAX_RECORDS)
		return -EPROTO;
	page->records = malloc(header.records * sizeof(*page->records));
	if (!page->records)
		return -ENOMEM;
	atomic_init(&page->records[0].state, STATUS_UNUSED);
	for (size_t done = 1; done < header.records; done += RECORDS_PER_READ)
		if (!read_stable_records(fd, page->records + done, done,
					 MIN(header.records - done, RECORDS_PER_READ)))
			return -ENODATA;
	page->count = header.records;
	page->unrecorded = header.unrecorded;
	status->untracked += header.untracked;
	status->copied.host_to_host += header.copied[COPY_HOST_TO_HOST];
	status->copied.host_to_device += header.copied[COPY_HOST_TO_DEVICE];
	status->copied.device_to_host += header.copied[COPY_DEVICE_TO_HOST];
	status->copied.device_to_device += header.copied[COPY_DEVICE_TO_DEVICE];
	return 0;
}

/* Nothing in a page is trusted: a record that makes no sense is left out. */
struct decoder {
	struct shmbuf_status *status;
	const struct page *page;
	void **objects; /* what each record of the page became, or NULL */
};

#define NEXT_ITEM(list) (&(list).items[(list).count++])

static void *object_at(const struct decoder *decoder, uint32_t index, enum status_kind kind)
{
	const struct page *page = decoder->page;

	if (index >= page->count || STATUS_KIND(page->records[index].state) != kind)
		return NULL;
	return decoder->objects[index];
}

static void *decode_pool(const struct decoder *decoder, uint32_t index)
{
	const struct status_pool *from = &decoder->page->records[index].pool;
	struct shmbuf_status_pool *pool = NEXT_ITEM(decoder->status->pools);

	*pool = (struct shmbuf_status_pool){ decoder->page->first + index, from->device,
					     from->budget, from->cache_limit,
					     .dropped = from->dropped };
	COPY_TEXT(pool->label, from->label);
	return pool;
}

static void *decode_segment(const struct decoder *decoder, uint32_t index)
{
	const struct status_segment *from = &decoder->page->records[index].segment;
	struct shmbuf_status_segment *segment = NEXT_ITEM(decoder->status->segments);
	const struct shmbuf_status_pool *pool = object_at(decoder, from->pool, STATUS_POOL);

	*segment = (struct shmbuf_status_segment){
		/* One that waits for a GPU can outlive its pool, whose record is then reused. */
		.pool = pool && pool->device == from->device ? pool : NULL,
		.id = from->id,
		.size = from->size,
		.live = MIN(from->live, from->size),
		.huge = from->huge,
		.fd = from->fd,
		.device = from->device,
		.placement = from->placement,
		.node = from->node,
		.owner_pid = from->owner_pid,
		.retired = from->retired,
		.pinned = from->pinned,
		.released = MIN(from->released, from->size),
	};
	memcpy(segment->device_uuid, from->device_uuid, sizeof(segment->device_uuid));
	return segment;
}

/* Plain bytes, and a description that was caught in mid-change, become uint8. */
static void describe_tensor(struct shmbuf_status_buffer *buffer, const struct status_buffer *from)
{
	struct shmbuf_tensor *tensor = &buffer->tensor;

	if (!from->dtype ||
	    shmbuf_tensor_wrap(tensor, NULL, from->dtype, from->rank, from->shape)) {
		shmbuf_tensor_wrap(tensor, NULL, SHMBUF_UINT8, 1, &(int64_t){ from->size });
		return;
	}
	tensor->codec = from->codec;
	if (from->codec != SHMBUF_RAW)
		tensor->encoded_size = MIN(from->encoded_size, from->size);

	uint64_t bytes = shmbuf_tensor_nbytes(tensor);

	buffer->is_view = bytes && (from->encoded_size == STATUS_VIEW || bytes > from->size);
}

static void *decode_buffer(const struct decoder *decoder, uint32_t index)
{
	const struct status_record *record = &decoder->page->records[index];
	const struct status_buffer *from = &record->buffer;
	struct shmbuf_status_segment *segment = object_at(decoder, from->segment, STATUS_SEGMENT);

	if (!segment || from->role > ROLE_BORROWED || from->offset >= segment->size ||
	    from->size > segment->size - from->offset)
		return NULL;
	if (from->role == ROLE_HELD)
		segment->held += round_up(MAX(from->size, 1), SHMBUF_ALIGNMENT);
	if (!decoder->status->buffers.items)
		return NULL;

	struct shmbuf_status_buffer *buffer = NEXT_ITEM(decoder->status->buffers);

	*buffer = (struct shmbuf_status_buffer){ segment,
						 from->offset,
						 from->size,
						 from->since_ns,
						 from->role,
						 .record = decoder->page->first + index,
						 .generation = record->state };
	COPY_TEXT(buffer->name, from->name);
	describe_tensor(buffer, from);
	return buffer;
}

static void *decode_channel(const struct decoder *decoder, uint32_t index)
{
	const struct status_channel *from = &decoder->page->records[index].channel;

	if (from->mode > SHMBUF_LATEST || from->waiting > WAITING_FOR_PEERS)
		return NULL;

	struct shmbuf_status_channel *channel = NEXT_ITEM(decoder->status->channels);

	*channel = (struct shmbuf_status_channel){ decoder->page->first + index, from->mode,
						   from->waiting, from->since_ns, from->listener };
	COPY_TEXT(channel->name, from->name);
	return channel;
}

static void *decode_link(const struct decoder *decoder, uint32_t index)
{
	const struct status_link *from = &decoder->page->records[index].link;
	const struct shmbuf_status_channel *channel =
		object_at(decoder, from->channel, STATUS_CHANNEL);

	if (!channel)
		return NULL;

	struct shmbuf_status_link *link = NEXT_ITEM(decoder->status->links);

	*link = (struct shmbuf_status_link){
		.channel = channel,
		.id = from->id,
		.peer_pid = from->peer_pid,
		.depth = from->depth,
		.ended = from->ended,
		.sent = from->sent.messages,
		.sent_bytes = from->sent.bytes,
		.sent_decoded_bytes = from->sent.decoded_bytes,
		.received = from->received.messages,
		.received_bytes = from->received.bytes,
		.received_decoded_bytes = from->received.decoded_bytes,
		.skipped = MIN(from->skipped, from->sent.messages),
	};
	return link;
}

static void *decode_rank(const struct decoder *decoder, uint32_t index)
{
	const struct status_rank *from = &decoder->page->records[index].rank;

	if (from->size > SHMBUF_MAX_GROUP_SIZE || from->rank >= from->size)
		return NULL;

	struct shmbuf_status_rank *rank = NEXT_ITEM(decoder->status->ranks);

	*rank = (struct shmbuf_status_rank){
		.group = from->group,
		.rank = from->rank,
		.size = from->size,
		.calls = from->calls,
		.awaited = from->awaited & UINT64_MAX >> (64 - from->size),
		.since_ns = from->since_ns,
		.lost_rank = from->failed ? from->lost_rank % from->size : -1,
	};
	COPY_TEXT(rank->call, from->call);
	COPY_TEXT(rank->name, from->name);
	return rank;
}

static void *decode_queue_wait(const struct decoder *decoder, uint32_t index)
{
	const struct status_queue_wait *from = &decoder->page->records[index].queue_wait;

	if (from->waiting != SHMBUF_WAIT_MESSAGE && from->waiting != SHMBUF_WAIT_ROOM)
		return NULL;

	struct shmbuf_status_queue_wait *wait = NEXT_ITEM(decoder->status->queue_waits);

	*wait = (struct shmbuf_status_queue_wait){ from->queue, from->waiting, from->since_ns };
	return wait;
}

/* A record refers only to records of a lower kind, so the kinds are decoded in this order. */
static void *(*const decoders[])(const struct decoder *decoder, uint32_t index) = {
	[STATUS_POOL] = decode_pool,
	[STATUS_SEGMENT] = decode_segment,
	[STATUS_BUFFER] = decode_buffer,
	[STATUS_CHANNEL] = decode_channel,
	[STATUS_LINK] = decode_link,
	[STATUS_RANK] = decode_rank,
	[STATUS_QUEUE_WAIT] = decode_queue_wait,
};

static void *allocate_items(size_t count, size_t size, bool *failed)
{
	void *items = count ? malloc(count * size) : NULL;

	*failed |= count && !items;
	return items;
}

#define ALLOCATE(list, count) ((list).items = allocate_items(count, sizeof(*(list).items), &failed))

int pages_decode(struct shmbuf_status *status, unsigned flags)
{
	size_t counts[UINT8_MAX + 1] = { 0 }, longest = 0;
	bool failed = false;

	for (const struct page *page = status->storage; page; page = page->next) {
		longest = MAX(longest, page->count);
		for (uint32_t i = 0; i < page->count; i++)
			counts[STATUS_KIND(page->records[i].state)]++;
	}
	ALLOCATE(status->pools, counts[STATUS_POOL]);
	ALLOCATE(status->segments, counts[STATUS_SEGMENT]);
	ALLOCATE(status->buffers, flags & SHMBUF_STATUS_BUFFERS ? counts[STATUS_BUFFER] : 0);
	ALLOCATE(status->channels, counts[STATUS_CHANNEL]);
	ALLOCATE(status->links, counts[STATUS_LINK]);
	ALLOCATE(status->ranks, counts[STATUS_RANK]);
	ALLOCATE(status->queue_waits, counts[STATUS_QUEUE_WAIT]);

	struct decoder decoder = { status, NULL, allocate_items(longest, sizeof(void *), &failed) };

	for (struct page *page = status->storage; page && !failed; page = page->next) {
		decoder.page = page;
		for (uint32_t kind = STATUS_POOL; kind < ARRAY_SIZE(decoders); kind++)
			for (uint32_t i = 0; i < page->count; i++)
				if (STATUS_KIND(page->records[i].state) == kind)
					decoder.objects[i] = decoders[kind](&decoder, i);
		free(page->records);
		page->records = NULL;
	}
	free(decoder.objects);
	return failed ? -ENOMEM : 0;
}

bool shmbuf_status_still_has(const struct shmbuf_status *status,
			     const struct shmbuf_status_buffer *buffer)
{
	const struct page *page = status->storage;
	struct status_record now;

	while (page && page->first > buffer->record)
		page = page->next;

	int fd = page ? shmbuf_status_open(status, page->fd, page->inode) : -1;

	if (fd < 0)
		return false;

	bool unchanged = read_records(fd, &now, buffer->record - page->first, 1) &&
			 now.state == buffer->generation;

	close(fd);
	return unchanged;
}
