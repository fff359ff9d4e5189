/* A tree's structure, which any peer or file may supply. */
#include "codecs/match.h"
#include "tests/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>

static void check_bytes(const char *structure)
{
	struct shmbuf_entry entries[] = { { "a" }, { "b\"\n" }, { "c" } };
	struct shmbuf_message message = { entries, ARRAY_SIZE(entries), .structure = structure };
	bool *is_bytes;

	require(!message_find_bytes(&message, &is_bytes));
	require(!is_bytes || shmbuf_message_check_addable(&message, &message) == -EINVAL);
	free(is_bytes);
}

static bool is_addable(const char *structure, const char *first)
{
	int err = shmbuf_message_check_addable(&(struct shmbuf_message){ .structure = structure },
					       &(struct shmbuf_message){ .structure = first });

	require(!err || err == -EINVAL || err == -EBADMSG);
	return !err;
}

/* The input: whether the two should be addable, a structure, a NUL, and another structure. */
static bool run_structure(const uint8_t *data, size_t size)
{
	struct fuzz_input input = { data, size };
	bool expected = take_number(&input, 1);
	const char *text = (const char *)input.data;
	size_t second = MIN(strnlen(text, input.size) + 1, input.size);

	/* Each has an allocation of its own, so that ASan sees a read past either end. */
	char *a = strndup(text, input.size), *b = strndup(text + second, input.size - second);

	require(a && b);

	bool addable = is_addable(a, b);

	require(is_addable(b, a) == addable);
	check_bytes(a);
	check_bytes(b);
	free(a);
	free(b);
	return addable == expected;
}

#define A "{\"tensor\":\"a\"}"
#define C "{\"tensor\":\"c\"}"
#define TOO_DEEP 200

static void emit_pair(fuzz_sink *sink, bool addable, const char *a, const char *b)
{
	char *both;
	int size = asprintf(&both, "%s%c%s", a, '\0', b);

	require(size > 0);
	emit_seed(sink, &addable, 1, both, size);
	free(both);
}

static void seed_structure(fuzz_sink *sink)
{
	char deep[TOO_DEEP + 1] = { 0 };

	emit_pair(sink, true, "{\"dict\":[\"a\"," A ",\"n\",[1,2.5,null,\"],\\\"\"," C "]]}",
		  "{\"ordered_dict\":[\"n\",{\"tuple\":[1,2.5,null,\"],\\\"\"," C "]},\"a\"," A
		  "]}");
	emit_pair(sink, true, "{\"counter\":[1," A ",{\"tuple\":[2]}," C "]}",
		  "{\"dict\":[{\"tuple\":[2]}," A ",1," C "]}");
	emit_pair(sink, true, "{\"ordered_dict\":null}", "{\"ordered_dict\":null,\"_metadata\":1}");
	emit_pair(sink, false, "{\"ordered_dict\":null}", "[" A "]");
	emit_pair(sink, false, "[" A ",{\"dict\":[\"step\",1]}]",
		  "[" A ",{\"dict\":[\"step\",2]}]");
	emit_pair(sink, false, "{\"dict\":[\"a\"," A "]}", "{\"dict\":[\"a\"," A ",\"c\"," C "]}");
	emit_pair(sink, false, "[" A ",{\"bytes_in\":\"b\\\"\\u000a\"},{\"bytes_in\":\"c\"}]", A);
	memset(deep, '[', TOO_DEEP);
	emit_pair(sink, false, deep, deep + 1);
}

const struct fuzz_target structure_target = { "structure", run_structure, seed_structure };
