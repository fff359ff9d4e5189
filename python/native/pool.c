/* Pools, and the functions that make tensors. */
#include "python/native/native.h"
#include "shmbuf/tensor/tensor.h"

struct py_pool {
	PyObject ob_base;
	struct shmbuf_pool *pool;
	bool owned;
	PyObject *owner;
};

static PyTypeObject *pool_type;

PyObject *py_from_pool(struct shmbuf_pool *pool, PyObject *owner)
{
	struct py_pool *self = (struct py_pool *)PyType_GenericAlloc(pool_type, 0);

	if (self) {
		self->pool = pool;
		self->owner = Py_XNewRef(owner);
	}
	return (PyObject *)self;
}

int py_to_pool(PyObject *pool, PyObject *device, struct shmbuf_pool **out)
{
	struct shmbuf_pool_options options = { .device = SHMBUF_CPU };

	if (py_to_device(device, &options.device))
		return PY_RAISED;
	if (!pool)
		return device ? shmbuf_pool_default(&options, out) : 0;
	if (Py_TYPE(pool) != pool_type)
		return py_fail_type("pool", "a shmbuf.Pool", pool);
	*out = ((struct py_pool *)pool)->pool;
	if (device && shmbuf_pool_device(*out) != options.device)
		return py_fail(PyExc_ValueError, "%R is not on the device %R", pool, device);
	return 0;
}

static int parse_location(PyObject *device, PyObject *node, PyObject *pinned,
			  struct shmbuf_pool_options *options)
{
	if (py_to_device(device, &options->device) || py_to_bool(pinned, &options->pinned))
		return PY_RAISED;
	return py_to_placement(node, &options->placement, &options->near);
}

static int find_default(PyObject *device, PyObject *node, PyObject *pinned,
			struct shmbuf_pool **out)
{
	struct shmbuf_pool_options options = { .device = SHMBUF_CPU };
	int err = parse_location(device, node, pinned, &options);

	return err ? err : shmbuf_pool_default(&options, out);
}

static PyObject *pool_new(PyTypeObject *Py_UNUSED(type), PyObject *tuple, PyObject *keywords)
{
	static struct py_signature signature = {
		"Pool", 0, 1, { "label", "device", "node", "pinned", "budget", "cache_limit" }
	};
	enum {
		LABEL,
		DEVICE,
		NODE,
		PINNED,
		BUDGET,
		CACHE_LIMIT,
		COUNT
	};
	struct shmbuf_pool_options options = { .device = SHMBUF_CPU };
	int64_t budget = 0, cache_limit = 0;
	struct shmbuf_pool *pool;
	PyObject *arg[COUNT];

	if (py_parse_tuple(&signature, tuple, keywords, arg) ||
	    py_to_text(arg[LABEL], "label", &options.label) ||
	    parse_location(arg[DEVICE], arg[NODE], arg[PINNED], &options) ||
	    py_to_int(arg[BUDGET], "budget", 1, INT64_MAX, &budget) ||
	    py_to_int(arg[CACHE_LIMIT], "cache_limit", 0, INT64_MAX, &cache_limit))
		return NULL;
	options.budget = budget;
	/* To the library 0 means the default, and no segment fits in one byte. */
	options.cache_limit = arg[CACHE_LIMIT] ? MAX(cache_limit, 1) : 0;

	int err = shmbuf_pool_create(&options, &pool);

	if (err)
		return py_raise(err);

	PyObject *object = py_from_pool(pool, NULL);

	if (object)
		((struct py_pool *)object)->owned = true;
	else
		shmbuf_pool_destroy(pool);
	return object;
}

static void pool_dealloc(PyObject *object)
{
	struct py_pool *self = (struct py_pool *)object;

	if (self->owned)
		shmbuf_pool_destroy(self->pool);
	Py_XDECREF(self->owner);
	py_free(self);
}

static PyObject *pool_stats(PyObject *object, PY_UNUSED)
{
	struct shmbuf_pool_stats stats;
	int err = shmbuf_pool_get_stats(((struct py_pool *)object)->pool, &stats);

	if (err)
		return py_raise(err);
	return py_record("PoolStats", "(kkkkkkkk)", stats.size, stats.live, stats.idle,
			 stats.retired, stats.peak_live, stats.segments, stats.largest_segment,
			 stats.budget);
}

static PyObject *pool_trim(PyObject *object, PY_UNUSED)
{
	PY_UNLOCKED(shmbuf_pool_trim(((struct py_pool *)object)->pool));
	Py_RETURN_NONE;
}

static PyObject *pool_device(PyObject *object, void *Py_UNUSED(closure))
{
	return py_from_device(shmbuf_pool_device(((struct py_pool *)object)->pool));
}

static PyObject *pool_repr(PyObject *object)
{
	PyObject *device = pool_device(object, NULL);
	PyObject *text = device ? PyUnicode_FromFormat("<shmbuf.Pool on %U>", device) : NULL;

	Py_XDECREF(device);
	return text;
}

static PyObject *default_pool(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"default_pool", 0, 1, { "device", "node", "pinned" }
	};
	struct shmbuf_pool *pool;
	PyObject *arg[3];
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = find_default(arg[0], arg[1], arg[2], &pool)))
		return py_raise(err);
	return py_from_pool(pool, NULL);
}

#define ALLOCATION_PARAMETERS "shape", "dtype", "device", "node", "pinned", "pool"

static PyObject *allocate(struct py_signature *signature, PY_PARAMETERS, bool zeroed)
{
	enum {
		SHAPE,
		DTYPE,
		DEVICE,
		NODE,
		PINNED,
		POOL,
		COUNT
	};
	enum shmbuf_dtype dtype = SHMBUF_FLOAT32;
	struct shmbuf_pool *pool = NULL;
	int64_t shape[SHMBUF_MAX_RANK];
	struct shmbuf_tensor tensor;
	PyObject *arg[COUNT];
	int rank, err = py_parse(signature, PY_ARGUMENTS, arg);

	if (err || (err = py_to_shape(arg[SHAPE], &rank, shape)) ||
	    (err = py_to_dtype(arg[DTYPE], &dtype)) ||
	    (err = tensor_describe(&tensor, dtype, rank, shape)))
		return py_raise(err);
	if (!arg[NODE] && (!arg[PINNED] || arg[PINNED] == Py_False))
		err = py_to_pool(arg[POOL], arg[DEVICE], &pool);
	else if (arg[POOL])
		err = fail(EINVAL, "a pool has its own node and pinning; give those to Pool()");
	else
		err = find_default(arg[DEVICE], arg[NODE], arg[PINNED], &pool);
	if (!err)
		PY_UNLOCKED_IF(shmbuf_tensor_nbytes(&tensor) >= PY_SMALL_WORK,
			       err = (zeroed ? shmbuf_tensor_zeros : shmbuf_tensor_alloc)(
				       &tensor, pool, dtype, rank, shape));
	if (err)
		return py_raise(err);
	/* The block's last reader may have been another core. */
	prefetch_to_write(tensor.data);
	return py_tensor_new(&tensor);
}

static PyObject *empty(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = { "empty", 1, 2, { ALLOCATION_PARAMETERS } };

	return allocate(&signature, PY_ARGUMENTS, false);
}

static PyObject *zeros(PY_UNUSED, PY_PARAMETERS)
{
	static struct py_signature signature = { "zeros", 1, 2, { ALLOCATION_PARAMETERS } };

	return allocate(&signature, PY_ARGUMENTS, true);
}

static PyObject *asarray(PY_UNUSED, PyObject *object)
{
	return py_tensor_adopt(object);
}

#define ALLOCATION_SIGNATURE                                                                       \
	"(shape, dtype='float32', *, device=None, node=None, pinned=False, pool=None)\n--\n\n"

static PyMethodDef functions[] = {
	PY_METHOD("empty", empty,
		  "empty" ALLOCATION_SIGNATURE
		  "A tensor in shared memory, with whatever that last held. A send hands it over."),
	PY_METHOD("zeros", zeros, "zeros" ALLOCATION_SIGNATURE "As empty(), filled with zeros."),
	{ "asarray", asarray, METH_O,
	  "asarray(array, /)\n--\n\n"
	  "A Tensor that shares the memory of any DLPack or buffer object. It is in no pool." },
	PY_METHOD("default_pool", default_pool,
		  "default_pool(device=None, *, node=None, pinned=False)\n--\n\n"
		  "The pool that empty() uses for these arguments."),
	{ NULL },
};

static PyMethodDef methods[] = {
	{ "stats", pool_stats, METH_NOARGS, "stats($self, /)\n--\n\nIts sizes in bytes, now." },
	{ "trim", pool_trim, METH_NOARGS,
	  "trim($self, /)\n--\n\nGive every idle segment back to the system." },
	{ NULL },
};

static PyGetSetDef attributes[] = {
	{ "device", pool_device, NULL, "'cpu' or 'cuda:N'." },
	{ NULL },
};

static PyType_Slot slots[] = {
	{ Py_tp_doc,
	  "Pool(label=None, *, device=None, node=None, pinned=False, budget=None, "
	  "cache_limit=None)\n--\n\n"
	  "Shared memory that this process allocates from. Its tensors may outlive it." },
	{ Py_tp_new, pool_new },
	{ Py_tp_dealloc, pool_dealloc },
	{ Py_tp_repr, pool_repr },
	{ Py_tp_methods, methods },
	{ Py_tp_getset, attributes },
	{ 0 },
};

int py_init_pool(PyObject *module)
{
	static PyType_Spec spec = { "shmbuf.Pool", sizeof(struct py_pool), 0,
				    Py_TPFLAGS_IMMUTABLETYPE, slots };

	pool_type = py_add_type(module, &spec);
	return pool_type ? PyModule_AddFunctions(module, functions) : PY_RAISED;
}
