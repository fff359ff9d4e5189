/* flexible and adaptive: codecs that choose a threshold, and then send steps of it. */
#include "codecs/sparse/sparse.h"
#include "shmbuf/base/util.h"

/* A sample is large enough for about this many of its elements to be ones to send. */
#define SAMPLED_HITS 64
#define MOST_SAMPLES ((int64_t)1 << 18)

/* A density that is off by this factor has the data measured anew, since it must have changed. */
#define FAR_OFF 16

static int flexible_threshold(const struct encode_job *job, double *threshold)
{
	double peak = 0;
	int err = job->input->device == SHMBUF_CPU ? sparse_peak_on_cpu(job, &peak)
						   : sparse_peak_on_gpu(job, &peak);

	enum shmbuf_dtype dtype = job->input->dtype;
	float least = sparse_threshold_within(0, dtype),
	      chosen = sparse_threshold_within(peak - peak * job->parameter, dtype);

	/* A step that was rounded up past the peak would send nothing. */
	while (chosen > least && f32_round_to(dtype, chosen) > peak)
		chosen = f32_from_bits(f32_bits(chosen) - 1);
	*threshold = peak > 0 ? chosen : 0;
	return err;
}

static int flexible_encode(struct encode_job *job)
{
	double threshold;
	int err = flexible_threshold(job, &threshold);

	return err ? err : sparse_encode(job, threshold, SPARSE_THRESHOLD);
}

static int flexible_resolve(struct encode_job *job, struct shmbuf_codec_spec *spec)
{
	spec->codec = SHMBUF_CODEC_THRESHOLD;
	return flexible_threshold(job, &spec->parameter);
}

/* Evenly spread elements of input plus residual, as float32 on the host. */
static int take_sample(const struct encode_job *job, struct shmbuf_tensor *sample)
{
	int64_t wanted = (int64_t)MIN(SAMPLED_HITS / job->parameter, (double)MOST_SAMPLES);
	/* An odd stride does not alias with rows whose length is a power of two. */
	int64_t stride = job->count <= wanted ? 1 : (job->count / wanted + 1) | 1;
	int64_t count = (int64_t)div_round_up(job->count, stride);
	const struct shmbuf_tensor *parts[] = { job->input, job->residual };
	struct shmbuf_tensor views[2];
	size_t used = job->residual ? 2 : 1;

	for (size_t i = 0; i < used; i++) {
		views[i] = *parts[i];
		views[i].rank = 1;
		views[i].shape[0] = count;
		views[i].strides[0] = stride;
	}

	int err = shmbuf_tensor_alloc(sample, NULL, SHMBUF_FLOAT32, 1, &count);

	if (err)
		return err;
	err = shmbuf_accumulate(sample, views, used,
				&(struct shmbuf_accumulate_options){ .stream = job->stream });
	if (err)
		shmbuf_tensor_release(sample);
	return err;
}

/* The largest magnitude that `rank` finite values reach, found by its bits, 8 at a time. */
static float magnitude_of_rank(const uint32_t *bits, int64_t count, int64_t rank)
{
	uint32_t found = 0;

	for (int shift = 24; shift >= 0; shift -= 8) {
		uint32_t counts[256] = { 0 }, digit = 255;

		for (int64_t i = 0; i < count; i++) {
			uint32_t magnitude = bits[i] & ~F32_SIGN;

			if ((magnitude ^ found) >> shift < 256 && magnitude < F32_INFINITY)
				counts[magnitude >> shift & 255]++;
		}
		for (; digit && counts[digit] < rank; digit--)
			rank -= counts[digit];
		found |= digit << shift;
	}
	return f32_from_bits(found);
}

/* The threshold that sends the target's share of a sample, or 0 if the data is all zeros. */
static int measure_threshold(const struct encode_job *job, double *threshold)
{
	struct shmbuf_tensor sample;
	int err = take_sample(job, &sample);

	if (err)
		return err;

	const uint32_t *bits = sample.data;
	int64_t count = sample.shape[0], usable = 0;

	for (int64_t i = 0; i < count; i++)
		usable += (bits[i] & ~F32_SIGN) - 1 < F32_INFINITY - 1;
	*threshold = usable ? magnitude_of_rank(
				      bits, count,
				      MIN(usable, (int64_t)ceil((double)count * job->parameter)))
			    : 0;
	shmbuf_tensor_release(&sample);
	if (usable)
		return 0;

	/* The sample missed every value that is not zero, if there is one. */
	struct encode_job half_of_peak = *job;

	half_of_peak.parameter = 0.5;
	return flexible_threshold(&half_of_peak, threshold);
}

/*
 * The density falls with about the 12th power of the threshold in a normal tail, and with the
 * first once the residual has filled, so a 16th root corrects both without oscillating. Square
 * roots give the same bits everywhere, which pow() does not.
 */
static double next_threshold(double threshold, uint64_t sent, double wanted)
{
	double excess = ((double)sent + 1) / (wanted + 1);

	if (excess > FAR_OFF || excess < 1.0 / FAR_OFF)
		return 0;
	return threshold * sqrt(sqrt(sqrt(sqrt(excess))));
}

static int adaptive_encode(struct encode_job *job)
{
	double threshold = job->state->threshold;
	int err = threshold > 0 ? 0 : measure_threshold(job, &threshold);

	if (err)
		return err;
	err = sparse_encode(job, threshold, SPARSE_SMALLER);
	if (err)
		return err;
	job->state->threshold =
		threshold > 0
			? next_threshold(sparse_threshold_within(threshold, job->input->dtype),
					 job->state->sent, job->parameter * (double)job->count)
			: 0;
	return 0;
}

static int adaptive_resolve(struct encode_job *job, struct shmbuf_codec_spec *spec)
{
	spec->codec = job->parameter > 1.0 / MARKS_PER_WORD ? SHMBUF_CODEC_BITMAP
							    : SHMBUF_CODEC_THRESHOLD;
	return measure_threshold(job, &spec->parameter);
}

const struct codec flexible_codec = {
	.info = { "flexible", "flexible:F",
		  "threshold, at the largest magnitude less the fraction F of it", true },
	.id = SHMBUF_CODEC_FLEXIBLE,
	.parameter = { "a fraction of at least 0 and less than 1", 0, 1 - DBL_EPSILON, 0.1 },
	.on_gpu = true,
	.takes_clip = true,
	.check_count = sparse_check_count,
	.takes_limit = true,
	.resolve = flexible_resolve,
	.encode = flexible_encode,
};

const struct codec adaptive_codec = {
	.info = { "adaptive", "adaptive[:DENSITY]",
		  "threshold or bitmap, steered to send that share of the elements", true },
	.id = SHMBUF_CODEC_ADAPTIVE,
	.parameter = { "a share of the elements from 1e-9 to 1", 1e-9, 1, 1e-3 },
	.on_gpu = true,
	.takes_clip = true,
	.check_count = sparse_check_count,
	.resolve = adaptive_resolve,
	.encode = adaptive_encode,
};
