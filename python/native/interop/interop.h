/* How tensors come from other libraries and go to them. */
#ifndef PYTHON_NATIVE_INTEROP_INTEROP_H
#define PYTHON_NATIVE_INTEROP_INTEROP_H

#include "python/native/interop/dlpack.h"
#include "python/native/native.h"

/* A dtype in DLPack, where `bits` is 0 if it has none, and in the buffer protocol, else NULL. */
extern const struct dtype_codes {
	uint8_t code, bits;
	const char *format;
} dtype_codes[SHMBUF_DTYPE_END];

#define NUMPY_WRITEABLE 0x400

/* The number of values in an element, which is DLPack's `lanes`. */
static inline int dtype_lanes(enum shmbuf_dtype dtype)
{
	return dtype == SHMBUF_FLOAT4_E2M1FN_X2 ? 2 : 1;
}

/* These give SHMBUF_NO_DTYPE if there is none. Only a dtype of several values uses `lanes`. */
enum shmbuf_dtype dtype_from_dlpack(int code, int bits, int lanes);
enum shmbuf_dtype dtype_from_format(const char *format, size_t size);

/* Whether its address is a multiple of its dtype's alignment. */
bool tensor_is_aligned(const struct shmbuf_tensor *tensor);

/* Set its strides from strides in bytes, unless one is not a whole number of elements. */
bool set_byte_strides(struct shmbuf_tensor *tensor, const Py_ssize_t *strides);

enum foreign_use {
	FOREIGN_READ,  /* within a call */
	FOREIGN_WRITE, /* within a call */
	FOREIGN_KEEP,  /* beyond the call, whatever becomes of the object */
};

/* Another library's array, as an operand of `call`, which holds the references. */
struct foreign {
	struct py_call *call;
	enum foreign_use use;
	struct shmbuf_tensor *tensor;

	/* These, and `*tensor`, are the results of foreign_describe(). */
	PyObject *owner;  /* keeps the memory alive */
	PyObject *source; /* the torch.Tensor whose version a write must increment, or NULL */
	bool copied;	  /* `*tensor` is not the array's own memory */
};

/* Describe the array, and order its stream with the call's. */
int foreign_describe(struct foreign *foreign, PyObject *object);

/* The same through the buffer protocol alone. */
int describe_buffer(struct foreign *foreign, PyObject *object);

/* Describe an unused DLPack capsule whose elements need no unpacking. */
int describe_capsule(PyObject *capsule, struct shmbuf_tensor *out);

/* Tell autograd that a torch.Tensor is being written. */
int increment_version(PyObject *source);

/* NULL, with no exception, for a type that has none. */
const struct dl_exchange *exchange_of(PyObject *type);

/* Point the tensor at an aligned copy of its elements, which lie `strides` bytes apart. */
int stage_bytes(struct foreign *foreign, const Py_ssize_t *strides, bool swapped);

/* The same for values of `bits` bits each, packed from the low bit up. */
int stage_bits(struct foreign *foreign, int bits);

/* Write the call's staged outputs back, and release every copy. Returns a negative errno or 0. */
int finish_staging(struct py_call *call);

/* As py_hold(), for the owner of memory on `device` that its library uses on the stream `home`. */
int call_hold_memory(struct py_call *call, PyObject *owner, int device, shmbuf_stream home);

/* The stream on which `call` touches memory of `device`. */
static inline shmbuf_stream call_stream_on(const struct py_call *call, int device)
{
	return device == call->device ? call->stream : NULL;
}

/* Drop the references that deleters have queued, since they may run without the GIL. */
void release_deferred(void);

#endif
