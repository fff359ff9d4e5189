/*
 * `mpirun -np 2 beside-mpi CALL MEMORY BYTES` times a collective on float32 by turns, and prints
 * the median seconds of shmbuf's and of MPI's. MPI's all-reduce is the faster of one in place and
 * one into a second array; its other calls, like shmbuf's, write a second array.
 * BYTES is the size of the whole: the input of a reduce-scatter, and the output of an all-gather.
 * With "pool_refilled", each rank writes its input before each call, which brings it into its own
 * cache.
 */
#include "shmbuf/base/util.h"

#include <shmbuf/shmbuf.h>

#include <err.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RANKS 2
#define ROUNDS 11
#define BYTES_PER_SAMPLE (16 * MIB)

enum contender {
	SHMBUF,
	MPI_IN_ONE_ARRAY,
	MPI_IN_TWO_ARRAYS,
	CONTENDERS
};

static enum {
	ALL_REDUCE,
	ALL_GATHER,
	REDUCE_SCATTER
} call;

static struct shmbuf_group *group;
static struct shmbuf_tensor whole, parts[RANKS], own_part;
static float *their_whole, *their_other;
static int rank;
static int64_t count;
static bool refills;

static void check(int err)
{
	if (err)
		errx(1, "%s", shmbuf_last_error());
}

static float *new_array(int64_t length)
{
	float *array = aligned_alloc(CACHE_LINE, round_up(length * sizeof(float), CACHE_LINE));

	if (!array)
		err(1, "aligned_alloc");
	return array;
}

static int run_ours(void)
{
	if (call == ALL_GATHER)
		return shmbuf_group_all_gather(group, &whole, &own_part, NULL, SHMBUF_FOREVER);
	if (call == REDUCE_SCATTER)
		return shmbuf_group_reduce_scatter(group, &own_part, parts, NULL, SHMBUF_FOREVER);
	return shmbuf_group_all_reduce(group, &whole, NULL, SHMBUF_FOREVER);
}

static void run_theirs(bool in_place)
{
	int each = (int)count / RANKS;

	if (call == ALL_GATHER)
		MPI_Allgather(their_other, each, MPI_FLOAT, their_whole, each, MPI_FLOAT,
			      MPI_COMM_WORLD);
	else if (call == REDUCE_SCATTER)
		MPI_Reduce_scatter_block(their_whole, their_other, each, MPI_FLOAT, MPI_SUM,
					 MPI_COMM_WORLD);
	else
		MPI_Allreduce(in_place ? MPI_IN_PLACE : their_whole,
			      in_place ? their_whole : their_other, (int)count, MPI_FLOAT, MPI_SUM,
			      MPI_COMM_WORLD);
}

static double time_each(enum contender contender)
{
	uint64_t repeats = MAX(BYTES_PER_SAMPLE / (count * sizeof(float)), 1);

	MPI_Barrier(MPI_COMM_WORLD);

	double start = MPI_Wtime();

	for (uint64_t i = 0; i < repeats; i++) {
		if (refills)
			memset(contender == SHMBUF ? whole.data : their_whole, 0x3c,
			       count * sizeof(float));
		if (contender == SHMBUF)
			check(run_ours());
		else
			run_theirs(contender == MPI_IN_ONE_ARRAY && call == ALL_REDUCE);
	}
	MPI_Barrier(MPI_COMM_WORLD);
	return (MPI_Wtime() - start) / (double)repeats;
}

static int compare_doubles(const void *a, const void *b)
{
	return (*(const double *)a > *(const double *)b) -
	       (*(const double *)a < *(const double *)b);
}

static void make_vector(struct shmbuf_tensor *out, int64_t length, bool in_pool)
{
	check(in_pool ? shmbuf_tensor_alloc(out, NULL, SHMBUF_FLOAT32, 1, &length)
		      : shmbuf_tensor_wrap(out, new_array(length), SHMBUF_FLOAT32, 1, &length));
}

static void set_up(bool in_pool)
{
	int64_t each = count / RANKS;
	int leader = getpid();
	char name[32];

	MPI_Bcast(&leader, 1, MPI_INT, 0, MPI_COMM_WORLD);
	snprintf(name, sizeof(name), "bench-%d", leader);
	check(shmbuf_group_join(name, rank, RANKS, 60, &group));
	make_vector(&whole, count, in_pool);
	make_vector(&own_part, each, in_pool);
	for (int i = 0; i < RANKS; i++)
		check(shmbuf_tensor_slice(&parts[i], &whole, 0, i * each, (i + 1) * each, 1));
	their_whole = new_array(count);
	their_other = new_array(count);
	for (int64_t i = 0; i < count; i++)
		((float *)whole.data)[i] = their_whole[i] = their_other[i] =
			(float)(i % 999 + rank);
	memcpy(own_part.data, their_other, each * sizeof(float));
	check(run_ours());
	run_theirs(false);

	const struct shmbuf_tensor *ours = call == REDUCE_SCATTER ? &own_part : &whole;

	if (memcmp(ours->data, call == ALL_GATHER ? their_whole : their_other,
		   shmbuf_tensor_nbytes(ours)) != 0)
		errx(1, "shmbuf and MPI have different results");
}

int main(int argc, char **argv)
{
	double times[CONTENDERS][ROUNDS];

	if (argc != 4)
		errx(2, "usage: mpirun -np 2 beside-mpi CALL MEMORY BYTES");
	MPI_Init(NULL, NULL);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	call = !strcmp(argv[1], "all_gather")	    ? ALL_GATHER
	       : !strcmp(argv[1], "reduce_scatter") ? REDUCE_SCATTER
						    : ALL_REDUCE;
	count = strtoll(argv[3], NULL, 10) / (int64_t)sizeof(float);
	refills = !strcmp(argv[2], "pool_refilled");
	set_up(strcmp(argv[2], "ordinary") != 0);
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
