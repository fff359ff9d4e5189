/* Accumulate, decoding and casts. A thread keeps its share of the sum in registers. */
#include "cudadrv/kernel.cuh"

#include "codecs/accumulate/kernels.h"
#include "codecs/lossless/tile.cuh"
#include "codecs/scaled/scaled.cuh"
#include "codecs/sparse/sparse.cuh"

static_assert(LOSSLESS_TILE == CODEC_TILE, "the two decode the same tiles");

/* A tile of one input, or of the output when that is added too. */
struct term {
	struct sum_input input;
	int64_t first; /* within the range */
	unsigned count;
	unsigned index; /* among the inputs */
	bool starts_sum;
};

DEVICE const struct sum_input &input_at(const struct sum_args &args, unsigned index)
{
	return args.table ? args.table[index] : args.inputs[index];
}

/* For each of the first TILE_THREADS inputs: the next threshold entry that this block reads. */
DEVICE uint32_t *next_entries()
{
	__shared__ uint32_t next[TILE_THREADS];

	return next;
}

DEVICE void find_first_entries(const struct sum_args &args)
{
	if (!args.has_threshold || threadIdx.x >= args.input_count)
		return;

	struct sum_input input = input_at(args, threadIdx.x);
	int64_t first = args.first + (int64_t)blockIdx.x * args.tiles_per_block * CODEC_TILE;

	if (input.codec == SHMBUF_CODEC_THRESHOLD)
		next_entries()[threadIdx.x] = find_first_entry(input.data, input.size, first);
}

/* Called by the whole block. A threshold payload's entries first become marks in shared memory. */
DEVICE void read_sparse_term(const struct sum_args &args, const struct term &term, float *values)
{
	__shared__ uint32_t listed[TILE_WORDS];
	const struct sum_input &input = term.input;
	const struct sparse_header *header = (const struct sparse_header *)input.data;
	int64_t first = args.first + term.first;
	const uint32_t *words = (const uint32_t *)(header + 1) + first / MARKS_PER_WORD;
	struct mark_values by = mark_values_for(header->threshold, input.dtype);
	uint64_t size = bitmap_size(args.total);
	uint32_t marks[QUADS];

	if (input.codec == SHMBUF_CODEC_THRESHOLD) {
		uint32_t entries = entry_count_of(input.data, input.size);

		__syncthreads();

		uint32_t next = term.index < TILE_THREADS
					? next_entries()[term.index]
					: find_first_entry(input.data, input.size, first);

		next = mark_entries(input.data, entries, next, first, listed);
		if (term.index < TILE_THREADS && threadIdx.x == 0)
			next_entries()[term.index] = next;
		words = listed;
		size = threshold_size(entries);
		by.none = term.starts_sum ? 0.0F : -0.0F;
	}
	load_marks(words, term.count, marks);
	EACH(i, SHARE)
		values[i] = value_of_mark(marks, i, by);
	if (input.size != size + marks_size(args.total))
		return;
	load_marks((const uint32_t *)(input.data + size + marks_size(first)), term.count, marks);
	EACH(i, SHARE)
		values[i] += value_of_mark(marks, i, side_map_values());
}

DEVICE const char *decode_lossless(const struct sum_args &args, const struct sum_input &input,
				   int64_t first)
{
	DYNAMIC_SHARED(unsigned char, shared);

	__syncthreads();
	if (!lossless_tile(input.data, input.size, input.dtype, args.total, first, shared))
		atomicOr(args.faults, SUM_MALFORMED(SHMBUF_CODEC_LOSSLESS));
	__syncthreads();
	return (const char *)shared + first * element_size(input.dtype) % LOSSLESS_BLOCK;
}

/* Where the tile's elements, or its codes, are. */
template <bool LOSSLESS>
DEVICE const char *elements_of(const struct sum_args &args, const struct term &term,
			       enum shmbuf_dtype *dtype)
{
	const struct sum_input &input = term.input;
	int64_t first = args.first + term.first;

	*dtype = input.dtype;
	if (input.codec == SHMBUF_RAW)
		return input.data + term.first * element_size(input.dtype);
	if (is_scaled(input.codec)) {
		*dtype = scaled_format_of(input.codec).code;
		return input.data +
		       scaled_place_of(*dtype, input.dtype == SHMBUF_FLOAT64, first, args.total)
			       .codes;
	}
	if (LOSSLESS && input.codec == SHMBUF_CODEC_LOSSLESS)
		return decode_lossless(args, input, first);
	*dtype = half_dtype_of(input.codec);
	return input.data + first * 2;
}

/* Of a scaled float64 input, this gives the codes as floats, still to be scaled. */
DEVICE void read_floats(const struct sum_args &args, const struct term &term, const char *elements,
			enum shmbuf_dtype dtype, float *values)
{
	const struct sum_input &input = term.input;

	if (is_sparse_codec(input.codec)) {
		read_sparse_term(args, term, values);
		return;
	}

	bool rescales = is_scaled(input.codec) && input.dtype != SHMBUF_FLOAT64;
	warp_blocks<float> blocks = {};

	if (rescales)
		blocks = load_blocks<float>(dtype, input.data, args.first + term.first, args.total);
	load_floats<WITHIN_F32, SHARE>(dtype, elements, share_of(term.count), values);
	if (rescales)
		values_from_numbers(scaled_format_of(input.codec), blocks, values, values);
	if (dtype != input.dtype)
		round_share(input.dtype, values);
}

template <bool LOSSLESS>
DEVICE void read_term(const struct sum_args &args, const struct term &term, float *values)
{
	enum shmbuf_dtype dtype;
	const char *elements = elements_of<LOSSLESS>(args, term, &dtype);

	read_floats(args, term, elements, dtype, values);
}

DEVICE void load_integers(enum shmbuf_dtype dtype, const char *elements, unsigned count,
			  uint64_t *words)
{
	uint64_t sign = -(uint64_t)integer_range_of(dtype).min;

	if (element_size(dtype) == 8)
		load_words_as<uint64_t, SHARE>(elements, share_of(count), words);
	else if (element_size(dtype) == 4)
		load_words_as<uint32_t, SHARE>(elements, share_of(count), words);
	else if (element_size(dtype) == 2)
		load_words_as<uint16_t, SHARE>(elements, share_of(count), words);
	else
		load_words_as<uint8_t, SHARE>(elements, share_of(count), words);
	EACH(i, SHARE)
		words[i] = dtype == SHMBUF_BOOL ? words[i] != 0 : (words[i] ^ sign) - sign;
}

DEVICE void store_integers(enum shmbuf_dtype dtype, char *out, unsigned count,
			   const uint64_t *words)
{
	if (element_size(dtype) == 8)
		store_words_as<uint64_t, SHARE>(out, share_of(count), words);
	else if (element_size(dtype) == 4)
		store_words_as<uint32_t, SHARE>(out, share_of(count), words);
	else if (element_size(dtype) == 2)
		store_words_as<uint16_t, SHARE>(out, share_of(count), words);
	else
		store_words_as<uint8_t, SHARE>(out, share_of(count), words);
}

DEVICE_CALL double f64_from_integer(uint64_t word, enum shmbuf_dtype dtype, bool to_odd)
{
	if (dtype == SHMBUF_UINT64)
		return to_odd ? f64_odd_from_u64(word) : (double)word;
	return to_odd ? f64_odd_from_i64((int64_t)word) : (double)(int64_t)word;
}

DEVICE_CALL uint64_t integer_from_f64(double value, enum shmbuf_dtype dtype)
{
	struct integer_range range = integer_range_of(dtype);

	return dtype == SHMBUF_UINT64
		       ? u64_from_f64(value)
		       : (uint64_t)i64_from_f64(value, range.min, (int64_t)range.max);
}

template <bool LOSSLESS>
DEVICE void read_term(const struct sum_args &args, const struct term &term, double *values)
{
	enum shmbuf_dtype dtype;
	const char *elements = elements_of<LOSSLESS>(args, term, &dtype);
	const struct sum_input &input = term.input;

	if (!fits_f32(dtype)) {
		uint64_t words[SHARE];

		load_integers(dtype == SHMBUF_FLOAT64 ? SHMBUF_UINT64 : dtype, elements, term.count,
			      words);
		EACH(i, SHARE)
			values[i] = dtype == SHMBUF_FLOAT64
					    ? f64_from_bits(words[i])
					    : f64_from_integer(words[i], dtype,
							       args.dtype != SHMBUF_FLOAT64);
		return;
	}

	float narrow[SHARE];

	read_floats(args, term, elements, dtype, narrow);
	EACH(i, SHARE)
		values[i] = narrow[i];
	if (is_scaled(input.codec) && input.dtype == SHMBUF_FLOAT64)
		values_from_numbers(
			scaled_format_of(input.codec),
			load_blocks<double>(dtype, input.data, args.first + term.first, args.total),
			narrow, values);
}

DEVICE void store_sum(enum shmbuf_dtype dtype, char *out, unsigned count, const float *sum)
{
	store_floats<WITHIN_F32, SHARE>(dtype, out, share_of(count), sum);
}

DEVICE void store_sum(enum shmbuf_dtype dtype, char *out, unsigned count, const double *sum)
{
	float narrow[SHARE];
	uint64_t words[SHARE];

	if (fits_f32(dtype)) {
		EACH(i, SHARE)
			narrow[i] =
				dtype == SHMBUF_FLOAT32 ? (float)sum[i] : f32_odd_from_f64(sum[i]);
		store_sum(dtype, out, count, narrow);
		return;
	}
	EACH(i, SHARE)
		words[i] = dtype == SHMBUF_FLOAT64 ? f64_bits(sum[i])
						   : integer_from_f64(sum[i], dtype);
	store_integers(dtype, out, count, words);
}

/* A quad has WORDS words. A thread loads 128 bytes before it uses any, to hide the latency. */
template <int WORDS>
DEVICE void add_alike(const struct sum_args &args, int64_t first, unsigned count, float *sum)
{
	struct alignas(4 * WORDS) packed {
		uint32_t word[WORDS];
	};
	constexpr int AHEAD = 32 / (QUADS * WORDS);

	ROLLED
	for (unsigned index = 0; index < args.input_count; index += AHEAD) {
		packed loaded[AHEAD][QUADS] = {};

		EACH(k, AHEAD) {
			const packed *mine = (const packed *)args.inputs[index + k].data;

			EACH(q, QUADS)
				if (index + k < args.input_count && place_in_tile(q * 4) < count)
					loaded[k][q] =
						mine[(first + place_in_tile(0)) / 4 + q * WARP];
		}
		EACH(k, AHEAD) {
			uint32_t words[SHARE];
			float values[SHARE];

			if (index + k >= args.input_count)
				break;
			EACH(i, SHARE)
				words[i] = loaded[k][i / 4].word[i % 4 * WORDS / 4] >>
					   (WORDS == 4 ? 0 : i % 2 * 16);
			floats_from_words<FLOATS, SHARE>(WORDS == 4 ? SHMBUF_FLOAT32 : args.alike,
							 words, values);
			EACH(i, SHARE)
				sum[i] += values[i];
		}
	}
}

/* The fast path, for raw inputs of one dtype. Returns false if it does not apply. */
template <bool LOSSLESS, typename T>
DEVICE bool add_all_inputs(const struct sum_args &args, int64_t first, unsigned count, T *sum)
{
	if constexpr (!LOSSLESS) {
		if (!args.alike || count % 4)
			return false;
		if (args.alike == SHMBUF_FLOAT32)
			add_alike<4>(args, first, count, sum);
		else
			add_alike<2>(args, first, count, sum);
	}
	return !LOSSLESS;
}

/* The output is read as one more input, first or last, so that the code to read stands once. */
template <typename T, bool LOSSLESS> DEVICE void sum_floats(const struct sum_args &args)
{
	bool rescales = rule_rescales(&args.rule);
	int start = args.rule.add && !rescales ? -1 : 0, last = (int)args.input_count - 1,
	    end = last + (args.rule.add && rescales);
	struct sum_input out = { args.out, 0, args.dtype, SHMBUF_RAW };
	T divisor = (T)(double)args.rule.divisor, scale = (T)args.rule.scale;

	find_first_entries(args);
	EACH_TILE_OF_SPAN(first, args.count, args.tiles_per_block) {
		unsigned count = tile_count(first, args.count);
		T sum[SHARE], values[SHARE];

		/* -0 + x is x for every x. */
		EACH(i, SHARE)
			sum[i] = -(T)0;
		ROLLED
		for (int index = start; index <= end; index++) {
			if (index == 0 && add_all_inputs<LOSSLESS>(args, first, count, sum)) {
				index = last;
			} else {
				struct term term = {
					index < 0 || index > last ? out : input_at(args, index),
					first, count, (unsigned)index, index == start
				};

				read_term<LOSSLESS>(args, term, values);
				EACH(i, SHARE)
					sum[i] += values[i];
			}
			if (index == last && rescales)
				EACH(i, SHARE)
					sum[i] = sum[i] / divisor * scale;
		}
		if (args.rule.finite_only)
			EACH(i, SHARE)
				sum[i] = is_finite(sum[i]) ? sum[i] : 0;
		store_sum(args.dtype, args.out + first * element_size(args.dtype), count, sum);
	}
}

/* What payload_open() checks of a threshold or bitmap payload on the host. */
DEFINE_KERNEL(check_sparse)
{
	for (unsigned index = 0; index < args.input_count; index++) {
		struct sum_input input = input_at(args, index);

		if (is_sparse_codec(input.codec) &&
		    !sparse_is_valid(input.codec, input.data, input.size, args.total))
			atomicOr(args.faults, SUM_MALFORMED(input.codec));
	}
}

/* A larger bound on threads makes the compiler use few enough registers for three blocks. */
KERNEL(sum_f32, sum_f32_kernel_args, 3 * TILE_THREADS)
{
	sum_floats<float, false>(args);
}

/* Separate, since the decoder needs many registers. Four blocks, since few warps of each decode. */
KERNEL(sum_f32_lossless, sum_f32_lossless_kernel_args, 4 * TILE_THREADS)
{
	sum_floats<float, true>(args);
}

DEFINE_KERNEL(sum_f64)
{
	sum_floats<double, true>(args);
}

DEVICE_CALL __int128 mean_of(__int128 total, uint64_t divisor)
{
	return integer_quotient(total, divisor);
}

DEVICE_CALL double rescaled(__int128 total, uint64_t divisor, double scale)
{
	return f64_from_i128(total) / (double)divisor * scale;
}

DEVICE void add_integers(enum shmbuf_dtype dtype, const char *elements, unsigned count,
			 __int128 *totals)
{
	uint64_t words[SHARE];

	load_integers(dtype, elements, count, words);
	EACH(i, SHARE)
		totals[i] += dtype == SHMBUF_UINT64 ? (__int128)words[i] : (int64_t)words[i];
}

/* These two finish a tile, and return its faults. Elements past `count` are 0, which fits. */
DEVICE unsigned store_totals(const struct sum_args &args, char *out, unsigned count,
			     __int128 *totals)
{
	struct integer_range limits =
		args.rule.is_cast ? integer_range_of(args.dtype) : rule_limits(&args.rule);
	uint64_t words[SHARE];
	unsigned faults = 0;

	if (args.rule.divisor != 1)
		EACH(i, SHARE)
			totals[i] = mean_of(totals[i], args.rule.divisor);
	if (args.rule.add)
		add_integers(args.dtype, out, count, totals);
	EACH(i, SHARE) {
		unsigned fault = integer_faults(totals[i], limits);

		faults |= fault;
		words[i] = (uint64_t)totals[i];
		if (args.dtype == SHMBUF_BOOL)
			words[i] = totals[i] != 0;
		else if (args.rule.is_cast && fault)
			words[i] = fault == SUM_TOO_LOW ? (uint64_t)limits.min : limits.max;
	}
	store_integers(args.dtype, out, count, words);
	return faults;
}

DEVICE unsigned store_totals_as_floats(const struct sum_args &args, char *out, unsigned count,
				       const __int128 *totals)
{
	double sum[SHARE];
	float narrow[SHARE];
	unsigned faults = 0;

	EACH(i, SHARE)
		sum[i] = -0.0;
	if (args.rule.add && args.dtype == SHMBUF_FLOAT64) {
		load_words_as<double, SHARE>(out, share_of(count), sum);
	} else if (args.rule.add) {
		load_floats<WITHIN_F32, SHARE>(args.dtype, out, share_of(count), narrow);
		EACH(i, SHARE)
			sum[i] = narrow[i];
	}
	EACH(i, SHARE) {
		sum[i] += rescaled(totals[i], args.rule.divisor, args.rule.scale);
		faults |= float_faults(sum[i], rule_limits(&args.rule));
	}
	store_sum(args.dtype, out, count, sum);
	return faults;
}

DEFINE_KERNEL(sum_integers)
{
	EACH_TILE_OF_SPAN(first, args.count, args.tiles_per_block) {
		unsigned count = tile_count(first, args.count);
		char *out = args.out + first * element_size(args.dtype);
		__int128 totals[SHARE] = {};

		ROLLED
		for (unsigned index = 0; index < args.input_count; index++) {
			struct term term = { input_at(args, index), first, count, index, false };
			enum shmbuf_dtype dtype;
			const char *elements = elements_of<true>(args, term, &dtype);

			add_integers(dtype, elements, count, totals);
		}

		unsigned faults = is_integer(args.dtype)
					  ? store_totals(args, out, count, totals)
					  : store_totals_as_floats(args, out, count, totals);

		if (faults && args.rule.max_of)
			atomicOr(args.faults, faults);
	}
}
