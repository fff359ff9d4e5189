/*
 * `mpirun -np 2 beside-mpi MEMORY BYTES` times float32 sums by turns, and prints the median
 * seconds of shmbuf's, and of the faster of MPI's in place and into a second array. With
 * "pool_refilled", each rank writes its input before each sum, which brings it into its own cache.
 */
#include "shmbuf/base/util.h"

#include <shmbuf/shmbuf.h>

#include <err.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ROUNDS 15
#define BYTES_PER_SAMPLE (16 * MIB)

enum contender {
	SHMBUF,
	MPI_IN_ONE_ARRAY,
	MPI_IN_TWO_ARRAYS,
	CONTENDERS
};

static struct shmbuf_group *group;
static struct shmbuf_tensor tensor;
static float *theirs, *their_result;
static int rank, size;
static int64_t count;
static bool refills;

static void check(int err)
{
	if (err)
		errx(1, "%s", shmbuf_last_error());
}

static float *new_array(void)
{
	float *array = aligned_alloc(CACHE_LINE, round_up(count * sizeof(float), CACHE_LINE));

	if (!array)
		err(1, "aligned_alloc");
	return array;
}

static void run(enum contender contender)
{
	if (contender == SHMBUF)
		check(shmbuf_group_all_reduce(group, &tensor, NULL, SHMBUF_FOREVER));
	else if (contender == MPI_IN_ONE_ARRAY)
		MPI_Allreduce(MPI_IN_PLACE, theirs, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
	else
		MPI_Allreduce(theirs, their_result, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static double time_each(enum contender contender)
{
	uint64_t repeats = MAX(BYTES_PER_SAMPLE / (count * sizeof(float)), 1);

	MPI_Barrier(MPI_COMM_WORLD);

	double start = MPI_Wtime();

	for (uint64_t i = 0; i < repeats; i++) {
		if (refills)
			memset(contender == SHMBUF ? tensor.data : theirs, 0x3c,
			       count * sizeof(float));
		run(contender);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	return (MPI_Wtime() - start) / (double)repeats;
}

static int compare_doubles(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

static void set_up(bool in_pool)
{
	int leader = getpid();
	char name[32];

	MPI_Bcast(&leader, 1, MPI_INT, 0, MPI_COMM_WORLD);
	snprintf(name, sizeof(name), "bench-%d", leader);
	check(shmbuf_group_join(name, rank, size, 60, &group));
	check(in_pool ? shmbuf_tensor_alloc(&tensor, NULL, SHMBUF_FLOAT32, 1, &count)
		      : shmbuf_tensor_wrap(&tensor, new_array(), SHMBUF_FLOAT32, 1, &count));
	theirs = new_array();
	their_result = new_array();
	for (int64_t i = 0; i < count; i++)
		((float *)tensor.data)[i] = theirs[i] = (float)(i % 1000 + rank);
	run(SHMBUF);
	run(MPI_IN_TWO_ARRAYS);
	if (memcmp(tensor.data, their_result, count * sizeof(float)) != 0)
		errx(1, "shmbuf and MPI have different sums");
}

int main(int argc, char **argv)
{
	double times[CONTENDERS][ROUNDS];

	if (argc != 3)
		errx(2, "usage: mpirun -np 2 beside-mpi MEMORY BYTES");
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &size);
	count = strtoll(argv[2], NULL, 10) / (int64_t)sizeof(float);
	refills = !strcmp(argv[1], "pool_refilled");
	set_up(strcmp(argv[1], "ordinary") != 0);
	for (int round = 0; round < ROUNDS; round++)
		for (int contender = 0; contender < CONTENDERS; contender++)
			times[contender][round] = time_each(contender);
	for (int contender = 0; contender < CONTENDERS; contender++)
		qsort(times[contender], ROUNDS, sizeof(double), compare_doubles);
	if (rank == 0)
		printf("%g %g\n", times[SHMBUF][ROUNDS / 2],
		       MIN(times[MPI_IN_ONE_ARRAY][ROUNDS / 2],
			   times[MPI_IN_TWO_ARRAYS][ROUNDS / 2]));
	shmbuf_group_close(group);
	MPI_Finalize();
	return 0;
}
