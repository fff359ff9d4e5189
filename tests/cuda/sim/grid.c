/*
 * Runs a kernel: one block at a time, a fiber for each thread. A warp runs as far as it can before
 * the next starts, and the order turns round from block to block, so a missing barrier shows.
 */
#include "tests/cuda/sim/grid.h"

#include "shmbuf/base/util.h"
#include "tests/cuda/sim/fiber.h"

#include <fenv.h>
#include <string.h>

#define WARP 32

/* The odd part spreads the stacks' tops over the cache. */
#define STACK_SIZE (64 * KIB + 5 * CACHE_LINE)

enum state {
	UNBORN,
	READY,
	AT_WARP_CALL,
	AT_BARRIER,
	EXITED
};

struct thread {
	enum state state;
	unsigned index;
	char *stack;
	struct fiber fiber;

	/* What it is waiting with: a barrier's line or a warp operation, and its arguments. */
	int site;
	unsigned mask, lane;
	uint64_t value, result;
};

static CUcontext context;
static const struct grid *grid;
static struct sim_dim block;
static struct thread threads[MAX_THREADS], *current;
static struct fiber scheduler;
static bool backwards;

/* Threads that never wait all run on one stack, which stays in the cache. */
static _Alignas(16) char stacks[MAX_THREADS][STACK_SIZE];
static char *spare_stacks[MAX_THREADS];
static unsigned spare_count;

static _Alignas(16) char dynamic_shared[MAX_SHARED];

/* __shared__ variables are this library's statics. These bound what the block wrote of them. */
extern char __ehdr_start[] __attribute__((visibility("hidden")));
extern char _end[] __attribute__((visibility("hidden")));
static char *written_start, *written_end;

static void park(enum state state)
{
	current->state = state;
	fiber_switch(&current->fiber, &scheduler);
}

static void thread_body(void)
{
	grid->kernel->entry(grid->args);
	park(EXITED);
}

static bool is_within(const void *address, const void *start, size_t size)
{
	return (uintptr_t)address - (uintptr_t)start < size;
}

void sim_access(const void *address, size_t size, int writes)
{
	char *start = (char *)address;

	if (is_within(address, grid->args, grid->kernel->args_size) ||
	    is_within(address, stacks, sizeof(stacks)))
		return;
	if (is_within(address, dynamic_shared, sizeof(dynamic_shared))) {
		if (start + size > dynamic_shared + grid->shared_size)
			sim_fault(CUDA_ERROR_ILLEGAL_ADDRESS,
				  "%s overruns its %u bytes of shared memory", grid->kernel->name,
				  grid->shared_size);
	} else if (!is_within(address, __ehdr_start, _end - __ehdr_start)) {
		region_open(context, address, size, grid->kernel->name);
	} else if (writes) {
		written_start = written_start ? MIN(written_start, start) : start;
		written_end = MAX(written_end, start + size);
	}
	if (unlikely(sim.sticky))
		park(EXITED);
}

/* The kernels are compiled with two sanitizers' checks, and these stand in for their libraries. */
#define ACCESS_HOOK(name, size, writes)                                                            \
	void __tsan_##name(const void *address)                                                    \
	{                                                                                          \
		sim_access(address, size, writes);                                                 \
	}
#define ACCESS_HOOKS(size)                                                                         \
	ACCESS_HOOK(read##size, size, false)                                                       \
	ACCESS_HOOK(write##size, size, true)                                                       \
	ACCESS_HOOK(unaligned_read##size, size, false)                                             \
	ACCESS_HOOK(unaligned_write##size, size, true)

ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)

void __tsan_read_range(const void *address, size_t size)
{
	sim_access(address, size, false);
}

void __tsan_write_range(const void *address, size_t size)
{
	sim_access(address, size, true);
}

void __tsan_init(void)
{
}

void __tsan_func_entry(void) __attribute__((alias("__tsan_init")));
void __tsan_func_exit(void) __attribute__((alias("__tsan_init")));

struct source_line {
	const char *file;
	unsigned line;
};

void __ubsan_handle_type_mismatch_v1_abort(const struct source_line *where, void *address)
{
	sim_fault(CUDA_ERROR_MISALIGNED_ADDRESS, "%s uses the misaligned address %p at %s:%u",
		  grid->kernel->name, address, where->file, where->line);
	park(EXITED);
}

struct sim_dim sim_coordinate(enum sim_coordinate which)
{
	switch (which) {
	case SIM_THREAD_IDX:
		return (struct sim_dim){ current->index, 0, 0 };
	case SIM_BLOCK_DIM:
		return (struct sim_dim){ grid->threads, 1, 1 };
	case SIM_BLOCK_IDX:
		return block;
	default:
		return grid->blocks;
	}
}

void *sim_dynamic_shared(void)
{
	return dynamic_shared;
}

unsigned sim_barrier(int line, int vote)
{
	current->site = line;
	current->value = vote != 0;
	park(AT_BARRIER);
	return (unsigned)current->result;
}

uint64_t sim_warp(enum sim_warp_operation operation, unsigned mask, uint64_t value, unsigned lane)
{
	current->site = operation;
	current->mask = mask;
	current->value = value;
	current->lane = lane;
	park(AT_WARP_CALL);
	return current->result;
}

static void resume(struct thread *thread)
{
	if (thread->state == UNBORN) {
		thread->stack = spare_stacks[--spare_count];
		fiber_start(&thread->fiber, thread->stack, STACK_SIZE, thread_body);
	}
	current = thread;
	fiber_switch(&scheduler, &thread->fiber);
	if (thread->state == EXITED)
		spare_stacks[spare_count++] = thread->stack;
}

static uint64_t warp_result(const struct thread *warp, unsigned members, const struct thread *self)
{
	uint64_t equal = 0;

	if (self->site == SIM_SHUFFLE)
		return members >> self->lane & 1 ? warp[self->lane].value : JUNK * (~0ULL / 255);
	for (unsigned i = 0; i < WARP; i++)
		equal |= (uint64_t)(warp[i].value == self->value) << i;
	return equal & members;
}

/* Let the lanes go on that `first` is waiting for, if all are at the same call. */
static bool release_lanes(struct thread *warp, unsigned lanes, const struct thread *first)
{
	unsigned members = 0, ballot = 0;

	for (unsigned i = 0; i < lanes; i++) {
		if (!(first->mask >> i & 1) || warp[i].state == EXITED)
			continue;
		if (warp[i].state != AT_WARP_CALL || warp[i].mask != first->mask ||
		    warp[i].site != first->site)
			return false;
		members |= 1U << i;
		ballot |= (unsigned)(warp[i].value != 0) << i;
	}
	for (unsigned rest = members; rest; rest &= rest - 1) {
		struct thread *thread = &warp[__builtin_ctz(rest)];

		thread->result =
			first->site == SIM_BALLOT ? ballot : warp_result(warp, members, thread);
		thread->state = READY;
	}
	return members;
}

static unsigned in_turn(unsigned index, unsigned count)
{
	return backwards ? count - 1 - index : index;
}

static void run_warp(struct thread *warp, unsigned lanes)
{
	for (bool moved = true; moved && !sim.sticky;) {
		moved = false;
		for (unsigned i = 0; i < lanes && !sim.sticky; i++)
			if (warp[in_turn(i, lanes)].state <= READY)
				resume(&warp[in_turn(i, lanes)]);
		for (unsigned i = 0; i < lanes; i++)
			if (warp[i].state == AT_WARP_CALL)
				moved |= release_lanes(warp, lanes, &warp[i]);
	}
}

/* Returns whether the block goes on. */
static bool release_barrier(void)
{
	unsigned votes = 0;

	for (struct thread *thread = threads; thread < threads + grid->threads; thread++) {
		if (thread->state == AT_WARP_CALL || thread->state != threads->state ||
		    (thread->state == AT_BARRIER && thread->site != threads->site)) {
			sim_fault(CUDA_ERROR_ILLEGAL_INSTRUCTION,
				  "in %s, threads 0 and %u of block %u do not reach the same %s",
				  grid->kernel->name, thread->index, block.x,
				  thread->state == AT_WARP_CALL ? "warp call" : "barrier");
			return false;
		}
		votes += thread->value;
	}
	if (threads->state == EXITED)
		return false;
	for (unsigned i = 0; i < grid->threads; i++) {
		threads[i].result = votes;
		threads[i].state = READY;
	}
	return true;
}

static void run_block(void)
{
	unsigned warps = div_round_up(grid->threads, WARP);

	memset(dynamic_shared, JUNK, grid->shared_size);
	for (unsigned i = 0; i < grid->threads; i++) {
		threads[i].state = UNBORN;
		threads[i].index = i;
	}
	do {
		for (unsigned i = 0; i < warps; i++) {
			unsigned first = in_turn(i, warps) * WARP;

			run_warp(&threads[first], MIN(WARP, grid->threads - first));
		}
	} while (!sim.sticky && release_barrier());
	if (written_start)
		memset(written_start, JUNK, written_end - written_start);
	written_start = written_end = NULL;
}

void grid_run(CUcontext runner, void *payload)
{
	static unsigned launches;
	fenv_t callers;

	context = runner;
	grid = payload;
	for (spare_count = 0; spare_count < MAX_THREADS; spare_count++)
		spare_stacks[spare_count] = stacks[spare_count];
	fegetenv(&callers);
	fesetenv(FE_DFL_ENV);

	uint64_t count = (uint64_t)grid->blocks.x * grid->blocks.y;

	launches++;
	for (uint64_t i = 0; i < count && !sim.sticky; i++) {
		uint64_t index = launches & 2 ? count - 1 - i : i;

		block = (struct sim_dim){ index % grid->blocks.x, index / grid->blocks.x, 0 };
		backwards = (launches + i) & 1;
		run_block();
	}
	fesetenv(&callers);
}
