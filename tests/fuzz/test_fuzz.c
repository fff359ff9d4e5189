/* Each fuzz target on its seeds, which must be accepted, and on seeded mutations of them. */
#include "tests/fuzz/fuzz.h"
#include "tests/support/support.h"

#include <stdlib.h>

#define MUTATIONS 800
#define SLOW_MUTATIONS 50000
#define HEAD 400 /* most of what is parsed lies within this many bytes */

static const struct fuzz_target *target;
static size_t seed_count;

static size_t mutate(uint8_t *data, size_t size)
{
	static const uint64_t extremes[] = { 0,		1,	  0x7f,	     0x80,
					     INT32_MAX, 1U << 31, INT64_MAX, UINT64_MAX };
	size_t at = random_below(random_below(2) ? size : MIN(size, HEAD)),
	       width = 1 << random_below(4);
	size_t from = random_below(size);

	width = MIN(width, size - at);
	switch (random_below(8)) {
	case 0:
		return at + 1;
	case 1:
		memcpy(data + at, &extremes[random_below(ARRAY_SIZE(extremes))], width);
		break;
	case 2:
		memmove(data + at, data + from, MIN(width, size - from));
		break;
	case 3:
		data[at] = random_u64();
		break;
	case 4:
		data[at] += random_below(2) ? 1 : -1;
		break;
	default:
		data[at] ^= 1 << random_below(8);
	}
	return size;
}

static void check_seed(const uint8_t *seed, size_t size)
{
	if (!target->run(seed, size))
		fail_msg("seed %zu is refused: %s", seed_count, shmbuf_last_error());
	seed_count++;
}

static void run_mutations(const uint8_t *seed, size_t size)
{
	const char *slow = getenv("SHMBUF_TEST_SLOW");
	size_t mutations = slow && !strcmp(slow, "1") ? SLOW_MUTATIONS : MUTATIONS;
	uint8_t *data = malloc(size);

	assert_non_null(data);
	for (size_t i = 0; i < mutations / seed_count; i++) {
		size_t left = size;

		memcpy(data, seed, size);
		for (uint64_t changes = 1 + random_below(3); changes; changes--)
			left = mutate(data, left);
		target->run(data, left);
	}
	free(data);
}

static void run_target(void **state)
{
	target = *state;
	seed_count = 0;
	target->make_seeds(check_seed);
	target->make_seeds(run_mutations);
}

#define TARGET_TEST(name) { #name, run_target, .initial_state = (void *)&name##_target },

int main(void)
{
	const struct CMUnitTest tests[] = { FUZZ_TARGETS(TARGET_TEST) };

	shmbuf_set_num_threads(1);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
