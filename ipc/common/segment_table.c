/* Announcing, importing and forgetting segments over a socket. */
#include "ipc/common/segment_table.h"

#include "shmbuf/base/error.h"
#include "shmbuf/memory/gpu_hooks.h"
#include "shmbuf/memory/lender.h"

#include <stdlib.h>
#include <sys/stat.h>

static int add_export(struct export_table *table, int socket, const struct segment *segment)
{
	struct control record = { .kind = CONTROL_SEGMENT,
				  .value = segment->serial,
				  .identity = segment->identity };
	uint32_t *serials = reallocarray(table->serials, table->count + 1, sizeof(*serials));

	if (!serials)
		return fail_alloc();
	table->serials = serials;

	int err = control_send(socket, record, segment->fd);

	if (!err)
		serials[table->count++] = segment->serial;
	return err;
}

int export_table_announce_slowly(struct export_table *table, int socket,
				 const struct segment *segment)
{
	size_t i = 0;

	while (i < table->count && table->serials[i] != segment->serial)
		i++;

	int err = i == table->count ? add_export(table, socket, segment) : 0;

	if (err)
		return err;
	table->serials[i] = table->serials[0];
	table->serials[0] = segment->serial;
	return 0;
}

int export_table_forget_dropped(struct export_table *table, int socket)
{
	/* Pairs with the increment in lender.c, which follows the segment's removal. */
	uint32_t drops = atomic_load_explicit(&segments_dropped, memory_order_acquire);

	if (likely(drops == table->drops_seen))
		return 0;
	for (size_t i = table->count; i--;) {
		struct control record = { .kind = CONTROL_FORGET, .value = table->serials[i] };

		if (segment_exists(record.value))
			continue;

		int err = control_send(socket, record, -1);

		if (err)
			return err;
		table->serials[i] = table->serials[--table->count];
		table->generation++;
	}
	table->drops_seen = drops;
	return 0;
}

void export_table_finish(struct export_table *table)
{
	free(table->serials);
	*table = (struct export_table){ 0 };
}

struct imported_segment *import_table_find_slowly(struct import_table *table, uint64_t serial)
{
	struct imported_segment *import;

	LIST_FOREACH(import, &table->segments, entry) {
		if (import->serial == serial) {
			LIST_REMOVE(import, entry);
			LIST_INSERT_HEAD(&table->segments, import, entry);
			break;
		}
	}
	return import;
}

int imported_segment_map(struct imported_segment *import)
{
	return imported_segment_map_for(import, SHMBUF_CPU);
}

int imported_segment_map_for(struct imported_segment *import, int device)
{
	if (import->segment)
		return import->identity.on_gpu ? gpu_hooks.map_for(import->segment, device) : 0;

	struct segment *segment;
	int err = segment_import_for(import->fd, &import->identity, device, &segment);

	if (err)
		return err;
	segment->record->segment.owner_pid = import->owner;
	import->segment = segment;
	return 0;
}

void imported_segment_free(struct imported_segment *import, void *context)
{
	(void)context;
	if (import->segment)
		segment_destroy(import->segment);
	else
		fd_close(import->fd);
	free(import);
}

static void mark_forgotten(struct import_table *table, uint32_t serial)
{
	struct imported_segment *import = import_table_find(table, serial);

	if (import)
		import->forgotten = table->needs_sweep = true;
}

/* Keeping a peer's own socket open would hide its death. */
static bool is_socket(int fd)
{
	struct stat info;

	return !fstat(fd, &info) && S_ISSOCK(info.st_mode);
}

int import_table_update(struct import_table *table, const struct control *record, int *fd,
			pid_t owner)
{
	if (record->kind == CONTROL_FORGET) {
		mark_forgotten(table, record->value);
		return 0;
	}
	if (record->kind != CONTROL_SEGMENT || *fd < 0 || is_socket(*fd))
		return fail(EBADMSG, "it sent a record that makes no sense");

	struct imported_segment *import = malloc(sizeof(*import));

	if (!import)
		return fail_alloc();
	mark_forgotten(table, record->value); /* a broken peer may repeat itself for ever */
	*import = (struct imported_segment){
		.serial = record->value, .identity = record->identity, .fd = *fd, .owner = owner
	};
	*fd = -1;
	LIST_INSERT_HEAD(&table->segments, import, entry);
	/* Mapping it now lets its descriptor be closed where those are scarce. */
	if (!import->identity.on_gpu)
		imported_segment_map(import);
	return 0;
}

static void remove_imports(struct import_table *table, bool all, import_release *release,
			   void *context)
{
	struct imported_segment *next;

	table->needs_sweep = false;
	for (struct imported_segment *import = LIST_FIRST(&table->segments); import;
	     import = next) {
		next = LIST_NEXT(import, entry);
		if (all || import->forgotten) {
			LIST_REMOVE(import, entry);
			release(import, context);
		}
	}
}

void import_table_sweep(struct import_table *table, import_release *release, void *context)
{
	if (unlikely(table->needs_sweep))
		remove_imports(table, false, release, context);
}

void import_table_finish(struct import_table *table, import_release *release, void *context)
{
	remove_imports(table, true, release, context);
}
