/* Narrows a reader's table to the tensors that are asked for by name. */
#include "codecs/files/reader.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/tensor.h"

#include <stdlib.h>
#include <string.h>

#define NONE UINT32_MAX

int shmbuf_reader_select(struct shmbuf_reader *reader, const char *const *names)
{
	struct selection *selection = &reader->selection;
	size_t count = 0;

	free(selection->names);
	*selection = (struct selection){ 0 };
	if (!names)
		return 0;
	while (names[count])
		count++;

	const char **sorted = malloc((count + 1) * sizeof(*names));

	if (!sorted)
		return fail_alloc();
	selection->names = memcpy(sorted, names, count * sizeof(*names));
	qsort(sorted, count, sizeof(*names), compare_strings);
	for (size_t i = 0; i < count; i++)
		if (!i || strcmp(sorted[i], sorted[i - 1]) != 0)
			sorted[selection->count++] = sorted[i];
	return 0;
}

ssize_t selection_find(const struct selection *selection, const char *name)
{
	const char **found =
		bsearch(&name, selection->names, selection->count, sizeof(name), compare_strings);

	return found ? found - selection->names : -1;
}

/* Of one row. */
struct use {
	bool selected;
	uint32_t first; /* the first selected row that has this row's data, or NONE */
	uint32_t index; /* of that one in the new table */
};

static size_t data_row(const struct shmbuf_reader *reader, size_t row)
{
	return reader->row_ties ? reader->row_ties[row] : row;
}

static int mark_rows(struct shmbuf_reader *reader, struct use *uses, bool *found)
{
	const struct selection *selection = &reader->selection;

	for (size_t row = 0; row < reader->row_count; row++) {
		const struct shmbuf_entry *entry = &reader->rows[row];
		ssize_t position = selection_find(selection, entry->name);
		struct use *data = &uses[data_row(reader, row)];

		uses[row] = (struct use){ position >= 0, NONE };
		reader->has_floats |= shmbuf_dtype_kind(entry->tensor.dtype) == SHMBUF_KIND_FLOAT;
		if (position < 0)
			continue;
		found[position] = true;
		data->first = MIN(data->first, row);
	}
	for (size_t i = 0; i < selection->count; i++)
		if (!found[i])
			return fail(ENOKEY, "%s has no tensor '%.256s'", reader->name,
				    selection->names[i]);
	return 0;
}

/* A tie whose first name is left out takes that one's place, since its data comes there. */
static int keep_marked(struct shmbuf_reader *reader, struct use *uses)
{
	struct shmbuf_message *table = &reader->table;
	size_t count = reader->selection.count;
	uint32_t *ties = message_reserve(table, 2 * count * sizeof(*ties));

	if (!ties)
		return fail_alloc();

	int err = reader_reserve(reader, count);

	table->count = 0;
	if (!message_is_flat(table))
		table->structure = NULL;
	if (err)
		return err;
	reader->ties = NULL;
	reader->table_rows = ties + count;
	for (size_t row = 0; row < reader->row_count; row++) {
		struct use *data = &uses[data_row(reader, row)];
		bool tie = is_tied(reader->row_ties, row);

		if (tie ? !uses[row].selected || data->first == row : data->first == NONE)
			continue;
		if (tie)
			reader->ties = ties;
		else
			data->index = table->count;
		ties[table->count] = data->index;
		reader->table_rows[table->count] = data_row(reader, row);
		table->entries[table->count++] = reader->rows[tie ? row : data->first];
	}
	return 0;
}

int reader_apply_selection(struct shmbuf_reader *reader)
{
	reader->rows = reader->table.entries;
	reader->row_count = reader->table.count;
	reader->row_ties = reader->ties;
	if (!reader->selection.names)
		return 0;

	struct use *uses = calloc(reader->row_count + 1, sizeof(*uses));
	bool *found = calloc(reader->selection.count + 1, sizeof(*found));
	int err = uses && found ? mark_rows(reader, uses, found) : fail_alloc();

	if (!err)
		err = keep_marked(reader, uses);
	free(found);
	free(uses);
	return err;
}
