/*
 * Operations on tensors where they lie, under NumPy's names and rules, else PyTorch's. docs/ops.md
 * gives each one's formula and dtypes.
 *
 *     struct shmbuf_tensor norm = { 0 };
 *
 *     shmbuf_op_run(&(struct shmbuf_op_call){ SHMBUF_OP_NORM, &norm, { { &gradient } } });
 *     shmbuf_op_run(&(struct shmbuf_op_call){ SHMBUF_OP_MULTIPLY, &gradient,
 *                                             { { &gradient }, SHMBUF_REAL(0.5) } });
 *
 * Operands may have any strides, alignment and computable dtype, be encoded, and lie on any device.
 * An output may overlap the inputs in any way. Work runs on the GPU of `out`, else of the first
 * input that is on one, and is queued on the call's stream; a host result is complete on return.
 *
 * Operands from another device are read in place where the GPU reaches them, and copied otherwise.
 * An encoded one is decoded into a temporary. A call needs up to 256 KiB of its thread's stack.
 *
 * A float32 sum adds a few dozen values in a row at most, and goes on in float64, along any axis.
 * Distances between all pairs of vectors of up to 16,384 elements stay in float32, as a matrix
 * product does. Variances take two passes. On the CPU, exp, log, sin, cos and tanh come from SLEEF,
 * or from glibc's libmvec where the host has a faster one.
 */
#ifndef SHMBUF_OPS_H
#define SHMBUF_OPS_H

#include <shmbuf/message.h>

/** Inputs are named where they are not (x) or (x, y). One with a default may be left zeroed. */
enum shmbuf_op {
	/* Elementwise, with broadcasting. */
	SHMBUF_OP_ADD = 1,
	SHMBUF_OP_SUBTRACT = 2,
	SHMBUF_OP_MULTIPLY = 3,
	SHMBUF_OP_DIVIDE = 4,
	SHMBUF_OP_FLOOR_DIVIDE = 5,
	SHMBUF_OP_REMAINDER = 6,
	SHMBUF_OP_FMOD = 7,
	SHMBUF_OP_POWER = 8,
	SHMBUF_OP_MINIMUM = 9,
	SHMBUF_OP_MAXIMUM = 10,
	SHMBUF_OP_CLIP = 11,  /* (x, min = none, max = none) */
	SHMBUF_OP_AXPY = 12,  /* (a, x, y) */
	SHMBUF_OP_WHERE = 13, /* (condition, x, y) */
	SHMBUF_OP_EQUAL = 14,
	SHMBUF_OP_NOT_EQUAL = 15,
	SHMBUF_OP_LESS = 16,
	SHMBUF_OP_LESS_EQUAL = 17,
	SHMBUF_OP_GREATER = 18,
	SHMBUF_OP_GREATER_EQUAL = 19,
	SHMBUF_OP_ISCLOSE = 20, /* (x, y, rtol = 1e-5, atol = 1e-8) */
	SHMBUF_OP_LOGICAL_AND = 21,
	SHMBUF_OP_LOGICAL_OR = 22,
	SHMBUF_OP_LOGICAL_XOR = 23,
	SHMBUF_OP_LOGICAL_NOT = 24,
	SHMBUF_OP_NEGATIVE = 25,
	SHMBUF_OP_ABS = 26,
	SHMBUF_OP_SIGN = 27,
	SHMBUF_OP_SQUARE = 28,
	SHMBUF_OP_RECIPROCAL = 29,
	SHMBUF_OP_FLOOR = 30,
	SHMBUF_OP_CEIL = 31,
	SHMBUF_OP_TRUNC = 32,
	SHMBUF_OP_ROUND = 33,
	SHMBUF_OP_SQRT = 34,
	SHMBUF_OP_RSQRT = 35,
	SHMBUF_OP_EXP = 36,
	SHMBUF_OP_EXPM1 = 37,
	SHMBUF_OP_LOG = 38,
	SHMBUF_OP_LOG1P = 39,
	SHMBUF_OP_SIN = 40,
	SHMBUF_OP_COS = 41,
	SHMBUF_OP_TANH = 42,
	SHMBUF_OP_SIGMOID = 43,
	SHMBUF_OP_RELU = 44,
	SHMBUF_OP_LEAKY_RELU = 45, /* (x, negative_slope = 0.01) */
	SHMBUF_OP_ISNAN = 46,
	SHMBUF_OP_ISINF = 47,
	SHMBUF_OP_ISFINITE = 48,
	SHMBUF_OP_NAN_TO_NUM = 49, /* (x, nan = 0, posinf = the largest, neginf = the lowest) */

	/* Reductions over `axes`. */
	SHMBUF_OP_SUM = 50,
	SHMBUF_OP_MEAN = 51,
	SHMBUF_OP_PROD = 52,
	SHMBUF_OP_MIN = 53,
	SHMBUF_OP_MAX = 54,
	SHMBUF_OP_ABS_SUM = 55,
	SHMBUF_OP_ABS_MEAN = 56,
	SHMBUF_OP_ABS_MIN = 57,
	SHMBUF_OP_ABS_MAX = 58,
	SHMBUF_OP_NORM = 59, /* (x, ord = 2) */
	SHMBUF_OP_SQUARED_NORM = 60,
	SHMBUF_OP_VAR = 61, /* (x, ddof = 0) */
	SHMBUF_OP_STD = 62, /* (x, ddof = 0) */
	SHMBUF_OP_LOGSUMEXP = 63,
	SHMBUF_OP_COUNT = 64, /* (x, value = 0, tolerance = 0), and `condition` */
	SHMBUF_OP_COUNT_NONZERO = 65,
	SHMBUF_OP_ANY = 66,
	SHMBUF_OP_ALL = 67,
	SHMBUF_OP_ARGMIN = 68,
	SHMBUF_OP_ARGMAX = 69,
	SHMBUF_OP_ABS_ARGMIN = 70,
	SHMBUF_OP_ABS_ARGMAX = 71,

	/* Distances between the sub-tensors that span `axes`, with broadcasting or `all_pairs`. */
	SHMBUF_OP_DOT = 72,
	SHMBUF_OP_COSINE_SIMILARITY = 73,
	SHMBUF_OP_COSINE_DISTANCE = 74,
	SHMBUF_OP_EUCLIDEAN = 75,
	SHMBUF_OP_MANHATTAN = 76,
	SHMBUF_OP_JACCARD = 77,
	SHMBUF_OP_HAMMING = 78,

	/* Along `axes`, keeping the shape. */
	SHMBUF_OP_SOFTMAX = 79,
	SHMBUF_OP_LOG_SOFTMAX = 80,
	SHMBUF_OP_SOFTMAX_DERIVATIVE = 81,
	SHMBUF_OP_SOFTMAX_BACKWARD = 82, /* (gradient, softmax's output) */
	SHMBUF_OP_IS_MAX = 83,

	/* Over a `window`. */
	SHMBUF_OP_IM2COL = 84, /* (images, fill = 0) */
	SHMBUF_OP_COL2IM = 85,
	SHMBUF_OP_MAX_POOL2D = 86,
	SHMBUF_OP_AVG_POOL2D = 87,
	SHMBUF_OP_LP_POOL2D = 88, /* (images, p = 2) */

	SHMBUF_OP_END = 89 /* registered operations are numbered from here */
};

/** What SHMBUF_OP_COUNT counts. The first two allow the tolerance. */
enum shmbuf_condition {
	SHMBUF_IF_EQUAL = 0,
	SHMBUF_IF_NOT_EQUAL = 1,
	SHMBUF_IF_LESS = 2,
	SHMBUF_IF_LESS_EQUAL = 3,
	SHMBUF_IF_GREATER = 4,
	SHMBUF_IF_GREATER_EQUAL = 5,
	SHMBUF_IF_ABS_LESS = 6,
	SHMBUF_IF_ABS_LESS_EQUAL = 7,
	SHMBUF_IF_ABS_GREATER = 8,
	SHMBUF_IF_ABS_GREATER_EQUAL = 9,
	SHMBUF_IF_NAN = 10,
	SHMBUF_IF_INFINITE = 11,
	SHMBUF_IF_FINITE = 12,
	SHMBUF_CONDITION_END = 13
};

/** A tensor, or a plain number, which like one of Python's takes the dtype of the tensors. */
struct shmbuf_operand {
	const struct shmbuf_tensor *tensor;
	enum shmbuf_dtype_kind kind; /* of a number: which field holds it; a bool is an `integer` */
	union {
		double real;
		int64_t integer;
		uint64_t natural;
	};
};

/* clang-format off */
#define SHMBUF_REAL(value) { .kind = SHMBUF_KIND_FLOAT, .real = (value) }
#define SHMBUF_INTEGER(value) { .kind = SHMBUF_KIND_INT, .integer = (value) }
/* clang-format on */

/** Each pair is (height, width). Images are [N, C, H, W], and columns [N, C, kH, kW, oH, oW]. */
struct shmbuf_window {
	int64_t kernel[2];    /* col2im takes it from its input */
	int64_t stride[2];    /* 0: the kernel's size for pooling, and otherwise 1 */
	int64_t padding[2];   /* on each side */
	int64_t dilation[2];  /* 0 is 1 */
	int64_t image[2];     /* the size of col2im's result */
	bool same;	      /* pad to an output of ceil(size / stride), any odd cell going last */
	bool exclude_padding; /* an average divides by the cells inside the image */
	bool channels_last;   /* images are [N, H, W, C] */
	uint64_t reserved[2];
};

#define SHMBUF_OP_INPUTS 4

struct shmbuf_op_call {
	int op;			   /* an enum shmbuf_op, or a registered one */
	struct shmbuf_tensor *out; /* if zeroed, allocated with its axes in the inputs' order */
	struct shmbuf_operand in[SHMBUF_OP_INPUTS];
	enum shmbuf_dtype dtype; /* cast the inputs to this first; 0 promotes them */
	int axis_count;
	const int *axes; /* NULL is every axis */
	bool keepdims;
	bool all_pairs; /* the result has x's other axes, and then y's */
	enum shmbuf_condition condition;
	const struct shmbuf_window *window;
	struct shmbuf_pool *pool; /* of a zeroed `out` */
	shmbuf_stream stream;
	uint64_t reserved[2];
};

/** @return 0, -EINVAL, -ERANGE for a number that the integer dtype cannot hold, or -ENOMEM. */
SHMBUF_API int shmbuf_op_run(const struct shmbuf_op_call *call);

/** "add" for SHMBUF_OP_ADD. NULL if `op` is not one. */
SHMBUF_API const char *shmbuf_op_name(int op);

/** @return the operation with that name, built in or registered, or -ENOENT. */
SHMBUF_API int shmbuf_op_find(const char *name);

#define SHMBUF_MAX_REGISTERED_OPS 256

/**
 * Add an operation to this process, for good. `run` gets the call with its inputs decoded, and
 * returns 0 or a negative errno. It may run other operations.
 * @return its number, -EEXIST if the name is taken, or -E2BIG.
 */
SHMBUF_API int shmbuf_op_register(const char *name,
				  int (*run)(const struct shmbuf_op_call *call, void *context),
				  void *context);

/**
 * A list of calls that is checked and planned once, and run any number of times, as if in order.
 * On a GPU, neighbouring calls of up to 32,768 elements that do not depend on each other share one
 * launch. One thread at a time.
 */
struct shmbuf_batch;

SHMBUF_API int shmbuf_batch_create(struct shmbuf_batch **out);
SHMBUF_API void shmbuf_batch_destroy(struct shmbuf_batch *batch);

/**
 * Append a call, without running it. A zeroed `out` is allocated now, unless the operation is a
 * registered one, which needs it set. The batch holds a reference to each tensor.
 */
SHMBUF_API int shmbuf_batch_add(struct shmbuf_batch *batch, const struct shmbuf_op_call *call);

/** Run the calls on what their tensors hold now. Stops at the first that fails. */
SHMBUF_API int shmbuf_batch_run(struct shmbuf_batch *batch, shmbuf_stream stream);

/**
 * A sparse tensor in coordinate form. Row i of `indices` says where `values[i]` lies on the leading
 * axes of `shape`; any further axes are those of each value. Duplicates add up.
 */
struct shmbuf_coo {
	struct shmbuf_tensor indices; /* int32 or int64, [count, leading axes] */
	struct shmbuf_tensor values;  /* [count, further axes...] */
	int rank;
	int64_t shape[SHMBUF_MAX_RANK];
};

SHMBUF_API void shmbuf_coo_release(struct shmbuf_coo *coo);

/** Check the dtypes and shapes. Calls that read the indices give -ERANGE for one out of bounds. */
SHMBUF_API int shmbuf_coo_check(const struct shmbuf_coo *coo);

/** Sort the rows in place, ascending and stably, and the values with them. Waits for `stream`. */
SHMBUF_API int shmbuf_coo_sort(struct shmbuf_coo *coo, shmbuf_stream stream);

/** A new, sorted tensor with each run of duplicates added up in order. Waits for `stream`. */
SHMBUF_API int shmbuf_coo_coalesce(struct shmbuf_coo *out, const struct shmbuf_coo *coo,
				   struct shmbuf_pool *pool, shmbuf_stream stream);

/**
 * `dense[index] += scale * value` for each row in order; integers take only a whole `scale`. A
 * zeroed `dense` is allocated as zeros. After -ERANGE nothing was added. Waits for `stream`.
 */
SHMBUF_API int shmbuf_coo_accumulate(struct shmbuf_tensor *dense, const struct shmbuf_coo *coo,
				     double scale, shmbuf_stream stream);

/** Move it into a message, as the tensors NAME.indices, NAME.values and NAME.shape. */
SHMBUF_API int shmbuf_message_add_coo(struct shmbuf_message *message, const char *name,
				      struct shmbuf_coo *coo);

/** Share those tensors. @return 0, -ENOENT if one is missing, or -EINVAL. */
SHMBUF_API int shmbuf_message_find_coo(struct shmbuf_coo *out, const struct shmbuf_message *message,
				       const char *name);

#define SHMBUF_SUMMARY_BINS 16

struct shmbuf_summary {
	uint64_t finite, nan, infinite;
	double min, max, mean;			 /* of the finite values; NaN if there is none */
	uint64_t histogram[SHMBUF_SUMMARY_BINS]; /* equal bins from min to max */
	uint64_t reserved[4];
};

/** Describe the values of a tensor of a computable dtype. One on a GPU is brought to the host. */
SHMBUF_API int shmbuf_tensor_summarize(struct shmbuf_summary *out,
				       const struct shmbuf_tensor *tensor);

/** Why a call was slower than one on contiguous, raw tensors of one device would be. */
enum shmbuf_slow_cause {
	SHMBUF_SLOW_STRIDED = 1 << 0,	   /* an operand has gaps between neighbouring elements */
	SHMBUF_SLOW_MIXED_ORDERS = 1 << 1, /* operands disagree on the fastest axis */
	SHMBUF_SLOW_SCATTERED = 1 << 2,	   /* the reduced axes are not one run of memory */
	SHMBUF_SLOW_DECODE = 1 << 3,
	SHMBUF_SLOW_TRANSFER = 1 << 4, /* an operand lay on another device */
	SHMBUF_SLOW_OVERLAP = 1 << 5,  /* the output went through a temporary */
	SHMBUF_SLOW_END = 1 << 6
};

/** "strided", "mixed orders" and so on, for one cause. */
SHMBUF_API const char *shmbuf_slow_cause_name(enum shmbuf_slow_cause cause);

/** The calls of one operation that had the same causes. */
struct shmbuf_profile_row {
	const char *name;
	unsigned causes;
	uint64_t calls;
	uint64_t bytes; /* of the inputs and outputs */
	double seconds;
	uint64_t reserved[4];
};

/** Off at first. While on, GPU calls wait for their stream, and a batch runs call by call. */
SHMBUF_API void shmbuf_profile_enable(bool on);
SHMBUF_API void shmbuf_profile_reset(void);

/** Fill in up to `capacity` rows. @return how many there are. */
SHMBUF_API size_t shmbuf_profile_read(struct shmbuf_profile_row *rows, size_t capacity);

#endif
