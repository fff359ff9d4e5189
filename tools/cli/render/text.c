/* Formats figures and untrusted text, for a terminal and for JSON. */
#include "cli/render/render.h"

#include <math.h>
#include <wchar.h>
#include <wctype.h>

#define PAGE_COLUMNS 80

struct short_text short_format(const char *format, ...)
{
	struct short_text out;
	va_list args;

	va_start(args, format);
	vsnprintf(out.text, sizeof(out.text), format, args);
	va_end(args);
	return out;
}

struct short_text size_text(uint64_t bytes)
{
	double amount = (double)bytes / 1024;
	const char *prefix = "KMGTPE";

	if (bytes < 1000)
		return short_format("%" PRIu64 " B", bytes);
	for (; amount >= 999.5; prefix++)
		amount /= 1024;
	return short_format("%.3g %ciB", amount, *prefix);
}

struct short_text duration_text(double seconds)
{
	uint64_t whole = (uint64_t)MAX(seconds, 0), minutes = whole / 60, hours = minutes / 60;

	if (whole < 10)
		return short_format("%.1fs", MAX(seconds, 0));
	if (!minutes)
		return short_format("%" PRIu64 "s", whole);
	if (!hours)
		return short_format("%" PRIu64 "m%02" PRIu64 "s", minutes, whole % 60);
	if (hours < 24)
		return short_format("%" PRIu64 "h%02" PRIu64 "m", hours, minutes % 60);
	return short_format("%" PRIu64 "d%02" PRIu64 "h", hours / 24, hours % 24);
}

struct short_text device_text(int device)
{
	return device <= SHMBUF_CPU ? short_format("cpu")
				    : short_format("cuda:%d", SHMBUF_CUDA_ORDINAL(device));
}

struct short_text counted(uint64_t count, const char *noun)
{
	const char *plural = noun[strlen(noun) - 1] == 's' ? "es" : "s";

	return short_format("%" PRIu64 " %s%s", count, noun, count == 1 ? "" : plural);
}

struct character {
	wchar_t code;
	size_t length;
	bool valid; /* if not, `code` is one byte */
};

static struct character next_character(const char *text)
{
	struct character byte = { (unsigned char)*text, 1, (unsigned char)*text < 0x80 };
	mbstate_t state = { 0 };
	wchar_t code;

	if (byte.valid)
		return byte;

	size_t length = mbrtowc(&code, text, strnlen(text, 4), &state);

	return length > 4 || code > 0x10ffff ? byte : (struct character){ code, length, true };
}

static bool reorders_text(wchar_t code)
{
	return (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
}

/* The length of the printable ASCII at the start, which needs no lookup in the locale. */
static size_t plain_length(const char *text)
{
	size_t length = 0;

	while (text[length] >= ' ' && text[length] <= '~')
		length++;
	return length;
}

char *printable(const char *text)
{
	size_t plain = plain_length(text);
	char *out = allocated(malloc(plain + 4 * strlen(text + plain) + 1));
	char *end = mempcpy(out, text, plain);

	text += plain;
	for (struct character next; *text; text += next.length) {
		next = next_character(text);
		if (next.valid && iswprint(next.code) && !reorders_text(next.code))
			end = mempcpy(end, text, next.length);
		else if (next.length == 1)
			end += sprintf(end, "\\x%02x", (unsigned)next.code);
		else
			end += sprintf(end, "\\u%04x", (unsigned)next.code);
	}
	*end = '\0';
	return out;
}

/* Walks over the characters that fit in `limit` columns. */
static size_t measure(const char **text, size_t limit)
{
	size_t columns = 0;

	for (struct character next; **text; *text += next.length) {
		next = next_character(*text);

		int width = next.length == 1 ? 1 : wcwidth(next.code);

		if (columns + MAX(width, 0) > limit)
			break;
		columns += MAX(width, 0);
	}
	return columns;
}

size_t text_width(const char *text)
{
	size_t plain = plain_length(text);

	text += plain;
	return plain + measure(&text, SIZE_MAX);
}

size_t text_fit(const char *text, size_t columns)
{
	const char *end = text;

	measure(&end, columns);
	return end - text;
}

void print_wrapped(FILE *out, const char *raw, size_t indent)
{
	char *whole = printable(raw), *text = whole;

	do {
		size_t length = text_fit(text, PAGE_COLUMNS - 1 - indent);

		if (text[length]) {
			const char *space = memrchr(text, ' ', length + 1);

			length = space ? (size_t)(space - text) : strcspn(text, " ");
		}
		fprintf(out, "%*s%.*s\n", text == whole ? 0 : (int)indent, "", (int)length, text);
		text += length + strspn(text + length, " ");
	} while (*text);
	free(whole);
}

json_t *json_text(const char *text)
{
	json_t *string = json_string(text);

	if (string)
		return string;

	char *repaired = allocated(malloc(3 * strlen(text) + 1)), *end = repaired;

	for (struct character next; *text; text += next.length) {
		next = next_character(text);
		end = next.valid ? mempcpy(end, text, next.length) : stpcpy(end, "\xef\xbf\xbd");
	}
	string = json_stringn_nocheck(repaired, end - repaired);
	free(repaired);
	return string;
}

json_t *json_format(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	char *text = format_list(format, args);
	json_t *string = json_text(text);

	va_end(args);
	free(text);
	return string;
}

json_t *json_amount(uint64_t amount)
{
	return json_integer((json_int_t)MIN(amount, INT64_MAX));
}

json_t *json_figure(double value)
{
	return isfinite(value) ? json_real(value) : json_null();
}

void print_json(const json_t *value)
{
	char *text = allocated(json_dumps(value, JSON_ENSURE_ASCII));

	puts(text);
	free(text);
}

uint64_t amount_at(const json_t *object, const char *key)
{
	return (uint64_t)json_integer_value(json_object_get(object, key));
}

double figure_at(const json_t *object, const char *key)
{
	return json_number_value(json_object_get(object, key));
}

const char *text_at(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text ? text : "";
}

struct ranked {
	double figure;
	size_t index;
	json_t *row;
};

static int compare_ranked(const void *left, const void *right)
{
	const struct ranked *a = left, *b = right;

	return a->figure != b->figure ? ORDER(b->figure, a->figure) : ORDER(a->index, b->index);
}

void sort_by_figure(json_t *rows, const char *key)
{
	LIST(struct ranked) ranking = { 0 };

	FOR_EACH_ROW(row, rows)
		APPEND(ranking,
		       (struct ranked){ figure_at(row, key), row_index, json_incref(row) });
	SORT(ranking, compare_ranked);
	json_array_clear(rows);
	FOR_EACH(ranked, ranking)
		append(rows, ranked->row);
	free(ranking.items);
}
