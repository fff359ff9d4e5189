/* The sparse encoder, which threshold, bitmap, flexible and adaptive share, and its CPU kernels. */
#ifndef CODECS_SPARSE_SPARSE_H
#define CODECS_SPARSE_SPARSE_H

#include "codecs/encode.h"
#include "codecs/sparse/format.h"

extern const struct codec threshold_codec, bitmap_codec;

enum sparse_form {
	SPARSE_THRESHOLD,
	SPARSE_BITMAP,	/* with half steps */
	SPARSE_SMALLER, /* the smaller of the two, once the marks are counted; no half steps */
};

/* One encoding. Marks come first, and a threshold message is listed from them. */
struct sparse_plan {
	struct encode_job *job;
	enum sparse_form form;
	float threshold;
	struct mark_values values; /* without half steps, the half step is the step */
	double clip_at;
	uint32_t most_entries;
};

/* The nearest threshold whose step and half step `dtype` holds as numbers above zero. */
float sparse_threshold_within(double threshold, enum shmbuf_dtype dtype);

int sparse_encode(struct encode_job *job, double threshold, enum sparse_form form);
int sparse_encode_on_cpu(const struct sparse_plan *plan);
int sparse_encode_on_gpu(const struct sparse_plan *plan);

/* Where the parts of the message go. */
struct sparse_layout {
	struct sparse_header header;
	uint64_t body_size;
	uint64_t size; /* with the side map, which is last */
};

/*
 * Choose the form, and give the job a payload of that codec and size. A bitmap payload that the job
 * had, and that is too small for a side map, goes to `*replaced` for the caller to release.
 */
int sparse_allocate(const struct sparse_plan *plan, uint64_t marked, bool not_finite,
		    struct sparse_layout *layout, struct shmbuf_buffer **replaced);

/* The largest finite magnitude of input plus residual. */
int sparse_peak_on_cpu(const struct encode_job *job, double *peak);
int sparse_peak_on_gpu(const struct encode_job *job, double *peak);

int sparse_check_count(int64_t count);

struct marks_input {
	const char *marks;
	struct mark_values by;
};

struct sparse_kernels {
	/* Mark values by `by`, in whole words. False if one is not finite: it may be marked too. */
	bool (*mark)(enum shmbuf_dtype dtype, const void *values, size_t count,
		     struct mark_values by, void *marks);

	/*
	 * Mark input plus a float32 residual, and leave there the rest, within `bound`. Stops
	 * before a word that is short or not all finite, and returns how many elements it took.
	 */
	size_t (*mark_and_update)(enum shmbuf_dtype dtype, const void *input, void *residual,
				  size_t count, struct mark_values by, float bound, void *marks);

	uint32_t (*count)(const void *marks, size_t words);

	/* List the hits of at most a tile, and return how many. Writes a few entries more. */
	size_t (*list)(const void *marks, size_t words, uint32_t first, int32_t *entries);

	/* Put the first, and add the others in order. At most GROUP_SIZE. */
	void (*read)(const struct marks_input *inputs, size_t input_count, size_t count,
		     void *values, enum put put);

	void (*read_halves)(struct marks_input input, size_t count, enum shmbuf_dtype dtype,
			    void *to, enum put put);

	/* Whether the entries' positions rise, from above `first` to at most `end`. */
	bool (*in_order)(const void *entries, size_t count, uint32_t first, uint32_t end);
};

ISA_DECLARE(const struct sparse_kernels, sparse_kernels);

#endif
