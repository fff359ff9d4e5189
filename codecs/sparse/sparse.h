/* What threshold, bitmap, flexible and adaptive share. */
#ifndef CODECS_SPARSE_SPARSE_H
#define CODECS_SPARSE_SPARSE_H

#include "codecs/encode.h"
#include "codecs/sparse/format.h"

extern const struct codec threshold_codec, bitmap_codec;

enum steps_form {
	STEPS_SPARSE,
	STEPS_BITMAP,  /* with half steps */
	STEPS_SMALLER, /* whichever is, once the steps are counted; without half steps */
};

/* One encoding. Marks come first, and a sparse message is listed from them. */
struct steps_plan {
	struct encode_job *job;
	enum steps_form form;
	float threshold;
	struct mark_values values; /* without half steps, the half step is the step */
	double clip_at;
	uint32_t most_entries;
};

/* The nearest threshold whose step and half step `dtype` holds as numbers above zero. */
float steps_threshold_within(double threshold, enum shmbuf_dtype dtype);

int steps_encode(struct encode_job *job, double threshold, enum steps_form form);
int steps_encode_on_cpu(const struct steps_plan *plan);
int steps_encode_on_gpu(const struct steps_plan *plan);

/* Where the parts of the message go. */
struct steps_layout {
	struct steps_header header;
	uint64_t body_size;
	uint64_t size; /* with the side map, which is last */
};

/* Choose the form, report the count sent, and set the job's codec to the payload's. */
struct steps_layout steps_lay_out(const struct steps_plan *plan, uint64_t marked, bool not_finite);

/* The largest finite magnitude of input plus residual. */
int steps_peak_on_cpu(const struct encode_job *job, double *peak);
int steps_peak_on_gpu(const struct encode_job *job, double *peak);

/* What open() keeps of either message. */
struct opened_steps {
	float threshold;
	struct mark_values values;
	uint32_t entries;
	bool side_map;
	const char *marks; /* or entries */
};

struct opened_steps steps_opened(const struct payload *payload);
void steps_set_opened(struct payload *payload, struct opened_steps opened);

int steps_check_count(int64_t count);

struct marks_input {
	const char *marks;
	struct mark_values by;
};

struct steps_kernels {
	/* Mark values by `by`, in whole words. False if one is not finite: it may be marked too. */
	bool (*mark)(enum shmbuf_dtype dtype, const void *values, size_t count,
		     struct mark_values by, void *marks);

	/*
	 * Mark input plus a float32 residual, and leave there the rest, within `bound`. Stops
	 * before a word that is short or not all finite, and returns how many elements it took.
	 */
	size_t (*mark_and_settle)(enum shmbuf_dtype dtype, const void *input, void *residual,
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

ISA_DECLARE(const struct steps_kernels, steps_kernels);

#endif
