/* Between a block's elements and its planes: plane p holds byte p of each rearranged element. */
#ifndef CODECS_LOSSLESS_PLANES_H
#define CODECS_LOSSLESS_PLANES_H

#include "codecs/lossless/bytes.h"

/* Within float32's range, bits 9 to 7 of a float64's exponent are the inverse of bit 10. */
INLINE vec wide_exponent_key(vec top_bit)
{
	return vec_negative(top_bit) & EACH_BYTE(0xe0);
}

INLINE void transform_forward(vec *v, uint32_t planes, uint32_t transform)
{
	vec *low = &v[planes > 1 ? planes - 2 : 0], a = v[planes - 1], b = *low;

	if (transform == LOSSLESS_ROTATE) {
		*low = vec_blend(0xfe, b << 1, a >> 7);
		v[planes - 1] = vec_blend(0xfe, a << 1, b >> 7);
	} else if (transform == LOSSLESS_ZIGZAG) {
		for (uint32_t p = planes - 1; p > 0; p--)
			v[p] = vec_blend(0xfe, v[p] << 1, v[p - 1] >> 7) ^ vec_negative(a);
		v[0] = (v[0] << 1 & EACH_BYTE(0xfe)) ^ vec_negative(a);
	} else if (planes == 8 && transform == LOSSLESS_DOUBLE) {
		*low = vec_blend(0xe0, a << 2, vec_blend(0x1e, b << 1, a >> 7)) ^
		       wide_exponent_key(a << 1);
		v[planes - 1] = vec_blend(0x80, a << 1, vec_blend(0x70, a << 4, b >> 4));
	}
}

INLINE void transform_back(vec *v, uint32_t planes, uint32_t transform)
{
	vec *low = &v[planes > 1 ? planes - 2 : 0], a = v[planes - 1], b = *low;

	if (transform == LOSSLESS_ROTATE) {
		*low = vec_blend(0x7f, b >> 1, a << 7);
		v[planes - 1] = vec_blend(0x7f, a >> 1, b << 7);
	} else if (transform == LOSSLESS_ZIGZAG) {
		vec sign = vec_negative(v[0] << 7);

		for (uint32_t p = 0; p + 1 < planes; p++)
			v[p] = vec_blend(0x7f, v[p] >> 1, v[p + 1] << 7) ^ sign;
		v[planes - 1] = (a >> 1 & EACH_BYTE(0x7f)) ^ sign;
	} else if (planes == 8 && transform == LOSSLESS_DOUBLE) {
		b ^= wide_exponent_key(a);
		*low = vec_blend(0xf0, a << 4, b >> 1);
		v[planes - 1] = vec_blend(0x80, b << 7,
					  vec_blend(0x40, a >> 1, vec_blend(0x38, b >> 2, a >> 4)));
	}
}

/* Each round moves the lowest bit of a byte's position to the top. */
INLINE void unzip_planes(vec *v, uint32_t planes)
{
	for (uint32_t round = 1; round < planes; round *= 2) {
		vec next[LOSSLESS_MAX_PLANES];

		for (uint32_t i = 0; i < planes / 2; i++)
			vec_unzip(v[2 * i], v[2 * i + 1], &next[i], &next[planes / 2 + i]);
		for (uint32_t i = 0; i < planes; i++)
			v[i] = next[i];
	}
}

INLINE void zip_planes(vec *v, uint32_t planes)
{
	for (uint32_t round = 1; round < planes; round *= 2) {
		vec next[LOSSLESS_MAX_PLANES];

		for (uint32_t i = 0; i < planes / 2; i++)
			vec_zip(v[i], v[planes / 2 + i], &next[2 * i], &next[2 * i + 1]);
		for (uint32_t i = 0; i < planes; i++)
			v[i] = next[i];
	}
}

/* A lane's elements lie together. A GPU moves them 16 aligned bytes at a time. */
INLINE void load_elements(vec *v, const uint8_t *from, uint32_t planes)
{
#if LANES > 1
	for (uint32_t p = 0; p + 1 < planes; p += 2) {
		ulonglong2 pair = *(const ulonglong2 *)(from + (lane() * planes + p) * 8);

		v[p] = pair.x;
		v[p + 1] = pair.y;
	}
	if (planes > 1)
		return;
#endif
	for (uint32_t p = 0; p < planes; p++)
		v[p] = vec_load(from + p * STRIDE);
}

INLINE void store_elements(uint8_t *to, const vec *v, uint32_t planes, bool streaming)
{
#if LANES > 1
	for (uint32_t p = 0; p + 1 < planes; p += 2)
		*(ulonglong2 *)(to + (lane() * planes + p) * 8) = make_ulonglong2(v[p], v[p + 1]);
	if (planes > 1)
		return;
#elif VEC_BYTES > 8
	for (uint32_t p = 0; streaming && p < planes; p++)
		vec_stream(to + p * STRIDE, v[p]);
	if (streaming)
		return;
#endif
	(void)streaming;
	for (uint32_t p = 0; p < planes; p++)
		vec_store(to + p * STRIDE, v[p]);
}

/* How many elements can be moved in whole strides. */
INLINE uint32_t whole_strides(const uint8_t *elements, uint32_t count)
{
	return LANES > 1 && (uintptr_t)elements % 16 ? 0 : count / STRIDE * STRIDE;
}

/* How many bytes this lane has in the stride that starts at element `i`, and where they start. */
INLINE uint32_t partial_share(uint32_t i, uint32_t count, uint32_t planes, uint32_t *start)
{
	uint32_t first = i + lane() * VEC_BYTES, left = first < count ? count - first : 0;

	*start = left ? first * planes : 0;
	return (left < VEC_BYTES ? left : VEC_BYTES) * planes;
}

/* A vector unit rotates whole 16-bit elements in fewer instructions than it does their two planes.
 */
INLINE bool rotates_elements(uint32_t planes, uint32_t transform)
{
	return VEC_BYTES > 8 && planes == 2 && transform == LOSSLESS_ROTATE;
}

INLINE void rotate_elements(vec *v, uint32_t left)
{
#if VEC_BYTES > 8
	typedef uint16_t halves __attribute__((vector_size(VEC_BYTES)));

	for (uint32_t i = 0; i < 2; i++)
		v[i] = (vec)((halves)v[i] << left | (halves)v[i] >> (16 - left));
#else
	(void)v, (void)left;
#endif
}

INLINE void split_stride(uint8_t *work, vec *v, uint32_t planes, uint32_t transform)
{
	if (rotates_elements(planes, transform))
		rotate_elements(v, 1);
	unzip_planes(v, planes);
	if (!rotates_elements(planes, transform))
		transform_forward(v, planes, transform);
	for (uint32_t p = 0; p < planes; p++)
		vec_store(work + p * lossless_plane_stride(planes), v[p]);
}

INLINE void split_as(uint8_t *work, const uint8_t *raw, uint32_t count, uint32_t planes,
		     uint32_t transform)
{
	uint32_t i = 0, whole = whole_strides(raw, count), start;

#if LANES > 1
	/* A lane loads 64 bytes before it uses any, to hide the latency. */
	ROLLED
	for (uint32_t ahead = LOSSLESS_MAX_PLANES / planes; i + ahead * STRIDE <= whole;
	     i += ahead * STRIDE) {
		vec v[LOSSLESS_MAX_PLANES];

		EACH(k, (int)LOSSLESS_MAX_PLANES)
			if ((uint32_t)k < ahead)
				load_elements(v + k * planes, raw + (i + k * STRIDE) * planes,
					      planes);
		EACH(k, (int)LOSSLESS_MAX_PLANES)
			if ((uint32_t)k < ahead)
				split_stride(work + i + k * STRIDE, v + k * planes, planes,
					     transform);
	}
	ROLLED
#endif
	for (; i < whole; i += STRIDE) {
		vec v[LOSSLESS_MAX_PLANES];

		load_elements(v, raw + i * planes, planes);
		split_stride(work + i, v, planes, transform);
	}
	for (; i < count; i += STRIDE) {
		uint32_t size = partial_share(i, count, planes, &start);
		vec v[LOSSLESS_MAX_PLANES] = { 0 };

		memcpy(v, raw + start, size);
		split_stride(work + i, v, planes, transform);
	}
}

INLINE void planes_to_elements(vec *v, uint32_t planes, uint32_t transform)
{
	if (!rotates_elements(planes, transform))
		transform_back(v, planes, transform);
	zip_planes(v, planes);
	if (rotates_elements(planes, transform))
		rotate_elements(v, 15);
}

INLINE void merge_stride(vec *v, const uint8_t *const *from, uint32_t i, uint32_t planes,
			 uint32_t transform)
{
	for (uint32_t p = 0; p < planes; p++)
		v[p] = vec_load(from[p] + i);
	planes_to_elements(v, planes, transform);
}

INLINE void merge_as(uint8_t *raw, const uint8_t *const *sources, uint32_t count, uint32_t planes,
		     uint32_t transform, bool streaming)
{
	const uint8_t *from[LOSSLESS_MAX_PLANES];
	uint32_t i = 0, start;

	/* A copy that no store to `raw` can change stays in registers. */
	for (uint32_t p = 0; p < planes; p++)
		from[p] = sources[p];
	for (uint32_t whole = whole_strides(raw, count); i < whole; i += STRIDE) {
		vec v[LOSSLESS_MAX_PLANES];

		merge_stride(v, from, i, planes, transform);
		store_elements(raw + i * planes, v, planes, streaming);
	}
	for (; i < count; i += STRIDE) {
		uint32_t size = partial_share(i, count, planes, &start);
		vec v[LOSSLESS_MAX_PLANES];

		merge_stride(v, from, i, planes, transform);
		memcpy(raw + start, v, size);
	}
}

/* With a constant number of planes the loops above unroll, and the vectors stay in registers. */
INLINE void split_planes(uint8_t *work, const uint8_t *raw, uint32_t count,
			 struct lossless_layout layout)
{
	if (layout.planes == 1)
		split_as(work, raw, count, 1, layout.transform);
	else if (rotates_elements(layout.planes, layout.transform))
		split_as(work, raw, count, 2, LOSSLESS_ROTATE);
	else if (layout.planes == 2)
		split_as(work, raw, count, 2, layout.transform);
	else if (layout.planes == 4)
		split_as(work, raw, count, 4, layout.transform);
	else
		split_as(work, raw, count, 8, layout.transform);
}

/* `streaming` stores are non-temporal, and need `raw` on a 64-byte boundary. */
INLINE void merge_planes(uint8_t *raw, const uint8_t *const *from, uint32_t count,
			 struct lossless_layout layout, bool streaming)
{
	if (layout.planes == 1)
		merge_as(raw, from, count, 1, layout.transform, streaming);
	else if (layout.planes == 2)
		merge_as(raw, from, count, 2, layout.transform, streaming);
	else if (layout.planes == 4)
		merge_as(raw, from, count, 4, layout.transform, streaming);
	else
		merge_as(raw, from, count, 8, layout.transform, streaming);
}

#endif
