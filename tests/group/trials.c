#include "tests/group/trials.h"

#include "codecs/accumulate/sum.h"
#include "shmbuf/base/util.h"

#include <math.h>

#define F32 SHMBUF_FLOAT32

static bool is_in_place(const struct trial *trial)
{
	return trial->kind >= TRIAL_MAXIMUM && trial->kind <= TRIAL_BROADCAST_MESSAGE;
}

static int root_of(const struct trial *trial)
{
	return trial->seed % group_size;
}

/* The index-th input of the rank `from`, which goes to the rank `index` if the call scatters. */
static struct shmbuf_tensor input(const struct trial *trial, int from, int index,
				  enum memory memory)
{
	bool is_reduced = trial->kind == TRIAL_REDUCE_SCATTER || is_in_place(trial);
	int64_t thirds = (trial->seed + index + (is_reduced ? 0 : from) + 3) % 4;

	return input_of(from, trial->seed + index, F32, trial->count * thirds / 3, memory);
}

/* Of every rank's index-th input. */
static struct shmbuf_tensor reduction(const struct trial *trial, int index)
{
	struct shmbuf_tensor result = input(trial, 0, index, PRIVATE);
	float *totals = result.data;

	for (int rank = 1; rank < group_size; rank++) {
		struct shmbuf_tensor next = input(trial, rank, index, PRIVATE);
		const float *values = next.data;

		for (int64_t i = 0; i < next.shape[0]; i++)
			totals[i] = trial->kind == TRIAL_MAXIMUM ? fmaxf(totals[i], values[i])
								 : totals[i] + values[i];
		shmbuf_tensor_release(&next);
	}
	return result;
}

static int count_outs(const struct trial *trial)
{
	if (trial->kind == TRIAL_GATHER && my_rank != root_of(trial))
		return 0;
	return trial->kind == TRIAL_SCATTER || trial->kind == TRIAL_REDUCE_SCATTER ||
			       trial->kind == TRIAL_MAXIMUM || trial->kind == TRIAL_SEND
		       ? 1
		       : group_size;
}

static struct shmbuf_tensor expected(const struct trial *trial, int index)
{
	switch (trial->kind) {
	case TRIAL_ALL_GATHER:
	case TRIAL_GATHER:
		return input(trial, index, 0, PRIVATE);
	case TRIAL_SCATTER:
		return input(trial, root_of(trial), my_rank, PRIVATE);
	case TRIAL_ALL_TO_ALL:
		return input(trial, index, my_rank, PRIVATE);
	case TRIAL_REDUCE_SCATTER:
		return reduction(trial, my_rank);
	case TRIAL_BROADCAST_MESSAGE:
		return input(trial, root_of(trial), index, PRIVATE);
	case TRIAL_SEND:
		return input(trial, (my_rank + group_size - 1) % group_size, 0, PRIVATE);
	default:
		return reduction(trial, index);
	}
}

static struct shmbuf_tensor move_to(int device, struct shmbuf_tensor tensor)
{
	struct shmbuf_tensor moved;

	if (device == SHMBUF_CPU)
		return tensor;
	assert_ok(tensor_clone_to(&moved, &tensor, device, NULL));
	assert_ok(shmbuf_cuda_stream_synchronize(device, NULL));
	shmbuf_tensor_release(&tensor);
	return moved;
}

void trial_prepare(struct trial *trial, int device)
{
	for (int i = 0; i < group_size; i++)
		trial->inputs[i] = move_to(device, input(trial, my_rank, i, trial->memory));
	for (int i = 0; i < count_outs(trial) && !is_in_place(trial); i++) {
		struct shmbuf_tensor like = expected(trial, i);

		trial->outs[i] =
			move_to(device, input_of(0, -1, F32, like.shape[0], trial->memory));
		shmbuf_tensor_release(&like);
	}
}

static int run_collective(struct shmbuf_group *group, void *context)
{
	struct trial *trial = context;
	struct shmbuf_tensor *inputs = trial->inputs, *outs = trial->outs;
	struct shmbuf_entry entries[TRIAL_RANKS];
	struct shmbuf_message message = { entries, group_size };
	struct shmbuf_reduce_options maximum = { .op = SHMBUF_MAXIMUM };
	double timeout = trial->timeout;
	int root = root_of(trial);

	for (int i = 0; i < group_size; i++)
		entries[i] = (struct shmbuf_entry){ &"abcdefghi"[i], inputs[i] };
	switch (trial->kind) {
	case TRIAL_ALL_GATHER:
		return shmbuf_group_all_gather_parts(group, outs, inputs, NULL, timeout);
	case TRIAL_GATHER:
		return shmbuf_group_gather(group, my_rank == root ? outs : NULL, inputs, root, NULL,
					   timeout);
	case TRIAL_SCATTER:
		return shmbuf_group_scatter(group, outs, my_rank == root ? inputs : NULL, root,
					    NULL, timeout);
	case TRIAL_ALL_TO_ALL:
		return shmbuf_group_all_to_all(group, outs, inputs, NULL, timeout);
	case TRIAL_REDUCE_SCATTER:
		return shmbuf_group_reduce_scatter(group, outs, inputs, NULL, timeout);
	case TRIAL_MAXIMUM:
		return shmbuf_group_all_reduce(group, inputs, &maximum, timeout);
	case TRIAL_ALL_REDUCE_MESSAGE:
		return shmbuf_group_all_reduce_message(group, &message, NULL, timeout);
	default:
		return shmbuf_group_broadcast_message(group, &message, root, NULL, timeout);
	}
}

/* With a timeout, the wait leaves a collective call to the group's thread. */
static int finish_work(struct shmbuf_work *work)
{
	int result = shmbuf_work_wait(work, 2 * PATIENCE);

	assert_true(shmbuf_work_is_done(work));
	shmbuf_work_release(work);
	return result;
}

static int send_and_receive(struct trial *trial, struct shmbuf_group *group)
{
	int before = (my_rank + group_size - 1) % group_size;
	struct shmbuf_work *work;
	int result = shmbuf_group_send(group, trial->inputs, (my_rank + 1) % group_size,
				       trial->seed, NULL, trial->timeout);

	if (!result && trial->is_async) {
		result = shmbuf_group_start_recv(group, trial->outs, before, trial->seed, NULL,
						 trial->timeout, &work);
		result = result ? result : finish_work(work);
	} else if (!result) {
		result = shmbuf_group_recv(group, trial->outs, before, trial->seed, NULL,
					   trial->timeout);
	}
	assert_true(result < 0 || result == before);
	return MIN(result, 0);
}

int trial_run(struct trial *trial, struct shmbuf_group *group, double timeout)
{
	struct shmbuf_work *work;

	trial->timeout = timeout;
	if (trial->kind == TRIAL_SEND)
		return send_and_receive(trial, group);
	if (!trial->is_async)
		return run_collective(group, trial);

	int err = shmbuf_group_start(group, run_collective, trial, &work);

	return err ? err : finish_work(work);
}

void trial_finish(struct trial *trial, bool succeeded)
{
	for (int i = 0; succeeded && i < count_outs(trial); i++)
		assert_holds(is_in_place(trial) ? &trial->inputs[i] : &trial->outs[i],
			     expected(trial, i));
	for (int i = 0; i < group_size; i++) {
		shmbuf_tensor_release(&trial->inputs[i]);
		shmbuf_tensor_release(&trial->outs[i]);
	}
}

void check_trial(struct shmbuf_group *group, struct trial trial, int device)
{
	trial_prepare(&trial, device);
	assert_ok(trial_run(&trial, group, PATIENCE));
	trial_finish(&trial, true);
}
