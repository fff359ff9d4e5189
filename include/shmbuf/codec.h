/*
 * Casts and codecs. docs/codecs.md describes each codec and its error.
 *
 * Tensors may have any strides and lie on any device. Work on a GPU is queued on the given stream;
 * a result on the host is complete on return. Codecs whose size depends on the data wait for their
 * stream: at the end of encoding to learn that size, and in decoding to report a malformed payload.
 * Elements and payloads may have any alignment. Options whose `reserved` words are set give
 * -ENOTSUP.
 */
#ifndef SHMBUF_CODEC_H
#define SHMBUF_CODEC_H

#include <shmbuf/message.h>

/** The `codec` of a tensor. The numbers are stored in files and never change. */
enum shmbuf_codec {
	SHMBUF_CODEC_RAW = SHMBUF_RAW,
	SHMBUF_CODEC_FP16 = 1,
	SHMBUF_CODEC_BF16 = 2,
	SHMBUF_CODEC_FP8E4M3 = 3,
	SHMBUF_CODEC_FP8E5M2 = 4,
	SHMBUF_CODEC_INT8 = 5,
	SHMBUF_CODEC_UINT8 = 6,
	SHMBUF_CODEC_INT16 = 7,
	SHMBUF_CODEC_THRESHOLD = 8,
	SHMBUF_CODEC_BITMAP = 9,
	SHMBUF_CODEC_FLEXIBLE = 10, /* in specs only: makes threshold payloads */
	SHMBUF_CODEC_ADAPTIVE = 11, /* in specs only: makes threshold or bitmap payloads */
	SHMBUF_CODEC_LOSSLESS = 12,
	SHMBUF_CODEC_ZSTD = 13,
	SHMBUF_CODEC_GZIP = 14,
	SHMBUF_CODEC_INT4 = 15,
	SHMBUF_CODEC_DELTA = 16,
	SHMBUF_CODEC_END = 17
};

/** The most elements in a threshold or bitmap message, whose positions are 32-bit. */
#define SHMBUF_MAX_SPARSE_COUNT INT32_MAX

struct shmbuf_codec_info {
	const char *name;    /* "threshold" */
	const char *usage;   /* "threshold:T" */
	const char *summary; /* one line */
	bool lossy;
};

/** NULL if `codec` is not one. To list them, count from 0 to SHMBUF_CODEC_END. */
SHMBUF_API const struct shmbuf_codec_info *shmbuf_codec_info(int codec);

/** "unknown" if `codec` is not one. */
SHMBUF_API const char *shmbuf_codec_name(int codec);

struct shmbuf_codec_spec {
	enum shmbuf_codec codec;
	double parameter; /* what follows the colon, or the codec's default */
};

/** Read a spec such as "bf16" or "threshold:1e-3". NULL is "raw". */
SHMBUF_API int shmbuf_codec_parse(const char *text, struct shmbuf_codec_spec *out);

/**
 * Whether `spec` encodes tensors of `dtype`. Lossy codecs take float16, bfloat16, float32 and
 * float64; other tensors, and those already in the 16-bit type asked for, pass through as raw ones.
 * In a message or a file, so do tensors with no axes, such as an optimizer's step counters.
 */
SHMBUF_API bool shmbuf_codec_applies(const struct shmbuf_codec_spec *spec, enum shmbuf_dtype dtype);

/** What a codec carries from one call to the next for one tensor. Start it zeroed. */
struct shmbuf_codec_state {
	double threshold; /* the one that `adaptive` uses next; 0 has it measure the data */
	uint64_t steps;	  /* calls so far */
	uint64_t sent;	  /* elements that the last call sent */
	uint64_t reserved[3];
};

struct shmbuf_encode_options {
	/* Of the result, on any device. NULL is the default pool of the input's device. */
	struct shmbuf_pool *pool;
	shmbuf_stream stream;

	/*
	 * Encode the input plus this, and leave here what was not sent. It has the input's shape
	 * and device, and its dtype or shmbuf_accumulator_dtype(), as which it is allocated if it
	 * is zeroed. Exact codecs and tensors that pass through leave it alone.
	 */
	struct shmbuf_tensor *residual;
	struct shmbuf_codec_state *state;

	/*
	 * For threshold, bitmap, flexible and adaptive: keep the residual within `clip` thresholds
	 * of zero, in every call or, with a `state`, in every `clip_every`-th. 0 never clips.
	 */
	double clip;
	uint32_t clip_every;

	/* For threshold and flexible: send only the first `limit` matches. 0 sends all. */
	uint64_t limit;

	/*
	 * For delta, which needs it: what the receiver holds, raw and of the input's dtype and
	 * shape. A zeroed tensor says that it holds nothing.
	 */
	const struct shmbuf_tensor *base;
	uint64_t reserved[3];
};

/**
 * Encode a raw tensor into a new one, which never shares its memory. The input is not changed.
 * After a failure the residual holds what it held before, to rounding.
 * @param out  Set only on success.
 */
SHMBUF_API int shmbuf_encode(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			     const char *spec, const struct shmbuf_encode_options *options);

/**
 * Decode into `out`, casting if its dtype is another. A zeroed `out` is allocated in `pool`, which
 * may be on any device; NULL is the default pool of the tensor's. A raw tensor is copied.
 * @return 0, or -EBADMSG for a malformed payload. A given `out` may then be partly written.
 */
SHMBUF_API int shmbuf_decode(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			     struct shmbuf_pool *pool, shmbuf_stream stream);

/**
 * As shmbuf_decode(), with the dtype of a zeroed `out` given. Rounds once, to nearest even.
 * Integers saturate, and NaN becomes the integer 0. Complex and opaque tensors cast only to their
 * own dtype.
 */
SHMBUF_API int shmbuf_cast(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
			   enum shmbuf_dtype dtype, struct shmbuf_pool *pool, shmbuf_stream stream);

/**
 * As shmbuf_decode(), with the base that a delta was encoded against. `out` may be `base`, which is
 * then updated in place. Other codecs ignore `base`, as does a delta that gained nothing from it.
 * @param base  May be NULL or zeroed if it is not needed.
 * @return 0, -EINVAL for a missing or wrong base, or -EBADMSG. A delta is refused before anything
 *         is written.
 */
SHMBUF_API int shmbuf_decode_delta(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
				   const struct shmbuf_tensor *base, struct shmbuf_pool *pool,
				   shmbuf_stream stream);

/**
 * A new message with the same names, structure and meta, whose raw tensors are encoded. Those that
 * are encoded already, or that pass through, are shared with `message`. Ties stay ties.
 */
SHMBUF_API int shmbuf_message_encode(struct shmbuf_message *out,
				     const struct shmbuf_message *message, const char *spec,
				     struct shmbuf_pool *pool, shmbuf_stream stream);

/**
 * As shmbuf_message_encode() with "delta", each tensor against the one of its name in `base`. One
 * that `base` lacks, or has in another dtype or shape, is encoded whole.
 */
SHMBUF_API int shmbuf_message_encode_delta(struct shmbuf_message *out,
					   const struct shmbuf_message *message,
					   const struct shmbuf_message *base,
					   struct shmbuf_pool *pool, shmbuf_stream stream);

/** For `device`: leave each tensor on the device where it lies. */
#define SHMBUF_SAME_DEVICE (-1)

/**
 * Replace each tensor that is encoded, or not on `device`, by a raw one there. Payloads move before
 * they are decoded. After a failure the message is whole, with some of its tensors replaced.
 */
SHMBUF_API int shmbuf_message_decode(struct shmbuf_message *message, int device,
				     shmbuf_stream stream);

/** As shmbuf_message_decode(), with the bases of its deltas by name. `base` may be NULL. */
SHMBUF_API int shmbuf_message_decode_delta(struct shmbuf_message *message,
					   const struct shmbuf_message *base, int device,
					   shmbuf_stream stream);

/**
 * Decode each tensor into the one of its name in `out`, which may have others too. `out` may be
 * `base`, and `base` may be NULL. A tie is applied once, and a tree's bytes are left out. All are
 * checked before any is written, so a wrong base or a malformed payload changes nothing.
 */
SHMBUF_API int shmbuf_message_decode_into(const struct shmbuf_message *out,
					  const struct shmbuf_message *message,
					  const struct shmbuf_message *base, shmbuf_stream stream);

/** Keeps a residual and a state for each tensor name that it meets. One thread at a time. */
struct shmbuf_encoder;

struct shmbuf_encoder_options {
	bool no_residual; /* drop what is not sent */
	double clip;	  /* these three as in shmbuf_encode_options */
	uint32_t clip_every;
	uint64_t limit;
	uint64_t reserved[4];
};

SHMBUF_API int shmbuf_encoder_create(const char *spec, const struct shmbuf_encoder_options *options,
				     struct shmbuf_encoder **out);
SHMBUF_API void shmbuf_encoder_destroy(struct shmbuf_encoder *encoder);

/** A name keeps its shape until a reset. Its residual follows it from device to device. */
SHMBUF_API int shmbuf_encoder_encode(struct shmbuf_encoder *encoder, struct shmbuf_tensor *out,
				     const char *name, const struct shmbuf_tensor *tensor,
				     struct shmbuf_pool *pool, shmbuf_stream stream);

/** As shmbuf_message_encode(). */
SHMBUF_API int shmbuf_encoder_encode_message(struct shmbuf_encoder *encoder,
					     struct shmbuf_message *out,
					     const struct shmbuf_message *message,
					     struct shmbuf_pool *pool, shmbuf_stream stream);

/**
 * Undo the last shmbuf_encoder_encode_message(), whose result `encoded` could not be delivered. The
 * residuals then hold what they held before it, to rounding.
 */
SHMBUF_API void shmbuf_encoder_take_back(struct shmbuf_encoder *encoder,
					 const struct shmbuf_message *message,
					 const struct shmbuf_message *encoded,
					 shmbuf_stream stream);

/**
 * What the encoder keeps for `name`, to read or change; NULL if there is none. Valid until the next
 * reset or load.
 */
SHMBUF_API struct shmbuf_tensor *shmbuf_encoder_residual(struct shmbuf_encoder *encoder,
							 const char *name);
SHMBUF_API struct shmbuf_codec_state *shmbuf_encoder_state(struct shmbuf_encoder *encoder,
							   const char *name);

/** Forget every name. */
SHMBUF_API void shmbuf_encoder_reset(struct shmbuf_encoder *encoder);

/**
 * A snapshot on the host, which any file format with names can hold: for each name, the tensors
 * "residual/NAME" and "state/NAME". Loading replaces all that the encoder kept, or on failure none.
 */
SHMBUF_API int shmbuf_encoder_save(const struct shmbuf_encoder *encoder, struct shmbuf_message *out,
				   shmbuf_stream stream);
SHMBUF_API int shmbuf_encoder_load(struct shmbuf_encoder *encoder,
				   const struct shmbuf_message *saved, shmbuf_stream stream);

/**
 * Check an ND4J threshold or bitmap message, whose entries may come in any order, and copy it into
 * an encoded host tensor of one axis. Give it any shape of the same count afterwards.
 * @param words  `size` bytes of 32-bit words in this machine's byte order, at any alignment.
 * @param dtype  The float dtype that it decodes to.
 */
SHMBUF_API int shmbuf_nd4j_import(struct shmbuf_tensor *out, const void *words, uint64_t size,
				  enum shmbuf_dtype dtype, struct shmbuf_pool *pool);

/**
 * The ND4J message of a threshold or bitmap tensor, as a new int32 host tensor.
 * @return 0, or -EINVAL if it holds a NaN or an infinity, which ND4J's messages cannot.
 */
SHMBUF_API int shmbuf_nd4j_export(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
				  shmbuf_stream stream);

#endif
