/*
 * Output. Reports are built as JSON, and the tables for people are printed from that, so that the
 * two forms agree. Text is taken as UTF-8.
 */
#ifndef CLI_RENDER_H
#define CLI_RENDER_H

#include "cli/common.h"

#include <jansson.h>

/* text.c: figures and untrusted text, for a terminal or for JSON. */

/* `size_text(n).text` lives until the end of the statement. */
struct short_text {
	char text[96];
};

FORMATS(1) struct short_text short_format(const char *format, ...);
struct short_text size_text(uint64_t bytes);
struct short_text duration_text(double seconds);
struct short_text device_text(int device);

/* "1 message", "2 messages", "2 processes". */
struct short_text counted(uint64_t count, const char *noun);

/* A new string, in which whatever a terminal would obey or could not show is an escape. */
char *printable(const char *text);

/* The columns that printable text takes, and the bytes of it that fit in so many. */
size_t text_width(const char *text);
size_t text_fit(const char *text, size_t columns);

/* Makes text printable, breaks it at spaces from the column `indent` on, and ends the line. */
void print_wrapped(FILE *out, const char *raw, size_t indent);

/* Bytes that are not UTF-8 become U+FFFD. */
json_t *json_text(const char *text);
FORMATS(1) json_t *json_format(const char *format, ...);

json_t *json_amount(uint64_t amount);

/* null for NaN and infinity. */
json_t *json_figure(double value);

/* One line on standard output. */
void print_json(const json_t *value);

/* Takes `value`. */
static inline void put(json_t *object, const char *key, json_t *value)
{
	json_object_set_new_nocheck(object, key, allocated(value));
}

/* Takes `row`. A NULL one is left out. */
static inline void append(json_t *rows, json_t *row)
{
	if (row && json_array_append_new(rows, row))
		allocated(NULL);
}

/* The rows of a JSON array, which may be NULL. `row_index` counts them, if `row` is the name. */
#define FOR_EACH_ROW(row, rows)                                                                    \
	for (size_t row##_index = 0; row##_index < json_array_size(rows); row##_index++)           \
		for (json_t * (row) = json_array_get(rows, row##_index); (row); (row) = NULL)

/* An absent member is 0 or "". */
uint64_t amount_at(const json_t *object, const char *key);
double figure_at(const json_t *object, const char *key);
const char *text_at(const json_t *object, const char *key);

/* Puts the objects with the largest `key` first, and keeps the order of equals. */
void sort_by_figure(json_t *rows, const char *key);

/* table.c */

enum cell_kind {
	CELL_TEXT,
	CELL_SHAPE,
	CELL_RANKS,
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

/* report.c */

#define BLOCK_MAP_LEGEND "# owner's  + lent  . idle  x retired"

/* Prints the sections whose names stand in `names`, in their fixed order. */
void print_sections(FILE *out, const json_t *report, const char *names, size_t width);

/* The report of `ls`, in Prometheus's text exposition format. */
void print_prometheus(const json_t *report);

/* tensors.c */

/* "name", "dtype", "shape", "codec", "bytes", "decoded_bytes" and "ratio". */
json_t *describe_tensor(const char *name, const struct shmbuf_tensor *tensor, const char *codec,
			uint64_t stored_size);

/* Decoded bytes for each stored one; null if there are none. */
json_t *json_ratio(uint64_t decoded, uint64_t stored);

/*
 * Sets "nan" and "inf" in a tensor's row; and over its finite elements, if it has any, "min",
 * "max", "mean", and "histogram": their counts in equal steps from the one to the other. Where that
 * cannot be done, sets "stats_error".
 */
void add_statistics(json_t *row, const struct shmbuf_tensor *tensor);

/* The position of each tensor, by its name. */
json_t *index_by_name(const struct shmbuf_message *message);

bool same_shape(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b);
uint64_t decoded_size(const struct shmbuf_tensor *tensor);

struct message_size {
	uint64_t stored, decoded;
};

struct message_size measure_message(const struct shmbuf_message *message);

/* progress.c: a bar on standard error, if that is a terminal and the work takes long enough. */

enum progress_unit {
	PROGRESS_BYTES,
	PROGRESS_MESSAGES,
};

/* Whether standard error is a terminal, and this process is in its foreground. */
bool owns_terminal(void);

/* Starts the clock. */
void progress_begin(const char *label, enum progress_unit unit);

/* A `total` of 0 is an unknown one. */
void progress_show(uint64_t done, uint64_t total);

/* Erases the bar, until the next progress_show(). */
void progress_clear(void);

#endif
