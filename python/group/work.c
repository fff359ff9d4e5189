/* The type shmbuf.Work: a call of a Group that runs while its caller goes on. */
#include "ipc/group/binding.h"
#include "python/group/group.h"

#include <sched.h>

struct py_work {
	PyObject ob_base;
	struct py_group *group;
	struct group_call *call;  /* NULL once a thread has begun to collect its outcome */
	struct shmbuf_work *work; /* NULL for a call that was made at once */
	PyObject *result, *error; /* one is set when the outcome has been collected */
	PyObject *weak_references;
};

static PyTypeObject *work_type;
static PyObject *copy_module;

/* The exception that is set, which this clears. */
static PyObject *take_exception(void)
{
	PyObject *type, *error, *traceback;

	PyErr_Fetch(&type, &error, &traceback);
	PyErr_NormalizeException(&type, &error, &traceback);
	Py_XDECREF(type);
	Py_XDECREF(traceback);
	return error;
}

static void keep_outcome(struct py_work *self, int result)
{
	struct group_call *call = self->call;

	self->call = NULL;
	self->result = group_call_finish(call, result);
	self->error = self->result ? NULL : take_exception();
	PyMem_Free(call);
}

/* For work that is done. Ending a call may let go of the GIL, and so may be another's to finish. */
static void collect(struct py_work *self)
{
	if (self->call)
		keep_outcome(self, shmbuf_work_wait(self->work, 0));
	while (!self->result && !self->error)
		PY_UNLOCKED(sched_yield());
}

PyObject *group_call_start(struct group_call *this, bool at_once)
{
	struct py_work *self = (struct py_work *)PyType_GenericAlloc(work_type, 0);
	struct shmbuf_group *group = this->self->group;
	int err = self ? 0 : PY_RAISED;

	if (!err && at_once)
		PY_UNLOCKED(err = this->run(group, this));
	else if (!err && this->receives)
		err = shmbuf_group_start_recv(group, &this->out, this->rank, this->tag,
					      this->call.stream, this->timeout, &this->work);
	else if (!err)
		err = shmbuf_group_start(group, this->run, this, &this->work);
	if (err < 0) {
		group_call_finish(this, err);
		PyMem_Free(this);
		Py_XDECREF((PyObject *)self);
		return NULL;
	}
	self->group = (struct py_group *)Py_NewRef(&this->self->ob_base);
	self->work = this->work;
	self->call = this;
	if (at_once)
		keep_outcome(self, err);
	return &self->ob_base;
}

/* A failure that ended the group shows in the next call. Any other would go unseen. */
static void discard(struct group_call *call)
{
	PyObject *type, *error, *traceback;

	PyErr_Fetch(&type, &error, &traceback);

	int result = shmbuf_work_wait(call->work, 0);

	if (py_discard(group_call_finish(call, result)) && result != -EBADF &&
	    result != -EOWNERDEAD && result != -ETIMEDOUT && result != -EINTR)
		PyErr_WriteUnraisable((PyObject *)work_type);
	PyErr_Restore(type, error, traceback);
	shmbuf_work_release(call->work);
	PyMem_Free(call);
}

void group_reap(struct py_group *self)
{
	struct group_call *call = self->abandoned;

	/* Ending a call may run Python code, which may come here again. */
	self->abandoned = NULL;
	for (struct group_call *next; call; call = next) {
		next = call->next;
		if (work_has_ended(call->work)) {
			discard(call);
		} else {
			call->next = self->abandoned;
			self->abandoned = call;
		}
	}
}

static void free_work(PyObject *object)
{
	struct py_work *self = (struct py_work *)object;

	if (self->weak_references)
		PyObject_ClearWeakRefs(object);
	if (self->call) {
		self->call->next = self->group->abandoned;
		self->group->abandoned = self->call;
		group_reap(self->group);
	} else {
		shmbuf_work_release(self->work);
	}
	Py_XDECREF(self->result);
	Py_XDECREF(self->error);
	Py_XDECREF((PyObject *)self->group);
	py_free(self);
}

static bool has_ended(const struct py_work *self)
{
	return !self->work || work_has_ended(self->work);
}

/* As shmbuf_work_wait(). A group that has been closed ends its work when its last user leaves. */
static int await(struct py_work *self, double timeout)
{
	struct py_group *group = self->group;
	int result;

	while (!group->group && !has_ended(self))
		PY_UNLOCKED(sched_yield());
	if (has_ended(self))
		return 0;
	group->users++;
	PY_UNLOCKED(result = shmbuf_work_wait(self->work, timeout));

	/* The call may have ended just after the wait gave up. */
	int err = PyErr_Occurred() ? PY_RAISED : has_ended(self) ? 0 : result;

	group_end_use(group);
	return err;
}

static PyObject *wait_for_work(PyObject *object, PY_PARAMETERS)
{
	PY_SIGNATURE("wait", 0, 1, timeout);
	struct py_work *self = (struct py_work *)object;
	double timeout = SHMBUF_FOREVER;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_timeout(arg.timeout, &timeout) ||
	    py_check(await(self, timeout)))
		return NULL;
	collect(self);
	if (self->result)
		return Py_NewRef(self->result);

	/* A copy, since a traceback would tie the one that is kept to this object in a cycle. */
	PyObject *error = py_call_python("copy", &copy_module, "copy", "(O)", self->error);

	if (error)
		PyErr_SetObject((PyObject *)Py_TYPE(error), error);
	Py_XDECREF(error);
	return NULL;
}

static PyObject *is_done(PyObject *object, PY_UNUSED)
{
	struct py_work *self = (struct py_work *)object;

	if (await(self, 0) == PY_RAISED)
		return NULL;
	if (!has_ended(self))
		Py_RETURN_FALSE;
	collect(self);
	Py_RETURN_TRUE;
}

static PyMethodDef methods[] = {
	PY_METHOD(
		"wait", wait_for_work,
		"wait($self, /, timeout=None)\n--\n\n"
		"Return what the blocking call would, or raise its error. After this method's own\n"
		"timeout, the call is still running."),
	{ "done", is_done, METH_NOARGS,
	  "done($self, /)\n--\n\nWhether the call has succeeded or failed." },
	{ "__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS },
	{ NULL },
};

static PyMemberDef members[] = {
	{ "__weaklistoffset__", T_PYSSIZET, offsetof(struct py_work, weak_references), READONLY },
	{ NULL },
};

static PyType_Slot slots[] = {
	{ Py_tp_doc,
	  "A call of a Group with async_op=True. Leave its arrays alone until it is done." },
	{ Py_tp_dealloc, free_work },
	{ Py_tp_methods, methods },
	{ Py_tp_members, members },
	{ 0 },
};

int py_init_work(PyObject *module)
{
	static PyType_Spec spec = { "shmbuf.Work", sizeof(struct py_work), 0,
				    Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
				    slots };

	work_type = py_add_type(module, &spec);
	return work_type ? 0 : PY_RAISED;
}
