/* The parts of encoding that the codecs and the encoder share. */
#ifndef CODECS_ENCODE_H
#define CODECS_ENCODE_H

#include "codecs/codec.h"
#include "codecs/encode_args.h"
#include "codecs/residuals.h"
#include "cudadrv/gpu.h"

struct encode_walk;

typedef void encode_write_fn(const struct encode_walk *walk, int64_t first, size_t count,
			     const void *values);
typedef size_t encode_update_fn(const struct encode_walk *walk, int64_t first, size_t count);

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
	encode_update_fn *fast_path;

	/* Without a residual, `write` is then given 16-bit floats as they are. */
	bool takes_halves;

	/* Set by the walk: the type of the values, and how `write` may store its payload. */
	enum shmbuf_dtype work;
	enum put put;

	/* If set: after `write`, the residual becomes the values minus what this decodes to. */
	const struct payload *sent;
	double clip_at; /* 0 for none */
	bool undo;	/* reverse that update of the residual */
};

void encode_walk_run(struct encode_walk *walk);

/* The largest magnitude that the job's residual keeps. */
double encode_residual_bound(const struct encode_job *job, double clip_at);

static inline char *element_at(const struct shmbuf_tensor *contiguous, int64_t index)
{
	return (char *)contiguous->data + index * element_size(contiguous->dtype);
}

typedef int fixed_launch_fn(struct gpu_call *call, unsigned blocks, unsigned shared_size,
			    struct fixed_args args);

/* Encode with a codec that has `size`: by `write`, which takes halves, or on a GPU by a kernel.
 * `update` is the fast path for a float32 residual, or NULL. */
int encode_fixed(struct encode_job *job, encode_write_fn *write, encode_update_fn *update,
		 fixed_launch_fn *launch_f32, fixed_launch_fn *launch_f64);

/* What the job's kernels read. */
int encode_source_on_gpu(struct gpu_call *call, const struct encode_job *job, double clip_at,
			 struct encode_source *source);

static inline int gpu_scratch_zeroed(struct gpu_call *call, uint64_t size, void **out)
{
	int err = gpu_scratch(call, size, out);

	return err ? err : gpu_fill(call, *out, 0, size);
}

int encode_check_options(const struct codec *codec, double clip, uint64_t limit);

/*
 * As codec_encode(). Subtraction cannot undo clipping, so a call that clips first copies the
 * residual to the zeroed `backup`, which the caller releases, after a failure too.
 */
int encode_with_backup(struct shmbuf_tensor *out, const struct shmbuf_tensor *tensor,
		       const struct shmbuf_codec_spec *spec,
		       const struct shmbuf_encode_options *options, struct shmbuf_tensor *backup);

#endif
