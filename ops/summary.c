#include "ops/cpu/tile.h"
#include "ops/job.h"
#include "shmbuf/base/threads.h"

#include <shmbuf/codec.h>

#include <stdatomic.h>

struct histogram {
	struct step step;
	struct tiling tiling;
	int64_t tiles_per_task;
	double min, max;
	_Atomic uint64_t bins[SHMBUF_SUMMARY_BINS];
};

/* Halves keep the range finite. What is not finite goes to a last bin, which is dropped. */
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

	/* Neighbours mostly share a bin, so they count in separate sets. */
	for (int64_t i = 0; i < count; i++)
		bins[i % 4][places[i]]++;
}

static void count_tiles(void *context, size_t task)
{
	struct histogram *histogram = context;
	const struct step *step = &histogram->step;
	const struct walk_axis *axes = step->kept.axes;
	int64_t first = (int64_t)task * histogram->tiles_per_task;
	uint32_t bins[4][SHMBUF_SUMMARY_BINS + 1] = { 0 };
	struct tile_cursor at;
	struct stage stage;

	stage_begin(&stage, step);
	tile_seek(&at, &step->kept, &histogram->tiling, first);
	for (int64_t left = MIN(histogram->tiles_per_task, histogram->tiling.count - first); left;
	     left--) {
		struct grid tile = { step->data[0] + at.offsets[0], axes[0].strides[0],
				     axes[1].strides[0] };

		count_values(histogram, stage_input(&stage, 0, tile, at.width, at.height),
			     at.width * at.height, bins);
		tile_next(&at, &step->kept, &histogram->tiling);
	}
	for (int bin = 0; bin < SHMBUF_SUMMARY_BINS; bin++)
		histogram->bins[bin] += bins[0][bin] + bins[1][bin] + bins[2][bin] + bins[3][bin];
}

static void fill_histogram(struct shmbuf_summary *out, const struct shmbuf_tensor *x)
{
	struct histogram histogram = {
		.step = { .recipe.work = SHMBUF_FLOAT64,
			  .dtypes = { x->dtype },
			  .data = { x->data } },
		.min = out->min,
		.max = out->max,
	};
	struct walk *walk = &histogram.step.kept;

	walk_plan(walk, x, ~0U, &x, 1, 0);
	histogram.tiling = walk_tiling(walk, TILE, TILE / walk->axes[0].size);
	histogram.tiles_per_task = TASK / (histogram.tiling.width * histogram.tiling.height);
	parallel_for(div_round_up(histogram.tiling.count, histogram.tiles_per_task), count_tiles,
		     &histogram);
	for (int bin = 0; bin < SHMBUF_SUMMARY_BINS; bin++)
		out->histogram[bin] = histogram.bins[bin];
}

static uint64_t count_where(struct plan *plan, enum formula test, const struct shmbuf_tensor *x)
{
	uint64_t count = 0;
	struct shmbuf_tensor out = { .data = &count, .dtype = SHMBUF_INT64 };

	plan_fold(plan, (struct recipe){ test, x->dtype, FOLD_SUM }, &out, x, ~0U, INPUTS({ x }));
	return count;
}

/* Values that are not finite are replaced by one that changes nothing. */
static double fold_finite(struct plan *plan, struct recipe recipe, const struct shmbuf_tensor *x,
			  bool all_finite)
{
	double result = NAN;
	struct shmbuf_tensor out = { .data = &result, .dtype = SHMBUF_FLOAT64 };
	struct shmbuf_operand other = SHMBUF_REAL(cell_identity(recipe.fold, SHMBUF_FLOAT64).real);

	recipe.formula = all_finite ? F_COPY : F_NAN_TO_NUM;
	plan_fold(plan, recipe, &out, x, ~0U,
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
		struct recipe mean = { .work = SHMBUF_FLOAT64,
				       .fold = FOLD_SUM,
				       .divides = true,
				       .divisor = (double)out->finite };
		bool all_finite = out->finite == count;

		out->min = fold_finite(&plan, (struct recipe){ .work = x->dtype, .fold = FOLD_MIN },
				       x, all_finite);
		out->max = fold_finite(&plan, (struct recipe){ .work = x->dtype, .fold = FOLD_MAX },
				       x, all_finite);
		out->mean = fold_finite(&plan, mean, x, all_finite);
		fill_histogram(out, x);
	}
	return plan_end(&plan);
}

int shmbuf_tensor_summarize(struct shmbuf_summary *out, const struct shmbuf_tensor *tensor)
{
	struct shmbuf_tensor decoded = { 0 };
	struct shmbuf_pool *host;
	int err = shmbuf_tensor_check(tensor);

	if (err)
		return err;
	if (tensor->dtype >= SHMBUF_COMPLEX64)
		return fail(EINVAL, "complex tensors are carried, but not computed on");
	if (tensor->codec == SHMBUF_RAW && tensor->device == SHMBUF_CPU)
		return summarize(out, tensor);
	if (!(err = shmbuf_pool_default(&(struct shmbuf_pool_options){ 0 }, &host)) &&
	    !(err = shmbuf_decode(&decoded, tensor, host, NULL)))
		err = summarize(out, &decoded);
	shmbuf_tensor_release(&decoded);
	return err;
}
