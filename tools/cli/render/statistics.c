#include "tools/cli/render/statistics.h"

#include "tools/cli/render/table.h"

void add_statistics(json_t *row, const struct shmbuf_tensor *tensor)
{
	struct shmbuf_summary summary;

	if (shmbuf_tensor_summarize(&summary, tensor)) {
		put(row, "stats_error", json_text(shmbuf_last_error()));
		return;
	}
	put(row, "nan", json_amount(summary.nan));
	put(row, "inf", json_amount(summary.infinite));
	if (!summary.finite)
		return;

	json_t *histogram = json_array();

	for (int bin = 0; bin < SHMBUF_SUMMARY_BINS; bin++)
		json_array_append_new(histogram, json_amount(summary.histogram[bin]));
	put(row, "min", json_figure(summary.min));
	put(row, "max", json_figure(summary.max));
	put(row, "mean", json_figure(summary.mean));
	put(row, "histogram", histogram);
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
