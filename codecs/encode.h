/* What the lossy codecs and the encoder share. */
#ifndef CODECS_ENCODE_H
#define CODECS_ENCODE_H

#include "codecs/codec.h"
#include "codecs/encode_args.h"
#include "codecs/residuals.h"
#include "cudadrv/gpu.h"

struct encode_walk;

typedef void encode_write_fn(const struct encode_walk *walk, int64_t first, size_t count,
			     const void *values);

/*
 * A walk on the CPU over input plus residual, in runs that start at multiples of CODEC_BLOCK and
 * stay within a tile. One thread takes all the runs of a CODEC_CHUNK, in order.
 */
struct encode_walk {
	const struct encode_job *job;
	encode_write_fn *write;
	void *context;

	/*
	 * Optional: does all the work for as many of a chunk's next elements as it can, and returns
	 * how many. The next run starts there.
	 */
	size_t (*shortcut)(const struct encode_walk *walk, int64_t first, size_t count);

	/* Without a residual, `write` is then given 16-bit floats as they are. */
	bool takes_halves;

	/* Set by the walk: the type of the values, and how `write` may store its payload. */
	enum shmbuf_dtype work;
	enum put put;

	/* With this, the residual becomes the values less what it decodes to, after `write`. */
	const struct payload *sent;
	double clip_at; /* 0 for none */
	bool undo;	/* instead, take that back */
};

void encode_walk_run(struct encode_walk *walk);

/* The largest magnitude that the job's residual keeps. */
double encode_residual_bound(const struct encode_job *job, double clip_at);

static inline char *element_at(const struct shmbuf_tensor *contiguous, int64_t index)
{
	return (char *)contiguous->data + index * element_size(contiguous->dtype);
}

/*
 * Allocate the payload of a codec that has `size`. Fill it by a kernel, or by `write`, which takes
 * halves.
 */
int encode_fixed(struct encode_job *job, encode_write_fn *write, const char *kernel);

/* What the job's kernels read. */
int encode_source_on_gpu(struct gpu_call *call, const struct encode_job *job, double clip_at,
			 struct encode_source *source);

/* Launch `kernel`_f32 or `kernel`_f64, as the source asks. Its arguments begin with the source. */
int encode_launch(struct gpu_call *call, const char *kernel, unsigned blocks,
		  const struct encode_source *args, size_t args_size);

int encode_check_options(const struct codec *codec, double clip, uint64_t limit);
#define encode_check_residual residual_check

typedef int encode_entry_fn(void *context, struct shmbuf_tensor *out,
			    const struct shmbuf_entry *entry);

/* After a failure too, `out` holds the tensors encoded so far, and is the caller's to release. */
int encode_message(struct shmbuf_message *out, const struct shmbuf_message *message,
		   const struct shmbuf_codec_spec *spec, encode_entry_fn *encode, void *context);

#endif
