/* Tensors as rows of a report. */
#ifndef TOOLS_CLI_RENDER_TENSORS_H
#define TOOLS_CLI_RENDER_TENSORS_H

#include "tools/cli/render/table.h"

/* "name", "dtype", "shape", "codec", "bytes", "decoded_bytes" and "ratio". */
json_t *describe_tensor(const char *name, const struct shmbuf_tensor *tensor, const char *codec,
			uint64_t stored_size);

/* The same for each tensor of a message that is in memory. */
json_t *describe_tensors(const struct shmbuf_message *message);

/* Decoded bytes for each stored one; null if there are none. */
json_t *json_ratio(uint64_t decoded, uint64_t stored);

void print_tensors(const json_t *rows);

#endif
