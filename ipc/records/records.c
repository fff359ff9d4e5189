/*
 * Writing and reading record tables. A slot holds the offset of its record, which is the number of
 * parts and their sizes, as 64-bit words, and then the parts. A list's slots follow its records,
 * and a cache's precede them.
 *
 * Records are written with pwrite(), which reports a shortage where a store would raise SIGBUS.
 * Whatever is read from the file is checked before it becomes an address.
 */
#include "ipc/records/records.h"

#include "ipc/records/names.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"
#include "shmbuf/memory/headroom.h"
#include "shmbuf/memory/pool_config.h"
#include "shmbuf/memory/segment.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define RECORDS_MAGIC UINT64_C(0x3143455246554253) /* "SBUFREC1" */
#define WORD sizeof(uint64_t)
#define FIRST_OFFSET sizeof(struct record_table_header)
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

#define SLOT_EMPTY 0
#define SLOT_CLAIMED 1 /* being written, too large for the budget, or its writer has died */

/* A slot and the smallest record. */
#define SMALLEST_ENTRY (4 * WORD)

/* A cache is optional, so it leaves the program a quarter of all memory, up to this. */
#define LARGEST_RESERVE (4 * GIB)

/* A quarter of the mappings that Linux allows a process by default. */
#define MOST_MAPPED_PARTS 16384

static const char *const kind_names[] = { [RECORD_LIST] = "list", [RECORD_CACHE] = "cache" };

static _Atomic int mapped_parts;

/* Gathers small writes. After a failure it does nothing, and keeps the error. */
struct writer {
	int fd, err;
	uint64_t offset; /* of the next byte */
	char *buffer;
	size_t used, capacity;
};

/* Its descriptors are fd_own()'s, so a child that is forked meanwhile keeps nothing alive. */
struct record_builder {
	struct table_name name;
	uint32_t fork_stamp;
	uint64_t budget;
	struct writer writer;
	uint64_t *offsets;
	char buffer[128 * KIB];
};

/* ---- Writing ---- */

static int write_at(int fd, const void *data, uint64_t size, uint64_t offset)
{
	if (host_check_memfd_size(offset + size))
		return -ENOMEM;
	for (uint64_t done = 0; done < size;) {
		ssize_t count = TEMP_FAILURE_RETRY(
			pwrite(fd, (const char *)data + done, size - done, (off_t)(offset + done)));

		if (count < 0) {
			int err = fail_errno("cannot write %s to shared memory",
					     format_size(size).text);

			return err == -ENOSPC || err == -EFBIG ? -ENOMEM : err;
		}
		done += count;
	}
	return 0;
}

static int flush(struct writer *writer)
{
	if (!writer->err)
		writer->err = write_at(writer->fd, writer->buffer, writer->used,
				       writer->offset - writer->used);
	writer->used = 0;
	return writer->err;
}

static void write_bytes(struct writer *writer, const void *data, uint64_t size)
{
	if (size > writer->capacity - writer->used)
		flush(writer);
	if (writer->err || !size)
		return;
	if (size > writer->capacity) {
		writer->err = write_at(writer->fd, data, size, writer->offset);
	} else {
		memcpy(writer->buffer + writer->used, data, size);
		writer->used += size;
	}
	writer->offset += size;
}

static void write_padding(struct writer *writer, uint64_t alignment)
{
	static const char zeros[RECORD_PART_ALIGNMENT];

	write_bytes(writer, zeros, -writer->offset % alignment);
}

static void write_record(struct writer *writer, const struct iovec *parts, size_t count)
{
	write_bytes(writer, &(uint64_t){ count }, WORD);
	for (size_t i = 0; i < count; i++)
		write_bytes(writer, &(uint64_t){ parts[i].iov_len }, WORD);
	for (size_t i = 0; i < count; i++) {
		write_padding(writer, i ? RECORD_PART_ALIGNMENT : 1);
		write_bytes(writer, parts[i].iov_base, parts[i].iov_len);
	}
	write_padding(writer, WORD);
}

/* Where write_record() ends, if it begins at `start`. */
static uint64_t record_end(uint64_t start, const struct iovec *parts, size_t count)
{
	uint64_t end = start + (1 + count) * WORD;

	for (size_t i = 0; i < count; i++)
		end = round_up(end, i ? RECORD_PART_ALIGNMENT : 1) + parts[i].iov_len;
	return round_up(end, WORD);
}

/* The headroom is read once for each huge page. */
static bool enters_huge_page(uint64_t start, uint64_t end)
{
	return round_up(start, HUGE_PAGE) < end;
}

/*
 * A view of a huge page is several times quicker to map. Seeding one writes its first byte, so that
 * is left to the record which has the byte. No page is made that would reach past `limit`.
 */
static void commit_huge_pages(int fd, uint64_t start, uint64_t end, uint64_t limit)
{
	for (uint64_t at = round_up(start, HUGE_PAGE); at < end && at + HUGE_PAGE <= limit;
	     at += HUGE_PAGE) {
		/* A child with this mapping would keep a list from being sealed. */
		fork_block();

		char *page = mmap_aligned(HUGE_PAGE, MAP_SHARED, fd, at);

		if (page != MAP_FAILED) {
			memfd_commit_huge(fd, at, page);
			munmap(page, HUGE_PAGE);
		}
		fork_unblock();
	}
}

/* ---- Opening and closing ---- */

static int fail_damaged(void)
{
	return fail(EBADMSG, "the shared records are damaged");
}

static int map_file(int fd, enum record_table_kind kind, uint64_t size, void **data)
{
	if (kind == RECORD_CACHE)
		return memfd_map(fd, size, data, &(uint64_t){ 0 });

	/* Before Linux 6.7, a file that is sealed against writes has no shared mappings. */
	*data = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
	return *data == MAP_FAILED ? fail_to_map(size) : 0;
}

static int map_table(struct record_table *table)
{
	struct record_table_header header;
	int seals = fcntl(table->fd, F_GET_SEALS);
	struct stat info;
	void *data;

	if (seals < 0 || (seals & SEALS) != SEALS || fstat(table->fd, &info) ||
	    pread(table->fd, &header, sizeof(header), 0) != sizeof(header) ||
	    header.magic != RECORDS_MAGIC)
		return fail(EBADMSG, "descriptor %d has no records of this version of shmbuf",
			    table->fd);

	uint64_t size = info.st_size;

	if ((header.kind != RECORD_LIST && header.kind != RECORD_CACHE) ||
	    header.slots_offset > size || header.slots_offset % WORD ||
	    header.slot_count > (size - header.slots_offset) / WORD)
		return fail_damaged();

	int err = map_file(table->fd, header.kind, size, &data);

	if (err)
		return err;
	/* A core dump would commit the whole of a cache's budget. */
	madvise(data, size, MADV_DONTDUMP);
	table->kind = header.kind;
	table->length = header.length;
	table->slot_count = header.slot_count;
	table->size = size;
	table->header = data;
	table->slots = (_Atomic uint64_t *)((char *)data + header.slots_offset);
	return 0;
}

int record_table_attach(int fd, struct record_table **out)
{
	struct record_table *table = calloc(1, sizeof(*table));

	if (!table)
		return fail_alloc();
	table->fd = fd;

	int err = map_table(table);

	if (err) {
		free(table);
		return err;
	}
	fcntl(fd, F_SETFD, FD_CLOEXEC);
	*out = table;
	return 0;
}

static void builder_free(struct record_builder *builder)
{
	free(builder->offsets);
	free(builder);
}

void record_table_close(struct record_table *table)
{
	if (!table)
		return;
	if (table->header)
		munmap(table->header, table->size);
	if (!table->builder) {
		close(table->fd);
	} else if (!is_inherited(table->builder->fork_stamp)) {
		fd_close(table->fd);
		table_name_release(&table->builder->name, -1);
	}
	if (table->builder)
		builder_free(table->builder);
	free(table);
}

/* From here on, forked children keep the table. */
static int end_building(struct record_table *table)
{
	int err = map_table(table);

	if (err)
		return err;
	table_name_release(&table->builder->name, table->fd);
	fork_block();
	fd_disown(table->fd);
	builder_free(table->builder);
	table->builder = NULL;
	fork_unblock();
	return 0;
}

/* The seals come last: they tell a search by name that the table is whole. */
static int seal(struct record_table *table, const struct record_table_header *header)
{
	int err = write_at(table->fd, header, sizeof(*header), 0);

	if (err)
		return err;
	if (fcntl(table->fd, F_ADD_SEALS, SEALS | (header->kind == RECORD_LIST ? F_SEAL_WRITE : 0)))
		return fail_errno("cannot seal shared memory");
	return end_building(table);
}

static int find_or_create(struct record_table *table, enum record_table_kind kind, const char *name,
			  double timeout)
{
	struct table_name *names = &table->builder->name;
	int err = table_name_init(names, kind_names[kind], name);

	if (!err)
		err = table_name_find_or_claim(names, timeout, &table->fd);
	if (err)
		return err;
	if (table->fd < 0) {
		table->fd = OWNED_FD(memfd_create(names->file, MFD_CLOEXEC | MFD_ALLOW_SEALING));
		return table->fd < 0 ? fail_errno("cannot make shared memory") : 0;
	}
	err = end_building(table);
	if (!err && table->kind != kind)
		return fail(EINVAL, "the name '%s' is that of a %s, not a %s", name,
			    kind_names[table->kind], kind_names[kind]);
	return err;
}

static int open_table(enum record_table_kind kind, const char *name, double timeout,
		      struct record_table **out)
{
	struct record_table *table = calloc(1, sizeof(*table));
	struct record_builder *builder = malloc(sizeof(*builder));

	if (!table || !builder) {
		free(table);
		free(builder);
		return fail_alloc();
	}
	builder->fork_stamp = fork_stamp();
	builder->offsets = NULL;
	table->builder = builder;
	table->fd = -1;

	int err = find_or_create(table, kind, name, timeout);

	if (err) {
		record_table_close(table);
		return err;
	}
	*out = table;
	return 0;
}

/* ---- Lists ---- */

int record_list_open(const char *name, double timeout, struct record_table **out)
{
	struct shmbuf_pool_options limits;
	int err = pool_options_resolve(NULL, &limits);

	if (!err)
		err = open_table(RECORD_LIST, name, timeout, out);
	if (err || !(*out)->builder)
		return err;

	struct record_builder *builder = (*out)->builder;

	builder->budget = limits.budget;
	builder->writer = (struct writer){ .fd = (*out)->fd,
					   .offset = FIRST_OFFSET,
					   .buffer = builder->buffer,
					   .capacity = sizeof(builder->buffer) };
	return 0;
}

static int check_building(const struct record_table *table)
{
	if (!table->builder || is_inherited(table->builder->fork_stamp))
		return fail(EINVAL, "this process is not building the list");
	return 0;
}

int record_list_append(struct record_table *table, const struct iovec *parts, size_t count)
{
	struct record_builder *builder = table->builder;
	int err = check_building(table);

	if (err)
		return err;

	uint64_t start = builder->writer.offset, end = record_end(start, parts, count);
	uint64_t slots_size = (table->length + 1) * WORD;

	if (end + slots_size > builder->budget)
		return fail(ENOMEM, "the list needs %s, but its budget (SHMBUF_BUDGET) is %s",
			    format_size(end + slots_size).text, format_size(builder->budget).text);
	if (enters_huge_page(start, end)) {
		uint64_t size = MIN(round_up(end, HUGE_PAGE), builder->budget);

		err = host_check_headroom(size - start + slots_size);
		if (err)
			return fail_within(err, "the list has %s", format_size(start).text);
		if (size <= host_file_size_limit() && !ftruncate(table->fd, (off_t)size))
			commit_huge_pages(table->fd, start, end, size);
	}

	/* The capacity is the next power of two. */
	if (!(table->length & (table->length - 1))) {
		uint64_t *grown = reallocarray(builder->offsets, MAX(2 * table->length, 1), WORD);

		if (!grown)
			return fail_alloc();
		builder->offsets = grown;
	}
	builder->offsets[table->length++] = start;
	write_record(&builder->writer, parts, count);
	return builder->writer.err;
}

int record_list_finish(struct record_table *table)
{
	struct record_builder *builder = table->builder;
	int err = check_building(table);

	if (err)
		return err;

	struct record_table_header header = {
		.magic = RECORDS_MAGIC,
		.kind = RECORD_LIST,
		.length = table->length,
		.budget = builder->budget,
		.slots_offset = builder->writer.offset,
		.slot_count = table->length,
		.end = builder->writer.offset + table->length * WORD,
		.stored = table->length,
	};

	write_bytes(&builder->writer, builder->offsets, table->length * WORD);
	err = flush(&builder->writer);
	if (!err && ftruncate(table->fd, (off_t)header.end))
		err = fail_errno("cannot trim shared memory");
	return err ? err : seal(table, &header);
}

/* ---- Caches ---- */

/* The file is as long as the budget, but only the slots are committed. */
static int build_cache(struct record_table *table, uint64_t length, uint64_t budget)
{
	uint64_t most = MIN(headroom_read().total, host_file_size_limit());
	uint64_t size = MAX(MIN(budget, most), FIRST_OFFSET);
	uint64_t slot_count = MIN(length, (size - FIRST_OFFSET) / SMALLEST_ENTRY);
	struct record_table_header header = { .magic = RECORDS_MAGIC,
					      .kind = RECORD_CACHE,
					      .length = length,
					      .budget = budget,
					      .slots_offset = FIRST_OFFSET,
					      .slot_count = slot_count,
					      .end = FIRST_OFFSET + slot_count * WORD };
	int err = host_check_headroom(header.end);

	if (!err)
		err = host_check_memfd_size(size);
	if (err)
		return err;
	if (ftruncate(table->fd, (off_t)size))
		return fail(ENOMEM, "cannot make %s of shared memory: %m", format_size(size).text);
	err = memfd_commit(table->fd, 0, NULL, header.end);
	return err ? err : seal(table, &header);
}

int record_cache_open(const char *name, uint64_t length, uint64_t budget, double timeout,
		      struct record_table **out)
{
	struct record_table *table;
	int err = open_table(RECORD_CACHE, name, timeout, &table);

	if (err)
		return err;
	if (table->builder)
		err = build_cache(table, length, budget);
	else if (table->length != length)
		err = fail(EINVAL,
			   "the cache '%s' is of a dataset of length %" PRIu64
			   ", and this one has length %" PRIu64,
			   name, table->length, length);
	if (err) {
		record_table_close(table);
		return err;
	}
	*out = table;
	return 0;
}

bool record_cache_wants(const struct record_table *table, uint64_t index)
{
	return table->kind == RECORD_CACHE && index < table->slot_count &&
	       table->slots[index] == SLOT_EMPTY;
}

static int check_cache_headroom(uint64_t size)
{
	uint64_t reserve = MIN(headroom_read().total / 4, LARGEST_RESERVE);
	int err = host_check_headroom(size + reserve);

	return err ? fail_within(err, "with %s left for the program", format_size(reserve).text)
		   : 0;
}

/* Takes the bytes from `*start` to `*end`. */
static int allocate(struct record_table *table, const struct iovec *parts, size_t count,
		    uint64_t *start, uint64_t *end)
{
	*start = table->header->end;
	do {
		*end = record_end(*start, parts, count);
		if (*start > table->size || *end > table->size)
			return -ENOSPC;

		int err = enters_huge_page(*start, *end) ? check_cache_headroom(*end - *start) : 0;

		if (err)
			return err;
	} while (!atomic_compare_exchange_strong(&table->header->end, start, *end));
	return 0;
}

int record_cache_put(struct record_table *table, uint64_t index, const struct iovec *parts,
		     size_t count)
{
	char buffer[4 * KIB];
	uint64_t start, end;

	if (!record_cache_wants(table, index) ||
	    !atomic_compare_exchange_strong(&table->slots[index], &(uint64_t){ SLOT_EMPTY },
					    SLOT_CLAIMED))
		return -EEXIST;

	int err = allocate(table, parts, count, &start, &end);

	if (err == -ENOSPC)
		return err;
	if (!err) {
		struct writer writer = { table->fd, 0, start, buffer, 0, sizeof(buffer) };

		commit_huge_pages(table->fd, start, end, table->size);
		write_record(&writer, parts, count);
		err = flush(&writer);
	}
	/* Pairs with the load in record_find(), and orders the record's bytes before its offset. */
	atomic_store_explicit(&table->slots[index], err ? SLOT_EMPTY : start, memory_order_release);
	table->header->stored += !err;
	return err;
}

/* ---- Reading ---- */

static uint64_t word_at(const struct record_table *table, uint64_t offset)
{
	return atomic_load_explicit((_Atomic uint64_t *)table->header + offset / WORD,
				    memory_order_relaxed);
}

int record_find(const struct record_table *table, uint64_t index, struct record *out)
{
	if (index >= table->slot_count)
		return -ENOENT;

	/* Pairs with the store in record_cache_put(). */
	uint64_t offset = atomic_load_explicit(&table->slots[index], memory_order_acquire);

	if (offset == SLOT_EMPTY || offset == SLOT_CLAIMED)
		return -ENOENT;
	if (offset % WORD || offset > table->size - WORD)
		return fail_damaged();

	uint64_t count = word_at(table, offset);

	if (!count || count >= (table->size - offset) / WORD)
		return fail_damaged();
	*out = (struct record){ count, offset + WORD, offset + (1 + count) * WORD };
	return 0;
}

int record_next_part(const struct record_table *table, struct record *record, struct iovec *out)
{
	uint64_t size = word_at(table, record->size_offset), offset = record->part_offset;

	if (offset > table->size || size > table->size - offset)
		return fail_damaged();
	*out = (struct iovec){ (char *)table->header + offset, size };
	*record = (struct record){ record->parts_left - 1, record->size_offset + WORD,
				   round_up(offset + size, RECORD_PART_ALIGNMENT) };
	return 0;
}

void *record_part_map(const struct record_table *table, struct iovec part)
{
	uint64_t offset = (char *)part.iov_base - (char *)table->header;
	uint64_t lead = offset % getpagesize();

	if (mapped_parts >= MOST_MAPPED_PARTS)
		return NULL;

	char *pages = mmap(NULL, lead + part.iov_len, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_NORESERVE, table->fd, (off_t)(offset - lead));

	if (pages == MAP_FAILED)
		return NULL;
	mapped_parts++;
	return pages + lead;
}

void record_part_unmap(void *data, size_t size)
{
	size_t lead = (uintptr_t)data % getpagesize();

	munmap((char *)data - lead, lead + size);
	mapped_parts--;
}
