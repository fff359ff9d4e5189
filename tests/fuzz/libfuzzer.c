/*
 * Runs the target that SHMBUF_FUZZ_TARGET names, after writing its seeds into SHMBUF_FUZZ_SEEDS if
 * that is set. With no name, lists the targets.
 */
#include "tests/fuzz/fuzz.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static const struct fuzz_target *target;

static void write_seed(const uint8_t *data, size_t size)
{
	static int count;
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/seed-%d", getenv("SHMBUF_FUZZ_SEEDS"), count++);

	FILE *file = fopen(path, "w");

	require(file && fwrite(data, 1, size, file) == size && !fclose(file));
}

int LLVMFuzzerInitialize(const int *argc, char ***argv)
{
	const char *name = getenv("SHMBUF_FUZZ_TARGET");

	(void)argc, (void)argv;
	for (size_t i = 0; fuzz_targets[i]; i++)
		if (!name)
			puts(fuzz_targets[i]->name);
		else if (!strcmp(name, fuzz_targets[i]->name))
			target = fuzz_targets[i];
	if (!name)
		exit(0);
	require(target);
	shmbuf_set_num_threads(1);
	if (getenv("SHMBUF_FUZZ_SEEDS"))
		target->make_seeds(write_seed);
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	target->run(data, MIN(size, FUZZ_MAX_SIZE));
	return 0;
}
