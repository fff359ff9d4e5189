/*
 * What a codec implements, and what the rest of the library may ask of one. To add a codec, define
 * its `struct codec`, and give it a number in <shmbuf/codec.h> and a row in codec.c. That puts it
 * in C, Python, the command, files and accumulate. For a GPU, set `on_gpu`, and call its kernels
 * from encode.cu and accumulate/kernels.cu.
 *
 * A payload may come from a broken peer and change while it is read. Whatever decides an address is
 * therefore read once, into private memory, and checked there. Payloads have any alignment.
 */
#ifndef CODECS_CODEC_H
#define CODECS_CODEC_H

#include "codecs/cast/cast.h"

#include <shmbuf/accumulate.h>
#include <shmbuf/codec.h>

/* Elements that can be decoded on their own, on a CPU or by one GPU block. */
#define CODEC_TILE SHMBUF_RANGE_ALIGNMENT

/* The fewest elements that a lossy codec reads or writes at a time. */
#define CODEC_BLOCK 256

/* Elements in one thread's task. */
#define CODEC_CHUNK (16 * CODEC_TILE)

/* What the marks of a threshold or bitmap payload decode to, rounded to the tensor's dtype. */
struct mark_values {
	float step, half_step, none;
};

/* A payload that is being read. */
struct payload {
	const struct codec *codec;
	const char *data;
	uint64_t size;
	int device;
	enum shmbuf_dtype dtype;
	int64_t count;	    /* of the whole tensor */
	int64_t first, end; /* the elements that will be read */

	/* Of threshold and bitmap: what open() has read from the header, and checked. */
	const char *body; /* the marks, or the entries */
	uint32_t entries;
	float threshold;
	struct mark_values by;
	bool has_side_map;

	/* open() may change these. */
	enum shmbuf_dtype values; /* the dtype that read_values() gives */
	bool unrounded;		  /* the caller must still round those values to `dtype` */

	/*
	 * Set by open() if read_values() can add it together with others of its codec and dtype.
	 * Unless the codec is plain, it can then also store `values` of the tensor's 16-bit dtype.
	 */
	bool groupable;
};

struct encode_job {
	const struct codec *codec;
	const struct shmbuf_tensor
		*input; /* raw; contiguous, unless the job is a cast; may be empty */
	int64_t count;
	double parameter;
	struct shmbuf_pool *pool; /* on the input's device, or NULL */
	shmbuf_stream stream;

	/* Set by encode_job_allocate(). The codec may then lower its `encoded_size`. */
	struct shmbuf_tensor out;

	const struct shmbuf_tensor *base; /* for delta: like `input`, or NULL */

	/* For lossy codecs. */
	const struct shmbuf_tensor *residual; /* contiguous, or NULL */
	struct shmbuf_codec_state *state;     /* never NULL */
	double clip;			      /* in thresholds; 0 for none in this call */
	uint64_t limit;
};

/* Give `job->out` a payload of `size` bytes. The caller of encode() releases it after a failure. */
int encode_job_allocate(struct encode_job *job, uint64_t size);

struct codec {
	struct shmbuf_codec_info info;
	enum shmbuf_codec id;

	/* What may follow the colon. With no `meaning`, nothing may. */
	struct {
		const char *meaning; /* "a level from 1 to 19" */
		double min, max;
		double fallback; /* NAN if it must be given */
		bool integer;
	} parameter;

	/* Without GPU kernels, a codec is only given host memory. */
	bool on_gpu;

	bool takes_clip, takes_limit;

	/* Optional: refuses a count that the payload cannot hold, before anything is allocated. */
	int (*check_count)(int64_t count);

	/* Set if the payload is just the elements in this dtype. Tensors that have it stay raw. */
	enum shmbuf_dtype plain_dtype;

	/* Leaves out most elements, which add nothing: read_values() is only given PUT_ADD. */
	bool sparse;

	/* Set if the count fixes the size. Payloads of whole tiles can then be joined. */
	uint64_t (*size)(const struct codec *codec, enum shmbuf_dtype dtype, int64_t count);

	uint32_t chunk_size; /* exact codecs: the raw bytes that are compressed together */

	/* Optional: see codec_resolve(). Gives the spec for the pieces of this job's input. */
	int (*resolve)(struct encode_job *job, struct shmbuf_codec_spec *spec);

	int (*encode)(struct encode_job *job);

	/*
	 * Refuse, with -EBADMSG, a payload that cannot be one of its dtype and count. This comes
	 * before the output is allocated. Only the size of a payload on a GPU can be looked at.
	 */
	int (*open)(struct payload *payload);

	/* Exact codecs: all the elements, into contiguous memory on the payload's device. */
	int (*decode)(const struct payload *payload, void *elements, shmbuf_stream stream);

	/*
	 * Optional for exact codecs: decode the host payload's tile that starts at
	 * element `first`. The last tile may be short. Runs on worker threads, so it records
	 * no error, and returns false if the payload is malformed.
	 */
	bool (*read_tile)(const struct payload *payload, int64_t first, void *elements);

	/*
	 * Lossy codecs: put `count` values of a host payload, from a multiple of CODEC_BLOCK on.
	 * `*cursor` is 0 at first, and is kept for the values that follow. Of up to GROUP_SIZE
	 * payloads that are `groupable`, it puts the first and adds the others in order.
	 */
	void (*read_values)(const struct payload *payloads, size_t payload_count, int64_t first,
			    size_t count, void *values, enum put put, uint64_t *cursor);

	/*
	 * Codecs without `size`: encode_job_allocate() and fill the payload that holds those of
	 * `pieces`. An exact codec may return -ENOTSUP to have them decoded and encoded again.
	 */
	int (*join)(struct encode_job *job, const struct payload *pieces, size_t count);
};

/* NULL if there is no such codec. */
const struct codec *codec_find(int id);

/* The one that reads this tensor, or NULL. Some `lossless` payloads have hooks of their own. */
const struct codec *codec_of(const struct shmbuf_tensor *tensor);

/* Whether it has payloads of that dtype. */
bool codec_takes(const struct codec *codec, enum shmbuf_dtype dtype);

/*
 * Whether `spec` encodes a message's tensor. A lossy codec leaves one with no axes exact: it would
 * save nothing, and that is how optimizers keep their step counters.
 */
bool codec_applies_in_message(const struct shmbuf_codec_spec *spec, enum shmbuf_dtype dtype,
			      int rank);

/* Fill in what the tensor says, for all its elements, and check nothing. */
void payload_describe(struct payload *payload, const struct codec *codec,
		      const struct shmbuf_tensor *tensor);

/* Check an encoded tensor, and open its payload for reading elements `first` to `end`. */
int payload_open(struct payload *payload, const struct shmbuf_tensor *tensor, int64_t first,
		 int64_t end);

/* Refuse delta without a base, and any other codec with one. */
int encode_check_has_base(const struct shmbuf_codec_spec *spec, bool has_base);

/* As shmbuf_encode(), with the spec already parsed. */
int codec_encode(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		 const struct shmbuf_codec_spec *spec, const struct shmbuf_encode_options *options);

/*
 * To encode a large tensor in bounded memory, call this on the whole of it, then encode pieces of a
 * multiple of CODEC_TILE elements as tensors of their own. It turns flexible and adaptive, which
 * depend on all the data, into threshold or bitmap, and leaves the other specs alone.
 */
int codec_resolve(struct shmbuf_codec_spec *spec, const struct shmbuf_tensor *whole,
		  shmbuf_stream stream);

/* One encoded host tensor, of one axis, that decodes to what the host `pieces` do in turn. */
int codec_join(struct shmbuf_tensor *out, const struct shmbuf_tensor *pieces, size_t count,
	       struct shmbuf_pool *pool);

/* Refuse what shmbuf_decode() would, short of reading the payload. `out` is not zeroed. */
int decode_check(const struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor);

/*
 * As shmbuf_decode(), for the elements from `first` on that fill `out`, which is not zeroed. For an
 * encoded tensor `first` is a multiple of CODEC_TILE. Without `read_tile`, an exact codec expands
 * all of it to do so.
 */
int codec_decode_range(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor, int64_t first,
		       shmbuf_stream stream);

#endif
