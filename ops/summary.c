/* The extremes, mean and histogram of a tensor, on the CPU. */
#include "ops/cpu/cpu.h"
#include "ops/job.h"
#include "ops/run.h"

struct histogram {
	struct kernel kernel;
	struct tiling tiling;
	double min, max;
	_Atomic uint64_t bins[SHMBUF_SUMMARY_BINS];
};

/*
 * Values are halved, so that max - min is finite. Non-finite ones go to an extra bin, which is
 * dropped.
 */
static void count_values(const struct histogram *histogram, const char *values, int64_t count,
			 uint32_t (*bins)[SHMBUF_SUMMARY_BINS + 1])
{
	double low = histogram->min / 2, range = histogram->max / 2 - low;
	int32_t places[TILE];

	for (int64_t i = 0; i < count; i++) {
		double value;

		memcpy(&value, values + i * sizeof(value), sizeof(value));

		double place = (value / 2 - low) / range * SHMBUF_SUMMARY_BINS;

		place = place > 0 ? place : 0;
		place = place < SHMBUF_SUMMARY_BINS - 1 ? place : SHMBUF_SUMMARY_BINS - 1;
		places[i] = (int32_t)(fabs(value) < INFINITY ? place : SHMBUF_SUMMARY_BINS);
	}

	/* Neighbours mostly share a bin, so four sets of bins keep their increments independent. */
	for (int64_t i = 0; i < count; i++)
		bins[i % 4][places[i]]++;
}

static void count_tiles(void *context, size_t task)
{
	struct histogram *histogram = context;
	const struct kernel *kernel = &histogram->kernel;
	const struct walk_axis *axes = kernel->kept.axes;
	uint32_t bins[4][SHMBUF_SUMMARY_BINS + 1] = { 0 };
	struct tile_cursor at;
	struct stage stage;

	stage_begin(&stage, kernel);
	for (tile_begin(&at, &histogram->tiling, task); at.left; tile_next(&at)) {
		struct grid tile = { kernel->data[0] + at.offsets[0], axes[0].strides[0],
				     axes[1].strides[0] };

		count_values(histogram,
			     stage_input(&stage, 0, kernel->args.work, tile, at.width, at.height),
			     at.width * at.height, bins);
	}
	for (int bin = 0; bin < SHMBUF_SUMMARY_BINS; bin++)
		histogram->bins[bin] += bins[0][bin] + bins[1][bin] + bins[2][bin] + bins[3][bin];
}

static void fill_histogram(struct shmbuf_summary *out, const struct shmbuf_tensor *x)
{
	struct histogram histogram = {
		.kernel = { .args.work = SHMBUF_FLOAT64,
			    .dtypes = { x->dtype },
			    .data = { x->data } },
		.min = out->min,
		.max = out->max,
	};
	struct walk *walk = &histogram.kernel.kept;

	walk_plan(walk, x, ~0U, &x, 1, 0);
	histogram.tiling = walk_tiling(walk, TILE, TILE / walk->axes[0].size);
	tiling_run(&histogram.tiling, TASK, count_tiles, &histogram);
	for (int bin = 0; bin < SHMBUF_SUMMARY_BINS; bin++)
		out->histogram[bin] = histogram.bins[bin];
}

static uint64_t count_where(struct plan *plan, enum formula test, const struct shmbuf_tensor *x)
{
	uint64_t count = 0;
	struct shmbuf_tensor out = { .data = &count, .dtype = SHMBUF_INT64 };

	plan_reduce(plan, (struct kernel_args){ test, x->dtype, REDUCE_SUM }, &out, x, ~0U,
		    INPUTS({ x }));
	return count;
}

/* Values that are not finite are replaced by the reduction's identity. */
static double reduce_finite(struct plan *plan, struct kernel_args args,
			    const struct shmbuf_tensor *x, bool all_finite)
{
	double result = NAN;
	struct shmbuf_tensor out = { .data = &result, .dtype = SHMBUF_FLOAT64 };
	struct shmbuf_operand other =
		SHMBUF_REAL(reduce_identity(args.reduce, SHMBUF_FLOAT64).real);

	args.formula = all_finite ? F_COPY : F_NAN_TO_NUM;
	plan_reduce(plan, args, &out, x, ~0U,
		    all_finite ? INPUTS({ x }) : INPUTS({ x }, other, other, other));
	return result;
}

static int summarize(struct shmbuf_summary *out, const struct shmbuf_tensor *x)
{
	uint64_t count = shmbuf_tensor_count(x);
	struct plan plan;

	*out = (struct shmbuf_summary){ .finite = count, .min = NAN, .max = NAN, .mean = NAN };
	plan_begin(&plan, SHMBUF_CPU, NULL, NULL);
	if (!is_integer(x->dtype))
		out->finite = count_where(&plan, F_ISFINITE, x);
	if (out->finite < count) {
		out->nan = count_where(&plan, F_ISNAN, x);
		out->infinite = count - out->finite - out->nan;
	}
	if (out->finite) {
		struct kernel_args mean = { .work = SHMBUF_FLOAT64,
					    .reduce = REDUCE_SUM,
					    .divides = true,
					    .divisor = (double)out->finite };
		bool all_finite = out->finite == count;

		out->min = reduce_finite(
			&plan, (struct kernel_args){ .work = x->dtype, .reduce = REDUCE_MIN }, x,
			all_finite);
		out->max = reduce_finite(
			&plan, (struct kernel_args){ .work = x->dtype, .reduce = REDUCE_MAX }, x,
			all_finite);
		out->mean = reduce_finite(&plan, mean, x, all_finite);
		fill_histogram(out, x);
	}
	return plan_end(&plan);
}

int shmbuf_tensor_summarize(struct shmbuf_summary *out, const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor decoded;
	int err = shmbuf_tensor_check(tensor);

	if (!err)
		err = check_computable(tensor->dtype);
	if (err)
		return err;
	if (tensor->codec == SHMBUF_RAW && tensor->device == SHMBUF_CPU)
		return summarize(out, tensor);
	err = decode_on(SHMBUF_CPU, &decoded, tensor, NULL);
	if (!err)
		err = summarize(out, &decoded);
	shmbuf_tensor_release(&decoded);
	return err;
}
