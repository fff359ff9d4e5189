/* Tensors: strided views of host or GPU memory, and copies between them. */
#ifndef SHMBUF_TENSOR_H
#define SHMBUF_TENSOR_H

#include <shmbuf/dtype.h>
#include <shmbuf/pool.h>

#define SHMBUF_MAX_RANK 16

/** The `codec` of a tensor that is not encoded. */
#define SHMBUF_RAW 0

enum shmbuf_tensor_flags {
	SHMBUF_READ_ONLY = 1 << 0, /* others read the same memory */
	SHMBUF_SPENT = 1 << 1,	   /* handed over by a send; any further use is -EBADF */
};

/**
 * A strided view in the caller's storage. With a `buffer` it holds one reference to it, which
 * shmbuf_tensor_release() drops; without one, the caller keeps `data` alive. Assignment moves it.
 *
 * An encoded tensor has `encoded_size` bytes at `data`; `dtype` and `shape` say what they decode
 * to.
 *
 * A call with an `out` tensor allocates it if it is zeroed, and otherwise writes into it.
 */
struct shmbuf_tensor {
	void *data; /* the element at index (0, ..., 0); may be NULL if there is none */
	struct shmbuf_buffer *buffer;
	uint64_t encoded_size;
	int32_t device;
	uint8_t dtype; /* enum shmbuf_dtype */
	uint8_t rank;
	uint8_t codec;
	uint8_t flags;
	uint64_t reserved[2]; /* ignored: a new flag will say that a new field is here */
	int64_t shape[SHMBUF_MAX_RANK];
	int64_t strides[SHMBUF_MAX_RANK]; /* in elements; may be negative or 0 */
};

/** A C-order tensor in `pool`, with whatever its memory last held. */
SHMBUF_API int shmbuf_tensor_alloc(struct shmbuf_tensor *out, struct shmbuf_pool *pool,
				   enum shmbuf_dtype dtype, int rank, const int64_t *shape);
SHMBUF_API int shmbuf_tensor_zeros(struct shmbuf_tensor *out, struct shmbuf_pool *pool,
				   enum shmbuf_dtype dtype, int rank, const int64_t *shape);

/** A C-order view of the caller's host memory. Set `strides` or `device` afterwards if need be. */
SHMBUF_API int shmbuf_tensor_wrap(struct shmbuf_tensor *out, void *data, enum shmbuf_dtype dtype,
				  int rank, const int64_t *shape);

/** A second handle to the same memory. */
SHMBUF_API void shmbuf_tensor_share(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor);

/** Drop the reference, and leave the tensor as a zeroed one. */
SHMBUF_API void shmbuf_tensor_release(struct shmbuf_tensor *tensor);

/**
 * What every call does before it reads a tensor: check its fields and, if it is a host tensor whose
 * mirror on a GPU is newer, download that. `data` may have any alignment.
 * @return 0, -EBADF if it is spent, or -EINVAL or -E2BIG for a field or flag that makes no sense.
 */
SHMBUF_API int shmbuf_tensor_check(const struct shmbuf_tensor *tensor);

SHMBUF_API int64_t shmbuf_tensor_count(const struct shmbuf_tensor *tensor);

/** The bytes of its elements, or of its payload if it is encoded. */
SHMBUF_API uint64_t shmbuf_tensor_nbytes(const struct shmbuf_tensor *tensor);

/** Whether its bytes are one run in C order, as those of an encoded or empty tensor always are. */
SHMBUF_API bool shmbuf_tensor_is_contiguous(const struct shmbuf_tensor *tensor);

/**
 * Copy between tensors of one shape, dtype and codec, with any strides, on any devices. A copy that
 * involves a GPU is queued on `stream`; one to the host is complete on return.
 */
SHMBUF_API int shmbuf_tensor_copy(struct shmbuf_tensor *to, const struct shmbuf_tensor *from,
				  shmbuf_stream stream);

/** A contiguous copy in `pool`, or with NULL in the default pool of its device. Stays encoded. */
SHMBUF_API int shmbuf_tensor_clone(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
				   struct shmbuf_pool *pool, shmbuf_stream stream);

/**
 * A handle that may be written without anyone else seeing it. A writable tensor is shared as it is.
 * A read-only one gets a copy-on-write mapping of its own, or a copy if it is small or on a GPU.
 */
SHMBUF_API int shmbuf_tensor_writable(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
				      shmbuf_stream stream);

#endif
