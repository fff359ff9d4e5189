/* Record tables of pickles: a record's first part is the pickle, and the rest are its buffers. */
#include "python/native/native.h"

#include "ipc/records/records.h"

#include <unistd.h>

/* A longer pickle is read in place, through a memoryview, which costs more to make than bytes. */
#define LONGEST_COPIED_PICKLE KIB

struct py_table {
	PyObject ob_base;
	struct record_table *table;
};

/* A private mapping of one buffer. It keeps its table, so that the memory shows in `shmbuf ls`. */
struct py_part {
	PyObject ob_base;
	PyObject *table;
	void *data;
	size_t size;
};

/* A range of a table's records. A negative step wraps around. */
struct py_rows {
	PyObject ob_base;
	PyObject *table;
	uint64_t start, step;
	Py_ssize_t length;
};

static PyTypeObject *table_type, *part_type;
static PyObject *pickle_loads;

static struct record_table *table_of(PyObject *self)
{
	return ((struct py_table *)self)->table;
}

/* ---- Reading ---- */

static int part_get_buffer(PyObject *object, Py_buffer *view, int flags)
{
	struct py_part *self = (struct py_part *)object;

	return PyBuffer_FillInfo(view, object, self->data, (Py_ssize_t)self->size, false, flags);
}

static void part_dealloc(struct py_part *self)
{
	if (self->data)
		record_part_unmap(self->data, self->size);
	Py_XDECREF(self->table);
	py_free(self);
}

/* Each read gets memory of its own to write, as PyTorch ignores a read-only flag. */
static PyObject *private_buffer(PyObject *table, struct iovec part)
{
	struct py_part *self = (struct py_part *)PyType_GenericAlloc(part_type, 0);

	if (!self)
		return NULL;
	self->table = Py_NewRef(table);
	self->size = part.iov_len;
	self->data = record_part_map(table_of(table), part);
	if (self->data)
		return (PyObject *)self;
	Py_DECREF(self);
	return PyByteArray_FromStringAndSize(part.iov_base, (Py_ssize_t)part.iov_len);
}

static PyObject *load_with_buffers(PyObject *self, PyObject *pickle, struct record *record)
{
	PyObject *buffers = PyList_New(0);
	struct iovec part;

	while (buffers && record->parts_left) {
		int err = record_next_part(table_of(self), record, &part);

		py_append(&buffers, err ? py_raise(err) : private_buffer(self, part));
	}

	PyObject *keywords = buffers ? Py_BuildValue("{sN}", "buffers", buffers) : NULL;
	PyObject *arguments = keywords ? PyTuple_Pack(1, pickle) : NULL;
	PyObject *item = arguments ? PyObject_Call(pickle_loads, arguments, keywords) : NULL;

	Py_XDECREF(arguments);
	Py_XDECREF(keywords);
	return item;
}

static PyObject *load(PyObject *self, uint64_t index)
{
	struct record record;
	struct iovec part;
	int err = record_find(table_of(self), index, &record);

	if (err == -ENOENT)
		return Py_NewRef(self);
	if (!err)
		err = record_next_part(table_of(self), &record, &part);
	if (err)
		return py_raise(err);

	Py_ssize_t size = (Py_ssize_t)part.iov_len;
	PyObject *pickle = part.iov_len <= LONGEST_COPIED_PICKLE
				   ? PyBytes_FromStringAndSize(part.iov_base, size)
				   : PyMemoryView_FromMemory(part.iov_base, size, PyBUF_READ);

	if (!pickle)
		return NULL;

	PyObject *item = record.parts_left
				 ? load_with_buffers(self, pickle, &record)
				 : PyObject_CallFunctionObjArgs(pickle_loads, pickle, NULL);

	Py_DECREF(pickle);
	return item;
}

static PyObject *table_load(PyObject *self, PyObject *number)
{
	uint64_t index = PyLong_AsSize_t(number);

	return index == SIZE_MAX && PyErr_Occurred() ? NULL : load(self, index);
}

/* ---- SharedList's base class ---- */

/* Its `_find` method has the slices and the errors. */
static PyObject *rows_subscript(PyObject *object, PyObject *key)
{
	struct py_rows *self = (struct py_rows *)object;
	int overflow = 1;
	long long index = PyLong_CheckExact(key) ? PyLong_AsLongLongAndOverflow(key, &overflow) : 0;

	if (overflow || index < -self->length || index >= self->length)
		return PyObject_CallMethod(object, "_find", "(O)", key);
	if (index < 0)
		index += self->length;

	PyObject *table = Py_NewRef(self->table);
	PyObject *item = load(table, self->start + (uint64_t)index * self->step);

	Py_DECREF(table);
	return item;
}

static PyObject *rows_select(PyObject *object, PyObject *arguments)
{
	struct py_rows *self = (struct py_rows *)object;
	PyObject *table, *old = self->table;
	unsigned long long start, step;
	Py_ssize_t length;

	if (!PyArg_ParseTuple(arguments, "O!KKn", table_type, &table, &start, &step, &length))
		return NULL;
	self->table = Py_NewRef(table);
	self->start = start;
	self->step = step;
	self->length = MAX(length, 0);
	Py_XDECREF(old);
	Py_RETURN_NONE;
}

static void rows_dealloc(PyObject *self)
{
	PyTypeObject *type = Py_TYPE(self);

	Py_XDECREF(((struct py_rows *)self)->table);
	((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
	Py_DECREF(type);
}

/* ---- Writing ---- */

/* Store a list of buffers as a cache's record `*index`, or with NULL as a list's next. */
static int store(struct record_table *table, const uint64_t *index, PyObject *list)
{
	Py_ssize_t count = PyList_Size(list), held = 0;
	uint64_t bytes = 0;
	int err = PY_RAISED;

	if (count <= 0)
		return count ? PY_RAISED : fail(EINVAL, "a record needs a part");

	Py_buffer *views = PyMem_Malloc(count * (sizeof(Py_buffer) + sizeof(struct iovec)));

	if (!views)
		return fail_alloc();

	struct iovec *parts = (struct iovec *)(views + count);

	for (; held < count; held++) {
		PyObject *part = PyList_GetItem(list, held);

		if (!part || PyObject_GetBuffer(part, &views[held], PyBUF_SIMPLE))
			break;
		parts[held] = (struct iovec){ views[held].buf, views[held].len };
		bytes += views[held].len;
	}
	if (held == count)
		PY_UNLOCKED_IF(bytes >= PY_SMALL_WORK,
			       err = index ? record_cache_put(table, *index, parts, count)
					   : record_list_append(table, parts, count));
	while (held)
		PyBuffer_Release(&views[--held]);
	PyMem_Free(views);
	return err;
}

static PyObject *table_wants(PyObject *self, PyObject *number)
{
	uint64_t index = PyLong_AsSize_t(number);

	return PyErr_Occurred() ? NULL : PyBool_FromLong(record_cache_wants(table_of(self), index));
}

static PyObject *table_put(PyObject *self, PyObject *arguments)
{
	unsigned long long index;
	PyObject *parts;

	if (!PyArg_ParseTuple(arguments, "KO", &index, &parts))
		return NULL;

	int err = store(table_of(self), &(uint64_t){ index }, parts);

	return py_none_or_raise(err == -EEXIST || err == -ENOSPC ? 0 : err);
}

static int build(struct record_table *table, PyObject *records)
{
	PyObject *iterator = PyObject_GetIter(records);
	int err = iterator ? 0 : PY_RAISED;

	while (!err) {
		PyObject *parts = PyIter_Next(iterator);

		if (!parts)
			break;
		err = py_check(store(table, NULL, parts));
		Py_DECREF(parts);
	}
	Py_XDECREF(iterator);
	if (PyErr_Occurred())
		return PY_RAISED;
	PY_UNLOCKED(err = record_list_finish(table));
	return err;
}

/* ---- The type ---- */

static int import_pickle(void)
{
	PyObject *module = PyImport_ImportModule("pickle");

	pickle_loads = module ? PyObject_GetAttrString(module, "loads") : NULL;
	Py_XDECREF(module);
	return pickle_loads ? 0 : PY_RAISED;
}

/* Takes `table`, which may be NULL after `err`. */
static PyObject *table_new(struct record_table *table, int err)
{
	struct py_table *self = NULL;

	if (!py_check(err) && (pickle_loads || !import_pickle()))
		self = (struct py_table *)PyType_GenericAlloc(table_type, 0);
	if (self)
		self->table = table;
	else
		record_table_close(table);
	return (PyObject *)self;
}

static PyObject *open_list(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("open_list", 1, 3, records, name, timeout);
	struct record_table *table = NULL;
	const char *name = NULL;
	double timeout = SHMBUF_FOREVER;
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) || py_to_text(arg.name, "name", &name) ||
	    py_to_timeout(arg.timeout, &timeout))
		return NULL;
	PY_UNLOCKED(err = record_list_open(name, timeout, &table));
	if (!err && table->builder)
		err = build(table, arg.records);
	return table_new(table, err);
}

static PyObject *open_cache(PY_UNUSED, PY_PARAMETERS)
{
	PY_SIGNATURE("open_cache", 2, 4, length, budget, name, timeout);
	struct record_table *table = NULL;
	int64_t length = 0, budget = 0;
	const char *name = NULL;
	double timeout = SHMBUF_FOREVER;
	int err;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    py_to_int(arg.length, "length", 0, INT64_MAX, &length) ||
	    py_to_int(arg.budget, "budget", 0, INT64_MAX, &budget) ||
	    py_to_text(arg.name, "name", &name) || py_to_timeout(arg.timeout, &timeout))
		return NULL;
	PY_UNLOCKED(err = record_cache_open(name, length, budget, timeout, &table));
	return table_new(table, err);
}

static PyObject *attach(PY_UNUSED, PyObject *number)
{
	struct record_table *table = NULL;
	int64_t fd = -1;

	if (py_to_int(number, "the descriptor", 0, INT_MAX, &fd))
		return NULL;

	int err = record_table_attach((int)fd, &table);

	if (err)
		close((int)fd);
	return table_new(table, err);
}

static void table_dealloc(PyObject *self)
{
	record_table_close(table_of(self));
	py_free(self);
}

static PyObject *table_info(PyObject *self, PY_UNUSED)
{
	const struct record_table *table = table_of(self);

	return Py_BuildValue("{sisOsKsKsKsK}", "fd", table->fd, "is_cache",
			     table->kind == RECORD_CACHE ? Py_True : Py_False, "length",
			     (unsigned long long)table->length, "budget",
			     (unsigned long long)table->header->budget, "nbytes",
			     (unsigned long long)table->header->end, "stored",
			     (unsigned long long)table->header->stored);
}

static PyMethodDef table_methods[] = {
	{ "open_list", (PyCFunction)(void (*)(void))open_list,
	  METH_FASTCALL | METH_KEYWORDS | METH_STATIC,
	  "open_list(records, name=None, timeout=None)\n--\n\n"
	  "The list of that name, or else a new one of `records`, each a list of buffers." },
	{ "open_cache", (PyCFunction)(void (*)(void))open_cache,
	  METH_FASTCALL | METH_KEYWORDS | METH_STATIC,
	  "open_cache(length, budget, name=None, timeout=None)\n--\n\n"
	  "The cache of that name, or else a new one." },
	{ "attach", attach, METH_O | METH_STATIC,
	  "attach(fd, /)\n--\n\nThe table of a descriptor, which it takes over." },
	{ "load", table_load, METH_O,
	  "load($self, index, /)\n--\n\nUnpickle a record. The table itself if there is none." },
	{ "wants", table_wants, METH_O,
	  "wants($self, index, /)\n--\n\nWhether a put of this record could succeed." },
	{ "put", table_put, METH_VARARGS,
	  "put($self, index, parts, /)\n--\n\nStore a record, if it is wanted and fits." },
	{ "info", table_info, METH_NOARGS, "info($self, /)\n--\n\nIts descriptor and figures." },
	{ NULL },
};

int py_init_record_table(PyObject *module)
{
	static PyType_Slot table_slots[] = {
		{ Py_tp_dealloc, table_dealloc },
		{ Py_tp_methods, table_methods },
		{ 0 },
	};
	static PyType_Slot part_slots[] = {
		{ Py_tp_dealloc, part_dealloc },
		{ Py_bf_getbuffer, part_get_buffer },
		{ 0 },
	};
	static PyMethodDef rows_methods[] = {
		{ "_select", rows_select, METH_VARARGS,
		  "_select($self, table, start, step, length, /)\n--\n\n" },
		{ NULL },
	};
	static PyType_Slot rows_slots[] = {
		{ Py_tp_dealloc, rows_dealloc },
		{ Py_tp_methods, rows_methods },
		{ Py_mp_subscript, rows_subscript },
		{ 0 },
	};
	static PyType_Spec rows_spec = { "shmbuf._native._RecordRows", sizeof(struct py_rows), 0,
					 Py_TPFLAGS_BASETYPE, rows_slots };
	static PyType_Spec table_spec = { "shmbuf._native._RecordTable", sizeof(struct py_table), 0,
					  Py_TPFLAGS_DISALLOW_INSTANTIATION, table_slots };
	static PyType_Spec part_spec = { "shmbuf._native._RecordPart", sizeof(struct py_part), 0,
					 Py_TPFLAGS_DISALLOW_INSTANTIATION, part_slots };

	table_type = py_add_type(module, &table_spec);
	part_type = table_type ? (PyTypeObject *)PyType_FromSpec(&part_spec) : NULL;
	return part_type && py_add_type(module, &rows_spec) ? 0 : PY_RAISED;
}
