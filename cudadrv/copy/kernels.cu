/* Kernels that copy between any two layouts. */
#include "cudadrv/elements.cuh"

#include "cudadrv/copy/kernels.h"

struct position {
	char *to;
	const char *from;
};

DEVICE position locate(const copy_args &args, uint32_t first_axis, uint64_t index)
{
	position at = { args.to, args.from };

	for (uint32_t axis = first_axis; axis < args.rank; axis++) {
		int64_t digit =
			axis + 1 < args.rank ? take_digit(index, args.axes[axis].size) : index;

		at.to += digit * args.axes[axis].to_stride;
		at.from += digit * args.axes[axis].from_stride;
	}
	return at;
}

DEFINE_KERNEL(copy_words)
{
	for (uint64_t i = grid_thread(); i < args.count; i += grid_threads()) {
		position at = locate(args, 0, i);

		if (args.word_size == 16)
			*(uint4 *)at.to = *(const uint4 *)at.from;
		else
			store_bits(at.to, args.word_size, load_bits(at.from, args.word_size));
	}
}

/* A warp reads along the source's fastest axis and writes along the target's. */
template <typename word> DEVICE void transpose_tiles(const copy_args &args, void *shared)
{
	word(*tile)[COPY_TILE + 1] = (word(*)[COPY_TILE + 1]) shared;
	const copy_axis &across = args.axes[0], &down = args.axes[1];
	const unsigned lane = threadIdx.x % COPY_TILE, first = threadIdx.x / COPY_TILE;

	for (uint64_t i = blockIdx.x; i < args.count; i += gridDim.x) {
		uint64_t index = i;
		uint64_t x =
			COPY_TILE * take_digit(index, (across.size + COPY_TILE - 1) / COPY_TILE);
		uint64_t y = COPY_TILE * take_digit(index, (down.size + COPY_TILE - 1) / COPY_TILE);
		position at = locate(args, 2, index);

		for (unsigned row = first; row < COPY_TILE; row += COPY_THREADS / COPY_TILE)
			if (x + row < across.size && y + lane < down.size)
				tile[row][lane] =
					*(const word *)(at.from +
							(int64_t)(x + row) * across.from_stride +
							(int64_t)(y + lane) * down.from_stride);
		__syncthreads();
		for (unsigned row = first; row < COPY_TILE; row += COPY_THREADS / COPY_TILE)
			if (x + lane < across.size && y + row < down.size)
				*(word *)(at.to + (int64_t)(x + lane) * across.to_stride +
					  (int64_t)(y + row) * down.to_stride) = tile[lane][row];
		__syncthreads();
	}
}

DEFINE_KERNEL(copy_tiles)
{
	__shared__ uint64_t tile[COPY_TILE * (COPY_TILE + 1)];

	if (args.word_size == 8)
		transpose_tiles<uint64_t>(args, tile);
	else if (args.word_size == 4)
		transpose_tiles<uint32_t>(args, tile);
	else if (args.word_size == 2)
		transpose_tiles<uint16_t>(args, tile);
	else
		transpose_tiles<uint8_t>(args, tile);
}

/* The bytes travel as the launch's argument, so the host's copy need not outlive the call. */
DEFINE_KERNEL(write_bytes)
{
	for (uint32_t i = threadIdx.x; i < args.size; i += blockDim.x)
		args.to[i] = args.bytes[i];
}
