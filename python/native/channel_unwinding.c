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

static struct {
	void *traceback, *frame, *system_exit;
} deallocators;

static bool collecting_garbage;

/* The functions that are running, innermost first. */
struct c_stack {
	void *functions[MAX_STACK_DEPTH];
	unsigned depth;
};

static _Unwind_Reason_Code note_function(struct _Unwind_Context *context, void *argument)
{
	struct c_stack *stack = argument;

	stack->functions[stack->depth++] = (void *)_Unwind_GetRegionStart(context);
	return stack->depth < MAX_STACK_DEPTH ? _URC_NO_REASON : _URC_END_OF_STACK;
}

/* The place of the first call of `function` from `first` on, or the stack's depth. */
static unsigned find_call(const struct c_stack *stack, unsigned first, const void *function)
{
	while (first < stack->depth && stack->functions[first] != function)
		first++;
	return MIN(first, stack->depth);
}

/*
 * A traceback starts at the function that caught its exception. That one and its callers, which are
 * freed within its frame, may have gone on to return. The later entries are those that raised.
 */
static bool frees_function_that_raised(const struct c_stack *stack)
{
	unsigned frame = find_call(stack, 0, deallocators.frame);
	unsigned entry = find_call(stack, frame, deallocators.traceback);

	return find_call(stack, entry + 1, deallocators.traceback) <
	       find_call(stack, frame + 1, deallocators.frame);
}

static enum ending ending_by_deallocators(void)
{
	struct c_stack stack = { .depth = 0 };

	/* An exception that is still stored now may merely share the channel with the program. */
	if (!Py_IsInitialized())
		return ENDING_BY_EXIT_STATUS;
	_Unwind_Backtrace(note_function, &stack);

	bool may_be_exit = find_call(&stack, 0, deallocators.system_exit) < stack.depth;
	bool raised = !may_be_exit && frees_function_that_raised(&stack);

	if (collecting_garbage || find_call(&stack, 0, deallocators.frame) == stack.depth)
		return raised ? ENDING_ABORT : ENDING_CLOSE;
	if (!PyEval_GetFrame() && gettid() == getpid())
		return ENDING_BY_EXIT_STATUS; /* the exception has left the main program */

	PyObject *failed = py_call_python("shmbuf._unwinding", &unwinding_module, "frees_failure",
					  "(ii)", raised, may_be_exit);

	raised = failed ? PyObject_IsTrue(failed) == 1 : raised;
	Py_XDECREF(failed);
	PyErr_Clear();
	return raised ? ENDING_ABORT : ENDING_CLOSE;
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

	PyObject *found = py_call_python("shmbuf._unwinding", &unwinding_module, "current", "()");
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

static void note_stack(PyObject *capsule)
{
	_Unwind_Backtrace(note_function, PyCapsule_GetPointer(capsule, NULL));
}

/*
 * The linker may have made SystemExit's deallocator a jump to another, so it is found by a trial:
 * the outermost function that frees a SystemExit's argument, and not an Exception's.
 */
static void *find_system_exit_deallocator(void)
{
	PyObject *types[] = { PyExc_Exception, PyExc_SystemExit };
	struct c_stack stacks[ARRAY_SIZE(types)] = { 0 };
	void *found = PyType_GetSlot((PyTypeObject *)PyExc_SystemExit, Py_tp_dealloc);

	for (size_t i = 0; i < ARRAY_SIZE(types); i++)
		Py_XDECREF(PyObject_CallFunction(types[i], "N",
						 PyCapsule_New(&stacks[i], NULL, note_stack)));
	/* The two stacks are alike again from this function on, until they are cut off. */
	for (unsigned i = 0; i < MIN(stacks[1].depth, MAX_STACK_DEPTH / 4); i++)
		if (find_call(&stacks[0], 0, stacks[1].functions[i]) == stacks[0].depth)
			found = stacks[1].functions[i];
	return found;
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
		deallocators.traceback = PyType_GetSlot(&PyTraceBack_Type, Py_tp_dealloc);
		deallocators.frame = PyType_GetSlot((PyTypeObject *)frame_type, Py_tp_dealloc);
		deallocators.system_exit = find_system_exit_deallocator();
	}
	Py_XDECREF(gc);
	Py_XDECREF(frame_type);
	Py_XDECREF(types);
	return py_discard(callbacks) || PyErr_Occurred() ? PY_RAISED : 0;
}

int ending_note_open(struct py_channel *self)
{
	if (!deallocators.frame && find_deallocators())
		return PY_RAISED;
	self->earlier_failure = current_failure();
	return self->earlier_failure == -1 ? PY_RAISED : 0;
}
