/*
 * Building a tree from a structure and its tensors. tree.h has the format. The structure may come
 * from any peer or file: it is read once, up to its NUL, and only to the limit of nesting.
 */
#include "python/native/tree.h"

struct parser {
	const char *start, *at;
	PyObject *unused;    /* the tensors that the structure has not named yet */
	PyObject *method;    /* what converts a Tensor, or NULL */
	PyObject *converted; /* its results, by the Tensor's address */
	int depth, large_keys;
};

__attribute__((cold)) static PyObject *malformed(const struct parser *parser)
{
	PyErr_Clear();
	return py_raise(fail(EBADMSG, "the message's structure is malformed at byte %td",
			     parser->at - parser->start));
}

static inline bool take(struct parser *parser, const char *word)
{
	size_t size = 0;

	for (; word[size]; size++)
		if (parser->at[size] != word[size])
			return false;
	parser->at += size;
	return true;
}

/* Pass `result` on, if `word` follows it. */
static PyObject *expect(struct parser *parser, const char *word, PyObject *result)
{
	if (!result || take(parser, word))
		return result;
	Py_DECREF(result);
	return malformed(parser);
}

/* ---- Numbers and strings ---- */

#define HEX_DIGITS "0123456789abcdef"

static bool take_hex(struct parser *parser, int digits, uint64_t *out)
{
	for (*out = 0; digits--; parser->at++) {
		char c = *parser->at;

		if (!(c >= '0' && c <= '9') && !(c >= 'a' && c <= 'f'))
			return false;
		*out = *out << 4 | (c <= '9' ? c - '0' : c - 'a' + 10);
	}
	return true;
}

static PyObject *parse_number(struct parser *parser)
{
	const char *start = parser->at;
	bool negative = take(parser, "-");
	uint64_t value = 0;
	int digits = 0;

	for (; *parser->at >= '0' && *parser->at <= '9' && digits < 20; digits++)
		value = 10 * value + (*parser->at++ - '0');
	if (!digits || digits == 20)
		return malformed(parser);
	if (*parser->at != '.' && *parser->at != 'e')
		return value > (uint64_t)INT64_MAX + negative
			       ? malformed(parser)
			       : PyLong_FromLongLong((int64_t)(negative ? -value : value));

	/* The conversion takes quadratic time, and repr() needs at most 24 characters. */
	if (strspn(start, "0123456789+-.e") > 32)
		return malformed(parser);

	double real = PyOS_string_to_double(start, (char **)&parser->at, NULL);

	return PyErr_Occurred() ? NULL : PyFloat_FromDouble(real);
}

/* These three start after the opening quote, and stop at the closing one. */
static PyObject *parse_large_int(struct parser *parser)
{
	bool negative = take(parser, "-");
	size_t size = take(parser, "0x") ? strspn(parser->at, HEX_DIGITS) : 0;

	if (!size)
		return malformed(parser);

	const char *start = parser->at - 2 - negative;

	parser->at += size;
	return PyObject_CallFunction((PyObject *)&PyLong_Type, "s#i", start,
				     (Py_ssize_t)(parser->at - start), 16);
}

static PyObject *parse_float_bits(struct parser *parser)
{
	uint64_t bits;
	double value;

	if (!take_hex(parser, 16, &bits))
		return malformed(parser);
	memcpy(&value, &bits, sizeof(value));
	return PyFloat_FromDouble(value);
}

static PyObject *parse_bytes(struct parser *parser)
{
	size_t size = strspn(parser->at, HEX_DIGITS) / 2;
	PyObject *result = PyBytes_FromStringAndSize(NULL, size);
	char *bytes = result ? PyBytes_AsString(result) : NULL;
	uint64_t byte;

	for (size_t i = 0; bytes && i < size && take_hex(parser, 2, &byte); i++)
		bytes[i] = (char)byte;
	return result;
}

/* Returns the size of the UTF-8, which is no longer than the text, or -1. */
static Py_ssize_t unescape(struct parser *parser, const char *end, char *out)
{
	char *next = out;
	uint64_t code;

	while (parser->at < end) {
		if (!take(parser, "\\") || *parser->at == '"' || *parser->at == '\\') {
			*next++ = *parser->at++;
		} else if (!take(parser, "u") || !take_hex(parser, 4, &code) ||
			   (code >= ' ' && code >> 11 != 0xd800 >> 11)) {
			return -1;
		} else if (code < ' ') {
			*next++ = (char)code;
		} else {
			*next++ = (char)0xed;
			*next++ = (char)(0x80 | (code >> 6 & 63));
			*next++ = (char)(0x80 | (code & 63));
		}
	}
	return next - out;
}

static PyObject *parse_string(struct parser *parser)
{
	if (!take(parser, "\""))
		return malformed(parser);

	const char *start = parser->at, *end = start;
	bool escaped = false;

	for (; *end && *end != '"'; end++) {
		escaped |= *end == '\\';
		end += *end == '\\' && end[1];
	}

	char *copy = escaped ? PyMem_Malloc(end - start) : NULL;

	if (escaped && !copy)
		return PyErr_NoMemory();

	Py_ssize_t size = copy ? unescape(parser, end, copy) : end - start;
	PyObject *string =
		size < 0 ? NULL : PyUnicode_DecodeUTF8(copy ? copy : start, size, "surrogatepass");

	PyMem_Free(copy);
	if (!string && (size < 0 || PyErr_ExceptionMatches(PyExc_UnicodeError)))
		return malformed(parser);
	parser->at = end;
	return expect(parser, "\"", string);
}

/* ---- Tensors ---- */

/* Tied names have one Tensor, and so get one array, even where each conversion makes a copy. */
static PyObject *convert(struct parser *parser, PyObject *tensor)
{
	if (!parser->method)
		return Py_NewRef(tensor);

	PyObject *address = PyLong_FromVoidPtr(tensor);
	PyObject *array = address ? Py_XNewRef(PyDict_GetItem(parser->converted, address)) : NULL;

	if (address && !array) {
		array = PyObject_CallMethodObjArgs(tensor, parser->method, NULL);
		if (array && PyDict_SetItem(parser->converted, address, array))
			Py_CLEAR(array);
	}
	Py_XDECREF(address);
	return array;
}

/* A tensor may be named only once, so that a short structure cannot ask for many copies. */
static PyObject *parse_tensor(struct parser *parser, bool as_bytes)
{
	PyObject *name = parse_string(parser), *result = NULL;
	PyObject *tensor = name ? PyDict_GetItem(parser->unused, name) : NULL;

	if (tensor)
		result = as_bytes ? py_support("leaf_bytes", "(O)", tensor)
				  : convert(parser, tensor);
	else if (name)
		PyErr_Format(PyExc_ValueError,
			     "the message's structure needs a tensor %.200R, which is missing",
			     name);
	if (result && PyDict_DelItem(parser->unused, name))
		Py_CLEAR(result);
	Py_XDECREF(name);
	return result;
}

/* Move every unused tensor into `mapping`, whose reference it takes. */
static PyObject *fill_flat(struct parser *parser, PyObject *mapping)
{
	PyObject *name, *tensor;

	for (Py_ssize_t at = 0; mapping && PyDict_Next(parser->unused, &at, &name, &tensor);) {
		PyObject *array = convert(parser, tensor);

		if (!array || PyObject_SetItem(mapping, name, array))
			Py_CLEAR(mapping);
		Py_XDECREF(array);
	}
	PyDict_Clear(parser->unused);
	return mapping;
}

/* ---- Containers ---- */

static PyObject *parse_value(struct parser *parser);

static PyObject *parse_child(struct parser *parser)
{
	parser->depth++;

	PyObject *value = parse_value(parser);

	parser->depth--;
	return value;
}

static bool open_container(struct parser *parser)
{
	return parser->depth < TREE_MAX_DEPTH && take(parser, "[");
}

static PyObject *parse_list(struct parser *parser)
{
	if (!open_container(parser))
		return malformed(parser);

	PyObject *list = PyList_New(0);

	for (bool more = *parser->at != ']'; list && more; more = take(parser, ","))
		py_append(&list, parse_child(parser));
	return expect(parser, "]", list);
}

static PyObject *parse_tuple(struct parser *parser)
{
	PyObject *list = parse_list(parser), *tuple = list ? PyList_AsTuple(list) : NULL;

	Py_XDECREF(list);
	return tuple;
}

static PyObject *parse_key(struct parser *parser)
{
	if (*parser->at == '"')
		return parse_string(parser);
	if (take(parser, "{\"int\":\""))
		return ++parser->large_keys > TREE_MAX_LARGE_KEYS
			       ? malformed(parser)
			       : expect(parser, "\"}", parse_large_int(parser));

	PyObject *key = parse_number(parser);

	if (!key || PyLong_CheckExact(key))
		return key;
	Py_DECREF(key);
	return malformed(parser);
}

static PyObject *parse_mapping(struct parser *parser, PyObject *type)
{
	if (!open_container(parser))
		return malformed(parser);

	PyObject *mapping = type ? PyObject_CallNoArgs(type) : PyDict_New();
	Py_ssize_t count = 0;

	for (bool more = *parser->at != ']'; mapping && more; more = take(parser, ",")) {
		PyObject *key = expect(parser, ",", parse_key(parser));
		PyObject *value = key ? parse_child(parser) : NULL;

		if (!value || PyObject_SetItem(mapping, key, value))
			Py_CLEAR(mapping);
		Py_XDECREF(value);
		Py_XDECREF(key);
		if (mapping && PyDict_Size(mapping) != ++count) {
			Py_DECREF(mapping);
			return malformed(parser);
		}
	}
	return expect(parser, "]", mapping);
}

static PyObject *parse_ordered_dict(struct parser *parser)
{
	PyObject *mapping = !parser->depth && take(parser, "null")
				    ? fill_flat(parser, PyObject_CallNoArgs(ordered_dict_class))
				    : parse_mapping(parser, ordered_dict_class);

	if (!mapping || !take(parser, ",\"_metadata\":"))
		return mapping;

	PyObject *metadata = parse_child(parser);

	if (!metadata || PyObject_SetAttrString(mapping, "_metadata", metadata))
		Py_CLEAR(mapping);
	Py_XDECREF(metadata);
	return mapping;
}

static PyObject *parse_real(struct parser *parser)
{
	return take(parser, "{\"float\":\"") ? expect(parser, "\"}", parse_float_bits(parser))
					     : parse_number(parser);
}

static PyObject *parse_complex(struct parser *parser)
{
	PyObject *real = expect(parser, ",", parse_real(parser));
	PyObject *imaginary = real ? parse_real(parser) : NULL;
	PyObject *result = imaginary ? PyComplex_FromDoubles(PyFloat_AsDouble(real),
							     PyFloat_AsDouble(imaginary))
				     : NULL;

	Py_XDECREF(imaginary);
	Py_XDECREF(real);
	return result;
}

static PyObject *parse_value(struct parser *parser)
{
	if (*parser->at == '"')
		return parse_string(parser);
	if (*parser->at == '[')
		return parse_list(parser);
	if (take(parser, "{\"tensor\":"))
		return expect(parser, "}", parse_tensor(parser, false));
	if (take(parser, "{\"dict\":"))
		return expect(parser, "}", parse_mapping(parser, NULL));
	if (take(parser, "{\"ordered_dict\":"))
		return expect(parser, "}", parse_ordered_dict(parser));
	if (take(parser, "{\"counter\":"))
		return expect(parser, "}", parse_mapping(parser, counter_class));
	if (take(parser, "{\"tuple\":"))
		return expect(parser, "}", parse_tuple(parser));
	if (take(parser, "{\"bytes_in\":"))
		return expect(parser, "}", parse_tensor(parser, true));
	if (take(parser, "{\"bytes\":\""))
		return expect(parser, "\"}", parse_bytes(parser));
	if (take(parser, "{\"int\":\""))
		return expect(parser, "\"}", parse_large_int(parser));
	if (take(parser, "{\"complex\":["))
		return expect(parser, "]}", parse_complex(parser));
	if (take(parser, "null"))
		Py_RETURN_NONE;
	if (take(parser, "true"))
		Py_RETURN_TRUE;
	if (take(parser, "false"))
		Py_RETURN_FALSE;
	return parse_real(parser);
}

static PyObject *parse_root(struct parser *parser)
{
	PyObject *tree = parse_value(parser), *name;
	Py_ssize_t at = 0;

	if (!tree || (!*parser->at && !PyDict_Next(parser->unused, &at, &name, NULL)))
		return tree;
	Py_DECREF(tree);
	return *parser->at
		       ? malformed(parser)
		       : PyErr_Format(PyExc_ValueError,
				      "the message's structure has no place for its tensor %.200R",
				      name);
}

PyObject *tree_build(PyObject *structure, PyObject *tensors, const char *conversion)
{
	struct parser parser = { .start = structure ? PyBytes_AsString(structure) : NULL };
	PyObject *tree = NULL;

	parser.at = parser.start;
	parser.unused = PyDict_Copy(tensors);
	if (parser.unused && conversion)
		parser.method = PyUnicode_InternFromString(conversion);
	if (parser.method)
		parser.converted = PyDict_New();
	if (parser.unused && (!conversion || parser.converted))
		tree = structure ? parse_root(&parser) : fill_flat(&parser, PyDict_New());
	Py_XDECREF(parser.converted);
	Py_XDECREF(parser.method);
	Py_XDECREF(parser.unused);
	return tree;
}
