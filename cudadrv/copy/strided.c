/* Plans a strided copy: the fewest axes, and the widest words that the addresses allow. */
#include "cudadrv/copy/strided.h"

#include "cudadrv/copy/kernels.h"
#include "shmbuf/base/util.h"

#include <stdlib.h>
#include <string.h>

/* Axis 0 is the bytes of an element; the others follow by their step in the target. */
static void sort_axes(struct copy_args *args, const struct shmbuf_tensor *to,
		      const struct shmbuf_tensor *from)
{
	int64_t size = (int64_t)shmbuf_dtype_size(to->dtype);

	args->axes[args->rank++] = (struct copy_axis){ size, 1, 1 };
	for (int i = 0; i < to->rank; i++) {
		if (to->shape[i] == 1)
			continue;

		struct copy_axis axis = { to->shape[i], to->strides[i] * size,
					  from->strides[i] * size };
		uint32_t at = args->rank++;

		for (; at > 1 && llabs(args->axes[at - 1].to_stride) > llabs(axis.to_stride); at--)
			args->axes[at] = args->axes[at - 1];
		args->axes[at] = axis;
	}
}

static void merge_axes(struct copy_args *args)
{
	struct copy_axis *last = args->axes;

	for (uint32_t i = 1; i < args->rank; i++) {
		struct copy_axis axis = args->axes[i];

		if (axis.to_stride == last->to_stride * (int64_t)last->size &&
		    axis.from_stride == last->from_stride * (int64_t)last->size)
			last->size *= axis.size;
		else
			*++last = axis;
	}
	args->rank = last - args->axes + 1;
}

static void widen_words(struct copy_args *args)
{
	uint64_t bits = 16 | args->axes[0].size | (uintptr_t)args->to | (uintptr_t)args->from;

	for (uint32_t i = 1; i < args->rank; i++)
		bits |= args->axes[i].to_stride | args->axes[i].from_stride;

	uint32_t word = args->word_size = bits & -bits;

	args->axes[0] = (struct copy_axis){ args->axes[0].size / word, word, word };
	if (args->axes[0].size == 1 && args->rank > 1)
		memmove(args->axes, args->axes + 1, --args->rank * sizeof(args->axes[0]));
}

/* If the source runs along another axis than the target, make that axis 1. */
static bool prepare_tiles(struct copy_args *args)
{
	struct copy_axis *axes = args->axes;

	if (args->word_size > 8 || axes[0].size < COPY_TILE / 4 ||
	    llabs(axes[0].from_stride) <= args->word_size)
		return false;
	for (uint32_t i = 1; i < args->rank; i++) {
		struct copy_axis axis = axes[i];

		if (llabs(axis.from_stride) == args->word_size && axis.size >= COPY_TILE / 4) {
			axes[i] = axes[1];
			axes[1] = axis;
			return true;
		}
	}
	return false;
}

int strided_copy(struct gpu_call *call, const struct shmbuf_tensor *to,
		 const struct shmbuf_tensor *from)
{
	struct copy_args args = { .to = to->data, .from = from->data, .count = 1 };

	sort_axes(&args, to, from);
	merge_axes(&args);
	widen_words(&args);

	bool tiled = prepare_tiles(&args);

	for (uint32_t i = 0; i < args.rank; i++)
		args.count *= div_round_up(args.axes[i].size, tiled && i < 2 ? COPY_TILE : 1);
	return GPU_LAUNCH(call, tiled ? "copy_tiles" : "copy_words",
			  gpu_grid(call, args.count, tiled ? 1 : COPY_THREADS), COPY_THREADS,
			  &args);
}
