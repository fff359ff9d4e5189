/* The structs of DLPack 1.3, declared from https://dmlc.github.io/dlpack/latest/c_api.html. */
#ifndef PYTHON_NATIVE_INTEROP_DLPACK_H
#define PYTHON_NATIVE_INTEROP_DLPACK_H

#include <stdint.h>

#define DL_MAJOR 1
#define DL_MINOR 3

#define DL_CAPSULE "dltensor"
#define DL_VERSIONED_CAPSULE "dltensor_versioned"
#define DL_EXCHANGE_CAPSULE "dlpack_exchange_api"

enum {
	DL_CPU = 1,
	DL_CUDA = 2,
	DL_CUDA_HOST = 3,
	DL_CUDA_MANAGED = 13,
};

enum {
	DL_READ_ONLY = 1 << 0,
	DL_IS_COPIED = 1 << 1,
	DL_IS_PADDED = 1 << 2, /* each value of fewer than 8 bits has a byte of its own */
};

struct dl_version {
	uint32_t major, minor;
};

struct dl_tensor {
	void *data;
	int32_t device_type, device_id;
	int32_t rank;
	uint8_t code, bits;
	uint16_t lanes;
	int64_t *shape;
	int64_t *strides; /* NULL for C order, before 1.2 */
	uint64_t byte_offset;
};

struct dl_legacy {
	struct dl_tensor tensor;
	void *context;
	void (*deleter)(struct dl_legacy *self);
};

struct dl_versioned {
	struct dl_version version;
	void *context;
	void (*deleter)(struct dl_versioned *self);
	uint64_t flags;
	struct dl_tensor tensor;
};

/* A type's `__dlpack_c_exchange_api__`. No call orders streams; a failure sets an exception. */
struct dl_exchange {
	struct dl_version version;
	const struct dl_exchange *previous;
	void *allocate;
	int (*managed_from_object)(void *object, struct dl_versioned **out);
	int (*object_from_managed)(struct dl_versioned *tensor, void **out);
	int (*describe_object)(void *object, struct dl_tensor *out); /* may be NULL */
	int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
};

#endif
