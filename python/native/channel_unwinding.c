/*
 * Whether a channel that Python closes or drops has finished or failed.
 *
 * Only `with` is told of the exception. When one leaves a function, its traceback keeps the
 * function's variables, and frees them after it has been handled, when no exception is set any
 * more. Python has no hook there, so the C stack is asked which deallocators are running.
 */
#include "python/native/channel.h"

#include <unistd.h>
#include <unwind.h>

/* Enough for the deallocators of several nested containers, with the traceback's below them. */
#define MAX_STACK_DEPTH 64

static PyObject *unwinding_module;
#define call_unwinding(function)                                                                   \
	py_call_python("shmbuf._unwinding", &unwinding_module, function, "()")

static struct {
	void *traceback, *frame, *system_exit, *system_exit_clear;
} deallocators;

static bool collecting_garbage;

struct stack_walk {
	unsigned depth, tracebacks;
	unsigned frames_inside; /* counted up to the first traceback */
	bool system_exit;
};

static _Unwind_Reason_Code visit_function(struct _Unwind_Context *context, void *argument)
{
	void *function = (void *)_Unwind_GetRegionStart(context);
	struct stack_walk *walk = argument;

	walk->frames_inside += function == deallocators.frame && !walk->tracebacks;
	walk->tracebacks += function == deallocators.traceback;
	walk->system_exit |=
		function == deallocators.system_exit || function == deallocators.system_exit_clear;
	return ++walk->depth < MAX_STACK_DEPTH ? _URC_NO_REASON : _URC_END_OF_STACK;
}

static bool is_truthy(PyObject *result)
{
	bool truthy = result && PyObject_IsTrue(result) == 1;

	Py_XDECREF(result);
	PyErr_Clear();
	return truthy;
}

static enum ending ending_by_deallocators(void)
{
	bool finalizing = !Py_IsInitialized();
	struct stack_walk walk = { 0 };

	_Unwind_Backtrace(visit_function, &walk);
	if (finalizing || collecting_garbage) {
		/*
		 * An exception that was caught and stored also keeps functions that went on to
		 * return: the one that caught it, which comes first in the traceback, and its
		 * callers, which are freed within that one's frame.
		 */
		if (walk.tracebacks > 1 && walk.frames_inside == 1 && !walk.system_exit)
			return ENDING_ABORT;
		return finalizing ? ENDING_BY_EXIT_STATUS : ENDING_CLOSE;
	}
	/* Of a long traceback, Python frees the frames later, with nothing below them. */
	if (!walk.tracebacks && !walk.frames_inside)
		return ENDING_CLOSE;
	if (!PyEval_GetFrame() && gettid() == getpid())
		return ENDING_BY_EXIT_STATUS; /* the exception has left the main program */
	if (walk.system_exit)
		return is_truthy(call_unwinding("process_exit_code")) ? ENDING_ABORT : ENDING_CLOSE;
	return ENDING_ABORT;
}

enum ending ending_by_exception(PyObject *error)
{
	if (error == Py_None)
		return ENDING_CLOSE;
	if (!PyErr_GivenExceptionMatches(error, PyExc_SystemExit))
		return ENDING_ABORT;

	PyObject *code = PyObject_GetAttrString(error, "code");
	bool success = code == Py_None || (code && PyLong_Check(code) && !PyObject_IsTrue(code));

	Py_XDECREF(code);
	PyErr_Clear();
	return success ? ENDING_CLOSE : ENDING_ABORT;
}

/* The number of the failure that is unwinding; 0 if there is none, or -1 with an exception set. */
static Py_hash_t current_failure(void)
{
	PyObject *handled = PyErr_GetHandledException();

	Py_XDECREF(handled);
	if (!handled && !PySys_GetObject("last_traceback"))
		return 0;

	PyObject *found = call_unwinding("current");
	Py_hash_t number = found ? 0 : -1;

	if (found && found != Py_None &&
	    ending_by_exception(PyTuple_GetItem(found, 0)) == ENDING_ABORT)
		number = PyLong_AsSsize_t(PyTuple_GetItem(found, 1));
	Py_XDECREF(found);
	return number;
}

enum ending ending_of_close(const struct py_channel *self)
{
	Py_hash_t failure = current_failure();

	if (failure && failure != self->earlier_failure)
		return ENDING_ABORT;
	/* The caller may be a __del__ method, which may go on to wait for the peer. */
	return ending_by_deallocators() == ENDING_ABORT ? ENDING_ABORT : ENDING_CLOSE;
}

enum ending ending_of_drop(void)
{
	PyObject *type, *error, *traceback;
	enum ending ending;

	PyErr_Fetch(&type, &error, &traceback);
	if (type && !PyErr_GivenExceptionMatches(type, PyExc_StopIteration) &&
	    !PyErr_GivenExceptionMatches(type, PyExc_StopAsyncIteration)) {
		PyErr_NormalizeException(&type, &error, &traceback);
		ending = ending_by_exception(error);
	} else {
		ending = ending_by_deallocators();
	}
	PyErr_Restore(type, error, traceback);
	return ending;
}

static PyObject *note_collection(PY_UNUSED, PyObject *const *args, Py_ssize_t nargs)
{
	collecting_garbage = nargs && PyUnicode_Check(args[0]) &&
			     !PyUnicode_CompareWithASCIIString(args[0], "start");
	Py_RETURN_NONE;
}

static void *deallocator_of(void *type)
{
	return PyType_GetSlot(type, Py_tp_dealloc);
}

/* Also starts to watch the garbage collector. */
static int find_deallocators(void)
{
	static PyMethodDef callback = { "shmbuf_note_collection",
					(PyCFunction)(void (*)(void))note_collection,
					METH_FASTCALL };

	PyObject *types = PyImport_ImportModule("types");
	PyObject *frame_type = types ? PyObject_GetAttrString(types, "FrameType") : NULL;
	PyObject *gc = frame_type ? PyImport_ImportModule("gc") : NULL;
	PyObject *callbacks = gc ? PyObject_GetAttrString(gc, "callbacks") : NULL;

	if (callbacks)
		py_append(&callbacks, PyCFunction_New(&callback, NULL));
	if (callbacks) {
		deallocators.traceback = deallocator_of(&PyTraceBack_Type);
		deallocators.frame = deallocator_of(frame_type);
		deallocators.system_exit = deallocator_of(PyExc_SystemExit);
		deallocators.system_exit_clear =
			PyType_GetSlot((PyTypeObject *)PyExc_SystemExit, Py_tp_clear);
	}
	Py_XDECREF(gc);
	Py_XDECREF(frame_type);
	Py_XDECREF(types);
	return py_discard(callbacks);
}

int ending_note_open(struct py_channel *self)
{
	if (!deallocators.frame && find_deallocators())
		return PY_RAISED;
	self->earlier_failure = current_failure();
	return self->earlier_failure == -1 ? PY_RAISED : 0;
}
