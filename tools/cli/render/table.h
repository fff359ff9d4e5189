/* Reports are built as JSON, and shown to people through these, so that the two forms agree. */
#ifndef TOOLS_CLI_RENDER_TABLE_H
#define TOOLS_CLI_RENDER_TABLE_H

#include "tools/cli/render/text.h"

enum cell_kind {
	CELL_TEXT,
	CELL_SHAPE,
	CELL_HISTOGRAM,
	CELL_NODES,	/* bytes by NUMA node */
	CELL_PROCESSES, /* an object with "pid" and "name", or an array of them */
	/* The rest are aligned to the right. */
	CELL_COUNT,
	CELL_BYTES,
	CELL_SECONDS,
	CELL_FIGURE,
};

/* A table's columns end with a zeroed one. */
struct column {
	const char *title, *key;
	enum cell_kind kind;
};

/* A new, printable string. An absent value is "-". */
char *cell_text(const json_t *value, enum cell_kind kind);

/*
 * A blank line, the heading, and a line for each object; nothing if there are none. Columns that no
 * row has are left out. With a `width`, text is cut so that the lines fit.
 */
void print_table(FILE *out, const char *heading, const struct column *columns, const json_t *rows,
		 size_t width);

/* One object, as a line for each of the columns that it has. */
void print_fields(const struct column *columns, const json_t *object);

/* A blank line, the heading, and a paragraph for each string; nothing if there are none. */
void print_notes(FILE *out, const char *heading, const json_t *notes);

#endif
