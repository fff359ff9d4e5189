/*
 * Mailboxes: descriptors that wait for a consumer, and outlive the process that left them.
 *
 * Each lies in a mailbox of ipc/queue/mailbox.h. A shared table has a word for each mailbox, which
 * counts the pickled batches that refer to it; whoever drops the last reference empties it. A
 * process that is killed while it has a reference leaves that mailbox full, and holds up nobody.
 */
#include "python/multiprocessing/multiprocessing.h"

#include "ipc/queue/mailbox.h"
#include "shmbuf/base/memfd.h"
#include "shmbuf/base/process.h"

#include <fcntl.h>
#include <structmember.h>
#include <sys/mman.h>
#include <sys/resource.h>

#define MAILBOX_COUNT 252

/* A word is 0, or a serial number, the descriptors that are in flight for it, and references. */
#define SERIAL_SHIFT 32
#define WEIGHT_SHIFT 20
#define MOST_WEIGHT 0xfff
#define MOST_REFERENCES 0xfffff

struct table {
	_Atomic uint64_t words[MAILBOX_COUNT];
	_Atomic uint32_t serial;
};

struct mailboxes {
	PyObject ob_base;
	int chain, table_fd;
	struct table *table;
};

/* One reference. No signal handler can come between a store to `owned` and what preceded it. */
struct reference {
	PyObject ob_base;
	struct mailboxes *mailboxes;
	uint32_t number, serial, stamp;
	char owned; /* it is dropped with this object */
};

static PyTypeObject *reference_type;

static void reference_dealloc(PyObject *object)
{
	struct reference *self = (struct reference *)object;
	_Atomic uint64_t *word = &self->mailboxes->table->words[self->number];

	if (self->owned && !is_inherited(self->stamp) && !(--*word & MOST_REFERENCES) &&
	    !mailbox_store(self->mailboxes->chain, self->number, &(struct segment_identity){ 0 },
			   -1))
		*word = 0;
	Py_DECREF(self->mailboxes);
	py_free(self);
}

void reference_disown(PyObject *reference)
{
	if (Py_TYPE(reference) == reference_type)
		((struct reference *)reference)->owned = false;
}

static PyObject *reference_open(PyObject *object, PY_UNUSED)
{
	struct reference *self = (struct reference *)object;
	int fd =
		mailbox_peek(self->mailboxes->chain, self->number, &(struct segment_identity){ 0 });

	if (fd < 0)
		return py_raise(fd);

	int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
	PyObject *result = copy < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(copy);

	fd_close(fd);
	return result;
}

static struct reference *reference_new(PyObject *mailboxes, uint32_t number, uint32_t serial)
{
	struct reference *self = (struct reference *)PyType_GenericAlloc(reference_type, 0);

	if (!self)
		return NULL;
	self->mailboxes = (struct mailboxes *)Py_NewRef(mailboxes);
	self->number = number % MAILBOX_COUNT;
	self->serial = serial;
	self->stamp = fork_stamp();
	return self;
}

/* Linux lets a user have RLIMIT_NOFILE descriptors in flight, and channels need some of them. */
static bool has_room(const struct table *table, uint64_t weight)
{
	struct rlimit limit;

	if (weight > MOST_WEIGHT || getrlimit(RLIMIT_NOFILE, &limit))
		return false;
	for (size_t i = 0; i < MAILBOX_COUNT; i++)
		weight += table->words[i] >> WEIGHT_SHIFT & MOST_WEIGHT;
	return weight <= limit.rlim_cur / 2;
}

static bool take_free_mailbox(struct table *table, uint64_t weight, struct reference *out)
{
	uint64_t word = (uint64_t)out->serial << SERIAL_SHIFT | weight << WEIGHT_SHIFT | 1;

	for (uint32_t i = 0; i < MAILBOX_COUNT; i++) {
		if (atomic_compare_exchange_strong(&table->words[i], &(uint64_t){ 0 }, word)) {
			out->number = i;
			return true;
		}
	}
	return false;
}

static PyObject *store(PyObject *object, PyObject *arguments)
{
	struct mailboxes *self = (struct mailboxes *)object;
	uint32_t count;
	int fd;

	if (!PyArg_ParseTuple(arguments, "iI", &fd, &count))
		return NULL;

	struct reference *reference = reference_new(object, 0, ++self->table->serial);
	uint64_t weight = count + 2ULL; /* the mailbox is in flight too, and so is an envelope */

	if (!reference)
		return NULL;
	if (has_room(self->table, weight) && take_free_mailbox(self->table, weight, reference)) {
		reference->owned = !mailbox_store(self->chain, reference->number,
						  &(struct segment_identity){ 0 }, fd);
		if (reference->owned)
			return (PyObject *)reference;
		self->table->words[reference->number] = 0;
	}
	Py_DECREF(reference);
	Py_RETURN_NONE;
}

static PyObject *find(PyObject *object, PyObject *arguments)
{
	uint32_t number, serial;
	int add;

	if (!PyArg_ParseTuple(arguments, "IIp", &number, &serial, &add))
		return NULL;

	struct reference *reference = reference_new(object, number, serial);

	if (!reference)
		return NULL;

	_Atomic uint64_t *place = &reference->mailboxes->table->words[reference->number];

	for (uint64_t word = *place; word >> SERIAL_SHIFT == serial;) {
		uint64_t references = word & MOST_REFERENCES;

		if (!references || (add && references == MOST_REFERENCES))
			break;
		if (!add || atomic_compare_exchange_weak(place, &word, word + 1)) {
			reference->owned = (char)add;
			return (PyObject *)reference;
		}
	}
	Py_DECREF(reference);
	Py_RETURN_NONE;
}

static PyObject *descriptors(PyObject *object, PY_UNUSED)
{
	const struct mailboxes *self = (struct mailboxes *)object;

	return Py_BuildValue("ii", self->chain, self->table_fd);
}

static void mailboxes_dealloc(PyObject *object)
{
	struct mailboxes *self = (struct mailboxes *)object;

	if (self->table)
		munmap(self->table, sizeof(*self->table));
	if (self->chain >= 0)
		close(self->chain);
	if (self->table_fd >= 0)
		close(self->table_fd);
	py_free(self);
}

/* Forked children keep both descriptors. */
static int create(struct mailboxes *self)
{
	self->chain = mailboxes_create();
	if (self->chain < 0)
		return self->chain;

	int fd = memfd_create_sealed("shmbuf-mailboxes", sizeof(struct table));

	if (fd < 0)
		return fd;
	self->table_fd = fcntl(fd, F_DUPFD_CLOEXEC, 0);

	int err = self->table_fd < 0 ? fail_errno("cannot make a table of mailboxes") : 0;

	fd_close(fd);
	return err;
}

static int map_table(struct mailboxes *self)
{
	void *table = mmap(NULL, sizeof(*self->table), PROT_READ | PROT_WRITE, MAP_SHARED,
			   self->table_fd, 0);

	if (table == MAP_FAILED)
		return fail_errno("cannot map a table of mailboxes");
	self->table = table;
	return 0;
}

static PyObject *mailboxes_new(PyTypeObject *type, PyObject *arguments,
			       PyObject *Py_UNUSED(keywords))
{
	int chain = -1, table_fd = -1;

	if (!PyArg_ParseTuple(arguments, "|ii", &chain, &table_fd))
		return NULL;

	struct mailboxes *self = (struct mailboxes *)PyType_GenericAlloc(type, 0);

	if (!self)
		return NULL;
	self->chain = chain;
	self->table_fd = table_fd;

	int err = chain < 0 ? create(self) : 0;

	if (!err)
		err = map_table(self);
	if (!err)
		return (PyObject *)self;
	Py_DECREF(self);
	return py_raise(err);
}

int mailboxes_init(PyObject *module)
{
	static PyMethodDef reference_methods[] = {
		{ "open", reference_open, METH_NOARGS },
		{ NULL },
	};
	static PyMemberDef members[] = {
		{ "number", T_UINT, offsetof(struct reference, number), READONLY },
		{ "serial", T_UINT, offsetof(struct reference, serial), READONLY },
		{ "owned", T_BOOL, offsetof(struct reference, owned) },
		{ NULL },
	};
	static PyType_Slot reference_slots[] = {
		{ Py_tp_dealloc, reference_dealloc },
		{ Py_tp_methods, reference_methods },
		{ Py_tp_members, members },
		{ 0 },
	};
	static PyType_Spec reference_spec = {
		"shmbuf.multiprocessing._native.Reference", sizeof(struct reference), 0,
		Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, reference_slots
	};
	static PyMethodDef methods[] = {
		{ "store", store, METH_VARARGS },
		{ "find", find, METH_VARARGS },
		{ "descriptors", descriptors, METH_NOARGS },
		{ NULL },
	};
	static PyType_Slot slots[] = {
		{ Py_tp_new, mailboxes_new },
		{ Py_tp_dealloc, mailboxes_dealloc },
		{ Py_tp_methods, methods },
		{ 0 },
	};
	static PyType_Spec spec = { "shmbuf.multiprocessing._native.RawMailboxes",
				    sizeof(struct mailboxes), 0, Py_TPFLAGS_DEFAULT, slots };

	reference_type = py_add_type(module, &reference_spec);
	return reference_type && py_add_type(module, &spec) ? 0 : PY_RAISED;
}
