/*
 * The fast path of a sum, for inputs that are all raw or all scaled, and of one dtype. A thread
 * loads 128 bytes, from several inputs, before it uses any of them.
 */
#ifndef CODECS_ACCUMULATE_ALIKE_CUH
#define CODECS_ACCUMULATE_ALIKE_CUH

#include "codecs/scaled/scaled.cuh"

#include "codecs/accumulate/kernels.h"

/* A thread's share of one input, whose elements have SIZE bytes. */
template <int SIZE> struct packed_share {
	struct alignas(QUAD *SIZE) {
		uint32_t word[SIZE];
	} quads[QUADS];
};

/* Each integer dtype has a branch of its own, in which its range is a constant. */
template <int SIZE>
DEVICE void unpack_share(enum shmbuf_dtype dtype, const packed_share<SIZE> &share, float *values)
{
	uint32_t words[SHARE];

	EACH(i, SHARE)
		words[i] = share.quads[i / QUAD].word[i % QUAD * SIZE / 4] >> i * SIZE % 4 * 8 &
			   UINT32_MAX >> (32 - 8 * SIZE);
	if (SIZE == 4)
		floats_from_words<FLOATS, SHARE>(SHMBUF_FLOAT32, words, values);
	else if (SIZE == 2 && dtype == SHMBUF_INT16)
		floats_from_words<CODES, SHARE>(SHMBUF_INT16, words, values);
	else if (SIZE == 2)
		floats_from_words<HALVES, SHARE>(dtype, words, values);
	else if (dtype == SHMBUF_INT8)
		floats_from_words<CODES, SHARE>(SHMBUF_INT8, words, values);
	else if (dtype == SHMBUF_UINT8)
		floats_from_words<CODES, SHARE>(SHMBUF_UINT8, words, values);
	else if (dtype == SHMBUF_FLOAT8_E5M2)
		floats_from_words<CODES, SHARE>(SHMBUF_FLOAT8_E5M2, words, values);
	else
		EACH(q, QUADS)
			floats_from_e4m3_quad(share.quads[q].word[0], values + q * QUAD);
}

/* As much of the inputs' format as says where things are. */
DEVICE struct scaled_format alike_format(const struct sum_args &args)
{
	return { args.alike, element_size(args.alike) * 8 };
}

/* A warp's scales and offsets take a lane each, so one load fetches those of eight inputs. */
#define HEADER_LANES (2 * WARP_BLOCKS)

DEVICE float load_header(const struct sum_args &args, unsigned index, unsigned end, int64_t first)
{
	unsigned block = threadIdx.x / 2 % WARP_BLOCKS, is_offset = threadIdx.x % 2;

	index += threadIdx.x % WARP / HEADER_LANES;
	if (index >= end || first + block_in_tile<WARP_BLOCKS>(block) >= args.total ||
	    (is_offset && !scaled_has_offset(args.alike)))
		return 0;
	return ((const float *)(args.inputs[index].data +
				header_place<float, WARP_BLOCKS>(alike_format(args), first,
								 args.total, block)))[is_offset];
}

DEVICE void rescale_share(const struct sum_args &args, float header, unsigned input, float *values)
{
	warp_blocks<float, WARP_BLOCKS> blocks;

	EACH(b, WARP_BLOCKS) {
		blocks.scale[b] = __shfl_sync(FULL_WARP, header, input * HEADER_LANES + 2 * b);
		blocks.offset[b] = __shfl_sync(FULL_WARP, header, input * HEADER_LANES + 2 * b + 1);
	}
	finite_values_from_numbers(args.alike, blocks, values, values);
	round_share(args.inputs[0].dtype, values);
}

/* Returns how many inputs it added. A warp stops short of values that are not finite. */
template <int SIZE>
DEVICE unsigned add_alike_as(const struct sum_args &args, int64_t first, unsigned count, float *sum)
{
	constexpr int AHEAD = 128 / (SHARE * SIZE), STEP = 2;
	static_assert(AHEAD * HEADER_LANES <= WARP, "one load fetches the headers");
	const bool scaled = SIZE < 4 && args.inputs[0].codec != SHMBUF_RAW;
	const uint64_t start =
		place_in_tile(0) * SIZE +
		(scaled ? scaled_place_of(alike_format(args), false, args.first + first, args.total)
				  .codes
			: first * SIZE);

	ROLLED
	for (unsigned index = 0; index < args.input_count; index += AHEAD) {
		unsigned taken = min(args.input_count - index, (unsigned)AHEAD);
		float header =
			scaled ? load_header(args, index, index + taken, args.first + first) : 0;
		packed_share<SIZE> loaded[AHEAD] = {};

		EACH(k, AHEAD) {
			auto *mine =
				(decltype(+loaded->quads))(args.inputs[index + k].data + start);

			EACH(q, QUADS)
				if ((unsigned)k < taken && place_in_tile(q * QUAD) < count)
					loaded[k].quads[q] = mine[q * WARP];
		}
		if (scaled && __any_sync(FULL_WARP, threadIdx.x % 2 == 0 && header < 0))
			return index;

		/* The rest move down after each step, since a register cannot be indexed. */
		ROLLED
		for (unsigned done = 0; done < taken; done += STEP) {
			EACH(k, STEP) {
				float values[SHARE];

				if (done + k == taken)
					break;
				unpack_share(args.alike, loaded[k], values);
				if (scaled)
					rescale_share(args, header, done + k, values);
				EACH(i, SHARE)
					sum[i] += values[i];
			}
			EACH(k, AHEAD - STEP)
				loaded[k] = loaded[k + STEP];
		}
	}
	return args.input_count;
}

/* Returns how many of the first inputs it added. */
DEVICE unsigned add_alike(const struct sum_args &args, int64_t first, unsigned count, float *sum)
{
	if (!args.alike || count % QUAD)
		return 0;
	if (element_size(args.alike) == 4)
		return add_alike_as<4>(args, first, count, sum);
	if (element_size(args.alike) == 2)
		return add_alike_as<2>(args, first, count, sum);
	return add_alike_as<1>(args, first, count, sum);
}

#endif
