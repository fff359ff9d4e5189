/*
 * Encoding one block. Each stage writes part of a plane's information to the output, and leaves
 * the rest in place of the plane. The choice of stages rests on whole-number sums over a sample, so
 * every instruction set and device makes the same.
 */
#ifndef CODECS_LOSSLESS_BLOCK_ENCODE_H
#define CODECS_LOSSLESS_BLOCK_ENCODE_H

#include "codecs/lossless/planes.h"

#define SAMPLE_GROUPS 4u
/* The bits that a stage must save: its word and padding, and a margin for its decoding time. */
#define MIN_STAGE_GAIN 64u

#define EXPONENT_SKEW 5u /* sixteenths by which the commonest exponents lie above their mean */
#define STRAY_EXPONENT_BITS 4u

struct block_writer {
	uint8_t *out;
	uint32_t size;
	uint32_t limit; /* a block that reaches this size is given up */

	uint8_t *bytes; /* what is left of the plane, followed by a group of zeros */
	uint32_t count;
	uint32_t stages; /* that the plane has so far */

	const uint8_t *raw_ahead, *out_ahead; /* what to prefetch next */
};

INLINE void fill_spare_group(struct block_writer *w, uint8_t byte)
{
	uint8_t *spare = w->bytes + w->count;

	lanes_sync();
	for (uint32_t i = lane(); i < LOSSLESS_GROUP; i += LANES)
		spare[i] = byte;
	lanes_sync();
}

/* Where the stage's body goes, or NULL if there is no room. */
INLINE uint8_t *begin_stage(struct block_writer *w, uint32_t kind, uint32_t width)
{
	uint32_t start = w->size;

	w->stages++;
	w->size += lossless_stage_size(kind, width, w->count);
	return w->size < w->limit ? w->out + start + 4 : NULL;
}

INLINE void end_stage(const struct block_writer *w, uint8_t *body, uint32_t stage)
{
	uint32_t size = lossless_body_size(lossless_stage_kind(stage), lossless_stage_width(stage),
					   w->count);

	if (lane() == 0)
		store_u32(body - 4, stage);
	for (uint32_t i = lane(); i < 3; i += LANES)
		if (LANES == 1 || i < -size % 4)
			body[size + i] = 0;
}

INLINE void set_remaining(struct block_writer *w, uint32_t count)
{
	w->count = count;
	fill_spare_group(w, 0);
}

/* Sampling */

struct sample {
	uint32_t stride, end; /* the groups that start at multiples of `stride` below `end` */
	uint32_t count;
};

INLINE struct sample choose_sample(uint32_t count)
{
	uint32_t whole = count / LOSSLESS_GROUP,
		 taken = whole < SAMPLE_GROUPS ? whole : SAMPLE_GROUPS;
	struct sample sample = { LOSSLESS_GROUP, LOSSLESS_GROUP, count };

	if (whole) {
		sample.stride =
			(whole > SAMPLE_GROUPS ? whole / SAMPLE_GROUPS : 1) * LOSSLESS_GROUP;
		sample.end = taken * sample.stride;
		sample.count = taken * LOSSLESS_GROUP;
	}
	return sample;
}

INLINE uint32_t count_at_least(const uint8_t *bytes, struct sample sample, uint8_t limit)
{
	vec counts = vec_splat(0);

	for (size_t group = 0; group < sample.end; group += sample.stride)
		for (uint32_t i = 0; i < LOSSLESS_GROUP; i += STRIDE)
			counts =
				vec_tally(counts, vec_at_least(vec_load(bytes + group + i), limit));
	return lanes_sum(vec_total(vec_sums(counts)));
}

/* The bits in which some byte of the sample differs from the first. */
INLINE uint32_t varying_bits(const uint8_t *bytes, struct sample sample)
{
	vec first = vec_splat(bytes[0]), varying = vec_splat(0);
	uint64_t word;

	for (size_t group = 0; group < sample.end; group += sample.stride)
		for (uint32_t i = 0; i < LOSSLESS_GROUP; i += STRIDE)
			varying |= vec_load(bytes + group + i) ^ first;
	word = vec_or_words(varying);
	word |= word >> 32;
	word |= word >> 16;
	return lanes_or((word | word >> 8) & 255);
}

INLINE uint32_t lowest_bit(uint32_t bits)
{
	return bits ? bit_length(bits & -bits) - 1 : 0;
}

INLINE uint32_t plain_width(uint32_t varying)
{
	return bit_length(varying) - lowest_bit(varying);
}

/* The stages */

/* The bits that vary in all that is left. May put the first byte in the spare group. */
INLINE uint32_t all_varying_bits(struct block_writer *w, uint32_t sampled_width)
{
	struct sample all = { LOSSLESS_GROUP, w->count, w->count };

	if (sampled_width == 8 && w->count >= LOSSLESS_GROUP)
		return 255;
	fill_spare_group(w, w->bytes[0]);
	return varying_bits(w->bytes, all);
}

INLINE void write_plain(struct block_writer *w, uint32_t varying)
{
	uint32_t width = plain_width(varying), shift = lowest_bit(varying);
	uint8_t *bytes = w->bytes, base = bytes[0], *body = begin_stage(w, LOSSLESS_PLAIN, width);

	if (!body)
		return;
	if (width == 8) {
		copy_words(body, bytes, (w->count + 7) / 8 * 8);
		base = 0;
	} else if (width) {
		for (uint32_t i = 0, count = w->count; i < count; i += STRIDE)
			vec_pack(body + i / 8 * width,
				 (vec_load(bytes + i) ^ vec_splat(base)) >> shift, width,
				 count - i);
	}
	end_stage(w, body, lossless_stage(LOSSLESS_PLAIN, width, shift, base));
}

INLINE void write_escape_as(struct block_writer *w, uint32_t width)
{
	uint8_t *bytes = w->bytes, *body = begin_stage(w, LOSSLESS_ESCAPE, width), *to = body;
	uint32_t escape = (1u << width) - 1;
	uint8_t *kept = bytes;
	const uint8_t *raw_ahead = w->raw_ahead, *out_ahead = w->out_ahead;

	if (!body)
		return;
	for (size_t i = 0, count = w->count; i < count; i += STRIDE, to += STRIDE / 8 * width) {
		vec v = vec_load(bytes + i), codes = vec_min(v, escape);

		prefetch_stride(raw_ahead + 2 * i, 2);
		prefetch_stride(out_ahead + i, 1);
		lanes_sync();
		vec_pack(to, codes, width, count - i);
		/* No byte is below its code, so nothing is borrowed across them. */
		kept += vec_compress(kept, v - codes, vec_at_least(v, escape));
	}
	end_stage(w, body, lossless_stage(LOSSLESS_ESCAPE, width, 0, kept - bytes));
	w->raw_ahead += 2 * w->count;
	w->out_ahead += w->count;
	set_remaining(w, kept - bytes);
}

INLINE void write_escape(struct block_writer *w, uint32_t width)
{
	if (HAS_COMMON_LOOPS && width == COMMON_WIDTH)
		write_escape_as(w, COMMON_WIDTH);
	else
		write_escape_as(w, width);
}

INLINE void write_low(struct block_writer *w, uint32_t width)
{
	uint8_t *bytes = w->bytes, *body = begin_stage(w, LOSSLESS_LOW, width), *to = body;

	if (!body)
		return;
	for (uint32_t i = 0, count = w->count; i < count; i += STRIDE, to += STRIDE / 8 * width) {
		vec v = vec_load(bytes + i), low = v & vec_splat((1u << width) - 1);

		vec_pack(to, low, width, count - i);
		vec_store(bytes + i, (v ^ low) >> width);
	}
	end_stage(w, body, lossless_stage(LOSSLESS_LOW, width, 0, w->count));
	lanes_sync();
}

/* Zeros are left out of the mean: among exponents they are far from all the rest. */
INLINE uint8_t group_centre(const uint8_t *group, uint32_t skew)
{
	vec sums = vec_splat(0), counts = sums;
	uint32_t count, both;

	for (uint32_t i = 0; i < LOSSLESS_GROUP; i += STRIDE) {
		sums += vec_sums(vec_load(group + i));
		counts += vec_min(vec_load(group + i), 1);
	}
	both = lanes_sum(vec_total(sums + (vec_sums(counts) << 16)));
	count = both >> 16;
	if (count == LOSSLESS_GROUP) /* the usual case, which needs no division */
		return ((both & 0xffff) * 16 / LOSSLESS_GROUP + 8 + skew) / 16;
	return count ? ((both & 0xffff) * 16 / count + 8 + skew) / 16 : 0;
}

INLINE void subtract_centre(uint8_t *group, uint8_t centre)
{
	for (uint32_t i = 0; i < LOSSLESS_GROUP; i += STRIDE)
		vec_store(group + i, vec_zigzag(vec_sub(vec_load(group + i), vec_splat(centre))));
}

INLINE void write_centre(struct block_writer *w, uint32_t skew)
{
	uint8_t *bytes = w->bytes, *body = begin_stage(w, LOSSLESS_CENTRE, 0);

	if (!body)
		return;
	/* A CPU makes two passes, to hide the latency of each centre. A GPU's other warps do that.
	 */
	for (size_t group = 0, count = w->count; group < count; group += LOSSLESS_GROUP) {
		uint8_t centre = group_centre(bytes + group, skew);

		if (lane() == 0)
			body[group / LOSSLESS_GROUP] = centre;
		if (LANES > 1)
			subtract_centre(bytes + group, centre);
	}
	for (size_t group = 0, count = w->count; LANES == 1 && group < count;
	     group += LOSSLESS_GROUP)
		subtract_centre(bytes + group, body[group / LOSSLESS_GROUP]);
	end_stage(w, body, lossless_stage(LOSSLESS_CENTRE, 0, 0, w->count));
	set_remaining(w, w->count);
}

/* Each lane takes the eight words of one byte of the bitmap. */
INLINE void write_skip(struct block_writer *w)
{
	uint8_t *bytes = w->bytes, *body = begin_stage(w, LOSSLESS_SKIP, 0);
	uint32_t kept = 0, count = w->count;

	if (!body)
		return;
	for (uint32_t offset = 0; offset < count; offset += LANES * 64) {
		uint32_t first = offset + lane() * 64, bits = 0, at, total;
		uint64_t words[8];

		for (uint32_t i = 0; i < 8; i++) {
			words[i] = first < count ? load_u64(bytes + first + i * 8) : 0;
			bits |= (uint32_t)(words[i] != 0) << i;
		}
		lanes_sync();
		at = kept + lanes_prefix(count_ones(bits), &total) * 8;
		for (uint32_t i = 0; i < 8; i++) {
			if (LANES == 1 || words[i])
				store_u64(bytes + at, words[i]);
			at += words[i] ? 8 : 0;
		}
		if (first < count)
			body[first / 64] = bits;
		kept += total * 8;
	}
	end_stage(w, body, lossless_stage(LOSSLESS_SKIP, 0, 0, kept));
	set_remaining(w, kept);
}

/* The choices */

#define NO_CENTRE 256u

/* The first group's mean rank about its centre, if that is small beside its range and values. */
INLINE uint32_t centred_spread(const uint8_t *bytes, uint32_t count, uint32_t width)
{
	vec centre = vec_splat(group_centre(bytes, 0)), values = vec_splat(0), ranks = values;
	uint32_t both, distance, seen = count < LOSSLESS_GROUP ? count : LOSSLESS_GROUP;

	for (uint32_t i = 0; i < LOSSLESS_GROUP; i += STRIDE) {
		vec v = vec_load(bytes + i);

		values += vec_sums(v);
		ranks += vec_sums(vec_zigzag(vec_sub(v, centre)));
	}
	both = lanes_sum(vec_total(values + (ranks << 16)));
	/* The zeros after a short plane are no part of it. */
	distance = (both >> 16) - (LOSSLESS_GROUP - seen) * (uint8_t)vec_or_words(vec_zigzag(
								    vec_sub(vec_splat(0), centre)));
	if (distance * 4 >= (both & 0xffff) * 3 || distance * 8 >= (seen << width) * 3)
		return NO_CENTRE;
	return distance / seen;
}

/* Whether `escapes` in the sample leave a gain, even if they are then stored `plain` bits wide. */
INLINE bool escape_saves(uint32_t count, struct sample sample, uint32_t escapes, uint32_t width,
			 uint32_t plain)
{
	return count * (sample.count * width + escapes * plain) + MIN_STAGE_GAIN * sample.count <
	       count * sample.count * plain;
}

/* In 64ths, the share of escapes above which one more bit a code is the cheaper. */
INLINE uint32_t most_escapes(uint32_t width)
{
	return (uint32_t)(0x08080c10141b1800 >> 8 * width & 255);
}

/* The width of the next escape stage, or 0 if none is worth having. */
INLINE uint32_t choose_width(const struct block_writer *w, struct sample sample, uint32_t plain)
{
	uint32_t width = plain > 2 ? 2 : 1, escapes;

	if (plain < 2)
		return 0;
	escapes = count_at_least(w->bytes, sample, (1u << width) - 1);
	if (width == 2 && escapes * 4 < sample.count) {
		uint32_t nonzero = count_at_least(w->bytes, sample, 1);

		if (nonzero * 64 <= most_escapes(1) * sample.count) {
			width = 1;
			escapes = nonzero;
		}
	}
	while (escapes * 64 > most_escapes(width) * sample.count && width + 1 < plain)
		escapes = count_at_least(w->bytes, sample, (1u << ++width) - 1);
	return escape_saves(w->count, sample, escapes, width, plain) ? width : 0;
}

/* Statistics of the remaining bytes, on which the choices rest. */
struct stats {
	struct sample sample;
	uint32_t width; /* of the sample, were it stored plain */
};

INLINE struct stats measure_stats(const struct block_writer *w)
{
	struct stats stats = { choose_sample(w->count), 0 };

	stats.width = plain_width(varying_bits(w->bytes, stats.sample));
	return stats;
}

/*
 * Take the zeros out of a sparse plane, and those that lie far below the rest out of any other.
 * One that stays costs `extra` bits more than a plain byte.
 */
INLINE struct stats remove_zeros(struct block_writer *w, uint32_t extra)
{
	struct stats stats = measure_stats(w);
	uint32_t nonzero = count_at_least(w->bytes, stats.sample, 1);

	if (nonzero * 10 < stats.sample.count && w->count >= LOSSLESS_GROUP) {
		struct sample all = { LOSSLESS_GROUP, w->count, w->count };

		if (!nonzero && !varying_bits(w->bytes, all))
			return stats;
		write_skip(w);
		stats = measure_stats(w);
		nonzero = count_at_least(w->bytes, stats.sample, 1);
	}
	/* A second round finds the negative zeros that a mask leaves. */
	for (uint32_t round = 0;
	     round < 2 && escape_saves(w->count, stats.sample, nonzero, 1, stats.width + extra) &&
	     count_at_least(w->bytes, stats.sample, 8) * 2 > nonzero;
	     round++) {
		write_escape(w, 1);
		stats = measure_stats(w);
		nonzero = count_at_least(w->bytes, stats.sample, 1);
	}
	return stats;
}

INLINE void write_plane(struct block_writer *w, bool exponents, uint32_t below_exponent)
{
	uint32_t spread = NO_CENTRE, varying;
	struct stats stats;
	bool noise = false;

	w->stages = 0;
	fill_spare_group(w, 0);
	stats = remove_zeros(w, exponents ? STRAY_EXPONENT_BITS : 0);
	if (stats.width > 1)
		spread = centred_spread(w->bytes, w->count, stats.width);
	if (spread != NO_CENTRE) {
		if (exponents && below_exponent && spread >> below_exponent)
			write_low(w, below_exponent);
		write_centre(w, exponents ? EXPONENT_SKEW : 0);
		stats = measure_stats(w);
	} else if (stats.width == 8) {
		noise = count_at_least(w->bytes, stats.sample, 127) * 4 > stats.sample.count;
	}
	for (;;) {
		bool last = noise || w->stages + 1 >= LOSSLESS_MAX_STAGES;
		uint32_t width = last ? 0 : choose_width(w, stats.sample, stats.width);

		if (width) {
			write_escape(w, width);
			stats = measure_stats(w);
			continue;
		}
		varying = all_varying_bits(w, stats.width);
		if (last || plain_width(varying) <= stats.width + 1)
			break;
		/* The sample missed a few large bytes, which an escape stage may still take out. */
		stats.width = plain_width(varying);
		fill_spare_group(w, 0);
	}
	write_plain(w, varying);
}

/*
 * Returns the coded size, or `size` if the block is better stored as it is. `out` has room for
 * `size` and LOSSLESS_OVERRUN, and `work` is LOSSLESS_WORK_BYTES on a 64-byte boundary.
 */
INLINE uint32_t block_encode(uint8_t *out, const uint8_t *raw, uint32_t size,
			     struct lossless_layout layout, uint8_t *work)
{
	struct block_writer w = { out, 0, size, NULL, 0, 0, raw + size, out + size * 3 / 4 };
	bool is_float = layout.transform >= LOSSLESS_ROTATE || layout.below_exponent;

	split_planes(work, raw, size / layout.planes, layout);
	for (uint32_t p = 0; p < layout.planes && w.size < size; p++) {
		w.bytes = work + p * lossless_plane_stride(layout.planes);
		w.count = size / layout.planes;
		write_plane(&w, is_float && p + 1 == layout.planes, layout.below_exponent);
	}
	lanes_sync();
	return w.size < size ? w.size : size;
}

#endif
