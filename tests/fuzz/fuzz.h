/*
 * A fuzz target takes any bytes, and aborts if the library mishandles them. test_fuzz.c runs each
 * on seeded mutations, and run.sh under libFuzzer.
 */
#ifndef TESTS_FUZZ_H
#define TESTS_FUZZ_H

#include "shmbuf/base/util.h"

#include <shmbuf/shmbuf.h>

#include <errno.h>
#include <string.h>

#define FUZZ_MAX_SIZE (32 * KIB)

/* An input that decodes to more than this would only slow the search down. */
#define FUZZ_MAX_DECODED (256 * KIB)

typedef void fuzz_sink(const uint8_t *data, size_t size);

struct fuzz_target {
	const char *name;
	bool (*run)(const uint8_t *data, size_t size); /* whether the library accepted the input */
	void (*make_seeds)(fuzz_sink *sink);
};

/* clang-format off */
#define FUZZ_TARGETS(ROW) \
	ROW(frame) ROW(npy) ROW(safetensors) ROW(nd4j) ROW(lossy_payload) ROW(exact_payload) \
	ROW(lossless_input) ROW(delta_payload) ROW(nd4j_message) ROW(spec) ROW(encoder_state) \
	ROW(rogue_peer) ROW(shard_index) ROW(structure)
/* clang-format on */

#define FUZZ_DECLARE(name) extern const struct fuzz_target name##_target;
FUZZ_TARGETS(FUZZ_DECLARE)

/* Ends with NULL. */
extern const struct fuzz_target *const fuzz_targets[];

_Noreturn void fuzz_failed(const char *file, int line, const char *condition);
#define require(condition) ((condition) ? (void)0 : fuzz_failed(__FILE__, __LINE__, #condition))

/* The input is used from the front. Past its end come zeros. */
struct fuzz_input {
	const uint8_t *data;
	size_t size;
};

void take_bytes(struct fuzz_input *input, void *out, size_t size);
uint32_t take_number(struct fuzz_input *input, size_t size);
enum shmbuf_dtype take_dtype(struct fuzz_input *input);

/* Give the sink a few bytes that say what follows, and then those. */
void emit_seed(fuzz_sink *sink, const void *head, size_t head_size, const void *data, size_t size);

/* A spec for each codec, in the order of their numbers. delta, which needs a base, has NULL. */
extern const char *const fuzz_specs[SHMBUF_CODEC_END];

/* Bell-shaped values, of which about `zeros` in 256 are zero. The same each time. */
struct shmbuf_tensor seed_tensor(enum shmbuf_dtype dtype, int64_t count, unsigned zeros);

/* Of raw, contiguous tensors. The second takes any NaN for any other, and either zero. */
bool same_bits(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b);
bool same_values(const struct shmbuf_tensor *a, const struct shmbuf_tensor *b);

#endif
