/* Tells whether a torch.Tensor is nothing more than its memory, and describes it if so. */
#include "python/multiprocessing/multiprocessing.h"
#include "python/native/interop/interop.h"

PyObject *torch_tensor_type;

static struct {
	PyObject *to_dlpack, *int8, *uint8;
	PyObject *requires_grad, *is_conj, *is_neg, *dict, *dtype, *untyped_storage, *is_shared;
} torch;

int load_torch(void)
{
	static const struct {
		PyObject **out;
		const char *name, *module; /* without a module, the name itself is wanted */
	} rows[] = {
		{ &torch.requires_grad, "requires_grad" },
		{ &torch.is_conj, "is_conj" },
		{ &torch.is_neg, "is_neg" },
		{ &torch.dict, "__dict__" },
		{ &torch.dtype, "dtype" },
		{ &torch.untyped_storage, "untyped_storage" },
		{ &torch.is_shared, "is_shared" },
		{ &torch.to_dlpack, "to_dlpack", "torch.utils.dlpack" },
		{ &torch.int8, "int8", "torch" },
		{ &torch.uint8, "uint8", "torch" },
		{ &torch_tensor_type, "Tensor", "torch" },
	};

	for (size_t i = 0; !torch_tensor_type; i++) {
		PyObject *module = rows[i].module ? PyImport_ImportModule(rows[i].module) : NULL;

		if (rows[i].module && !module)
			return PY_RAISED;
		*rows[i].out = module ? PyObject_GetAttrString(module, rows[i].name)
				      : PyUnicode_InternFromString(rows[i].name);
		Py_XDECREF(module);
		if (!*rows[i].out)
			return PY_RAISED;
	}
	return 0;
}

/* Takes the reference. An exception counts as true, and stays set. */
static bool is_true(PyObject *value)
{
	bool truth = !value || PyObject_IsTrue(value);

	Py_XDECREF(value);
	return truth;
}

static PyObject *call_method(PyObject *object, PyObject *name)
{
	return PyObject_CallMethodObjArgs(object, name, NULL);
}

/* Whether the tensor has anything that DLPack's description of it leaves out. */
static bool is_more_than_memory(PyObject *object, enum shmbuf_dtype described)
{
	/* PyTorch exports its integers of fewer than 8 bits as if they had 8. */
	if (described == SHMBUF_INT8 || described == SHMBUF_UINT8) {
		PyObject *dtype = PyObject_GetAttr(object, torch.dtype);
		bool differs = dtype != torch.int8 && dtype != torch.uint8;

		Py_XDECREF(dtype);
		if (differs)
			return true;
	}
	return is_true(PyObject_GetAttr(object, torch.dict)) ||
	       is_true(PyObject_GetAttr(object, torch.requires_grad)) ||
	       is_true(call_method(object, torch.is_neg)) ||
	       (shmbuf_dtype_kind(described) == SHMBUF_KIND_COMPLEX &&
		is_true(call_method(object, torch.is_conj)));
}

int plain_tensor_describe(PyObject *object, bool gpu_too, struct shmbuf_tensor *out,
			  PyObject **owner)
{
	if (load_torch())
		return PY_RAISED;
	if ((PyObject *)Py_TYPE(object) != torch_tensor_type)
		return 0;
	*owner = PyObject_CallFunctionObjArgs(torch.to_dlpack, object, NULL);

	/* The export of a sparse, nested or quantized tensor raises. No signal handler runs here.
	 */
	if (!*owner || describe_capsule(*owner, out))
		PyErr_Clear();
	else if ((gpu_too || out->device == SHMBUF_CPU) && !is_more_than_memory(object, out->dtype))
		return 1;
	Py_XDECREF(*owner);
	return PyErr_Occurred() ? PY_RAISED : 0;
}

bool torch_is_shared(PyObject *tensor)
{
	PyObject *storage = call_method(tensor, torch.untyped_storage);
	bool shared = !storage || is_true(call_method(storage, torch.is_shared));

	Py_XDECREF(storage);
	return shared;
}
