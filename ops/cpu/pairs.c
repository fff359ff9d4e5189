/*
 * Distances between all pairs, blocked as a matrix product is. A task packs a panel of one input's
 * vectors side by side, and passes a band of the other's over it.
 */
#include "ops/cpu/cpu.h"
#include "shmbuf/base/threads.h"

#define BAND (42 * PAIR_ROWS)
#define WIDEST_PANEL_BYTES 128

/* Longer vectors go to the general reduction, which accumulates in float64. */
#define LONGEST 16384

struct pairing {
	const struct kernel *kernel;
	const struct reduce_loops *loops;
	int packed; /* the input that changes along the first kept axis */
	int64_t width, panels;
};

static void pair_band(void *context, size_t task)
{
	const struct pairing *pairing = context;
	const struct kernel *kernel = pairing->kernel;
	const struct walk_axis *across = kernel->kept.axes, *down = across + 1,
			       *along = kernel->reduced.axes;
	int packed = pairing->packed, other = 1 - packed;
	int64_t width = pairing->width, size = element_size(kernel->args.work);
	int64_t next = (int64_t)task % pairing->panels * width,
		left = MIN(next, across->size - width);
	int64_t top = (int64_t)task / pairing->panels * BAND, height = MIN(BAND, down->size - top);
	struct pair_block block = { .stride = along->strides[other],
				    .row_stride = down->strides[other] };
	_Alignas(CACHE_LINE) char sums[BAND * WIDEST_PANEL_BYTES];
	struct stage stage;

	stage_begin(&stage, kernel);
	memset(sums, 0, round_up(height, PAIR_ROWS) * width * size);
	for (int64_t done = 0; done < along->size; done += block.length) {
		struct grid panel = { kernel->data[packed] + left * across->strides[packed] +
					      done * along->strides[packed],
				      across->strides[packed], along->strides[packed] };

		block.length = MIN(along->size - done, TILE / MAX(width, STRIP / 2));
		block.panel =
			stage_input(&stage, packed, kernel->args.work, panel, width, block.length);
		for (int64_t row = 0; row < height; row += PAIR_ROWS) {
			block.rows = kernel->data[other] + (top + row) * block.row_stride +
				     done * block.stride;
			block.row_count = height - row;
			block.sums = sums + row * width * size;
			pairing->loops->pairs(fused_loop(&kernel->args), &block);
		}
	}
	if (kernel->args.roots)
		map_with_tail(stage.loops->formulas[F_SQRT], sums, size,
			      &(struct loop_input){ sums, INPUT_IS_RUN }, 1, size, height * width);

	struct grid out = { kernel->data[KERNEL_OUT] + next * across->strides[KERNEL_OUT] +
				    top * down->strides[KERNEL_OUT],
			    across->strides[KERNEL_OUT], down->strides[KERNEL_OUT] };
	struct grid from = { sums + (next - left) * size, size, width * size };

	ISA_SELECT(block_kernels)->copy(out, from, width - (next - left), height, size);
}

bool cpu_reduce_pairs(const struct kernel *kernel, const struct reduce_loops *loops)
{
	const struct walk_axis *across = kernel->kept.axes, *down = across + 1;

	if (!loops->pairs || fused_loop(&kernel->args) < REDUCE_DOT || kernel->kept.rank != 2 ||
	    kernel->reduced.rank != 1 || kernel->reduced.count > LONGEST || kernel->args.divides)
		return false;

	int packed = !across->strides[0];
	struct pairing pairing = { kernel, loops, packed, 2 * loops->narrowest };

	if (across->strides[1 - packed] || down->strides[packed] || across->size < pairing.width ||
	    down->size < PAIR_ROWS || kernel->dtypes[1 - packed] != kernel->args.work ||
	    kernel->dtypes[KERNEL_OUT] != kernel->args.work)
		return false;
	pairing.panels = (int64_t)div_round_up(across->size, pairing.width);
	parallel_for(pairing.panels * div_round_up(down->size, BAND), pair_band, &pairing);
	return true;
}
