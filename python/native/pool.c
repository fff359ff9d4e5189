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
		return device ? py_check(shmbuf_pool_default(&options, out)) : 0;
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

	if (parse_location(device, node, pinned, &options))
		return PY_RAISED;
	return py_check(shmbuf_pool_default(&options, out));
}

static PyObject *pool_new(PyTypeObject *Py_UNUSED(type), PyObject *tuple, PyObject *keywords)
{
	PY_SIGNATURE("Pool", 0, 1, label, device, node, pinned, budget, cache_limit);
	struct shmbuf_pool_options options = { .device = SHMBUF_CPU };
	int64_t budget = 0, cache_limit = 0;
	struct shmbuf_pool *pool;

	if (py_parse_tuple(&signature, tuple, keywords, arg.all) ||
	    py_to_text(arg.label, "label", &options.label) ||
	    parse_location(arg.device, arg.node, arg.pinned, &options) ||
	    py_to_int(arg.budget, "budget", 1, INT64_MAX, &budget) ||
	    py_to_int(arg.cache_limit, "cache_limit", 0, INT64_MAX, &cache_limit))
		return NULL;
	options.budget = budget;
	/* To the library 0 means the default. A limit of one byte caches nothing. */
	options.cache_limit = arg.cache_limit ? MAX(cache_limit, 1) : 0;
	if (py_check(shmbuf_pool_create(&options, &pool)))
		return NULL;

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

	if (py_check(shmbuf_pool_get_stats(((struct py_pool *)object)->pool, &stats)))
		return NULL;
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
	PY_SIGNATURE("default_pool", 0, 1, device, node, pinned);
	struct shmbuf_pool *pool;

	if (py_parse(&signature, PY_ARGUMENTS, arg.all) ||
	    find_default(arg.device, arg.node, arg.pinned, &pool))
		return NULL;
	return py_from_pool(pool, NULL);
}

static PyObject *allocate(PY_PARAMETERS, bool zeroed)
{
	PY_SIGNATURE("empty", 1, 2, shape, dtype, device, node, pinned, pool);
	static struct py_signature zeros_signature = {
		"zeros", 1, 2, { "shape, dtype, device, node, pinned, pool" }
	};
	enum shmbuf_dtype dtype = SHMBUF_FLOAT32;
	struct shmbuf_pool *pool = NULL;
	int64_t shape[SHMBUF_MAX_RANK];
	struct shmbuf_tensor tensor;
	int rank, err;

	if (py_parse(zeroed ? &zeros_signature : &signature, PY_ARGUMENTS, arg.all) ||
	    py_to_shape(arg.shape, &rank, shape) || py_to_dtype(arg.dtype, &dtype) ||
	    py_check(tensor_describe(&tensor, dtype, rank, shape)))
		return NULL;

	bool placed = arg.node || (arg.pinned && arg.pinned != Py_False);

	if (placed && arg.pool)
		return PyErr_Format(PyExc_ValueError,
				    "a pool has its own node and pinning; give those to Pool()");
	if (placed ? find_default(arg.device, arg.node, arg.pinned, &pool)
		   : py_to_pool(arg.pool, arg.device, &pool))
		return NULL;
	PY_UNLOCKED_IF(shmbuf_tensor_nbytes(&tensor) >= PY_SMALL_WORK,
		       err = (zeroed ? shmbuf_tensor_zeros
				     : shmbuf_tensor_alloc)(&tensor, pool, dtype, rank, shape));
	if (err)
		return py_raise(err);
	/* The block's first cache line may still belong to the core of its last reader. */
	prefetch_to_write(tensor.data);
	return py_tensor_new(&tensor);
}

static PyObject *empty(PY_UNUSED, PY_PARAMETERS)
{
	return allocate(PY_ARGUMENTS, false);
}

static PyObject *zeros(PY_UNUSED, PY_PARAMETERS)
{
	return allocate(PY_ARGUMENTS, true);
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
	  "A Tensor that shares the memory of another library's array. It is in no pool.\n\n"
	  "It is a read-only copy if the array is big-endian, has strides that are\n"
	  "not whole elements, is misaligned on a GPU, is a conjugate or negated\n"
	  "view of PyTorch, or packs values of under 8 bits. Other calls copy such\n"
	  "an input too. As an output, one of the first three kinds is copied and\n"
	  "written back, and the rest are a ValueError. An ops.Batch refuses them\n"
	  "all, since later runs would not see changes to them.\n\n"
	  "A read-only array gives a read-only Tensor. So does one that accepts\n"
	  "DLPack's `max_version` and still returns a capsule from before version\n"
	  "1.0, which has no read-only flag. DLPack's lanes become a last axis.\n\n"
	  "These are a TypeError in any call: an array with a mask, nulls or a\n"
	  "unit; a DTensor or AsyncCollectiveTensor; a sparse, quantized, nested,\n"
	  "meta, fake or uninitialized tensor; and any other subclass with\n"
	  "__torch_dispatch__." },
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
