/* Scans JSON text in place. Nothing is allocated, so memory does not depend on what the text holds.
 */
#ifndef CODECS_FILES_FORMATS_JSON_H
#define CODECS_FILES_FORMATS_JSON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HEX_DIGITS "0123456789abcdef"

/* Each call skips white space first, and returns whether what it expects was there. */
struct json {
	const char *at, *end;
};

/* Consumes `token`. With "", it only skips. */
bool json_accept(struct json *json, const char *token);

/* Unescapes into `out` as much as fits, with a terminator, and gives the full length. */
bool json_read_string(struct json *json, char *out, size_t capacity, size_t *length);

/* The same for a key, with its colon. */
static inline bool json_read_key(struct json *json, char *out, size_t capacity, size_t *length)
{
	return json_read_string(json, out, capacity, length) && json_accept(json, ":");
}

/* A number with no fraction or exponent, which fits. */
bool json_read_integer(struct json *json, int64_t *out);

/* Check and pass over any value. */
bool json_skip(struct json *json);

/*
 * Loop over an array or object whose opening has been consumed, and that ends with `close`:
 *
 *     for (size_t i = 0; json_next(json, "]", i, &good); i++)
 *             good = json_skip(json);
 */
bool json_next(struct json *json, const char *close, size_t index, bool *good);

/* The bytes of the UTF-8 character at `text`, or 0 if it is not one. */
size_t utf8_length(const char *text, const char *end);

#endif
