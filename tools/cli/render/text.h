/* Figures and other people's text, made fit for a terminal or for JSON. Text is taken as UTF-8. */
#ifndef TOOLS_CLI_RENDER_TEXT_H
#define TOOLS_CLI_RENDER_TEXT_H

#include "tools/cli/common.h"

#include <jansson.h>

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

/* Breaks printable text at spaces, from the column `indent` on, and ends the line. */
void print_wrapped(FILE *out, const char *text, size_t indent);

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

/* An absent member is 0 or "". */
uint64_t amount_at(const json_t *object, const char *key);
double figure_at(const json_t *object, const char *key);
const char *text_at(const json_t *object, const char *key);
void add_amount(json_t *object, const char *key, uint64_t amount);

/* Puts the objects with the largest `key` first, and keeps the order of equals. */
void sort_by_figure(json_t *rows, const char *key);

#endif
