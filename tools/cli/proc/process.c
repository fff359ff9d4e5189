#include "tools/cli/proc/process.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#define MEMFD "/memfd:"
#define DELETED " (deleted)"

/* From the kernel's sched.h. */
#define PF_FORKNOEXEC 0x40
#define PF_KTHREAD 0x200000

#define RECORDS_PER_READ 128
#define KNOWN_DESCRIPTORS 1024

bool process_read_identity(struct process *process)
{
	char text[512];
	unsigned flags;

	if (!read_text(text, sizeof(text), "/proc/%d/stat", process->pid))
		return false;

	const char *open = strchr(text, '('), *close = strrchr(text, ')');

	if (!open || !close ||
	    sscanf(close, ") %c %*d %*d %*d %*d %*d %u", &process->state, &flags) != 2)
		return false;
	snprintf(process->name, sizeof(process->name), "%.*s", (int)(close - open - 1), open + 1);
	process->never_executed = flags & PF_FORKNOEXEC;
	return !(flags & PF_KTHREAD) && process->state != 'Z' && process->state != 'X';
}

/* The process may have put anything at that number since, so opening it must do nothing else. */
static int open_descriptor(int folder, const char *path)
{
	return openat(folder, path, O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
}

static int open_memfd(int pid, int fd, uint64_t inode)
{
	int own = fd < 0 ? -1
			 : open_descriptor(AT_FDCWD, short_format("/proc/%d/fd/%d", pid, fd).text);
	struct stat info;

	if (own < 0 || (!fstat(own, &info) && S_ISREG(info.st_mode) && info.st_ino == inode))
		return own;
	close(own);
	return -1;
}

int hold_open(const struct hold *hold)
{
	return open_memfd(hold->process->pid, hold->fd, hold->id);
}

static bool read_records(int fd, struct status_record *out, size_t first, size_t count)
{
	ssize_t size = (ssize_t)(count * sizeof(*out));

	return pread(fd, out, size, (off_t)(first * sizeof(*out))) == size;
}

/*
 * One read copies bytes in no promised order. Unless two reads agree, the states are therefore read
 * before the one that is kept, and after it.
 */
static bool read_steady_records(int fd, struct status_record *out, size_t first, size_t count)
{
	struct status_record around[RECORDS_PER_READ];
	uint32_t states[RECORDS_PER_READ];

	if (!read_records(fd, around, first, count) || !read_records(fd, out, first, count))
		return false;
	if (!memcmp((char *)around, (char *)out, count * sizeof(*out)))
		return true;
	for (size_t i = 0; i < count; i++)
		states[i] = around[i].state;
	if (!read_records(fd, around, first, count))
		return false;
	for (size_t i = 0; i < count; i++)
		atomic_init(&out[i].state,
			    around[i].state == states[i] ? states[i] : STATUS_UNUSED);
	return true;
}

bool process_record_stands(const struct process *process, const struct status_record *record)
{
	size_t index = record - process->records.items;
	const struct page *page = &process->pages.items[process->pages.count - 1];
	struct status_record now;

	while (page->first > index)
		page--;

	int fd = open_memfd(process->pid, page->fd, page->inode);
	bool stands = fd >= 0 && read_records(fd, &now, index - page->first, 1) &&
		      now.state == record->state;

	if (fd >= 0)
		close(fd);
	return stands;
}

static bool follow(const struct process *process, uint32_t first, uint32_t *index,
		   enum status_kind kind)
{
	if (*index >= process->records.count - first)
		return false;
	*index += first;
	return is_kind(&process->records.items[*index], kind);
}

#define TERMINATE(text) ((text)[sizeof(text) - 1] = '\0')

/* Nothing in a page is trusted. */
static bool check_record(const struct process *process, uint32_t first,
			 struct status_record *record)
{
	switch (STATUS_KIND(record->state)) {
	case STATUS_POOL:
		TERMINATE(record->pool.label);
		return true;
	case STATUS_SEGMENT:
		record->segment.live = MIN(record->segment.live, record->segment.size);
		if (record->segment.pool &&
		    !follow(process, first, &record->segment.pool, STATUS_POOL))
			record->segment.pool = 0;
		return true;
	case STATUS_BUFFER:
		TERMINATE(record->buffer.name);
		return follow(process, first, &record->buffer.segment, STATUS_SEGMENT) &&
		       record->buffer.rank <= SHMBUF_MAX_RANK;
	case STATUS_CHANNEL:
		TERMINATE(record->channel.name);
		return record->channel.mode <= SHMBUF_LATEST &&
		       record->channel.waiting <= WAITING_FOR_PEERS;
	case STATUS_LINK:
		return follow(process, first, &record->link.channel, STATUS_CHANNEL);
	default:
		return false;
	}
}

static void add_records(struct process *process, int fd, size_t count)
{
	size_t first = process->records.count;
	struct status_record *records = process->records.items =
		allocated(reallocarray(process->records.items, first + count, sizeof(*records)));

	atomic_init(&records[first].state, STATUS_UNUSED);
	for (size_t done = 1; done < count; done += RECORDS_PER_READ)
		if (!read_steady_records(fd, records + first + done, done,
					 MIN(count - done, RECORDS_PER_READ)))
			return;
	process->records.count += count;
	for (size_t i = first; i < first + count; i++)
		if (!check_record(process, first, &records[i]))
			atomic_init(&records[i].state, STATUS_UNUSED);
}

static void read_page(struct process *process, int folder, const char *number)
{
	int fd = open_descriptor(folder, number);
	struct status_header header;
	struct stat info;

	if (fd < 0)
		return;

	/* With no magic yet, it is still being made. */
	bool ready = !fstat(fd, &info) && pread(fd, &header, sizeof(header), 0) == sizeof(header) &&
		     header.magic == STATUS_MAGIC;

	FOR_EACH(page, process->pages)
		ready = ready && page->inode != info.st_ino;
	if (ready && (header.version != STATUS_VERSION || !header.records ||
		      header.records > STATUS_MAX_RECORDS)) {
		process->visibility = PROCESS_OTHER_VERSION;
	} else if (ready) {
		APPEND(process->pages,
		       (struct page){ atoi(number), info.st_ino, process->records.count });
		add_records(process, fd, header.records);
		process->untracked += header.untracked;
		process->unrecorded |= header.unrecorded;
		for (int kind = 0; kind < COPY_KINDS; kind++)
			process->copied[kind] += header.copied[kind];
	}
	close(fd);
}

static void read_descriptor(struct process *process, int folder, const char *number)
{
	char target[64];
	ssize_t length = readlinkat(folder, number, target, sizeof(target) - 1);
	struct stat info;

	if (length < 0 && errno == EACCES)
		process->visibility = PROCESS_DENIED;
	target[MAX(length, 0)] = '\0';
	if (starts_with(target, "socket:"))
		APPEND(process->sockets, atoi(number));
	else if (!strcmp(target, MEMFD STATUS_NAME DELETED))
		read_page(process, folder, number);
	else if (!strcmp(target, MEMFD QUEUE_NAME DELETED) && !fstatat(folder, number, &info, 0))
		APPEND(process->holds, (struct hold){ SEEN_QUEUE, info.st_ino, info.st_blocks * 512,
						      atoi(number) });
}

/* A busy process has more of these than of any other, and its page has said what they are. */
static void mark_segment_descriptors(const struct process *process, bool known[KNOWN_DESCRIPTORS])
{
	FOR_EACH_RECORD(record, process, STATUS_SEGMENT) {
		if ((uint32_t)record->segment.fd < KNOWN_DESCRIPTORS)
			known[record->segment.fd] = true;
	}
}

/* Gives how many there are. */
static size_t read_descriptors(struct process *process)
{
	int folder = open(short_format("/proc/%d/fd", process->pid).text,
			  O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	_Alignas(struct dirent64) char entries[8192];
	bool known[KNOWN_DESCRIPTORS] = { 0 };
	size_t count = 0;

	if (folder < 0) {
		if (errno == EACCES || errno == EPERM)
			process->visibility = PROCESS_DENIED;
		return 0;
	}
	for (ssize_t size; process->visibility != PROCESS_DENIED &&
			   (size = getdents64(folder, entries, sizeof(entries))) > 0;) {
		for (const struct dirent64 *entry = (void *)entries; (char *)entry < entries + size;
		     entry = (void *)((char *)entry + entry->d_reclen)) {
			size_t pages = process->pages.count, fd = atoi(entry->d_name);

			if (entry->d_name[0] == '.' || (fd < KNOWN_DESCRIPTORS && known[fd]))
				continue;
			read_descriptor(process, folder, entry->d_name);
			if (process->pages.count > pages)
				mark_segment_descriptors(process, known);
			count++;
		}
	}
	close(folder);
	return count;
}

static bool cut_suffix(char *text, const char *suffix)
{
	size_t length = strlen(text), kept = length - MIN(length, strlen(suffix));

	if (strcmp(text + kept, suffix) != 0)
		return false;
	text[kept] = '\0';
	return true;
}

static void read_mapping(struct process *process, char *line)
{
	struct hold hold = { .fd = -1 };
	uint64_t start, end, offset;
	int path_at = 0;

	if (sscanf(line, "%" SCNx64 "-%" SCNx64 " %*s %" SCNx64 " %*s %" SCNu64 " %n", &start, &end,
		   &offset, &hold.id, &path_at) != 4)
		return;

	char *path = line + path_at;

	cut_suffix(path, "\n");
	hold.removed = cut_suffix(path, DELETED);
	hold.size = offset + end - start;
	if (!strcmp(path, MEMFD SEGMENT_NAME))
		hold.kind = SEEN_SEGMENT;
	else if (!strcmp(path, MEMFD QUEUE_NAME))
		hold.kind = SEEN_QUEUE;
	else if (cut_suffix(path, ".shmbuf"))
		hold.kind = SEEN_ENTRY;
	else
		return;
	if (hold.kind == SEEN_ENTRY)
		hold.path = format_text("%s", path);
	APPEND(process->holds, hold);
}

static void read_mappings(struct process *process)
{
	FILE *maps = fopen(short_format("/proc/%d/maps", process->pid).text, "re");
	char *line = NULL;
	size_t capacity;

	if (!maps)
		return;
	while (getline(&line, &capacity, maps) > 0)
		if (strstr(line, "shmbuf"))
			read_mapping(process, line);
	free(line);
	fclose(maps);
}

/* Gives their memory to the next process that is read, which then takes no page faults. */
static void drop_trailing_buffers(struct process *process)
{
	struct status_record *records = process->records.items;
	size_t count = process->records.count;

	while (count > 1 && (is_kind(&records[count - 1], STATUS_BUFFER) ||
			     is_kind(&records[count - 1], STATUS_UNUSED)))
		count--;
	process->records.items = allocated(reallocarray(records, count, sizeof(*records)));
	process->records.count = count;
}

static void add_segment_holds(struct process *process, enum detail detail)
{
	if (!process->records.count)
		return;

	uint64_t *in_hand = allocated(calloc(process->records.count, sizeof(*in_hand)));

	FOR_EACH_RECORD(record, process, STATUS_BUFFER) {
		if (record->buffer.role == ROLE_HELD)
			in_hand[record->buffer.segment] +=
				round_up(MAX(record->buffer.size, 1), SHMBUF_ALIGNMENT);
	}
	if (detail == WITHOUT_BUFFERS)
		drop_trailing_buffers(process);
	FOR_EACH_RECORD(record, process, STATUS_SEGMENT) {
		const struct status_segment *segment = &record->segment;

		APPEND(process->holds,
		       (struct hold){ SEEN_SEGMENT, segment->id, segment->size, segment->fd,
				      .segment = segment,
				      .in_hand = in_hand[record - process->records.items] });
	}
	free(in_hand);
}

/* One that sleeps on all its channels has read its sockets. */
static void count_queued_fds(struct process *process)
{
	static const char key[] = "scm_fds:";
	bool may_lag = false;

	FOR_EACH_RECORD(record, process, STATUS_CHANNEL)
		may_lag |= !record->channel.waiting || process_is_stopped(process);
	for (size_t i = 0; may_lag && i < process->sockets.count; i++) {
		char text[256];

		read_text(text, sizeof(text), "/proc/%d/fdinfo/%d", process->pid,
			  process->sockets.items[i]);
		if (strstr(text, key))
			process->queued_fds += strtoull(strstr(text, key) + strlen(key), NULL, 10);
	}
}

/* Mappings are slow to list, so they are read only where the page says, or a fork left none. */
void process_read(struct process *process, enum detail detail)
{
	if (!read_descriptors(process) && process->visibility != PROCESS_DENIED)
		return;
	if (!process_read_identity(process)) {
		process->visibility = PROCESS_UNRELATED;
		return;
	}
	if (process->visibility == PROCESS_DENIED)
		return;
	add_segment_holds(process, detail);
	count_queued_fds(process);
	if (process->pages.count ? process->unrecorded : process->never_executed)
		read_mappings(process);
	if (!process->visibility && (process->pages.count || process->holds.count))
		process->visibility = PROCESS_SEEN;
}

void process_release(struct process *process)
{
	FOR_EACH(hold, process->holds)
		free(hold->path);
	free(process->holds.items);
	free(process->records.items);
	free(process->pages.items);
	free(process->sockets.items);
}

json_t *describe_process(const struct process *process, int pid)
{
	json_t *row = json_object();

	pid = process ? process->pid : pid;
	put(row, "pid", pid > 0 ? json_integer(pid) : json_null());
	put(row, "name", process ? json_text(process->name) : json_null());
	return row;
}
