#ifndef TOOLS_CLI_RENDER_STATISTICS_H
#define TOOLS_CLI_RENDER_STATISTICS_H

#include "tools/cli/render/text.h"

/*
 * Sets "nan" and "inf" in a tensor's row; and over its finite elements, if it has any, "min",
 * "max", "mean", and "histogram": their counts in equal steps from the one to the other. Where that
 * cannot be done, sets "stats_error".
 */
void add_statistics(json_t *row, const struct shmbuf_tensor *tensor);

void print_statistics(const json_t *rows);

#endif
