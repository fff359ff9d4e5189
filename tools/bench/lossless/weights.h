/* Model weights, real or made up, for the benchmarks of the exact codecs. */
#ifndef TOOLS_BENCH_LOSSLESS_WEIGHTS_H
#define TOOLS_BENCH_LOSSLESS_WEIGHTS_H

#include "tools/bench/bench.h"

/*
 * A host vector of `size` bytes: the weights of GPT-2's layers, repeated as need be. Without the
 * file that real_data.py makes, this skips the current case and returns false.
 */
bool real_weights(struct shmbuf_tensor *out, enum shmbuf_dtype dtype, uint64_t size);
bool has_real_weights(void);

/* The same, of normal values whose deviation differs from row to row, as a trained layer's does. */
void made_up_weights(struct shmbuf_tensor *out, enum shmbuf_dtype dtype, uint64_t size);

#endif
