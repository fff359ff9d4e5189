/* Prints JSON rows as aligned tables. */
#include "cli/render/render.h"

#include <math.h>

#define MAX_COLUMNS 16
#define GAP 2
#define NARROWEST_TEXT 7
#define PROCESSES_NAMED 3

static struct short_text process_text(const json_t *process)
{
	int pid = (int)amount_at(process, "pid");
	const char *name = text_at(process, "name");

	return pid ? short_format(*name ? "%s[%d]" : "%spid %d", name, pid)
		   : short_format("unseen");
}

static void write_processes(FILE *out, const json_t *processes)
{
	size_t count = json_array_size(processes);

	if (!count)
		fputc('-', out);
	for (size_t i = 0; i < MIN(count, PROCESSES_NAMED); i++) {
		fputs(i ? ", " : "", out);
		fputs(process_text(json_array_get(processes, i)).text, out);
	}
	if (count > PROCESSES_NAMED)
		fprintf(out, " and %zu more", count - PROCESSES_NAMED);
}

static void write_shape(FILE *out, const json_t *shape)
{
	fputs(json_array_size(shape) ? "" : "scalar", out);
	FOR_EACH_ROW(length, shape)
		fprintf(out, "%s%" JSON_INTEGER_FORMAT, length_index ? "x" : "",
			json_integer_value(length));
}

static void write_ranks(FILE *out, const json_t *ranks)
{
	fputs(json_array_size(ranks) ? "" : "-", out);
	FOR_EACH_ROW(rank, ranks)
		fprintf(out, "%s%" JSON_INTEGER_FORMAT, rank_index ? "," : "",
			json_integer_value(rank));
}

/* Rounds up, so that a bin with a single outlier is visible. */
static void write_histogram(FILE *out, const json_t *counts)
{
	static const char ramp[] = " .:-=+*#";
	double highest = 1;

	FOR_EACH_ROW(count, counts)
		highest = MAX(highest, json_number_value(count));
	fputc('|', out);
	FOR_EACH_ROW(count, counts)
		fputc(ramp[(int)ceil(json_number_value(count) / highest * (sizeof(ramp) - 2))],
		      out);
	fputc('|', out);
}

static void write_nodes(FILE *out, const json_t *nodes)
{
	const char *node, *separator = "";
	json_t *bytes;

	json_object_foreach((json_t *)nodes, node, bytes) {
		fprintf(out, "%s%s on node %s", separator,
			size_text(json_integer_value(bytes)).text, node);
		separator = ", ";
	}
}

static char *compound_text(const json_t *value, void (*write)(FILE *out, const json_t *value))
{
	char *raw = NULL;
	size_t size;
	FILE *out = allocated(open_memstream(&raw, &size));

	write(out, value);
	fclose(out);

	char *text = printable(allocated(raw));

	free(raw);
	return text;
}

static bool is_absent(const json_t *value)
{
	return !value || json_is_null(value);
}

/* A new, printable string. An absent value is "-". */
static char *cell_text(const json_t *value, enum cell_kind kind)
{
	double figure = json_number_value(value);

	if (is_absent(value))
		return printable("-");
	if (json_is_boolean(value))
		return printable(json_is_true(value) ? "yes" : "no");
	if (json_is_string(value))
		return printable(json_string_value(value));
	switch (kind) {
	case CELL_SHAPE:
		return compound_text(value, write_shape);
	case CELL_RANKS:
		return compound_text(value, write_ranks);
	case CELL_HISTOGRAM:
		return compound_text(value, write_histogram);
	case CELL_NODES:
		return compound_text(value, write_nodes);
	case CELL_PROCESSES:
		/* The common case of one process skips the cost of open_memstream(). */
		if (json_array_size(value) == 1)
			value = json_array_get(value, 0);
		return json_is_object(value) ? printable(process_text(value).text)
					     : compound_text(value, write_processes);
	case CELL_BYTES:
		return printable(size_text((uint64_t)MIN(MAX(figure, 0), 0x1p63)).text);
	case CELL_SECONDS:
		return printable(duration_text(figure).text);
	case CELL_FIGURE:
		return format_text(fabs(figure) >= 100 && fabs(figure) < 1e9 ? "%.0f" : "%.3g",
				   figure);
	default:
		return format_text("%" JSON_INTEGER_FORMAT, json_integer_value(value));
	}
}

struct layout {
	size_t count;
	const struct column *columns[MAX_COLUMNS];
	size_t widths[MAX_COLUMNS];
	LIST(char *) cells; /* row by row, the titles first */
};

static bool any_row_has(const json_t *rows, const char *key)
{
	FOR_EACH_ROW(row, rows)
		if (!is_absent(json_object_get(row, key)))
			return true;
	return false;
}

static void add_cell(struct layout *layout, size_t column, char *text)
{
	size_t width = text_width(text);

	layout->widths[column] = MAX(layout->widths[column], width);
	APPEND(layout->cells, text);
}

/* Narrows the widest text column until the table fits. Figures are never cut. */
static void squeeze(struct layout *layout, size_t width)
{
	size_t total = GAP * (layout->count - 1);

	for (size_t i = 0; i < layout->count; i++)
		total += layout->widths[i];
	for (; total > width; total--) {
		size_t *widest = NULL;

		for (size_t i = 0; i < layout->count; i++)
			if (layout->columns[i]->kind < CELL_COUNT &&
			    layout->widths[i] > (widest ? *widest : NARROWEST_TEXT))
				widest = &layout->widths[i];
		if (!widest)
			return;
		--*widest;
	}
}

/* A process that is cut keeps its pid. Returns the width printed. */
static size_t print_cut(FILE *out, const char *text, enum cell_kind kind, size_t width)
{
	const char *pid = kind == CELL_PROCESSES ? strrchr(text, '[') : NULL;
	const char *tail = pid && strlen(pid) < width ? pid : "";
	char *cut =
		format_text("%.*s~%s", (int)text_fit(text, width - 1 - strlen(tail)), text, tail);
	size_t taken = text_width(cut);

	fputs(cut, out);
	free(cut);
	return taken;
}

static void print_cell(FILE *out, const struct layout *layout, size_t column, const char *text)
{
	enum cell_kind kind = layout->columns[column]->kind;
	size_t width = layout->widths[column], taken = text_width(text);

	if (kind >= CELL_COUNT) {
		fprintf(out, "%*s", (int)(width - taken), "");
		taken = width;
	}
	if (taken > width)
		taken = print_cut(out, text, kind, width);
	else
		fputs(text, out);
	if (column + 1 < layout->count)
		fprintf(out, "%*s", (int)(width - taken + GAP), "");
	else
		fputc('\n', out);
}

void print_table(FILE *out, const char *heading, const struct column *columns, const json_t *rows,
		 size_t width)
{
	struct layout layout = { 0 };

	for (; columns->key && layout.count < MAX_COLUMNS; columns++) {
		if (!any_row_has(rows, columns->key))
			continue;
		add_cell(&layout, layout.count, printable(columns->title));
		layout.columns[layout.count++] = columns;
	}
	if (!layout.count)
		return;
	FOR_EACH_ROW(row, rows)
		for (size_t i = 0; i < layout.count; i++)
			add_cell(&layout, i,
				 cell_text(json_object_get(row, layout.columns[i]->key),
					   layout.columns[i]->kind));
	if (width)
		squeeze(&layout, width);
	fprintf(out, "\n%s\n", heading);
	for (size_t done = 0; done < layout.cells.count;) {
		for (size_t column = 0; column < layout.count; column++, done++) {
			print_cell(out, &layout, column, layout.cells.items[done]);
			free(layout.cells.items[done]);
		}
	}
	free(layout.cells.items);
}

void print_fields(const struct column *columns, const json_t *object)
{
	for (; columns->key; columns++) {
		const json_t *value = json_object_get(object, columns->key);

		if (is_absent(value))
			continue;

		char *text = cell_text(value, columns->kind);

		printf("%-15s %s\n", columns->title, text);
		free(text);
	}
}

void print_notes(FILE *out, const char *heading, const json_t *notes)
{
	if (json_array_size(notes))
		fprintf(out, "\n%s\n", heading);
	FOR_EACH_ROW(note, notes) {
		fputs("- ", out);
		print_wrapped(out, json_string_value(note), 2);
	}
}
