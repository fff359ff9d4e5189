/* Copies with any strides between any two devices, and how GPUs reach each other. */
#include "tests/cuda/fixtures.h"

#include "shmbuf/base/util.h"

#include <stdlib.h>
#include <string.h>

#define ARENA 262144
#define MAX_AXES 4

/* A block of memory on some device, and what it should hold. */
struct arena {
	struct shmbuf_tensor memory;
	char expected[ARENA];
};

static void arena_open(struct arena *arena, int device, bool foreign)
{
	struct shmbuf_tensor source;

	for (size_t i = 0; i < ARENA; i += 8)
		memcpy(arena->expected + i, &(uint64_t){ random_u64() }, 8);
	assert_ok(
		shmbuf_tensor_wrap(&source, arena->expected, SHMBUF_UINT8, 1, &(int64_t){ ARENA }));
	arena->memory = foreign ? source : copy_on(device, &source);
	if (foreign)
		arena->memory.data = bytes_of(&source, NULL);
}

/* Axes in any order, with gaps, some of them reversed. Returns false if it does not fit. */
static bool random_view(struct shmbuf_tensor *view, const struct arena *arena)
{
	int64_t size = (int64_t)shmbuf_dtype_size(view->dtype), stride = 1, first = 0;
	int order[MAX_AXES] = { 3, 2, 1, 0 };
	bool plain = !random_below(4);

	for (int i = 1; !plain && i < MAX_AXES; i++) {
		int other = (int)random_below(i + 1), swapped = order[other];

		order[other] = order[i];
		order[i] = swapped;
	}
	for (int i = 0; i < MAX_AXES; i++) {
		int axis = order[i];
		bool reversed = !plain && !random_below(5);

		if (axis >= view->rank)
			continue;
		stride *= plain || random_below(4) ? 1 : 2;
		view->strides[axis] = reversed ? -stride : stride;
		first += reversed ? stride * (view->shape[axis] - 1) : 0;
		stride *= view->shape[axis];
	}
	view->data = (char *)arena->memory.data + first * size + size * random_below(4) +
		     (random_below(4) ? 0 : random_below(size));
	view->device = arena->memory.device;
	view->buffer = arena->memory.buffer;
	return (stride + 5) * size <= ARENA;
}

static char *expected_element(struct arena *arena, const struct shmbuf_tensor *view, int64_t index)
{
	char *element = arena->expected + ((char *)view->data - (char *)arena->memory.data);

	for (int axis = view->rank - 1; axis >= 0; index /= view->shape[axis--])
		element += index % view->shape[axis] * view->strides[axis] *
			   (int64_t)shmbuf_dtype_size(view->dtype);
	return element;
}

static void copy_random_views(struct arena *target, struct arena *source)
{
	static const enum shmbuf_dtype dtypes[] = { SHMBUF_UINT8,      SHMBUF_BFLOAT16,
						    SHMBUF_FLOAT32,    SHMBUF_INT64,
						    SHMBUF_COMPLEX128, SHMBUF_CLONGDOUBLE };
	static char between[ARENA];
	struct shmbuf_tensor to, from;

	do {
		to = (struct shmbuf_tensor){ .dtype = dtypes[random_below(ARRAY_SIZE(dtypes))],
					     .rank = random_below(MAX_AXES + 1) };
		for (int axis = 0; axis < to.rank; axis++)
			to.shape[axis] = 1 + (int64_t)random_below(random_below(2) ? 70 : 4);
		from = to;
	} while (!random_view(&to, target) || !random_view(&from, source));

	size_t size = shmbuf_dtype_size(to.dtype);

	for (int64_t i = 0; i < shmbuf_tensor_count(&to); i++)
		memcpy(between + i * size, expected_element(source, &from, i), size);
	for (int64_t i = 0; i < shmbuf_tensor_count(&to); i++)
		memcpy(expected_element(target, &to, i), between + i * size, size);
	assert_ok(shmbuf_tensor_copy(&to, &from, NULL));

	char *actual = bytes_of(&target->memory, NULL);

	assert_true(!memcmp(actual, target->expected, ARENA));
	free(actual);
}

/* A view may also overlap its source, when both are drawn from one arena. */
static void strided_copies_match_a_plain_loop(void)
{
	static struct arena arenas[4];

	arena_open(&arenas[0], GPU0, false);
	arena_open(&arenas[1], shmbuf_cuda_device_count() > 1 ? GPU1 : GPU0, false);
	arena_open(&arenas[2], SHMBUF_CPU, false);
	arena_open(&arenas[3], SHMBUF_CPU, true);
	for (int round = 0; round < 300; round++) {
		struct arena *on_gpu = &arenas[random_below(2)], *other = &arenas[random_below(4)];

		if (round % 2)
			copy_random_views(on_gpu, other);
		else
			copy_random_views(other, on_gpu);
	}
}

static void a_copy_longer_than_all_bounce_slots_arrives(void)
{
	struct shmbuf_tensor source = ramp_on(GPU0, 9 * MIB + 1, 1),
			     target = copy_on(GPU1, &source);

	assert_true(holds_ramp(&target, 1, NULL));
	if (is_simulated())
		assert_in_range(CUSIM(calls)("cuMemHostAlloc"), 2, 16);
}

static void a_copy_between_gpus_is_ordered_with_both(void)
{
	struct shmbuf_tensor source = ramp_on(GPU0, 1000, 0), target = ramp_on(GPU1, 1000, 0);
	shmbuf_stream stream = new_stream(GPU1), foreign = new_stream(GPU0);

	assert_ok(shmbuf_tensor_copy(&target, &source, stream));
	stream_delay(GPU0, NULL);
	write_ramp(&source, 1, NULL);
	assert_ok(shmbuf_tensor_copy(&target, &source, stream));
	assert_true(holds_ramp(&target, 1, stream));

	stream_delay(GPU1, stream);
	assert_ok(shmbuf_tensor_copy(&target, &source, stream));
	write_ramp(&source, 2, NULL);
	assert_true(holds_ramp(&source, 2, NULL));
	assert_true(holds_ramp(&target, 1, stream));

	stream_delay(GPU0, foreign);
	write_ramp(&source, 3, foreign);
	assert_ok(shmbuf_tensor_copy(&target, &source, foreign));
	assert_true(holds_ramp(&target, 3, foreign));
}

static enum shmbuf_peer_access expected_access(int device, int peer)
{
	const char *peers = this_machine->peers;
	bool neighbours = SHMBUF_CUDA_ORDINAL(device) / 2 == SHMBUF_CUDA_ORDINAL(peer) / 2;

	if (device == peer)
		return SHMBUF_PEER_SELF;
	if (!strcmp(peers, "lying"))
		return SHMBUF_PEER_BROKEN;
	return !strcmp(peers, "full") || (!strcmp(peers, "partial") && neighbours)
		       ? SHMBUF_PEER_DIRECT
		       : SHMBUF_PEER_UNSUPPORTED;
}

static void the_matrix_is_true_and_each_pair_is_tried_once(void)
{
	long launches = 0;

	for (int pass = 0; pass < 2; pass++) {
		launches = CUSIM(calls)("cuLaunchKernel");
		for (int device = GPU0; device <= shmbuf_cuda_device_count(); device++)
			for (int peer = GPU0; peer <= shmbuf_cuda_device_count(); peer++)
				assert_int_equal(shmbuf_cuda_peer_access(device, peer),
						 expected_access(device, peer));
	}
	assert_int_equal(CUSIM(calls)("cuLaunchKernel"), launches);
}

static void peer_access_can_be_turned_off(void)
{
	setenv("SHMBUF_PEER_ACCESS", "0", 1);

	struct shmbuf_tensor source = ramp_on(GPU0, 1000, 1), target = copy_on(GPU1, &source);

	assert_int_equal(shmbuf_cuda_peer_access(GPU1, GPU0), SHMBUF_PEER_OFF);
	assert_true(holds_ramp(&target, 1, NULL));
	if (is_simulated())
		assert_int_equal(CUSIM(calls)("cuCtxEnablePeerAccess"), 0);
	shmbuf_cuda_allow_peer_access(true);
	assert_int_not_equal(shmbuf_cuda_peer_access(GPU1, GPU0), SHMBUF_PEER_OFF);
	shmbuf_cuda_allow_peer_access(false);
	assert_int_equal(shmbuf_cuda_peer_access(GPU1, GPU0), SHMBUF_PEER_OFF);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_MACHINE(strided_copies_match_a_plain_loop, .gpus = 1),
		ON_MACHINE(strided_copies_match_a_plain_loop, .gpus = 2),
		ON_MACHINE(strided_copies_match_a_plain_loop, .gpus = 2, .peers = "lying"),
		ON_MACHINE(a_copy_longer_than_all_bounce_slots_arrives, .gpus = 2,
			   .peers = "absent"),
		ON_MACHINE(a_copy_between_gpus_is_ordered_with_both, .gpus = 2),
		ON_MACHINE(a_copy_between_gpus_is_ordered_with_both, .gpus = 2, .peers = "absent"),
		ON_MACHINE(the_matrix_is_true_and_each_pair_is_tried_once, .gpus = 1,
			   .peers = "full"),
		ON_MACHINE(the_matrix_is_true_and_each_pair_is_tried_once, .gpus = 8,
			   .peers = "full"),
		ON_MACHINE(the_matrix_is_true_and_each_pair_is_tried_once, .gpus = 4,
			   .peers = "partial"),
		ON_MACHINE(the_matrix_is_true_and_each_pair_is_tried_once, .gpus = 2,
			   .peers = "absent", .simulated = true),
		ON_MACHINE(the_matrix_is_true_and_each_pair_is_tried_once, .gpus = 4,
			   .peers = "lying"),
		ON_MACHINE(peer_access_can_be_turned_off, .gpus = 2),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
