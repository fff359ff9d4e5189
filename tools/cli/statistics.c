#include "tools/cli/statistics.h"

#include "codecs/files/run.h"
#include "shmbuf/threads.h"
#include "tools/cli/table.h"

#include <math.h>

#define BINS 16
#define PIECE_ELEMENTS (1 << 18)
#define STEP_ELEMENTS 2048

struct tally {
	double min, max;
	long double sum; /* which no count of doubles can overflow */
	uint64_t nan, inf, bins[BINS];
	bool failed;
};

struct scan {
	struct shmbuf_tensor flat;
	struct tally *pieces, whole;
	void (*take)(const struct scan *scan, struct tally *tally, const double *values,
		     size_t count);
};

static void take_range(const struct scan *scan, struct tally *tally, const double *values,
		       size_t count)
{
	double min = tally->min, max = tally->max;
	long double sum = 0;

	(void)scan;
	for (size_t i = 0; i < count; i++) {
		if (unlikely(!isfinite(values[i]))) {
			++*(isnan(values[i]) ? &tally->nan : &tally->inf);
			continue;
		}
		min = MIN(min, values[i]);
		max = MAX(max, values[i]);
		sum += values[i];
	}
	tally->min = min;
	tally->max = max;
	tally->sum += sum;
}

/* In halves, since the whole span may overflow. Elements can change while they are read. */
static void take_bins(const struct scan *scan, struct tally *tally, const double *values,
		      size_t count)
{
	double low = scan->whole.min / 2, span = scan->whole.max / 2 - low;

	for (size_t i = 0; i < count; i++) {
		double place = (values[i] / 2 - low) / span * BINS;

		if (isfinite(values[i]))
			tally->bins[place >= 1 ? (int)MIN(place, BINS - 1) : 0]++;
	}
}

static void scan_piece(void *context, size_t index)
{
	const struct scan *scan = context;
	struct tally *tally = &scan->pieces[index];
	int64_t first = (int64_t)index * PIECE_ELEMENTS;
	int64_t end = MIN(first + PIECE_ELEMENTS, scan->flat.shape[0]);
	double values[STEP_ELEMENTS];

	*tally = (struct tally){ INFINITY, -INFINITY };
	for (; first < end && !tally->failed; first += STEP_ELEMENTS) {
		struct shmbuf_tensor from = scan->flat, to;

		from.data = (char *)from.data + first * shmbuf_dtype_size(from.dtype);
		from.shape[0] = MIN(end - first, STEP_ELEMENTS);
		tally->failed = shmbuf_tensor_wrap(&to, values, SHMBUF_FLOAT64, 1, from.shape) ||
				shmbuf_decode(&to, &from, NULL, NULL);
		if (!tally->failed)
			scan->take(scan, tally, values, from.shape[0]);
	}
}

static void run_scan(struct scan *scan, size_t piece_count)
{
	struct tally *whole = &scan->whole;

	parallel_for(piece_count, scan_piece, scan);
	for (const struct tally *piece = scan->pieces; piece < scan->pieces + piece_count;
	     piece++) {
		whole->min = MIN(whole->min, piece->min);
		whole->max = MAX(whole->max, piece->max);
		whole->sum += piece->sum;
		whole->nan += piece->nan;
		whole->inf += piece->inf;
		whole->failed |= piece->failed;
		for (int bin = 0; bin < BINS; bin++)
			whole->bins[bin] += piece->bins[bin];
	}
}

static void put_tally(json_t *row, const struct tally *tally, uint64_t count)
{
	uint64_t finite = count - tally->nan - tally->inf;

	put(row, "nan", json_amount(tally->nan));
	put(row, "inf", json_amount(tally->inf));
	if (!finite)
		return;

	json_t *histogram = json_array();

	for (int bin = 0; bin < BINS; bin++)
		json_array_append_new(histogram, json_amount(tally->bins[bin]));
	put(row, "min", json_figure(tally->min));
	put(row, "max", json_figure(tally->max));
	put(row, "mean", json_figure((double)(tally->sum / finite)));
	put(row, "histogram", histogram);
}

void add_statistics(json_t *row, const struct shmbuf_tensor *tensor)
{
	size_t piece_count = div_round_up(shmbuf_tensor_count(tensor), PIECE_ELEMENTS);
	struct scan scan = { .whole = { INFINITY, -INFINITY } };

	if (tensor->codec == SHMBUF_RAW) {
		shmbuf_tensor_share(&scan.flat, tensor);
	} else if (shmbuf_decode(&scan.flat, tensor, NULL, NULL)) {
		put(row, "stats_error", json_text(shmbuf_last_error()));
		return;
	}
	flatten(&scan.flat);
	scan.pieces = allocated(calloc(piece_count + 1, sizeof(*scan.pieces)));
	scan.take = take_range;
	run_scan(&scan, piece_count);
	scan.take = take_bins;
	run_scan(&scan, piece_count);
	if (scan.whole.failed)
		put(row, "stats_error",
		    json_format("%s is not computed on", shmbuf_dtype_name(tensor->dtype)));
	else
		put_tally(row, &scan.whole, scan.flat.shape[0]);
	free(scan.pieces);
	shmbuf_tensor_release(&scan.flat);
}

void print_statistics(const json_t *rows)
{
	static const struct column columns[] = {
		{ "NAME", "name" },
		{ "MIN", "min", CELL_FIGURE },
		{ "MAX", "max", CELL_FIGURE },
		{ "MEAN", "mean", CELL_FIGURE },
		{ "NAN", "nan", CELL_COUNT },
		{ "INF", "inf", CELL_COUNT },
		{ "MIN TO MAX", "histogram", CELL_HISTOGRAM },
		{ "ID", "id" },
		{ "NOT READ", "stats_error" },
		{ 0 },
	};

	print_table(stdout, "Statistics (MIN, MAX and MEAN are of the finite elements)", columns,
		    rows, 0);
}
