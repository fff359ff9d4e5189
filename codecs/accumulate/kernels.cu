/* Accumulate, decoding and casts. A thread keeps its share of the sum in registers. */
#include "cudadrv/kernel.cuh"

#include "codecs/accumulate/alike.cuh"
#include "codecs/accumulate/slots.cuh"

/* A tile of one input, or of the output when that is added too. */
struct term {
	struct sum_input input;
	int64_t first; /* within the range */
	unsigned count;
	unsigned slot; /* the first, if the input has any */
};

/* A threshold input adds nothing where it has no entry, so most of its quads are skipped. */
template <typename T>
DEVICE void add_sparse_term(const struct sum_args &args, const struct term &term, bool starts_sum,
			    T *sum)
{
	const struct sum_input &input = term.input;
	bool skips = input.codec == SHMBUF_CODEC_THRESHOLD && !starts_sum;
	uint32_t marks[QUADS], side_marks[QUADS] = {};
	mark_source source;

	if (input.codec == SHMBUF_CODEC_THRESHOLD) {
		const threshold_slot *slot = (threshold_slot *)slot_at(args.slot_size, term.slot);

		source = slot->source;
		load_marks(slot->words, CODEC_TILE, marks);
	} else {
		int64_t first = args.first + term.first;
		const char *words = input.data + sizeof(struct sparse_header) + marks_size(first);

		source = mark_source_of(input, bitmap_size(args.total), first, args.total);
		load_marks((const uint32_t *)words, term.count, marks);
	}
	source.by.none = skips ? -0.0F : 0.0F;
	if (source.side_map)
		load_marks(source.side_map, term.count, side_marks);
	EACH(q, QUADS) {
		float values[QUAD];

		if (skips && !((marks[q] | side_marks[q]) & QUAD_MARKS))
			continue;
		EACH(i, QUAD)
			values[i] = value_of_mark(marks + q, i, source.by);
		if (side_marks[q])
			EACH(i, QUAD)
				values[i] += value_of_mark(side_marks + q, i, side_map_values());
		EACH(i, QUAD)
			sum[q * QUAD + i] += values[i];
	}
}

/* Of the elements, or the codes, that an input stores. */
DEVICE enum shmbuf_dtype stored_dtype(const struct sum_input &input)
{
	if (input.codec == SHMBUF_RAW || input.codec == SHMBUF_CODEC_LOSSLESS)
		return input.dtype;
	return is_scaled(input.codec) ? scaled_format_of(input.codec).code
				      : half_dtype_of(input.codec);
}

template <bool LOSSLESS, typename Word>
DEVICE void read_words(const struct sum_args &args, const struct term &term,
		       enum shmbuf_dtype stored, Word *words)
{
	const struct sum_input &input = term.input;
	int64_t first = args.first + term.first;
	uint64_t start = (input.codec == SHMBUF_RAW ? term.first : first) * element_size(stored);

	if (is_scaled(input.codec))
		start = scaled_place_of(scaled_format_of(input.codec),
					input.dtype == SHMBUF_FLOAT64, first, args.total)
				.codes;
	if (LOSSLESS && input.codec == SHMBUF_CODEC_LOSSLESS)
		load_lossless_words(args, stored, term.slot, first, term.count, words);
	else
		load_words<SHARE>(element_size(stored), input.data + start, share_of(term.count),
				  words);
}

/* Of a scaled float64 input, this gives the codes as floats, still to be scaled. */
template <bool LOSSLESS>
DEVICE void read_term(const struct sum_args &args, const struct term &term, float *values)
{
	const struct sum_input &input = term.input;
	enum shmbuf_dtype stored = stored_dtype(input);
	bool rescales = is_scaled(input.codec) && input.dtype != SHMBUF_FLOAT64;
	warp_blocks<float, WARP_BLOCKS> blocks = {};
	uint32_t words[SHARE];

	if (rescales)
		blocks = load_blocks<float, WARP_BLOCKS>(scaled_format_of(input.codec), input.data,
							 args.first + term.first, args.total);
	read_words<LOSSLESS>(args, term, stored, words);
	floats_from_words<WITHIN_F32, SHARE>(stored, words, values);
	if (rescales)
		values_from_numbers(scaled_format_of(input.codec), blocks, values, values);
	if (stored != input.dtype)
		round_share(input.dtype, values);
}

DEVICE void store_integers(enum shmbuf_dtype dtype, char *out, unsigned count,
			   const uint64_t *words)
{
	store_words<SHARE>(element_size(dtype), out, share_of(count), words);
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
	const struct sum_input &input = term.input;
	enum shmbuf_dtype stored = stored_dtype(input);

	if (!fits_f32(stored)) {
		uint64_t words[SHARE];

		read_words<LOSSLESS>(args, term, stored, words);
		EACH(i, SHARE)
			values[i] =
				stored == SHMBUF_FLOAT64
					? f64_from_bits(words[i])
					: f64_from_integer(integer_from_word(stored, words[i]),
							   stored, args.dtype != SHMBUF_FLOAT64);
		return;
	}

	float narrow[SHARE];

	read_term<LOSSLESS>(args, term, narrow);
	EACH(i, SHARE)
		values[i] = narrow[i];
	if (is_scaled(input.codec) && input.dtype == SHMBUF_FLOAT64)
		values_from_numbers(
			scaled_format_of(input.codec),
			load_blocks<double, WARP_BLOCKS>(scaled_format_of(input.codec), input.data,
							 args.first + term.first, args.total),
			narrow, values);
}

template <typename T>
DEVICE void read_int4_term(const struct sum_args &args, const struct term &term, T *values)
{
	const struct sum_input &input = term.input;
	float narrow[SHARE];

	if (sizeof(T) == 8 && input.dtype == SHMBUF_FLOAT64) {
		read_int4(input.data, args.first + term.first, term.count, args.total, values);
		return;
	}
	read_int4(input.data, args.first + term.first, term.count, args.total, narrow);
	round_share(input.dtype, narrow);
	EACH(i, SHARE)
		values[i] = narrow[i];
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

template <bool LOSSLESS, typename T>
DEVICE void add_term(const struct sum_args &args, const struct term &term, bool starts_sum, T *sum)
{
	T values[SHARE];

	if (is_sparse_codec(term.input.codec)) {
		add_sparse_term(args, term, starts_sum, sum);
		return;
	}
	if (term.input.codec == SHMBUF_CODEC_INT4)
		read_int4_term(args, term, values);
	else
		read_term<LOSSLESS>(args, term, values);
	EACH(i, SHARE)
		sum[i] += values[i];
}

/* The output is read as one more input, first or last, so that the code to read stands once. */
template <typename T, bool LOSSLESS> DEVICE void sum_floats(const struct sum_args &args)
{
	bool rescales = rule_rescales(&args.rule);
	int start = args.rule.add && !rescales ? -1 : 0, last = (int)args.input_count - 1,
	    end = last + (args.rule.add && rescales);
	struct sum_input out = { args.out, 0, args.dtype, SHMBUF_RAW };
	slot_queue queue = {};

	find_first_entries(args);
	EACH_TILE_OF_SPAN(first, args.count, args.tiles_per_block) {
		unsigned count = tile_count(first, args.count);
		T sum[SHARE];

		/* -0 + x is x for every x. */
		EACH(i, SHARE)
			sum[i] = -(T)0;
		ROLLED
		for (int index = start;; index++) {
			if constexpr (!LOSSLESS)
				index = index ? index : add_alike(args, first, count, sum);
			if (index == last + 1 && rescales)
				EACH(i, SHARE)
					sum[i] = sum[i] / (T)(double)args.rule.divisor *
						 (T)args.rule.scale;
			if (index > end)
				break;

			bool is_out = index < 0 || index > last;
			unsigned slot =
				take_slots<LOSSLESS>(args, queue, first, index,
						     is_out ? 0 : input_at(args, index).slots);

			add_term<LOSSLESS>(
				args, { is_out ? out : input_at(args, index), first, count, slot },
				index == start, sum);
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

/* Separate, since the decoder and the fast path each need all of those registers. */
KERNEL(sum_f32_lossless, sum_f32_lossless_kernel_args, 3 * TILE_THREADS)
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

DEVICE void add_integers(enum shmbuf_dtype dtype, const uint64_t *words, __int128 *totals)
{
	EACH(i, SHARE)
		totals[i] += dtype == SHMBUF_UINT64 ? (__int128)words[i]
						    : (__int128)integer_from_word(dtype, words[i]);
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
	if (args.rule.add) {
		load_words<SHARE>(element_size(args.dtype), out, share_of(count), words);
		add_integers(args.dtype, words, totals);
	}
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
	slot_queue queue = {};

	EACH_TILE_OF_SPAN(first, args.count, args.tiles_per_block) {
		unsigned count = tile_count(first, args.count);
		char *out = args.out + first * element_size(args.dtype);
		__int128 totals[SHARE] = {};

		ROLLED
		for (unsigned index = 0; index < args.input_count; index++) {
			struct sum_input input = input_at(args, index);
			unsigned slot = take_slots<true>(args, queue, first, index, input.slots);
			uint64_t words[SHARE];

			read_words<true>(args, { input, first, count, slot }, input.dtype, words);
			add_integers(input.dtype, words, totals);
		}

		unsigned faults = is_integer(args.dtype)
					  ? store_totals(args, out, count, totals)
					  : store_totals_as_floats(args, out, count, totals);

		if (faults && args.rule.max_of)
			atomicOr(args.faults, faults);
	}
}
