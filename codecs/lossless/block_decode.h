/*
 * Decoding one block. A plane's stages are undone last first, in place: the bytes that a stage
 * takes in lie at the end of those that it gives out, so it has read each before it overwrites it.
 *
 * The payload may be hostile, and may change. Each stage's word is read once and checked, and
 * nothing else in the payload decides an address without a check.
 */
#ifndef CODECS_LOSSLESS_BLOCK_DECODE_H
#define CODECS_LOSSLESS_BLOCK_DECODE_H

#include "codecs/lossless/planes.h"

struct block_reader {
	const uint8_t *in;
	uint32_t at;
	uint32_t size;
};

struct parsed_stage {
	uint32_t word;
	uint16_t body;	/* its offset in the block */
	uint16_t count; /* the bytes that it gives out */
};

INLINE bool stage_is_valid(uint32_t stage, uint32_t count)
{
	uint32_t kind = lossless_stage_kind(stage), width = lossless_stage_width(stage);
	uint32_t shift = lossless_stage_shift(stage), value = lossless_stage_value(stage);

	if (kind == LOSSLESS_PLAIN)
		return width + shift <= 8 && value <= (width < 8 ? 255u : 0u);
	if (kind == LOSSLESS_ESCAPE)
		return width >= 1 && width <= 7 && !shift && value <= count;
	if (kind == LOSSLESS_LOW)
		return width >= 1 && width <= 7 && !shift && value == count;
	if (kind == LOSSLESS_CENTRE)
		return !width && !shift && value == count;
	return kind == LOSSLESS_SKIP && !width && !shift && value <= count && value % 8 == 0;
}

/* Returns how many stages the plane has, or 0 if they are malformed. The lanes share `stages`. */
INLINE uint32_t parse_stages(struct block_reader *r, uint32_t count, struct parsed_stage *stages)
{
	for (uint32_t depth = 0; depth < LOSSLESS_MAX_STAGES && r->at + 4 <= r->size; depth++) {
		uint32_t word = lanes_first(load_u32(r->in + r->at));

		if (lane() == 0) {
			stages[depth].word = word;
			stages[depth].body = r->at + 4;
			stages[depth].count = count;
		}
		r->at += lossless_stage_size(lossless_stage_kind(word), lossless_stage_width(word),
					     count);
		if (!stage_is_valid(word, count) || r->at > r->size)
			break;
		if (lossless_stage_kind(word) == LOSSLESS_PLAIN)
			return depth + 1;
		count = lossless_stage_value(word);
	}
	return 0;
}

/* How far after a stage's output its input starts. */
INLINE uint32_t input_offset(struct parsed_stage stage)
{
	return (stage.count - lossless_stage_value(stage.word) + 63) / 64 * 64;
}

INLINE void read_plain(uint8_t *to, const uint8_t *body, uint32_t count, uint32_t stage)
{
	uint32_t width = lossless_stage_width(stage), shift = lossless_stage_shift(stage);
	vec base = vec_splat(lossless_stage_value(stage));

	if (width == 8) {
		copy_words(to, body, (count + 7) / 8 * 8);
	} else if (width) {
		for (uint32_t i = 0; i < count; i += STRIDE, body += STRIDE / 8 * width)
			vec_store(to + i, vec_unpack(body, width, count - i) << shift ^ base);
	} else {
		for (uint32_t i = 0; i < count; i += STRIDE)
			vec_store(to + i, base);
	}
}

/* Zero the bytes of a stride from number `left` on. */
INLINE vec keep_first(vec v, uint32_t left)
{
#if VEC_BYTES > 8
	uint8_t numbers[VEC_BYTES];

	for (uint32_t i = 0; i < VEC_BYTES; i++)
		numbers[i] = i;
	return v & vec_negative(vec_sub(vec_load(numbers), vec_splat(left)));
#else
	left = left > lane() * 8 ? left - lane() * 8 : 0;
	return left < 8 ? v & ((1ull << 8 * left) - 1) : v;
#endif
}

INLINE vec undo_escape(vec codes, const uint8_t *from, uint32_t width, uint32_t *taken)
{
	return vec_add(codes, vec_expand(from, vec_saturated(codes, (1u << width) - 1), taken));
}

/* Returns how many bytes it took from `from`. */
INLINE uint32_t escape_stride(uint8_t *to, const uint8_t *from, vec codes, uint32_t width)
{
	uint32_t taken;
	vec bytes = undo_escape(codes, from, width, &taken);

	lanes_sync();
	vec_store(to, bytes);
	return taken;
}

INLINE bool read_escape(uint8_t *to, const uint8_t *from, const uint8_t *body, uint32_t count,
			uint32_t width, uint32_t available)
{
	uint32_t i = 0, taken = 0;

	for (; i + STRIDE <= count; i += STRIDE, body += STRIDE / 8 * width) {
		taken +=
			escape_stride(to + i, from + taken, vec_unpack(body, width, STRIDE), width);
		if (taken > available)
			return false;
	}
	if (i < count)
		taken += escape_stride(to + i, from + taken,
				       keep_first(vec_unpack(body, width, count - i), count - i),
				       width);
	return taken == available;
}

INLINE void read_centre(uint8_t *bytes, const uint8_t *body, uint32_t count)
{
	for (uint32_t group = 0; group < count; group += LOSSLESS_GROUP) {
		vec centre = vec_splat(body[group / LOSSLESS_GROUP]);

		for (uint32_t i = 0; i < LOSSLESS_GROUP; i += STRIDE)
			vec_store(bytes + group + i,
				  vec_add(vec_unzigzag(vec_load(bytes + group + i)), centre));
	}
}

INLINE vec undo_low(vec high, const uint8_t *fields, uint32_t width, uint32_t left)
{
	return (high & vec_splat(255 >> width)) << width | vec_unpack(fields, width, left);
}

INLINE void read_low(uint8_t *bytes, const uint8_t *body, uint32_t count, uint32_t width)
{
	for (uint32_t i = 0; i < count; i += STRIDE, body += STRIDE / 8 * width)
		vec_store(bytes + i, undo_low(vec_load(bytes + i), body, width, count - i));
}

/* Each lane takes the eight words of one byte of the bitmap. */
INLINE bool read_skip(uint8_t *to, const uint8_t *from, const uint8_t *body, uint32_t count,
		      uint32_t available)
{
	uint32_t taken = 0;

	for (uint32_t offset = 0; offset < count; offset += LANES * 64) {
		uint32_t first = offset + lane() * 64, total, at;
		uint32_t bits = first < count ? *(const volatile uint8_t *)(body + first / 64) : 0;
		uint64_t words[8];

		if (count - first < 64)
			bits &= (1u << (count - first + 7) / 8) - 1;
		at = taken + lanes_prefix(count_ones(bits), &total) * 8;
		taken += total * 8;
		if (taken > available)
			return false;
		for (uint32_t i = 0; i < 8; i++) {
			words[i] = load_u64(from + at) & -(uint64_t)(bits >> i & 1);
			at += (bits >> i & 1) * 8;
		}
		lanes_sync();
		for (uint32_t i = 0; i < 8 && first < count; i++)
			store_u64(to + first + i * 8, words[i]);
	}
	return taken == available;
}

INLINE bool read_stage(uint8_t *to, const uint8_t *in, struct parsed_stage stage)
{
	uint32_t kind = lossless_stage_kind(stage.word), width = lossless_stage_width(stage.word);
	uint32_t available = lossless_stage_value(stage.word);
	const uint8_t *body = in + stage.body;
	const uint8_t *from = kind == LOSSLESS_PLAIN ? to : to + input_offset(stage);

	if (HAS_COMMON_LOOPS && kind == LOSSLESS_ESCAPE && width == COMMON_WIDTH)
		return read_escape(to, from, body, stage.count, COMMON_WIDTH, available);
	if (kind == LOSSLESS_ESCAPE)
		return read_escape(to, from, body, stage.count, width, available);
	if (kind == LOSSLESS_SKIP)
		return read_skip(to, from, body, stage.count, available);
	if (kind == LOSSLESS_CENTRE)
		read_centre(to, body, stage.count);
	else if (kind == LOSSLESS_LOW)
		read_low(to, body, stage.count, width);
	else
		read_plain(to, body, stage.count, stage.word);
	return true;
}

/*
 * Returns where the first stage's bytes are, or NULL if one is malformed. May spill into the next
 * plane.
 */
INLINE const uint8_t *read_stages(const uint8_t *in, uint8_t *plane,
				  const struct parsed_stage *stages, uint32_t depth)
{
	uint32_t offset = 0;

	for (uint32_t i = 0; i + 1 < depth; i++)
		offset += input_offset(stages[i]);
	while (depth--) {
		if (!read_stage(plane + offset, in, stages[depth]))
			return NULL;
		lanes_sync();
		offset -= depth ? input_offset(stages[depth - 1]) : 0;
	}
	return plane;
}

/* A GPU goes on from here in tile.cuh. */
#if LANES == 1

/*
 * The top plane of most floats starts with perhaps LOW, then CENTRE and an ESCAPE of the common
 * width. One loop undoes those and merges the planes, so that its work hides the waits for memory.
 * Returns how many stages it takes: 0 if the plane is another.
 */
INLINE uint32_t fused_stages(const struct parsed_stage *stages, uint32_t depth,
			     struct lossless_layout layout)
{
	uint32_t low = layout.planes == 2 && lossless_stage_kind(stages[0].word) == LOSSLESS_LOW;

	if (!HAS_COMMON_LOOPS || layout.transform != LOSSLESS_ROTATE || layout.planes == 1 ||
	    stages[0].count % LOSSLESS_GROUP || depth < low + 3 ||
	    lossless_stage_kind(stages[low].word) != LOSSLESS_CENTRE ||
	    (uint16_t)stages[low + 1].word != lossless_stage(LOSSLESS_ESCAPE, COMMON_WIDTH, 0, 0))
		return 0;
	return low + 2;
}

/* The top one of `sources` is what the ESCAPE stage takes in. */
INLINE bool merge_fused(uint8_t *raw, const struct block_reader *r, const uint8_t *const *sources,
			const struct parsed_stage *stages, uint32_t planes, bool low,
			bool streaming)
{
	const uint8_t *lows = r->in + stages[0].body, *centres = r->in + stages[low].body;
	const uint8_t *codes = r->in + stages[low + 1].body, *ahead = r->in + r->size;
	uint32_t count = stages[0].count, width = lossless_stage_width(stages[0].word);
	const uint8_t *from[LOSSLESS_MAX_PLANES], *escaped = sources[planes - 1];
	const uint8_t *end = escaped + lossless_stage_value(stages[low + 1].word);

	for (uint32_t p = 0; p + 1 < planes; p++)
		from[p] = sources[p];
	for (size_t group = 0; group < count && escaped <= end; group += LOSSLESS_GROUP) {
		vec centre = vec_splat(centres[group / LOSSLESS_GROUP]);

		for (size_t i = group; i < group + LOSSLESS_GROUP; i += STRIDE) {
			vec v[LOSSLESS_MAX_PLANES], top;
			uint32_t taken;

			prefetch_stride(ahead + i * planes, planes);
			top = undo_escape(
				vec_unpack(codes + i / 8 * COMMON_WIDTH, COMMON_WIDTH, STRIDE),
				escaped, COMMON_WIDTH, &taken);
			escaped += taken;
			top = vec_add(vec_unzigzag(top), centre);
			v[planes - 1] =
				low ? undo_low(top, lows + i / 8 * width, width, STRIDE) : top;
			for (uint32_t p = 0; p + 1 < planes; p++)
				v[p] = vec_load(from[p] + i);
			planes_to_elements(v, planes, LOSSLESS_ROTATE);
			store_elements(raw + i * planes, v, planes, streaming);
		}
	}
	return escaped == end;
}

/*
 * Decode the `size` bytes at `in`, which are fewer than `raw_size`, unless they are malformed.
 * `work` is LOSSLESS_WORK_BYTES on a 64-byte boundary.
 */
INLINE bool block_decode(uint8_t *raw, uint32_t raw_size, const uint8_t *in, uint32_t size,
			 struct lossless_layout layout, uint8_t *work, bool streaming)
{
	struct block_reader r = { in, 0, size };
	const uint8_t *planes[LOSSLESS_MAX_PLANES] = { 0 };
	uint32_t count = raw_size / layout.planes, fused = 0;
	struct parsed_stage stages[LOSSLESS_MAX_STAGES];

	for (uint32_t p = 0; p < layout.planes; p++) {
		uint32_t depth = parse_stages(&r, count, stages);

		if (!depth)
			return false;
		if (stages[0].word == lossless_stage(LOSSLESS_PLAIN, 8, 0, 0)) {
			planes[p] = in + stages[0].body;
			continue;
		}
		if (p + 1 == layout.planes)
			fused = fused_stages(stages, depth, layout);
		planes[p] = read_stages(in, work + p * lossless_plane_stride(layout.planes),
					stages + fused, depth - fused);
		if (!planes[p])
			return false;
	}
	if (r.at != size)
		return false;
	if (fused == 3)
		return merge_fused(raw, &r, planes, stages, 2, true, streaming);
	if (fused && layout.planes == 2)
		return merge_fused(raw, &r, planes, stages, 2, false, streaming);
	if (fused)
		return merge_fused(raw, &r, planes, stages, 4, false, streaming);
	merge_planes(raw, planes, count, layout, streaming);
	return true;
}

#endif
#endif
