/* Stands in for the GPU benchmarks in a build without CUDA. */
#include "tools/bench/bench.h"

BENCH_GROUP(gpu)
{
	if (bench_case("gpu/"))
		bench_skip("this build has no CUDA support");
}
