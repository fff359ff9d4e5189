#include "python/native/native.h"

int py_init_ops(PyObject *Py_UNUSED(module))
{
	return 0;
}
