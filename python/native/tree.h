/*
 * A tree is nested dicts, lists and tuples. In a message its arrays are named tensors, and the rest
 * is the structure: JSON without spaces, in which null, booleans, numbers, strings and lists stand
 * for themselves, and an object for anything else:
 *
 *     {"tensor":NAME}
 *     {"dict":[KEY,VALUE,...]}           also "counter" and "ordered_dict"
 *     {"ordered_dict":null}              at the root: every tensor, with its name as the key
 *     {"ordered_dict":...,"_metadata":VALUE}
 *     {"tuple":[VALUE,...]}
 *     {"bytes":HEX}, {"bytes_in":NAME}   the second is a tensor of uint8
 *     {"int":HEX}                        past 64 bits, as hex() writes it
 *     {"float":HEX}                      the bits of one that is not finite
 *     {"complex":[REAL,IMAGINARY]}
 *
 * A string escapes only '"', '\', control characters and surrogates, each surrogate on its own.
 */
#ifndef PYTHON_NATIVE_TREE_H
#define PYTHON_NATIVE_TREE_H

#include "python/native/native.h"

#define TREE_MAX_DEPTH 100

/* Keys past 64 bits can be chosen to have one hash, so that a dict takes quadratic time. */
#define TREE_MAX_LARGE_KEYS 4096

struct py_message {
	PyObject ob_base;
	/* A message of one tensor has `name` and `tensor`, and makes its dict only on demand. */
	PyObject *tensors, *name, *tensor;
	PyObject *meta;
	PyObject *structure; /* bytes, or NULL */
	uint64_t peer, seq;
};

extern PyTypeObject *message_type;
extern PyObject *mapping_class, *ordered_dict_class, *counter_class;

static inline struct py_message *as_message(PyObject *object)
{
	return object && Py_TYPE(object) == message_type ? (struct py_message *)object : NULL;
}

/* A Message's dict, borrowed. */
PyObject *tensors_of(PyObject *object);

/* The last few types that were found to be arrays. */
extern PyObject *array_types[4];

static inline bool is_familiar_array(PyObject *object)
{
	if (py_as_tensor(object))
		return true;
	for (size_t i = 0; i < ARRAY_SIZE(array_types); i++)
		if ((PyObject *)Py_TYPE(object) == array_types[i])
			return true;
	return false;
}

/* Make a dict of its arrays by name, and its structure as bytes, or NULL for a flat dict. */
int tree_flatten(PyObject *tree, PyObject **leaves, PyObject **structure);

/*
 * The reverse, for a `structure` that is not trusted and may be NULL. `conversion` is NULL, or the
 * method of Tensor to call, once for each Tensor.
 */
PyObject *tree_build(PyObject *structure, PyObject *tensors, const char *conversion);

#endif
