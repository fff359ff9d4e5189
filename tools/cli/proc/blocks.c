/* Looks into segments: their blocks, the tensors in those, and where their pages lie. */
#include "cli/proc/survey.h"

#include <linux/futex.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>

#define MAP_CELLS 48
/* What one page of 8-byte page table entries maps. */
#define HUGE_PAGE ((uint64_t)getpagesize() / 8 * getpagesize())

static const char *state_of(const struct block *block)
{
	enum shmbuf_buffer_role role = block->buffer->role;

	if (role == SHMBUF_ROLE_HELD)
		return block->handles.count > 1 ? "shared" : "own";
	return role == SHMBUF_ROLE_BORROWED || block->handles.count > 1 ? "borrowed" : "in transit";
}

json_t *describe_block(const struct survey *survey, const struct block *block)
{
	const struct shmbuf_status_buffer *buffer = block->buffer;
	const struct shmbuf_tensor *tensor = &buffer->tensor;
	json_t *holders = json_array();

	FOR_EACH(handle, block->handles) {
		if (handle->buffer->role == SHMBUF_ROLE_LENT)
			continue;

		json_t *holder = describe_process(handle->process, 0);

		put(holder, "seconds",
		    json_real(survey_seconds_since(survey, handle->buffer->since_ns)));
		append(holders, holder);
	}
	sort_by_figure(holders, "seconds");

	json_t *row = describe_tensor(buffer->name, tensor, shmbuf_codec_name(tensor->codec),
				      shmbuf_tensor_nbytes(tensor));

	if (!*buffer->name)
		put(row, "name", json_null());
	put(row, "segment", json_format("segment:%" PRIu64, block->memory->id));
	put(row, "offset", json_amount(block->buffer->offset));
	put(row, "state", json_string(state_of(block)));
	put(row, "seconds",
	    json_real(json_array_size(holders) ? figure_at(json_array_get(holders, 0), "seconds")
					       : survey_seconds_since(survey, buffer->since_ns)));
	put(row, "holders", holders);
	return row;
}

/* A character for each equal part of the segment. */
static json_t *draw_block_map(const struct survey *survey, const struct memory *memory)
{
	uint64_t cell = MAX(howmany(memory->size, MAP_CELLS), 1);
	char map[MAP_CELLS + 1] = "";

	memset(map, memory->owner && !memory->owner->segment->retired ? '.' : 'x', MAP_CELLS);
	FOR_EACH(block, survey->blocks) {
		if (block->memory != memory)
			continue;

		uint64_t last = (block->buffer->offset + MAX(block->buffer->size, 1) - 1) / cell;

		for (uint64_t i = block->buffer->offset / cell; i <= MIN(last, MAP_CELLS - 1); i++)
			map[i] = block->buffer->role == SHMBUF_ROLE_HELD ? '#' : '+';
	}
	return json_string(map);
}

static void unmap(void *context)
{
	struct iovec *space = context;

	munmap(space->iov_base, space->iov_len);
	free(space);
}

/* Addresses and offsets agree modulo a huge page, so that huge pages are mapped as such. */
static struct shmbuf_buffer *map_file(int fd, uint64_t offset, uint64_t size)
{
	uint64_t lead = offset % HUGE_PAGE, length = lead + size + HUGE_PAGE;
	char *start = mmap(NULL, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	struct shmbuf_buffer *buffer = NULL;

	if (start == MAP_FAILED)
		return NULL;

	struct iovec *space = NEW_ARRAY(struct iovec, 1);
	char *pages = mmap(start + -(uintptr_t)start % HUGE_PAGE, lead + size, PROT_READ,
			   MAP_PRIVATE | MAP_FIXED, fd, (off_t)(offset - lead));

	*space = (struct iovec){ start, length };
	if (pages == MAP_FAILED ||
	    shmbuf_buffer_wrap(pages + lead, size, SHMBUF_CPU, unmap, space, &buffer))
		unmap(space);
	return buffer;
}

const char *block_map_tensor(const struct block *block, struct shmbuf_tensor *out)
{
	*out = block->buffer->tensor;
	if (block->memory->segment->device != SHMBUF_CPU)
		return "it is on a GPU";
	if (block->buffer->is_view)
		return "it is a view, whose strides only its process knows";
	if (!shmbuf_tensor_nbytes(out))
		return NULL;

	int fd = memory_open(block->memory);

	if (fd < 0)
		return "no process has a descriptor for its segment any more";
	out->buffer = map_file(fd, block->buffer->offset, shmbuf_tensor_nbytes(out));
	close(fd);
	if (!out->buffer)
		return "its segment cannot be mapped";
	out->data = shmbuf_buffer_data(out->buffer);
	out->flags = SHMBUF_READ_ONLY;
	return NULL;
}

bool block_was_released(const struct block *block)
{
	FOR_EACH(handle, block->handles)
		if (shmbuf_status_still_has(handle->process, handle->buffer))
			return false;
	return true;
}

/* The first line, from the mapping's own on, that starts with `key`. For free(); NULL if none. */
static char *find_line(const char *path, const void *address, const char *key)
{
	FILE *file = fopen(path, "re");
	bool reached = false, found = false;
	char *line = NULL;
	size_t capacity;

	if (!file)
		return NULL;
	while (!found && getline(&line, &capacity, file) > 0) {
		reached |= strtoull(line, NULL, 16) == (uintptr_t)address;
		found = reached && starts_with(line, key);
	}
	fclose(file);
	if (found)
		return line;
	free(line);
	return NULL;
}

/* "7f00 prefer:1 file=/x N0=3 N1=509 kernelpagesize_kB=4" */
static void put_nodes(json_t *row, char *line)
{
	json_t *nodes = json_object();

	for (int field = 0; line; field++) {
		char *word = strsep(&line, " "), *equals = strchr(word, '=');

		if (field == 1)
			put(row, "policy", json_text(word));
		if (word[0] != 'N' || !equals)
			continue;
		*equals = '\0';
		put(nodes, word + 1, json_amount(strtoull(equals + 1, NULL, 10) * getpagesize()));
	}
	put(row, "nodes", nodes);
}

/* Before Linux 5.14, the kernel is made to read each page, which fails where a load would crash. */
static bool populate(char *data, size_t size)
{
	if (!madvise(data, size, MADV_POPULATE_READ))
		return true;
	if (errno != EINVAL)
		return false;
	for (size_t at = 0; at < size; at += getpagesize())
		if (syscall(SYS_futex, data + at, FUTEX_WAKE, 1, NULL, NULL, 0) < 0)
			return false;
	return true;
}

/* Examines a mapping of our own, since reading the owner's smaps would block the owner. */
void observe_pages(json_t *row, int fd)
{
	static const char huge_key[] = "ShmemPmdMapped:";
	struct shmbuf_buffer *mapped = NULL;
	struct statfs system;
	struct stat info;

	if (fd < 0)
		return;
	/* Reading a hole would fill it. */
	if (!fstatfs(fd, &system) && system.f_type == TMPFS_MAGIC && !fstat(fd, &info) &&
	    info.st_size && info.st_blocks * S_BLKSIZE >= info.st_size)
		mapped = map_file(fd, 0, info.st_size);
	close(fd);
	if (mapped && populate(shmbuf_buffer_data(mapped), info.st_size)) {
		char *nodes =
			find_line("/proc/thread-self/numa_maps", shmbuf_buffer_data(mapped), "");
		char *huge =
			find_line("/proc/thread-self/smaps", shmbuf_buffer_data(mapped), huge_key);

		if (nodes)
			put_nodes(row, nodes);
		if (huge)
			put(row, "huge",
			    json_amount(strtoull(huge + strlen(huge_key), NULL, 10) << 10));
		free(nodes);
		free(huge);
	}
	shmbuf_buffer_unref(mapped);
}

static json_t *placement_asked(const struct shmbuf_status_segment *segment)
{
	switch (segment->placement) {
	case SHMBUF_PLACE_LOCAL:
		return json_format("local (node %d)", segment->node);
	case SHMBUF_PLACE_NODE:
		return json_format("node %d", segment->node);
	case SHMBUF_PLACE_INTERLEAVE:
		return json_string("interleave");
	default:
		return segment->node < 0 ? json_string("near a GPU")
					 : json_format("near a GPU (node %d)", segment->node);
	}
}

json_t *describe_segment_fully(const struct survey *survey, const struct memory *memory)
{
	json_t *row = describe_segment(survey, memory);
	bool pinned = false;

	put(row, "map", draw_block_map(survey, memory));
	if (memory->segment && memory->segment->device != SHMBUF_CPU)
		return row;
	if (memory->owner) {
		put(row, "placement", placement_asked(memory->owner->segment));
		put(row, "huge", json_amount(memory->owner->segment->huge));
	}
	FOR_EACH(hold, memory->holds)
		pinned |= hold->segment && hold->segment->pinned;
	put(row, "pinned", json_amount(pinned ? memory->size : 0));
	observe_pages(row, memory_open(memory));
	return row;
}
