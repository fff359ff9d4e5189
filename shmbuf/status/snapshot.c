/* Finds, through /proc, the status pages and other shared memory of a process, or of all. */
#include "shmbuf/status/snapshot.h"

#include "shmbuf/base/deadline.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MEMFD(name) "/memfd:" name DELETED
#define DELETED " (deleted)"

/* From the kernel's sched.h. */
#define PF_FORKNOEXEC 0x40
#define PF_KTHREAD 0x200000

/* A segment's descriptor is skipped without a system call if it is below this. */
#define TRACKED_FDS 1024

/* A process may have put anything at a descriptor, so opening that must have no side effect. */
#define OPEN_FLAGS (O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)

/* Adds a zeroed item to a list, or yields NULL. The capacity is the next power of two. */
#define ADD_ITEM(list) add_item((void **)&(list).items, &(list).count, sizeof(*(list).items))

static void *add_item(void **items, size_t *count, size_t size)
{
	char *grown =
		*count & (*count - 1) ? *items : reallocarray(*items, MAX(2 * *count, 1), size);

	if (!grown)
		return NULL;
	*items = grown;
	return memset(grown + size * (*count)++, 0, size);
}

/* Opens /proc/PID/NAME, with `number` for a "%d" in NAME. */
static int open_in_proc(pid_t pid, const char *name, int number, int flags)
{
	char path[64];
	int length = snprintf(path, sizeof(path), "/proc/%d/", pid);

	snprintf(path + length, sizeof(path) - length, name, number);
	return open(path, OPEN_FLAGS | flags);
}

/* Reads the start of `fd` as a string, which is empty after any failure, and closes it. */
static void read_and_close(int fd, char *text, size_t size)
{
	ssize_t length = fd < 0 ? 0 : read(fd, text, size - 1);

	text[MAX(length, 0)] = '\0';
	if (fd >= 0)
		close(fd);
}

/*
 * Once the main thread has ended, only the others show the process's files. Returns one of them,
 * whose id works in /proc as a pid does, or 0.
 */
static pid_t other_thread(pid_t pid)
{
	char path[32];
	struct stat info;
	pid_t found = 0;

	snprintf(path, sizeof(path), "/proc/%d/task", pid);

	DIR *folder = stat(path, &info) || info.st_nlink <= 3 ? NULL : opendir(path);

	if (!folder)
		return 0;
	for (const struct dirent *entry = readdir(folder); entry && !found; entry = readdir(folder))
		found = atoi(entry->d_name) == pid ? 0 : atoi(entry->d_name);
	closedir(folder);
	return found;
}

int shmbuf_status_open(const struct shmbuf_status *status, int fd, uint64_t id)
{
	int own = open_in_proc(status->pid, "fd/%d", fd, 0);
	int code = errno;
	pid_t thread = own < 0 ? other_thread(status->pid) : 0;
	struct stat info;

	errno = code;
	if (thread)
		own = open_in_proc(thread, "fd/%d", fd, 0);
	if (own < 0 && errno != ENOENT && errno != ENXIO)
		return fail_errno("cannot open descriptor %d of process %d", fd, status->pid);
	if (own >= 0 && !fstat(own, &info) && S_ISREG(info.st_mode) && info.st_ino == id)
		return own;
	if (own >= 0)
		close(own);
	return fail(ESTALE, "process %d has no descriptor for that memory", status->pid);
}

/* The state of reading one process. Its functions return a negative errno, and no sentence. */
struct scan {
	struct shmbuf_status *status;
	pid_t thread; /* that shows its files */
	bool is_segment[TRACKED_FDS];
	SHMBUF_STATUS_LIST(int) sockets, segments; /* descriptors; the segments only in part */
	bool forked;				   /* and has not called exec since */
};

static int read_identity(struct scan *scan)
{
	struct shmbuf_status *status = scan->status;
	char text[512], state;
	unsigned flags;

	read_and_close(open_in_proc(status->pid, "stat", 0, 0), text, sizeof(text));

	const char *first = strchr(text, '('), *last = strrchr(text, ')');

	if (!first || !last || sscanf(last, ") %c %*d %*d %*d %*d %*d %u", &state, &flags) != 2)
		return -ESRCH;
	snprintf(status->name, sizeof(status->name), "%.*s", (int)(last - first - 1), first + 1);
	status->stopped = state == 'T' || state == 't';
	scan->forked = flags & PF_FORKNOEXEC;
	if (flags & PF_KTHREAD)
		return -ESRCH;
	return (state == 'Z' || state == 'X') && !other_thread(status->pid) ? -ESRCH : 0;
}

static int add_page(struct scan *scan, int fd, int number, uint64_t inode)
{
	struct page *last = scan->status->storage, *page;

	for (page = last; page; page = page->next)
		if (page->inode == inode)
			return 0;
	page = malloc(sizeof(*page));
	if (!page)
		return -ENOMEM;
	*page = (struct page){ last, number, inode, last ? last->first + last->count : 0 };
	scan->status->storage = page;

	int err = page_copy(page, fd, scan->status);

	/* Most descriptors of a busy process are segments, whose links then need not be read. */
	for (uint32_t i = 0; i < page->count; i++)
		if (STATUS_KIND(page->records[i].state) == STATUS_SEGMENT &&
		    (uint32_t)page->records[i].segment.fd < TRACKED_FDS)
			scan->is_segment[page->records[i].segment.fd] = true;
	return err == -ENODATA ? 0 : err;
}

static int read_page(struct scan *scan, int folder, const char *number)
{
	struct stat info;

	/* A read-only descriptor is that of a reader like us, and the page is another process's. */
	if (fstatat(folder, number, &info, AT_SYMLINK_NOFOLLOW) || !(info.st_mode & S_IWUSR))
		return 0;

	int fd = openat(folder, number, OPEN_FLAGS);

	if (fd < 0)
		return errno == EMFILE || errno == ENFILE ? -errno : 0;

	int err = fstat(fd, &info) ? 0 : add_page(scan, fd, atoi(number), info.st_ino);

	close(fd);
	return err;
}

static int add_file(struct scan *scan, struct shmbuf_status_file file)
{
	struct shmbuf_status_file *added = ADD_ITEM(scan->status->files);

	if (!added) {
		free(file.path);
		return -ENOMEM;
	}
	*added = file;
	return 0;
}

static bool cut_suffix(char *text, const char *suffix)
{
	size_t length = strlen(text), kept = length - MIN(length, strlen(suffix));

	if (strcmp(text + kept, suffix) != 0)
		return false;
	text[kept] = '\0';
	return true;
}

/* `name` is what follows RECORDS_NAME and its colon in the descriptor's target. */
static int add_dataset(struct scan *scan, int folder, const char *number, char *name)
{
	const char *key_end = strchr(name, ':');
	struct stat info;

	if (!key_end || !cut_suffix(name, DELETED) || fstatat(folder, number, &info, 0))
		return 0;

	struct shmbuf_status_file file = { SHMBUF_SHARED_DATASET, atoi(number), info.st_ino,
					   info.st_blocks * S_BLKSIZE, strdup(key_end + 1) };

	return file.path ? add_file(scan, file) : -ENOMEM;
}

static int read_descriptor(struct scan *scan, int folder, const char *number)
{
	static const char records[] = "/memfd:" RECORDS_NAME ":";
	char target[288] = "";
	struct stat info;

	if (readlinkat(folder, number, target, sizeof(target) - 1) < 0)
		return errno == EACCES ? -EACCES : 0;
	if (!strcmp(target, MEMFD(STATUS_NAME)))
		return read_page(scan, folder, number);
	if (!strcmp(target, MEMFD(QUEUE_NAME)) && !fstatat(folder, number, &info, 0))
		return add_file(scan, (struct shmbuf_status_file){ SHMBUF_SHARED_QUEUE,
								   atoi(number), info.st_ino,
								   info.st_blocks * S_BLKSIZE });
	if (!strncmp(target, records, strlen(records)))
		return add_dataset(scan, folder, number, target + strlen(records));

	bool is_segment = !strcmp(target, MEMFD(SEGMENT_NAME));

	if (!is_segment && strncmp(target, "socket:", strlen("socket:")) != 0)
		return 0;

	int *added = is_segment ? ADD_ITEM(scan->segments) : ADD_ITEM(scan->sockets);

	if (!added)
		return -ENOMEM;
	*added = atoi(number);
	return 0;
}

/* Returns how many there are. */
static int read_descriptors(struct scan *scan)
{
	int fd = open_in_proc(scan->thread, "fd", 0, O_DIRECTORY), count = 0, err = 0;

	if (fd < 0)
		return errno == ENOENT ? -ESRCH : errno == EPERM ? -EACCES : -errno;

	DIR *folder = fdopendir(fd);

	if (!folder) {
		err = errno == ENOMEM ? -ENOMEM : -ESRCH;
		close(fd);
		return err;
	}
	for (const struct dirent *entry = readdir(folder); entry && !err; entry = readdir(folder)) {
		unsigned number = atoi(entry->d_name);

		if (entry->d_name[0] == '.' || (number < TRACKED_FDS && scan->is_segment[number]))
			continue;
		err = read_descriptor(scan, fd, entry->d_name);
		count++;
	}
	closedir(folder);
	return err ? err : count;
}

static int read_mapping(struct scan *scan, char *line)
{
	struct shmbuf_status_file file = { .fd = -1 };
	uint64_t start, end, offset;
	int path_at = 0;

	if (sscanf(line, "%" SCNx64 "-%" SCNx64 " %*s %" SCNx64 " %*s %" SCNu64 " %n", &start, &end,
		   &offset, &file.id, &path_at) != 4)
		return 0;

	char *path = line + path_at;

	cut_suffix(path, "\n");
	file.size = offset + end - start;
	file.kind = strcmp(path, MEMFD(QUEUE_NAME)) ? SHMBUF_SHARED_SEGMENT : SHMBUF_SHARED_QUEUE;
	if (file.kind == SHMBUF_SHARED_QUEUE || !strcmp(path, MEMFD(SEGMENT_NAME)))
		return add_file(scan, file);
	file.kind = SHMBUF_SHARED_ENTRY;
	file.removed = cut_suffix(path, DELETED);
	if (strcmp(strrchr(path, '.') ?: "", ".shmbuf") != 0 || strstr(path, RECORDS_NAME ":"))
		return 0;
	file.path = strdup(path);
	return file.path ? add_file(scan, file) : -ENOMEM;
}

static int read_mappings(struct scan *scan)
{
	int fd = open_in_proc(scan->thread, "maps", 0, 0), err = 0;
	char *line = NULL;
	size_t capacity;

	if (fd < 0)
		return 0;

	FILE *maps = fdopen(fd, "r");

	if (!maps) {
		close(fd);
		return -ENOMEM;
	}
	while (!err && getline(&line, &capacity, maps) > 0)
		err = strstr(line, "shmbuf") ? read_mapping(scan, line) : 0;
	free(line);
	fclose(maps);
	return err;
}

/* A pool watches each segment that counts as dropped through a read-only descriptor. */
static int find_dropped_segments(struct scan *scan)
{
	bool has_some = false;
	int err = 0;

	for (size_t i = 0; i < scan->status->pools.count; i++)
		has_some |= scan->status->pools.items[i].dropped != 0;
	for (size_t i = 0; has_some && i < scan->segments.count && !err; i++) {
		struct shmbuf_status_file file = { SHMBUF_SHARED_SEGMENT, scan->segments.items[i],
						   .removed = true };
		struct stat link, info;
		char path[64];

		snprintf(path, sizeof(path), "/proc/%d/fd/%d", scan->status->pid, file.fd);
		if (lstat(path, &link) || link.st_mode & S_IWUSR || stat(path, &info))
			continue;
		file.id = info.st_ino;
		file.size = info.st_blocks * S_BLKSIZE;
		err = add_file(scan, file);
	}
	return err;
}

/* Unless a process is stopped, its progress thread reads its sockets at once. */
static void count_queued_fds(const struct scan *scan)
{
	static const char key[] = "scm_fds:";
	struct shmbuf_status *status = scan->status;
	bool may_have_some = status->stopped && (status->channels.count || status->ranks.count);

	for (size_t i = 0; may_have_some && i < scan->sockets.count; i++) {
		char text[256];

		read_and_close(open_in_proc(scan->thread, "fdinfo/%d", scan->sockets.items[i], 0),
			       text, sizeof(text));
		if (strstr(text, key))
			status->queued_fds += strtoull(strstr(text, key) + strlen(key), NULL, 10);
	}
}

/* The owner of /proc/PID is the effective user, even where its files are root's. */
static uid_t read_user(pid_t pid)
{
	char path[32];
	struct stat info;

	snprintf(path, sizeof(path), "/proc/%d", pid);
	return stat(path, &info) ? (uid_t)-1 : info.st_uid;
}

static int scan_process(struct scan *scan, unsigned flags)
{
	struct shmbuf_status *status = scan->status;
	int descriptors = read_descriptors(scan);
	pid_t other = !descriptors || descriptors == -EACCES ? other_thread(status->pid) : 0;

	if (other) {
		scan->thread = other;
		descriptors = read_descriptors(scan);
	}
	if (!descriptors)
		return -ENODATA;

	int err = read_identity(scan);

	if (err || descriptors < 0)
		return err ? err : descriptors;
	err = pages_decode(status, flags);
	if (!err)
		err = find_dropped_segments(scan);
	if (err)
		return err;
	count_queued_fds(scan);

	/* Mappings are slow to list: do so only if a page asks for it, or a fork left no page. */
	bool unrecorded = !status->storage && scan->forked;

	for (const struct page *page = status->storage; page; page = page->next)
		unrecorded |= page->unrecorded;
	err = unrecorded ? read_mappings(scan) : 0;
	if (err || (!status->storage && !status->files.count))
		return err ? err : -ENODATA;
	status->user = read_user(status->pid);
	return 0;
}

/* `status` has only its `pid`. Release it after a failure too. */
static int read_status(struct shmbuf_status *status, unsigned flags)
{
	struct scan scan = { status, status->pid };
	int err = scan_process(&scan, flags);

	free(scan.sockets.items);
	free(scan.segments.items);
	return err;
}

static int check_flags(unsigned flags)
{
	if (flags & ~SHMBUF_STATUS_BUFFERS)
		return fail(ENOTSUP, "shmbuf " SHMBUF_VERSION " does not know the flags %#x",
			    flags);
	return 0;
}

static int explain(struct shmbuf_status *status, int err)
{
	if (err == -ESRCH || (err == -ENODATA && read_identity(&(struct scan){ status })))
		return fail(ESRCH, "there is no process %d", status->pid);
	if (err == -ENODATA)
		return fail(ENODATA, "process %d (%s) holds nothing of shmbuf's", status->pid,
			    status->name);
	if (err == -EPROTO)
		return fail(EPROTO, "process %d runs another version of shmbuf", status->pid);
	if (err == -EACCES)
		return fail(EACCES, "not allowed to look into process %d", status->pid);
	return fail(-err, "cannot look into process %d: %s", status->pid, strerror(-err));
}

int shmbuf_status_read(pid_t pid, unsigned flags, struct shmbuf_status *out)
{
	struct shmbuf_status status = { pid };
	int err = check_flags(flags);

	if (err)
		return err;
	err = read_status(&status, flags);
	if (err) {
		err = explain(&status, err);
		shmbuf_status_release(&status);
		return err;
	}
	*out = status;
	return 0;
}

void shmbuf_status_release(struct shmbuf_status *status)
{
	if (!status)
		return;
	for (struct page *page = status->storage, *next; page; page = next) {
		next = page->next;
		free(page->records);
		free(page);
	}
	for (size_t i = 0; i < status->files.count; i++)
		free(status->files.items[i].path);
	free(status->pools.items);
	free(status->segments.items);
	free(status->buffers.items);
	free(status->channels.items);
	free(status->links.items);
	free(status->ranks.items);
	free(status->queue_waits.items);
	free(status->files.items);
	*status = (struct shmbuf_status){ 0 };
}

struct survey_job {
	struct shmbuf_survey survey;
	unsigned flags;
	int *results;
};

/* The kernel lists /proc in the order of pids. */
static int list_processes(struct shmbuf_survey *survey)
{
	DIR *folder = opendir("/proc");
	int err = 0;

	if (!folder)
		return fail_errno("cannot list /proc");
	for (const struct dirent *entry = readdir(folder); entry && !err; entry = readdir(folder)) {
		if (atoi(entry->d_name) <= 0)
			continue;

		struct shmbuf_status *status = ADD_ITEM(survey->processes);

		if (status)
			status->pid = atoi(entry->d_name);
		else
			err = fail_alloc();
	}
	closedir(folder);
	return err;
}

static void read_one(void *context, size_t index)
{
	struct survey_job *job = context;

	job->results[index] = read_status(&job->survey.processes.items[index], job->flags);
}

/* Reads the listed processes, and keeps those that use shmbuf. */
static int read_all(struct survey_job *job)
{
	struct shmbuf_status *all = job->survey.processes.items;
	size_t count = job->survey.processes.count;
	int err = 0;

	job->results = calloc(count + 1, sizeof(*job->results));
	if (!job->results)
		return fail_alloc();
	parallel_for(count, read_one, job);
	job->survey.processes.count = 0;
	for (size_t i = 0; i < count; i++) {
		int result = job->results[i];

		job->survey.denied += result == -EACCES;
		job->survey.other_versions += result == -EPROTO;
		if (result == -ENOMEM || result == -EMFILE || result == -ENFILE)
			err = explain(&all[i], result);
		if (result)
			shmbuf_status_release(&all[i]);
		else
			all[job->survey.processes.count++] = all[i];
	}
	free(job->results);
	return err;
}

int shmbuf_survey_take(unsigned flags, struct shmbuf_survey *out)
{
	struct survey_job job = { .flags = flags };
	int err = check_flags(flags);

	if (!err)
		err = list_processes(&job.survey);
	if (!err)
		err = read_all(&job);
	if (err) {
		shmbuf_survey_release(&job.survey);
		return err;
	}
	job.survey.time_ns = now_ns();
	*out = job.survey;
	return 0;
}

void shmbuf_survey_release(struct shmbuf_survey *survey)
{
	if (!survey)
		return;
	for (size_t i = 0; i < survey->processes.count; i++)
		shmbuf_status_release(&survey->processes.items[i]);
	free(survey->processes.items);
	*survey = (struct shmbuf_survey){ 0 };
}
