/* A JSON scanner, as RFC 8259 has it. Strings must be valid Unicode. */
#include "codecs/files/formats/json.h"

#include <string.h>

#define MAX_DEPTH 128

static bool accept_here(struct json *json, const char *token)
{
	const char *at = json->at;

	for (; *token; token++, at++)
		if (at == json->end || *at != *token)
			return false;
	json->at = at;
	return true;
}

bool json_accept(struct json *json, const char *token)
{
	while (json->at < json->end &&
	       (*json->at == ' ' || *json->at == '\n' || *json->at == '\t' || *json->at == '\r'))
		json->at++;
	return accept_here(json, token);
}

size_t utf8_length(const char *text, const char *end)
{
	static const uint32_t least[] = { [2] = 0x80, 0x800, 0x10000 };
	uint32_t lead = (unsigned char)*text;
	size_t length = lead >= 0xf0 ? 4 : lead >= 0xe0 ? 3 : 2;
	uint32_t code = lead & 0xff >> length;

	if (lead < 0x80)
		return 1;
	if (lead < 0xc0 || length > (size_t)(end - text))
		return 0;
	for (size_t i = 1; i < length; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		code = code << 6 | (text[i] & 0x3f);
	}
	return code >= least[length] && code <= 0x10ffff && code >> 11 != 0x1b ? length : 0;
}

/* The UTF-16 unit of a "\uXXXX" after its backslash, or -1. */
static int32_t scan_unit(struct json *json)
{
	int32_t unit = 0;

	if (!accept_here(json, "u") || json->end - json->at < 4)
		return -1;
	for (int i = 0; i < 4; i++) {
		char digit = *json->at++, letter = (char)(digit | 0x20);

		if ((digit < '0' || digit > '9') && (letter < 'a' || letter > 'f'))
			return -1;
		unit = unit * 16 + (digit <= '9' ? digit - '0' : letter - 'a' + 10);
	}
	return unit;
}

/* After a backslash: gives the character as UTF-8, and returns its length or 0. */
static size_t scan_escape(struct json *json, char out[4])
{
	static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
	const char *simple = json->at < json->end && *json->at ? strchr(letters, *json->at) : NULL;

	if (simple) {
		json->at++;
		*out = meanings[simple - letters];
		return 1;
	}

	int32_t code = scan_unit(json);

	if (code >= 0xd800 && code < 0xe000) { /* a surrogate */
		int32_t low = code < 0xdc00 && accept_here(json, "\\") ? scan_unit(json) : -1;

		code = low >> 10 == 0x37 ? 0x10000 + ((code & 0x3ff) << 10) + (low & 0x3ff) : -1;
	}
	if (code < 0)
		return 0;

	size_t length = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);

	for (size_t i = length; --i; code >>= 6)
		out[i] = (char)(0x80 | (code & 0x3f));
	*out = (char)(length > 1 ? 0xf00 >> length | code : code);
	return length;
}

bool json_read_string(struct json *json, char *out, size_t capacity, size_t *length)
{
	if (!json_accept(json, "\""))
		return false;

	/* Most strings are plain ASCII throughout. */
	const char *start = json->at, *at = start;

	while (at < json->end && (signed char)*at >= ' ' && *at != '"' && *at != '\\')
		at++;
	json->at = at;
	if (capacity)
		memcpy(out, start,
		       (size_t)(at - start) < capacity ? (size_t)(at - start) : capacity);
	for (*length = at - start; !accept_here(json, "\"");) {
		const char *character = json->at;
		char escaped[4];
		size_t size;

		if (json->at == json->end || (unsigned char)*json->at < ' ')
			return false;
		if (accept_here(json, "\\")) {
			size = scan_escape(json, escaped);
			character = escaped;
		} else {
			size = utf8_length(json->at, json->end);
			json->at += size;
		}
		if (!size)
			return false;
		for (size_t i = 0; i < size; i++, ++*length)
			if (*length < capacity)
				out[*length] = character[i];
	}
	if (capacity)
		out[*length < capacity ? *length : capacity - 1] = '\0';
	return true;
}

static bool skip_digits(struct json *json)
{
	const char *start = json->at;

	while (json->at < json->end && *json->at >= '0' && *json->at <= '9')
		json->at++;
	return json->at > start;
}

static bool skip_number(struct json *json)
{
	json_accept(json, "-");
	if (!accept_here(json, "0") && !skip_digits(json))
		return false;
	if (accept_here(json, ".") && !skip_digits(json))
		return false;
	if (!accept_here(json, "e") && !accept_here(json, "E"))
		return true;
	if (!accept_here(json, "+"))
		accept_here(json, "-");
	return skip_digits(json);
}

bool json_read_integer(struct json *json, int64_t *out)
{
	struct json digits = *json;
	int sign = json_accept(&digits, "-") ? -1 : 1;

	if (!skip_number(json))
		return false;
	for (*out = 0; digits.at < json->at; digits.at++)
		if (*digits.at < '0' || *digits.at > '9' || __builtin_mul_overflow(*out, 10, out) ||
		    __builtin_add_overflow(*out, sign * (*digits.at - '0'), out))
			return false;
	return true;
}

bool json_next(struct json *json, const char *close, size_t index, bool *good)
{
	if (!*good || json_accept(json, close))
		return false;
	*good = !index || json_accept(json, ",");
	return *good;
}

static bool skip_nested(struct json *json, int depth)
{
	bool object = json_accept(json, "{"), good = depth < MAX_DEPTH;
	size_t length;

	if (!object && !json_accept(json, "[")) {
		if (json->at < json->end && *json->at == '"')
			return json_read_string(json, NULL, 0, &length);
		return accept_here(json, "true") || accept_here(json, "false") ||
		       accept_here(json, "null") || skip_number(json);
	}
	for (size_t i = 0; json_next(json, object ? "}" : "]", i, &good); i++)
		good = (!object || json_read_key(json, NULL, 0, &length)) &&
		       skip_nested(json, depth + 1);
	return good;
}

bool json_skip(struct json *json)
{
	return skip_nested(json, 0);
}
