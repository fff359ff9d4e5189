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

	ROLLED
	for (uint32_t axis = first_axis; axis < args.rank; axis++) {
		int64_t digit =
			axis + 1 < args.rank ? take_digit(index, args.axes[axis].size) : index;

		at.to += digit * args.axes[axis].to_stride;
		at.from += digit * args.axes[axis].from_stride;
	}
	return at;
}

/* Past the end, a thread loads its first word again, and drops it. */
template <typename word> DEVICE void copy_each_word(const copy_args &args)
{
	ROLLED
	for (uint64_t first = (uint64_t)blockIdx.x * COPY_AHEAD * COPY_THREADS + threadIdx.x;
	     first < args.count; first += COPY_AHEAD * grid_threads()) {
		word loaded[COPY_AHEAD];
		char *to[COPY_AHEAD];

		EACH(k, COPY_AHEAD) {
			uint64_t index = first + k * COPY_THREADS;
			position at = locate(args, 0, index < args.count ? index : first);

			loaded[k] = *(const word *)at.from;
			to[k] = at.to;
		}
		EACH(k, COPY_AHEAD)
			if (first + k * COPY_THREADS < args.count)
				*(word *)to[k] = loaded[k];
	}
}

/* With this bound on threads the compiler takes the registers that it needs, and spills none. */
KERNEL(copy_words, copy_args, 4 * COPY_THREADS)
{
	if (args.word_size == 16)
		copy_each_word<uint4>(args);
	else if (args.word_size == 8)
		copy_each_word<uint64_t>(args);
	else if (args.word_size == 4)
		copy_each_word<uint32_t>(args);
	else if (args.word_size == 2)
		copy_each_word<uint16_t>(args);
	else
		copy_each_word<uint8_t>(args);
}

/* A thread gathers the words of one aligned piece of a row of the target, and stores them at once.
 */
template <typename word> DEVICE void gather_pieces(const copy_args &args)
{
	constexpr int WORDS = COPY_PIECE / sizeof(word);
	const copy_axis &row = args.axes[0];

	ROLLED
	for (uint64_t i = grid_thread(); i < args.count; i += grid_threads()) {
		uint64_t index = i, piece = take_digit(index, copy_pieces_in_row(&args));
		position at = locate(args, 1, index);
		int64_t first = piece * WORDS - (uintptr_t)at.to % COPY_PIECE / sizeof(word);
		const char *from = at.from + first * row.from_stride;
		word *to = (word *)at.to + first;
		int skipped = first < 0 ? -first : 0,
		    end = min((int64_t)row.size - first, (int64_t)WORDS);
		uint32_t words[WORDS] = {}, packed[4] = {};

		EACH(k, WORDS) {
			if (k >= skipped && k < end)
				words[k] = *(const word *)from;
			from += row.from_stride;
		}
		EACH(k, WORDS)
			packed[k * 4 / WORDS] |= words[k] << k * sizeof(word) % 4 * 8;
		if (end - skipped == WORDS)
			*(uint4 *)to = make_uint4(packed[0], packed[1], packed[2], packed[3]);
		else
			EACH(k, WORDS)
				if (k >= skipped && k < end)
					to[k] = (word)words[k];
	}
}

DEFINE_KERNEL(copy_pieces)
{
	if (args.word_size == 4)
		gather_pieces<uint32_t>(args);
	else if (args.word_size == 2)
		gather_pieces<uint16_t>(args);
	else
		gather_pieces<uint8_t>(args);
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
