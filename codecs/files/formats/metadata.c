/* The meta is the metadata's own text, so that it comes back byte for byte. */
#include "codecs/files/formats/metadata.h"

#include "shmbuf/base/error.h"
#include "shmbuf/tensor/tensor.h"

#include <string.h>

/* The only key of metadata that stands for a message's meta of any other form. */
#define HEX_META "\"shmbuf.meta.hex\""

#define STRUCTURE "\"shmbuf.structure\""

static const char hex_digits[] = HEX_DIGITS;

/* If `metadata` stands for other bytes, narrow it to their digits. */
static bool find_hex_meta(struct json *metadata)
{
	struct json json = *metadata;

	if (!json_accept(&json, "{") || !json_accept(&json, HEX_META) || !json_accept(&json, ":") ||
	    !json_accept(&json, "\""))
		return false;

	struct json digits = { json.at, json.at };

	while (digits.end < json.end && *digits.end && strchr(hex_digits, *digits.end))
		digits.end++;
	json.at = digits.end;
	if (digits.end == digits.at || (digits.end - digits.at) % 2 || !json_accept(&json, "\"") ||
	    *digits.end != '"' || !json_accept(&json, "}"))
		return false;
	*metadata = digits;
	return true;
}

/* Another writer may have moved the member. `member` gets its text, with the comma beside it. */
static bool find_structure(struct json json, struct json *member, struct json *value)
{
	bool good = json_accept(&json, "{");
	size_t length;

	member->at = json.at;
	for (size_t i = 0; json_next(&json, "}", i, &good); i++, member->at = json.at) {
		struct json key = json;

		good = json_read_key(&json, NULL, 0, &length) && json_accept(&json, "");
		value->at = json.at;
		good = good && json_skip(&json);
		value->end = json.at;
		if (good && *value->at == '"' && json_accept(&key, STRUCTURE)) {
			member->end = !i && json_accept(&json, ",") ? json.at : value->end;
			return true;
		}
	}
	return false;
}

int read_structure(struct shmbuf_message *table, struct json object)
{
	struct json member, value;
	size_t length;

	if (!find_structure(object, &member, &value))
		return 0;

	char *text = message_reserve(table, value.end - value.at);

	if (!text)
		return fail_alloc();
	json_read_string(&value, text, value.end - value.at, &length);
	if (strlen(text) != length)
		return fail(EBADMSG, "its " STRUCTURE " has a zero byte");
	table->structure = length ? text : NULL;
	return 0;
}

static int read_meta(struct shmbuf_message *table, struct json text)
{
	if (!find_hex_meta(&text))
		return shmbuf_message_set_meta(table, text.at, text.end - text.at);

	size_t size = (text.end - text.at) / 2;
	char *meta = message_reserve(table, size);

	if (!meta)
		return fail_alloc();
	for (size_t i = 0; i < size; i++)
		meta[i] = (char)((strchr(hex_digits, text.at[2 * i]) - hex_digits) * 16 +
				 (strchr(hex_digits, text.at[2 * i + 1]) - hex_digits));
	table->meta = meta;
	table->meta_size = size;
	return 0;
}

static bool is_empty_object(struct json json)
{
	return json_accept(&json, "{") && json_accept(&json, "}");
}

int read_metadata(struct shmbuf_message *table, struct json text)
{
	struct json member, value;

	if (json_accept(&text, "null"))
		return 0;
	if (*text.at != '{')
		return fail(EBADMSG, "its __metadata__ is not a JSON object");
	if (!find_structure(text, &member, &value))
		return read_meta(table, text);

	char *rest = message_reserve(table, text.end - text.at);

	if (!rest)
		return fail_alloc();

	int err = read_structure(table, text);

	if (err)
		return err;
	text.end = mempcpy(mempcpy(rest, text.at, member.at - text.at), member.end,
			   text.end - member.end);
	text.at = rest;
	return is_empty_object(text) ? 0 : read_meta(table, text);
}

int print_structure(struct printer *printer, const char *structure)
{
	print(printer, STRUCTURE ":");
	return print_string(printer, structure) ? 0 : fail(EINVAL, "its structure is not UTF-8");
}

/* Whether the meta can stand as it is, and would be read back as itself. */
static bool is_metadata(struct json json, bool beside_structure)
{
	struct json whole = json, member, value;
	bool good = *json.at == '{' && json_accept(&json, "{");
	size_t length;

	for (size_t i = 0; json_next(&json, "}", i, &good); i++)
		good = json_read_key(&json, NULL, 0, &length) &&
		       json_read_string(&json, NULL, 0, &length);
	return good && json_accept(&json, "") && json.at == json.end &&
	       !(beside_structure && is_empty_object(whole)) &&
	       !find_structure(whole, &member, &value) && !find_hex_meta(&whole);
}

int print_metadata(struct printer *printer, const struct shmbuf_message *table)
{
	const char *meta = table->meta;
	size_t size = table->meta_size;
	bool tree = !message_is_flat(table);

	print(printer, "{");

	int err = tree ? print_structure(printer, table->structure) : 0;

	if (tree)
		print(printer, size ? "," : "}");
	if (!size)
		return err;
	if (is_metadata((struct json){ meta, meta + size }, tree)) {
		print_bytes(printer, meta + 1, size - 1);
		return err;
	}
	print(printer, HEX_META ":\"");
	for (size_t i = 0; i < size; i++)
		print_hex(printer, meta[i]);
	print(printer, "\"}");
	return err;
}
