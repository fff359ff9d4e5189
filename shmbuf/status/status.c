/* This process's status page, and the allocation of its records. */
#include "shmbuf/status/status.h"

#include "shmbuf/base/deadline.h"
#include "shmbuf/base/host.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define PAGE_BYTES ((size_t)STATUS_MAX_RECORDS * STATUS_RECORD_SIZE)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct status_record *_Atomic records;
static uint32_t first_unused;

/* Holds the counters until there is a page. A process that shares nothing never gets one. */
static struct status_header early_header;

/* Not in `early_header`: another fork handler may set it before the one below clears that. */
static bool maps_unrecorded;

ON_FORK_CHILD(leave_parents_page)
{
	if (records)
		munmap(records, PAGE_BYTES);
	records = NULL;
	first_unused = 0;
	early_header = (struct status_header){ 0 };
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static struct status_header *header(void)
{
	return records ? (struct status_header *)records : &early_header;
}

/* Under `ulimit -f` the file is shorter than its mapping, and committing past its end fails. */
static void open_page(void)
{
	uint64_t size = MIN(PAGE_BYTES, host_file_size_limit() & -(uint64_t)getpagesize());
	void *page = MAP_FAILED;

	fork_block();
	int fd = size ? memfd_create_sealed(STATUS_NAME, size) : -1;

	if (fd >= 0 && !memfd_commit(fd, 0, NULL, getpagesize()))
		page = mmap(NULL, PAGE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (page == MAP_FAILED) {
		fd_close(fd);
	} else {
		madvise(page, PAGE_BYTES, MADV_DONTDUMP);
		early_header.version = STATUS_VERSION;
		early_header.records = 1;
		early_header.unrecorded = maps_unrecorded;
		early_header.magic = STATUS_MAGIC;
		memcpy(page, &early_header, sizeof(early_header));
		records = page;
	}
	fork_unblock();
}

static bool can_add_record(void)
{
	if (!records || header()->records >= STATUS_MAX_RECORDS)
		return false;

	struct status_record *next = &records[header()->records];

	return (uintptr_t)next % getpagesize() || !memfd_commit_mapped(next, getpagesize());
}

static struct status_record *take_record(void)
{
	if (!records)
		open_page();
	if (first_unused) {
		struct status_record *record = &records[first_unused];

		first_unused = record->next_unused;
		memset(record->bytes, 0, sizeof(record->bytes));
		return record;
	}
	if (can_add_record())
		return &records[header()->records++];

	struct status_record *record = calloc(1, sizeof(*record));

	header()->untracked += record != NULL;
	return record;
}

struct status_record *status_claim(void)
{
	pthread_mutex_lock(&lock);
	struct status_record *record = take_record();

	pthread_mutex_unlock(&lock);
	return record;
}

uint32_t status_index(const struct status_record *record)
{
	uintptr_t offset = (uintptr_t)record - (uintptr_t)records;

	return records && offset < PAGE_BYTES ? offset / STATUS_RECORD_SIZE : 0;
}

void status_free(struct status_record *record)
{
	if (!record)
		return;
	pthread_mutex_lock(&lock);
	if (status_index(record)) {
		status_hide(record);
		record->next_unused = first_unused;
		first_unused = status_index(record);
	} else {
		header()->untracked--;
		free(record);
	}
	pthread_mutex_unlock(&lock);
}

void status_queue_wait_begin(struct status_wait *wait, int queue_fd, enum shmbuf_wait what)
{
	struct stat info;

	if ((wait->record && !is_inherited(wait->fork_stamp)) || fstat(queue_fd, &info))
		return;
	*wait = (struct status_wait){ status_claim(), fork_stamp() };
	if (!wait->record)
		return;
	wait->record->queue_wait = (struct status_queue_wait){ info.st_ino, now_ns(), what };
	status_show(wait->record, STATUS_QUEUE_WAIT);
}

void status_note_inherited(void)
{
	maps_unrecorded = true;
}

void status_note_unrecorded(void)
{
	pthread_mutex_lock(&lock);
	maps_unrecorded = true;
	if (!records)
		open_page();
	header()->unrecorded = true;
	pthread_mutex_unlock(&lock);
}

void status_count_copy(enum status_copy kind, uint64_t bytes)
{
	atomic_fetch_add_explicit(&header()->copied[kind], bytes, memory_order_relaxed);
}

uint64_t status_copied(enum status_copy kind)
{
	return header()->copied[kind];
}
