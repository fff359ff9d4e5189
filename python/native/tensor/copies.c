/* The methods of Tensor that bring its values elsewhere: to other tensors and devices. */
#include "python/native/interop/interop.h"

#include <shmbuf/codec.h>
#include <shmbuf/cuda.h>

static PyObject *clone(PyObject *object, struct shmbuf_pool *pool, PyObject *stream)
{
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	int err = py_begin(&call, stream);

	if (!err && !(err = py_use_pool(&call, pool)) && !(err = py_input(&call, object, &tensor)))
		PY_RUN(&call, err = shmbuf_tensor_clone(&out, &tensor, pool, call.stream));

	PyObject *result = py_finish(&call, err, NULL, &out);

	if (result)
		py_as_tensor(result)->sent = py_as_tensor(object)->sent;
	return result;
}

PyObject *tensor_copy(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "copy", 0, 0, { "pool", "stream" } };
	struct shmbuf_pool *pool = NULL;
	PyObject *arg[2];

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_pool(arg[0], NULL, &pool))
		return NULL;
	return clone(object, pool, arg[1]);
}

PyObject *tensor_deep_copy(PyObject *object, PY_UNUSED)
{
	return clone(object, NULL, NULL);
}

PyObject *tensor_to(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "to", 0, 1, { "device", "pool", "stream" } };
	const struct shmbuf_tensor *tensor = &((struct py_tensor *)object)->tensor;
	struct shmbuf_pool *pool = NULL;
	PyObject *arg[3];
	int err = py_parse(&signature, PY_ARGUMENTS, arg);

	if (err || (err = py_to_pool(arg[1], arg[0], &pool)) || (err = shmbuf_tensor_check(tensor)))
		return py_raise(err);
	if (!pool || (arg[1] ? shmbuf_buffer_pool(tensor->buffer) == pool
			     : shmbuf_pool_device(pool) == tensor->device))
		return Py_NewRef(object);
	return clone(object, pool, arg[2]);
}

PyObject *tensor_astype(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "astype", 1, 1, { "dtype", "pool", "stream" } };
	PyObject *arg[3];

	if (py_parse(&signature, PY_ARGUMENTS, arg))
		return NULL;
	return py_cast(&(struct py_cast){
		.x = object, .dtype = arg[0], .pool = arg[1], .stream = arg[2] });
}

PyObject *tensor_writable(PyObject *object, PY_UNUSED)
{
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	int err = py_begin(&call, NULL);

	if (err || (err = py_input(&call, object, &tensor)) ||
	    !(py_as_tensor(object)->tensor.flags & SHMBUF_READ_ONLY))
		return py_finish(&call, err, object, NULL);
	tensor.flags |= SHMBUF_READ_ONLY;
	PY_RUN(&call, err = shmbuf_tensor_writable(&out, &tensor, call.stream));
	return py_finish_alias(&call, err, &out);
}

PyObject *tensor_pin(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = { "pin", 0, 1, { "device" } };
	struct shmbuf_tensor tensor;
	int device = SHMBUF_CPU;
	struct py_call call;
	PyObject *arg[1];

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_device(arg[0], &device))
		return NULL;

	int err = py_begin(&call, NULL);

	if (!err && !(err = py_input(&call, object, &tensor)))
		PY_UNLOCKED(err = shmbuf_tensor_pin(&tensor, device));
	return py_finish(&call, err, object, NULL);
}

PyObject *tensor_acquire(PyObject *object, PY_PARAMETERS)
{
	static struct py_signature signature = {
		"acquire", 1, 2, { "device", "access", "stream" }
	};
	int device = SHMBUF_CPU, access = 0;
	struct shmbuf_tensor tensor, out;
	struct py_call call;
	PyObject *arg[3];

	if (py_parse(&signature, PY_ARGUMENTS, arg) || py_to_device(arg[0], &device) ||
	    py_to_choice(arg[1], "access", PY_CHOICES("r", "w", "rw"), &access))
		return NULL;

	int err = py_begin(&call, arg[2]);

	if (!err && !(err = py_use_device(&call, device)) &&
	    !(err = py_input(&call, object, &tensor))) {
		tensor.flags = py_as_tensor(object)->tensor.flags;
		PY_UNLOCKED(err = shmbuf_tensor_acquire(&out, &tensor, device,
							SHMBUF_ACCESS_READ + access, call.stream));
	}
	return py_finish_alias(&call, err, &out);
}
