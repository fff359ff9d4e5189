/* Flattening a tree into named arrays and a structure. tree.h has the format. */
#include "python/native/tree.h"

#include "shmbuf/tensor/tensor.h"

#include <math.h>

/* From here on, bytes are quicker as a tensor than as text. */
#define LARGE_BYTES 4096

/* Joining the keys with dots gave a name twice, or one that is not valid. */
#define NEEDS_QUOTES (-EEXIST)

PyObject *array_types[4];

struct text {
	char *bytes;
	size_t size, capacity;
	bool failed; /* an exception is set, and nothing more is added */
};

struct walk {
	struct text structure, name;
	PyObject *leaves; /* NULL within `_metadata` */
	bool quotes;	  /* names quote each key that could be misread */
	int depth, large_keys;
	struct {
		PyObject *container, *key; /* `key` is NULL in a sequence */
		Py_ssize_t index;
	} path[TREE_MAX_DEPTH];
};

/* ---- Text ---- */

__attribute__((noinline)) static bool grow(struct text *text, size_t more)
{
	if (text->failed)
		return false;

	size_t capacity = MIN(2 * (text->size + more) + 256, SHMBUF_MAX_STRUCTURE);
	bool fits = text->size + more <= capacity;
	char *bytes = fits ? PyMem_Realloc(text->bytes, capacity) : NULL;

	if (bytes) {
		text->bytes = bytes;
		text->capacity = capacity;
		return true;
	}
	if (fits)
		PyErr_NoMemory();
	else
		PyErr_Format(PyExc_ValueError,
			     "a tree's keys, numbers and strings are past the limit of %d MiB; "
			     "put large data in arrays",
			     SHMBUF_MAX_STRUCTURE >> 20);
	text->failed = true;
	text->capacity = text->size;
	return false;
}

static inline void put_bytes(struct text *text, const char *bytes, size_t size)
{
	if (size && (size <= text->capacity - text->size || grow(text, size))) {
		memcpy(text->bytes + text->size, bytes, size);
		text->size += size;
	}
}

static inline void put(struct text *text, const char *string)
{
	put_bytes(text, string, strlen(string));
}

static void put_decimal(struct text *text, int64_t number)
{
	char digits[24], *end = digits + sizeof(digits), *at = end;
	uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;

	do {
		*--at = (char)('0' + rest % 10);
		rest /= 10;
	} while (rest);
	if (number < 0)
		*--at = '-';
	put_bytes(text, at, end - at);
}

static void put_hex(struct text *text, uint64_t number, int digits)
{
	while (digits--)
		put_bytes(text, &"0123456789abcdef"[number >> 4 * digits & 15], 1);
}

/* `utf8` may hold surrogates. */
static void put_quoted(struct text *text, const char *utf8, size_t size)
{
	const uint8_t *bytes = (const uint8_t *)utf8;
	size_t done = 0;

	put(text, "\"");
	for (size_t i = 0; i < size; i++) {
		unsigned code = bytes[i];
		bool surrogate = code == 0xed && bytes[i + 1] >= 0xa0;

		if (likely(code >= ' ' && code != '"' && code != '\\' && !surrogate))
			continue;
		put_bytes(text, utf8 + done, i - done);
		if (surrogate) {
			code = 0xd000 | (bytes[i + 1] & 63) << 6 | (bytes[i + 2] & 63);
			i += 2;
		}
		if (code == '"' || code == '\\') {
			put_bytes(text, (char[]){ '\\', (char)code }, 2);
		} else {
			put(text, "\\u");
			put_hex(text, code, 4);
		}
		done = i + 1;
	}
	put_bytes(text, utf8 + done, size - done);
	put(text, "\"");
}

static int put_string(struct text *text, PyObject *string)
{
	Py_ssize_t size;
	const char *utf8 = PyUnicode_AsUTF8AndSize(string, &size);

	if (utf8) {
		put_quoted(text, utf8, size);
		return 0;
	}
	PyErr_Clear();

	PyObject *bytes = PyUnicode_AsEncodedString(string, "utf-8", "surrogatepass");

	if (bytes)
		put_quoted(text, PyBytes_AsString(bytes), Py_SIZE(bytes));
	return py_discard(bytes);
}

/* Returns 1 if it is past 64 bits, and so in hexadecimal, between `before` and `after`. */
static int put_int(struct text *text, PyObject *number, const char *before, const char *after)
{
	int overflow;
	int64_t value = PyLong_AsLongLongAndOverflow(number, &overflow);

	if (!overflow) {
		put_decimal(text, value);
		return 0;
	}

	PyObject *hex = PyNumber_ToBase(number, 16);
	const char *digits = hex ? PyUnicode_AsUTF8AndSize(hex, NULL) : NULL;

	if (digits) {
		put(text, before);
		put(text, digits);
		put(text, after);
	}
	Py_XDECREF(hex);
	return digits ? 1 : PY_RAISED;
}

static int put_float(struct text *text, double value)
{
	uint64_t bits;

	if (!isfinite(value)) {
		memcpy(&bits, &value, sizeof(bits));
		put(text, "{\"float\":\"");
		put_hex(text, bits, 16);
		put(text, "\"}");
		return 0;
	}

	char *digits = PyOS_double_to_string(value, 'r', 0, Py_DTSF_ADD_DOT_0, NULL);

	if (!digits)
		return PY_RAISED;
	put(text, digits);
	PyMem_Free(digits);
	return 0;
}

/* ---- Names and errors ---- */

/* Raises "tree['a'][0] PROBLEM", where `problem` may have a %S for the type of `object`. */
__attribute__((cold)) static int refuse(const struct walk *walk, PyObject *type,
					const char *problem, PyObject *object)
{
	PyObject *path = PyUnicode_FromString("tree");

	for (int i = 0; path && i < walk->depth; i++) {
		PyObject *key = walk->path[i].key, *before = path;

		path = key ? PyUnicode_FromFormat("%U[%.200R]", before, key)
			   : PyUnicode_FromFormat("%U[%zd]", before, walk->path[i].index);
		Py_DECREF(before);
	}

	PyObject *kind = path ? PyType_GetName(Py_TYPE(object)) : NULL;
	PyObject *text = kind ? PyUnicode_FromFormat(problem, kind) : NULL;

	if (text)
		PyErr_Format(type, "%U %U", path, text);
	Py_XDECREF(text);
	Py_XDECREF(kind);
	Py_XDECREF(path);
	return PY_RAISED;
}

static int put_key_in_name(struct walk *walk, PyObject *key)
{
	if (PyLong_CheckExact(key))
		return MIN(put_int(&walk->name, key, "", ""), 0);

	Py_ssize_t size;
	const char *utf8 = PyUnicode_AsUTF8AndSize(key, &size);
	bool valid = utf8 && strlen(utf8) == (size_t)size;

	if (!utf8)
		PyErr_Clear();
	if (!valid && !walk->quotes)
		return NEEDS_QUOTES;
	/* An empty key has quotes too, since strchr() finds the NUL. */
	if (walk->quotes && (!valid || strpbrk(utf8, ".\"") || strchr("-0123456789", *utf8)))
		return put_string(&walk->name, key);
	put_bytes(&walk->name, utf8, size);
	return 0;
}

/* The name depends only on the path, so that trees whose keys differ in order still match. */
static int add_leaf(struct walk *walk, PyObject *array, const char *start)
{
	struct text *name = &walk->name;
	int err = 0;

	if (!walk->leaves)
		return refuse(walk, PyExc_TypeError, "is an array, which `_metadata` cannot hold",
			      array);
	name->size = 0;
	for (int i = 0; !err && i < walk->depth; i++) {
		put(name, i ? "." : "");
		if (walk->path[i].key)
			err = put_key_in_name(walk, walk->path[i].key);
		else
			put_decimal(name, walk->path[i].index);
	}
	if (err || name->failed)
		return err ? err : PY_RAISED;
	if (name->size > SHMBUF_MAX_NAME)
		return refuse(
			walk, PyExc_ValueError,
			"has a path past the limit of " Py_STRINGIFY(SHMBUF_MAX_NAME) " bytes",
			array);

	Py_ssize_t count = PyDict_Size(walk->leaves);

	if (count == SHMBUF_MAX_TENSORS)
		return py_fail(PyExc_ValueError, "the tree is past the limit of %d tensors",
			       SHMBUF_MAX_TENSORS);

	PyObject *key = PyUnicode_FromStringAndSize(name->size ? name->bytes : "", name->size);

	err = !key || PyDict_SetItem(walk->leaves, key, array) ? PY_RAISED : 0;
	Py_XDECREF(key);
	if (err)
		return err;
	if (PyDict_Size(walk->leaves) == count)
		return walk->quotes ? refuse(walk, PyExc_RuntimeError, "changed while it was read",
					     array)
				    : NEEDS_QUOTES;
	put(&walk->structure, start);
	put_quoted(&walk->structure, name->bytes, name->size);
	put(&walk->structure, "}");
	return 0;
}

/* ---- Walking ---- */

/* NumPy's scalars are arrays, even those that derive from float. */
static bool is_array(PyObject *object)
{
	static size_t next;

	if (is_familiar_array(object))
		return true;
	if (PyBytes_CheckExact(object) || PyUnicode_Check(object) || PyDict_Check(object) ||
	    PyList_Check(object) || PyTuple_Check(object) || PyLong_Check(object) ||
	    PyFloat_CheckExact(object) || object == Py_None)
		return false;

	PyObject *type = (PyObject *)Py_TYPE(object);

	if (PyObject_CheckBuffer(object) || PyObject_HasAttrString(type, "__dlpack__")) {
		PyObject **place = &array_types[next++ % ARRAY_SIZE(array_types)],
			 *evicted = *place;

		*place = Py_NewRef(type);
		Py_XDECREF(evicted);
		return true;
	}
	return PyCapsule_CheckExact(object) || PyObject_HasAttrString(type, "__array__") ||
	       PyObject_HasAttrString(object, "__dlpack__") ||
	       PyObject_HasAttrString(object, "__array_interface__") ||
	       PyObject_HasAttrString(object, "__cuda_array_interface__");
}

static int put_value(struct walk *walk, PyObject *value);

/* A child of `container`. Python code may run, and drop the container's own references. */
static int put_child(struct walk *walk, PyObject *container, PyObject *key, Py_ssize_t index,
		     PyObject *value)
{
	walk->path[walk->depth].container = container;
	walk->path[walk->depth].key = Py_XNewRef(key);
	walk->path[walk->depth++].index = index;
	Py_INCREF(value);

	int err = put_value(walk, value);

	Py_DECREF(value);
	Py_XDECREF(key);
	walk->depth--;
	return !err && walk->structure.failed ? PY_RAISED : err;
}

static int put_sequence(struct walk *walk, PyObject *sequence)
{
	bool is_list = PyList_CheckExact(sequence);
	int err = 0;

	put(&walk->structure, is_list ? "[" : "{\"tuple\":[");
	for (Py_ssize_t i = 0; !err && i < Py_SIZE(sequence); i++) {
		put(&walk->structure, i ? "," : "");
		err = put_child(walk, sequence, NULL, i,
				is_list ? PyList_GetItem(sequence, i)
					: PyTuple_GetItem(sequence, i));
	}
	if (!err)
		put(&walk->structure, is_list ? "]" : "]}");
	return err;
}

static int put_key(struct walk *walk, PyObject *key)
{
	if (PyUnicode_CheckExact(key))
		return put_string(&walk->structure, key);
	if (!PyLong_CheckExact(key))
		return refuse(walk, PyExc_TypeError,
			      "has a key of type %S; keys must be str or int", key);

	int large = put_int(&walk->structure, key, "{\"int\":\"", "\"}");

	if (large > 0 && ++walk->large_keys > TREE_MAX_LARGE_KEYS)
		return refuse(walk, PyExc_ValueError,
			      "is past the limit of " Py_STRINGIFY(
				      TREE_MAX_LARGE_KEYS) " keys of over 64 bits",
			      key);
	return MIN(large, 0);
}

/* `dict` has the items of `mapping`, in their order. */
static int put_items(struct walk *walk, PyObject *mapping, PyObject *dict)
{
	PyObject *key, *value;
	Py_ssize_t at = 0;
	int err = 0;

	put(&walk->structure, "[");
	for (Py_ssize_t i = 0; !err && PyDict_Next(dict, &at, &key, &value); i++) {
		put(&walk->structure, i ? "," : "");
		err = put_key(walk, key);
		if (err)
			return err;
		put(&walk->structure, ",");
		err = put_child(walk, mapping, key, 0, value);
	}
	if (!err)
		put(&walk->structure, "]");
	return err;
}

/* PyTorch keeps each module's version there, and some modules load differently without it. */
static int put_metadata(struct walk *walk, PyObject *mapping)
{
	static PyObject *attribute;
	PyObject *leaves = walk->leaves;

	attribute = attribute ? attribute : PyUnicode_InternFromString("_metadata");

	PyObject *metadata = attribute ? PyObject_GetAttr(mapping, attribute) : NULL;

	if (!metadata && !PyErr_ExceptionMatches(PyExc_AttributeError))
		return PY_RAISED;
	if (!metadata) {
		PyErr_Clear();
		return 0;
	}
	put(&walk->structure, ",\"_metadata\":");
	walk->leaves = NULL;

	int err = put_child(walk, mapping, attribute, 0, metadata);

	walk->leaves = leaves;
	Py_DECREF(metadata);
	return err;
}

static PyObject *as_dict(PyObject *mapping)
{
	return PyDict_CheckExact(mapping)
		       ? Py_NewRef(mapping)
		       : PyObject_CallFunctionObjArgs((PyObject *)&PyDict_Type, mapping, NULL);
}

static int put_mapping(struct walk *walk, PyObject *mapping)
{
	PyObject *type = (PyObject *)Py_TYPE(mapping), *dict = as_dict(mapping);

	if (!dict)
		return PY_RAISED;
	put(&walk->structure, type == ordered_dict_class ? "{\"ordered_dict\":"
			      : type == counter_class	 ? "{\"counter\":"
							 : "{\"dict\":");

	int err = put_items(walk, mapping, dict);

	Py_DECREF(dict);
	if (!err && type == ordered_dict_class)
		err = put_metadata(walk, mapping);
	if (!err)
		put(&walk->structure, "}");
	return err;
}

static int put_container(struct walk *walk, PyObject *container)
{
	for (int i = 0; i < walk->depth; i++)
		if (walk->path[i].container == container)
			return refuse(walk, PyExc_ValueError,
				      "is a %S that contains itself; a tree cannot have a cycle",
				      container);
	if (walk->depth == TREE_MAX_DEPTH)
		return refuse(walk, PyExc_ValueError,
			      "is nested past the limit of " Py_STRINGIFY(TREE_MAX_DEPTH) " levels",
			      container);
	return PyDict_Check(container) ? put_mapping(walk, container)
				       : put_sequence(walk, container);
}

/* Bytes in the outermost dict are a tensor to a receiver that takes the message as a flat one. */
static int put_bytes_value(struct walk *walk, PyObject *value)
{
	const uint8_t *bytes = (const uint8_t *)PyBytes_AsString(value);

	if (walk->leaves &&
	    (Py_SIZE(value) >= LARGE_BYTES || (walk->depth == 1 && walk->path[0].key)))
		return add_leaf(walk, value, "{\"bytes_in\":");
	put(&walk->structure, "{\"bytes\":\"");
	for (Py_ssize_t i = 0; i < Py_SIZE(value); i++)
		put_hex(&walk->structure, bytes[i], 2);
	put(&walk->structure, "\"}");
	return 0;
}

static int put_complex(struct text *text, PyObject *value)
{
	put(text, "{\"complex\":[");
	if (put_float(text, PyComplex_RealAsDouble(value)))
		return PY_RAISED;
	put(text, ",");
	if (put_float(text, PyComplex_ImagAsDouble(value)))
		return PY_RAISED;
	put(text, "]}");
	return 0;
}

static int put_value(struct walk *walk, PyObject *value)
{
	PyObject *type = (PyObject *)Py_TYPE(value);
	struct text *text = &walk->structure;

	if (text->failed)
		return PY_RAISED;
	if (value == Py_None || PyBool_Check(value)) {
		put(text, value == Py_None ? "null" : value == Py_True ? "true" : "false");
		return 0;
	}
	if (PyLong_CheckExact(value))
		return put_int(text, value, "{\"int\":\"", "\"}") < 0 ? PY_RAISED : 0;
	if (PyFloat_CheckExact(value))
		return put_float(text, PyFloat_AsDouble(value));
	if (PyUnicode_CheckExact(value))
		return put_string(text, value);
	if (PyBytes_CheckExact(value))
		return put_bytes_value(walk, value);
	if (PyComplex_CheckExact(value))
		return put_complex(text, value);
	if (PyDict_CheckExact(value) || PyList_CheckExact(value) || PyTuple_CheckExact(value) ||
	    type == ordered_dict_class || type == counter_class)
		return put_container(walk, value);
	if (is_array(value))
		return add_leaf(walk, value, "{\"tensor\":");
	return refuse(
		walk, PyExc_TypeError,
		as_message(value) ? "is a %S; pass its tree()"
		: PyUnicode_Check(value)
			? "is of type %S, which could not come back as one; convert it with str()"
		: PyTuple_Check(value) || PyList_Check(value) || PyDict_Check(value)
			? "is of type %S, which could not come back as one; convert it to a "
			  "plain dict, list or tuple"
			: "is of type %S; a tree holds only dicts, lists, tuples, arrays, "
			  "numbers, strings, bytes and None",
		value);
}

static bool is_flat(PyObject *dict)
{
	PyObject *key, *value;
	bool flat = true;

	for (Py_ssize_t at = 0; flat && PyDict_Next(dict, &at, &key, &value);) {
		Py_INCREF(value);
		flat = PyUnicode_Check(key) && is_array(value);
		Py_DECREF(value);
	}
	return flat;
}

static int walk_tree(struct walk *walk, PyObject *tree)
{
	walk->leaves = PyDict_New();

	int err = walk->leaves ? put_value(walk, tree) : PY_RAISED;

	if (err != NEEDS_QUOTES || walk->structure.failed)
		return err;
	PyDict_Clear(walk->leaves);
	walk->structure.size = walk->large_keys = 0;
	walk->quotes = true;
	return put_value(walk, tree);
}

int tree_flatten(PyObject *tree, PyObject **leaves, PyObject **structure)
{
	PyObject *type = (PyObject *)Py_TYPE(tree);
	bool is_sequence = PyList_Check(tree) || PyTuple_Check(tree);
	PyObject *dict = is_sequence ? NULL : as_dict(tree);
	struct walk walk;
	int err = 0;

	if (!is_sequence && !dict)
		return PY_RAISED;
	memset(&walk, 0, offsetof(struct walk, path));
	if (!dict || type == counter_class || !is_flat(dict)) {
		/* At the root, any other mapping is taken as a dict. */
		err = walk_tree(&walk, !dict || type == ordered_dict_class || type == counter_class
					       ? tree
					       : dict);
	} else {
		walk.leaves = Py_NewRef(dict);
		if (type == ordered_dict_class) {
			put(&walk.structure, FLAT_STRUCTURE);
			err = put_metadata(&walk, tree);
			if (!err)
				put(&walk.structure, "}");
		}
	}
	*structure = NULL;
	if (!err && !walk.structure.failed && walk.structure.size)
		*structure = PyBytes_FromStringAndSize(walk.structure.bytes, walk.structure.size);
	if (err || walk.structure.failed || (walk.structure.size && !*structure))
		Py_CLEAR(walk.leaves);
	*leaves = walk.leaves;
	PyMem_Free(walk.structure.bytes);
	PyMem_Free(walk.name.bytes);
	Py_XDECREF(dict);
	return *leaves ? 0 : PY_RAISED;
}
