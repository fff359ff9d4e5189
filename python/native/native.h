/*
 * What the files of the extension module share. Everything here needs the GIL.
 *
 * A function that returns int gives 0, or PY_RAISED with a Python exception set. A parameter called
 * `err` also takes a negative errno from the library, and raises the exception for it.
 */
#ifndef PYTHON_NATIVE_H
#define PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "shmbuf/base/error.h"
#include "shmbuf/base/threads.h"
#include "shmbuf/base/util.h"

#include <shmbuf/message.h>

#include <stdlib.h>
#include <string.h>
#include <structmember.h>

/* Each adds its names to shmbuf._native. */
int py_init_errors(PyObject *module);
int py_init_tensor(PyObject *module);
int py_init_pool(PyObject *module);
int py_init_message(PyObject *module);
int py_init_channel(PyObject *module);
int py_init_codec(PyObject *module);
int py_init_accumulate(PyObject *module);
int py_init_encoder(PyObject *module);
int py_init_file(PyObject *module);
int py_init_cuda(PyObject *module);
int py_init_group(PyObject *module);
int py_init_ops(PyObject *module);
int py_init_record_table(PyObject *module);
int py_init_torch(PyObject *module);
int py_init_multiprocessing(PyObject *module);

/* Make a type and add it to the module. The result lives as long as the process. */
PyTypeObject *py_add_type(PyObject *module, PyType_Spec *spec);

/* The last step of the tp_dealloc of such a type. */
void py_free(void *object);

/*
 * Call a function of a module that is imported once, with arguments as for Py_BuildValue("(...)").
 */
PyObject *py_call_python(const char *module_name, PyObject **module, const char *function,
			 const char *format, ...);

extern PyObject *py_support_module, *py_interop_module, *py_records_module;
#define py_interop(...) py_call_python("shmbuf._interop", &py_interop_module, __VA_ARGS__)
#define py_support(...) py_call_python("shmbuf._support", &py_support_module, __VA_ARGS__)
#define py_record(...) py_call_python("shmbuf._records", &py_records_module, __VA_ARGS__)

/* `__enter__` for an object that is its own context. */
PyObject *py_enter(PyObject *object, PyObject *unused);

/* Move `item` into `*list`. If it is NULL or cannot be added, `*list` becomes NULL. */
void py_append(PyObject **list, PyObject *item);

static inline PyObject *py_or_none(PyObject *object)
{
	return object ? object : Py_None;
}

/* Errors. */

#define PY_RAISED (-ECANCELED)

/* For a call whose result matters only if it is NULL. */
static inline int py_discard(PyObject *result)
{
	Py_XDECREF(result);
	return result ? 0 : PY_RAISED;
}

/* Raise the exception for the library's `err`, unless one is set already. Returns NULL. */
__attribute__((cold)) PyObject *py_raise(int err);

/* The same, with a dict of attributes for the exception, which it takes over. */
__attribute__((cold)) PyObject *py_raise_with(int err, PyObject *attributes);

/* Raise the exception for `err`, if it is not 0. */
static inline int py_check(int err)
{
	if (likely(!err))
		return 0;
	py_raise(err);
	return PY_RAISED;
}

/* As py_check(), but the library's `-code` raises `type`. */
int py_check_as(int err, int code, PyObject *type);

/* Raise OSError with this errno, even for a code that py_raise() maps to another type. */
__attribute__((cold)) void py_raise_os_error(int err);

/* Add a line to the exception that is set, with PyErr_Format()'s conversions. */
__attribute__((cold)) void py_add_note(const char *format, ...);

/* `return py_fail(PyExc_ValueError, "%R is odd", object);` with PyErr_Format()'s conversions. */
#define py_fail(type, ...) (PyErr_Format((type), __VA_ARGS__), PY_RAISED)

/* Raises "`what` must be `expected`, not TYPE". */
__attribute__((cold)) void py_raise_type(const char *what, const char *expected, PyObject *object);
#define py_fail_type(what, expected, object) (py_raise_type(what, expected, object), PY_RAISED)

static inline PyObject *py_none_or_raise(int err)
{
	return err ? py_raise(err) : Py_NewRef(Py_None);
}

/* Arguments. */

#define PY_MAX_PARAMETERS 12

/* `static struct py_signature signature = { "sum", 1, 2, { "x", "axis", "out" } };` */
struct py_signature {
	const char *function;
	int required;
	int positional;
	const char *names[PY_MAX_PARAMETERS];
	PyObject *interned[PY_MAX_PARAMETERS];
	int count;
};

/*
 * Declare `signature`, and `arg` with a field for each parameter:
 *
 *     PY_SIGNATURE("sum", 1, 2, x, axis, out);
 *
 *     if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_int(arg.axis, ...))
 */
typedef PyObject *py_argument;
#define PY_SIGNATURE(function, required, positional, ...)                                          \
	static struct py_signature signature = {                                                   \
		function, required, positional, { #__VA_ARGS__ }                                   \
	};                                                                                         \
	union {                                                                                    \
		struct {                                                                           \
			py_argument __VA_ARGS__;                                                   \
		};                                                                                 \
		py_argument all[PY_MAX_PARAMETERS];                                                \
	} arg

/* The parameters of a function listed with PY_METHOD(), and how to hand them to py_parse(). */
#define PY_PARAMETERS PyObject *const *args, Py_ssize_t nargs, PyObject *kwnames
#define PY_ARGUMENTS args, nargs, kwnames
/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define PY_UNUSED PyObject *unused __attribute__((unused))
#define PY_METHOD(name, function, doc)                                                             \
	{ name, (PyCFunction)(void (*)(void))(function), METH_FASTCALL | METH_KEYWORDS, doc }

/* Give each parameter its borrowed argument; NULL for an optional one that is absent or None. */
int py_parse(struct py_signature *signature, PY_PARAMETERS, PyObject **out);

/* The same for tp_new. */
int py_parse_tuple(struct py_signature *signature, PyObject *tuple, PyObject *keywords,
		   PyObject **out);

/* Each of these leaves `*out` as it is if `object` is NULL. */
int py_to_bool(PyObject *object, bool *out);
int py_to_double(PyObject *object, double *out);
int py_to_int(PyObject *object, const char *what, int64_t least, int64_t most, int64_t *out);
int py_to_timeout(PyObject *object, double *out);
int py_to_dtype(PyObject *object, enum shmbuf_dtype *out);
int py_to_device(PyObject *object, int *out);
int py_to_stream(PyObject *object, shmbuf_stream *out);
int py_to_placement(PyObject *node, enum shmbuf_placement *placement, int *near);

/* The position of a str among `PY_CHOICES("sum", "mean")`. */
#define PY_CHOICES(...) ((const char *const[]){ __VA_ARGS__, NULL })
int py_to_choice(PyObject *object, const char *what, const char *const *choices, int *out);

/* UTF-8 without a NUL, which lives as long as `object`. */
int py_to_text(PyObject *object, const char *what, const char **out);

/* An integer or a sequence of them. */
int py_to_integers(PyObject *object, const char *what, int64_t least, int64_t most, int *count,
		   int64_t out[SHMBUF_MAX_RANK]);
#define py_to_shape(object, rank, shape)                                                           \
	py_to_integers(object, "each size", INT64_MIN, INT64_MAX, rank, shape)

/* The pool given, else the default one of `device`. With neither, `*out` stays as it is. */
int py_to_pool(PyObject *pool, PyObject *device, struct shmbuf_pool **out);

PyObject *py_from_dtype(enum shmbuf_dtype dtype);
PyObject *py_from_device(int device);
PyObject *py_from_shape(int rank, const int64_t *shape);
PyObject *py_from_text(const char *text);

/* A Pool object for a pool that `owner` keeps alive, or with NULL for one that never ends. */
PyObject *py_from_pool(struct shmbuf_pool *pool, PyObject *owner);

/* The handle of a Channel, valid while the object lives. NULL with an exception for any other. */
struct shmbuf_channel *py_to_channel(PyObject *object);

/* Tensors. */

struct py_tensor {
	PyObject ob_base;
	struct shmbuf_tensor tensor;
	struct py_tensor *base; /* a reference to the Tensor that this is a view of, or NULL */

	/* A view uses these three of its base. */
	PyObject *source; /* the torch.Tensor whose memory this is, or NULL */
	PyObject *event; /* a capsule, recorded after its last GPU work; NULL for the default stream
			  */
	bool pending;	 /* GPU work has been queued on it */

	bool exposed;	    /* a consumer may hold its address, and keep only this object alive */
	bool sent_as_copy;  /* other handles use its memory, so a send must not hand that over */
	bool is_snapshot;   /* asarray() could not share the array's memory, and copied it */
	unsigned borrowers; /* calls in progress */
	int64_t sent;	    /* elements that the encoder sent, or -1 */
	PyObject *weak_references;
	Py_ssize_t byte_strides[SHMBUF_MAX_RANK];
};

extern PyTypeObject *py_tensor_type;

/* The Tensor that `object` is, or NULL. */
static inline struct py_tensor *py_as_tensor(PyObject *object)
{
	return Py_TYPE(object) == py_tensor_type ? (struct py_tensor *)object : NULL;
}

/* Move `tensor`, on which no GPU work is pending, into a new Tensor. A failure releases it. */
PyObject *py_tensor_new(struct shmbuf_tensor *tensor);

/* A Tensor that shares the memory of any array and keeps it alive. */
PyObject *py_tensor_adopt(PyObject *object);

/* Mark it as handed over. It releases its memory as soon as that is safe. */
void py_tensor_spend(struct py_tensor *self);

/* A torch.Tensor with its own reference to `tensor`, private if that is read-only. */
PyObject *py_to_torch(const struct shmbuf_tensor *tensor, shmbuf_stream stream);

/*
 * A call keeps its operands alive, and orders their streams with its own:
 *
 *     if (py_begin(&call, stream) || py_output(&call, given, &out) || py_input(&call, x, &in))
 *             return py_abort(&call);
 *     PY_RUN(&call, err = shmbuf_decode(&out, &in, NULL, call.stream));
 *     return py_finish(&call, err, given, &out);
 *
 * Without a stream argument it takes the current stream of the first GPU that it meets, so name
 * first the operand or device where the work is done.
 */
#define PY_INLINE_HOLDS 16

struct py_call {
	shmbuf_stream stream;
	int device; /* of `stream`; SHMBUF_CPU until it meets a GPU */
	bool has_stream, has_torch_operand;
	uint64_t bytes;		  /* of its operands so far */
	struct staging *stagings; /* copies of operands whose layout the library cannot address */
	size_t hold_count, hold_capacity;
	struct py_hold {
		PyObject *owner;
		int device;
		shmbuf_stream home; /* the stream on which the owner's library uses it */
	} *holds, inline_holds[PY_INLINE_HOLDS];
};

/* End the call whether this fails or not. `stream` may be NULL. */
int py_begin(struct py_call *call, PyObject *stream);

/* Say that the call works on `device`, where it may have no operand. */
int py_use_device(struct py_call *call, int device);

/* The same for the device of a pool, which may be NULL. */
int py_use_pool(struct py_call *call, const struct shmbuf_pool *pool);

/* Take over a reference, until the end. NULL is a failure. */
int py_hold(struct py_call *call, PyObject *object);

/* Memory that lasts until the end, or NULL with an exception. */
void *py_scratch(struct py_call *call, size_t size);

/* Describe a Tensor or any other array. `out` is borrowed: do not release it. */
int py_input(struct py_call *call, PyObject *object, struct shmbuf_tensor *out);

/* The same for one that is written. With NULL, `out` is zeroed, for the library to allocate. */
int py_output(struct py_call *call, PyObject *object, struct shmbuf_tensor *out);

/* Move a tensor that the call made into a new Tensor, before the end. A failure releases it. */
PyObject *py_result(struct py_call *call, struct shmbuf_tensor *tensor);

/* Complete the writes to the operands, and release them. Fails if `err` is not 0. */
int py_end(struct py_call *call, int err);

/* End the call, and return `result`, whose reference it takes. NULL is a failure. */
PyObject *py_return(struct py_call *call, PyObject *result);

/* End a call that has raised. */
#define py_abort(call) py_return(call, NULL)

/* End the call, and return `given`, or with NULL a Tensor of `out`, which is unread after `err`. */
PyObject *py_finish(struct py_call *call, int err, PyObject *given, struct shmbuf_tensor *out);

/* The same for a new handle to memory that others use, which a send therefore copies. */
PyObject *py_finish_alias(struct py_call *call, int err, struct shmbuf_tensor *out);

/* The same for a new Tensor, whose `sent` it sets. */
PyObject *py_finish_encoded(struct py_call *call, int err, struct shmbuf_tensor *out, int64_t sent);

/* Run a statement that touches no Python object without the GIL. Waits in it answer Ctrl-C. */
#define PY_UNLOCKED(...) PY_UNLOCKED_IF(true, __VA_ARGS__)
#define PY_UNLOCKED_IF(condition, ...)                                                             \
	do {                                                                                       \
		PyThreadState *saved_thread = (condition) ? PyEval_SaveThread() : NULL;            \
		__VA_ARGS__;                                                                       \
		if (saved_thread)                                                                  \
			PyEval_RestoreThread(saved_thread);                                        \
	} while (0)

/* Work on less than this keeps the GIL, as getting it back from a busy thread takes 5 ms. */
#define PY_SMALL_WORK (64 * KIB)
#define PY_RUN(call, ...)                                                                          \
	PY_RUN_IF_LONG(call, (call)->bytes >= PY_SMALL_WORK || (call)->device != SHMBUF_CPU,       \
		       __VA_ARGS__)
#define PY_RUN_IF_LONG(call, condition, ...)                                                       \
	do {                                                                                       \
		bool runs_long = (condition);                                                      \
		const struct team *team =                                                          \
			runs_long && (call)->has_torch_operand && (call)->device == SHMBUF_CPU     \
				? py_torch_team()                                                  \
				: NULL;                                                            \
                                                                                                   \
		if (team)                                                                          \
			parallel_use_team(team);                                                   \
		PY_UNLOCKED_IF(runs_long, __VA_ARGS__);                                            \
		if (team)                                                                          \
			parallel_use_team(NULL);                                                   \
	} while (0)

/* PyTorch's threads, if this thread can safely run a call on them; else NULL. */
const struct team *py_torch_team(void);

/* shmbuf.cast(), whose arguments but `x` may be NULL. */
struct py_cast {
	PyObject *x, *dtype, *out, *device, *pool, *stream;
};
PyObject *py_cast(const struct py_cast *cast);

/* Refuse a `dtype` or `pool` that contradicts a given `out`. */
int py_check_out(const struct shmbuf_tensor *out, enum shmbuf_dtype dtype,
		 const struct shmbuf_pool *pool);

/* Messages. */

#define PY_INLINE_ENTRIES 8

/* A message that borrows from a call's operands: do not release it. */
struct py_outgoing {
	struct shmbuf_message message;
	struct py_tensor **sources; /* for each entry, its Tensor, or NULL for another array */
	struct shmbuf_entry inline_entries[PY_INLINE_ENTRIES];
	struct py_tensor *inline_sources[PY_INLINE_ENTRIES];
};

/* 1 for a mapping, a list or a tuple, 0 for anything else, or -1 with an exception. */
int py_is_tree(PyObject *object);

bool py_is_message(PyObject *object);

/* Describe a tree, one array, or with NULL none. A Message brings its own meta. */
int py_input_message(struct py_call *call, PyObject *tensors, PyObject *meta,
		     struct py_outgoing *out);

/* The same for tensors that are written. Tied ones have an entry each. */
int py_output_message(struct py_call *call, PyObject *tensors, struct py_outgoing *out);

/* As py_to_text(), until the end of the call, and also for what py_from_text() had to escape. */
int py_input_name(struct py_call *call, PyObject *name, const char **out);

/* Move `message` into a new Message. `call` made it; NULL if no GPU work on it is pending. */
PyObject *py_message_new(struct py_call *call, struct shmbuf_message *message);

/* End the call, and return a Message of `message`, which is unread after `err`. */
PyObject *py_finish_message(struct py_call *call, int err, struct shmbuf_message *message);

/* The same, but return that Message's tree(). */
PyObject *py_finish_tree(struct py_call *call, int err, struct shmbuf_message *message);

#endif
