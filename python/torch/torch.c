#include "python/native/native.h"

int py_init_torch(PyObject *Py_UNUSED(module))
{
	return 0;
}
