/* Finds a tree's bytes, and compares two structures. Neither is trusted to be well formed. */
#include "shmbuf/tensor/structure.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/tensor.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* No string has this text, since a quote in one is escaped. */
#define BYTES_IN_TENSOR "{\"bytes_in\":"

#define MAX_DEPTH 100
#define LONGEST_SHOWN 80

struct span {
	const char *start;
	int size;
};

#define SHOWN(span) MIN((span).size, LONGEST_SHOWN), (span).start

static struct span value_at(const char *start)
{
	const char *at = start;
	bool quoted = false;

	for (int depth = 0; *at && (quoted || depth || !strchr(",]}", *at)); at++) {
		if (*at == '"')
			quoted = !quoted;
		else if (quoted)
			at += *at == '\\' && at[1];
		else
			depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
	}
	return (struct span){ start, (int)(at - start) };
}

/* ---- Bytes ---- */

/* The quoted name of the next such tensor, or NULL. */
static const char *next_bytes(const char *text)
{
	const char *found = text ? strstr(text, BYTES_IN_TENSOR "\"") : NULL;

	return found ? found + strlen(BYTES_IN_TENSOR) : NULL;
}

bool message_holds_bytes(const struct shmbuf_message *message)
{
	return next_bytes(message->structure);
}

int message_list_bytes(const struct shmbuf_message *message, struct shmbuf_message *out)
{
	const char *at = next_bytes(message->structure);
	int err = 0;

	for (; at && !err && out->count < message->count; at = next_bytes(at)) {
		char name[SHMBUF_MAX_NAME + 1];
		size_t size = 0;

		for (at++; *at && *at != '"' && size < SHMBUF_MAX_NAME; size++) {
			char digits[3] = { 0 };

			if (!strncmp(at, "\\u00", 4) && at[4] && at[5]) {
				name[size] = (char)strtol(memcpy(digits, at + 4, 2), NULL, 16);
				at += 6;
			} else {
				at += *at == '\\' && at[1];
				name[size] = *at++;
			}
		}
		name[size] = '\0';
		err = shmbuf_message_add(out, name, &(struct shmbuf_tensor){ 0 });
	}
	return err;
}

/* ---- Comparing ---- */

enum kind {
	PLAIN,
	ARRAY,
	SEQUENCE,
	MAPPING
};

static const struct form {
	const char *start, *title;
	enum kind kind;
} forms[] = {
	{ "{\"tensor\":", "an array", ARRAY },
	{ "[", "a sequence", SEQUENCE },
	{ "{\"tuple\":[", "a sequence", SEQUENCE },
	{ "{\"dict\":[", "a dict", MAPPING },
	{ "{\"ordered_dict\":[", "a dict", MAPPING },
	{ "{\"counter\":[", "a dict", MAPPING },
	{ "", NULL, PLAIN },
};

struct item {
	struct span key, value; /* a sequence's have no key */
};

struct node {
	enum kind kind;
	struct span title;
	struct item *items; /* a mapping's are sorted */
	size_t count;
};

static int compare_spans(const void *first, const void *second)
{
	const struct span *a = first, *b = second;

	return a->size == b->size ? memcmp(a->start, b->start, a->size) : a->size - b->size;
}

/* Counts the items that start at `at`, and stores them if there is room. */
static void split(struct node *node, const char *at)
{
	for (node->count = 0; *at && *at != ']' && *at != '}'; node->count++) {
		struct item item = { { at } };

		if (node->kind == MAPPING) {
			item.key = value_at(at);
			at += item.key.size + (at[item.key.size] == ',');
		}
		item.value = value_at(at);
		at += item.value.size + (at[item.value.size] == ',');
		if (node->items)
			node->items[node->count] = item;
	}
}

static int read_node(struct node *node, struct span text)
{
	const struct form *form = forms;

	while (strncmp(text.start, form->start, strlen(form->start)) != 0)
		form++;
	node->kind = form->kind;
	node->title = form->title ? (struct span){ form->title, (int)strlen(form->title) } : text;
	if (node->kind != SEQUENCE && node->kind != MAPPING)
		return 0;
	split(node, text.start + strlen(form->start));
	node->items = calloc(node->count + 1, sizeof(*node->items));
	if (!node->items)
		return fail_alloc();
	split(node, text.start + strlen(form->start));
	if (node->kind == MAPPING)
		qsort(node->items, node->count, sizeof(*node->items), compare_spans);
	return 0;
}

struct path {
	char text[256];
	int depth;
};

static struct path path_into(const struct path *path, struct span key, size_t index)
{
	struct path inner = *path;
	size_t size = strlen(path->text);

	inner.depth++;
	if (key.size)
		snprintf(inner.text + size, sizeof(inner.text) - size, "[%.*s]", SHOWN(key));
	else
		snprintf(inner.text + size, sizeof(inner.text) - size, "[%zu]", index);
	return inner;
}

#define RULE "; only arrays are added, and the rest must be the same"

static int compare(const struct path *path, struct span first, struct span other);

static int compare_items(const struct path *path, const struct node *a, const struct node *b)
{
	int err = 0;

	for (size_t i = 0; i < MAX(a->count, b->count) && !err; i++) {
		int order = i == a->count   ? 1
			    : i == b->count ? -1
					    : compare_spans(&a->items[i].key, &b->items[i].key);

		if (!order && !compare_spans(&a->items[i].value, &b->items[i].value))
			continue;

		struct path inner = path_into(path, (order > 0 ? b : a)->items[i].key, i);

		if (order)
			return fail(EINVAL, "%s is %s, but %s in the first" RULE, inner.text,
				    order > 0 ? "there" : "missing",
				    order > 0 ? "missing" : "there");
		err = compare(&inner, a->items[i].value, b->items[i].value);
	}
	return err;
}

/* Of two texts that differ. */
static int compare(const struct path *path, struct span first, struct span other)
{
	struct node a = { 0 }, b = { 0 };

	if (path->depth > MAX_DEPTH)
		return fail(EBADMSG, "the structure is nested past the limit");

	int err = read_node(&a, first);

	if (!err)
		err = read_node(&b, other);
	if (!err && (a.kind != b.kind || a.kind == PLAIN))
		err = fail(EINVAL, "%s is %.*s, but %.*s in the first" RULE, path->text,
			   SHOWN(b.title), SHOWN(a.title));
	if (!err)
		err = compare_items(path, &a, &b);
	free(a.items);
	free(b.items);
	return err;
}

int shmbuf_message_check_addable(const struct shmbuf_message *message,
				 const struct shmbuf_message *first)
{
	const char *bytes = next_bytes(message->structure) ?: next_bytes(first->structure);
	bool is_flat = message_is_flat(message);

	if (bytes)
		return fail(EINVAL, "%.*s holds bytes, which cannot be added",
			    SHOWN(value_at(bytes)));
	if (is_flat != message_is_flat(first))
		return fail(EINVAL, "it has %s, but the first has %s" RULE,
			    is_flat ? "only named arrays" : "nesting or other values",
			    is_flat ? "nesting or other values" : "only named arrays");
	if (is_flat || !strcmp(message->structure, first->structure))
		return 0;
	return compare(&(struct path){ "tree" }, value_at(first->structure),
		       value_at(message->structure));
}
