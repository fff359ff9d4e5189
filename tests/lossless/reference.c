/* A plain decoder of the `lossless` payload, which shares no code with the library. */
#include "tests/lossless/reference.h"

#include "tests/support/support.h"

#include <string.h>

enum {
	PLAIN,
	ESCAPE,
	CENTRE,
	SKIP,
	LOW,
	KINDS
};

#define MAX_STAGES 8

struct stage {
	unsigned kind, width, shift, value;
	const uint8_t *body;
};

static uint64_t little_endian(const uint8_t *bytes, size_t size)
{
	uint64_t value = 0;

	while (size--)
		value = value << 8 | bytes[size];
	return value;
}

static unsigned field(const uint8_t *body, size_t index, unsigned width)
{
	unsigned value = 0;

	for (size_t bit = 0, at = index * width; bit < width; bit++, at++)
		value |= (body[at / 8] >> at % 8 & 1) << bit;
	return value;
}

static size_t padded_body_size(const struct stage *s, size_t n)
{
	size_t size = (n + 7) / 8 * s->width;

	if (s->kind == CENTRE)
		size = (n + 255) / 256;
	if (s->kind == SKIP)
		size = ((n + 7) / 8 + 7) / 8;
	return (size + 3) / 4 * 4;
}

static bool word_is_allowed(const struct stage *s, size_t n)
{
	if (s->kind == PLAIN)
		return s->width + s->shift <= 8 && s->value < 256 && (s->width < 8 || !s->value);
	if (s->kind >= KINDS || s->shift || s->value > n)
		return false;
	if ((s->kind == CENTRE || s->kind == LOW) && s->value != n)
		return false;
	return s->kind == ESCAPE || s->kind == LOW ? s->width >= 1 && s->width <= 7 : !s->width;
}

/* How many bytes a stage's body asks for. */
static size_t bytes_wanted(const struct stage *s, size_t n)
{
	size_t wanted = s->kind == CENTRE || s->kind == LOW ? n : 0;

	for (size_t i = 0; s->kind == ESCAPE && i < n; i++)
		wanted += field(s->body, i, s->width) == (1u << s->width) - 1;
	for (size_t i = 0; s->kind == SKIP && i < n; i += 8)
		wanted += 8 * field(s->body, i / 8, 1);
	return wanted;
}

static void apply_stage(uint8_t *x, size_t n, const struct stage *s, const uint8_t *y)
{
	for (size_t i = 0; i < n; i++) {
		unsigned f = field(s->body, i, s->width);

		if (s->kind == PLAIN)
			x[i] = f << s->shift ^ s->value;
		else if (s->kind == ESCAPE)
			x[i] = f + (f == (1u << s->width) - 1 ? *y++ : 0);
		else if (s->kind == CENTRE)
			x[i] = s->body[i / 256] + (y[i] % 2 ? -(y[i] + 1) / 2 : y[i] / 2);
		else if (s->kind == SKIP)
			x[i] = field(s->body, i / 8, 1) ? *y++ : 0;
		else
			x[i] = (y[i] << s->width) + f;
	}
}

static bool decode_stages(uint8_t *x, size_t n, const uint8_t **at, const uint8_t *end, int number)
{
	uint8_t y[BLOCK] = { 0 };
	struct stage s;

	if (number > MAX_STAGES || end - *at < 4)
		return false;
	s = (struct stage){ **at & 15, **at >> 4, (*at)[1], little_endian(*at + 2, 2), *at + 4 };
	if (!word_is_allowed(&s, n) || (size_t)(end - s.body) < padded_body_size(&s, n))
		return false;
	*at = s.body + padded_body_size(&s, n);
	if (s.kind != PLAIN &&
	    (bytes_wanted(&s, n) != s.value || !decode_stages(y, s.value, at, end, number + 1)))
		return false;
	apply_stage(x, n, &s, y);
	return true;
}

static size_t plane_count(enum shmbuf_dtype dtype)
{
	if (shmbuf_dtype_kind(dtype) == SHMBUF_KIND_OPAQUE)
		return 1;
	return shmbuf_dtype_size(dtype) / (shmbuf_dtype_kind(dtype) == SHMBUF_KIND_COMPLEX ? 2 : 1);
}

static uint64_t restore_double(uint64_t r)
{
	uint64_t top = r >> 63, middle = (r >> 53 & 7) ^ (top ? 7 : 0);
	uint64_t exponent = top << 10 | middle << 7 | (r >> 56 & 127);

	return (r >> 48 & 1) << 63 | exponent << 52 | (r >> 49 & 15) << 48 | (r & 0xffffffffffff);
}

static uint64_t restore(uint64_t r, enum shmbuf_dtype dtype)
{
	enum shmbuf_dtype_kind kind = shmbuf_dtype_kind(dtype);

	if (dtype >= SHMBUF_FLOAT8_E4M3FNUZ && dtype <= SHMBUF_FLOAT8_E3M4)
		kind = SHMBUF_KIND_FLOAT;
	if (kind == SHMBUF_KIND_BOOL || kind == SHMBUF_KIND_UINT || kind == SHMBUF_KIND_OPAQUE)
		return r;
	if (kind == SHMBUF_KIND_INT)
		return r % 2 ? -(r / 2) - 1 : r / 2;
	switch (plane_count(dtype)) {
	case 1:
		return (r & 1) << 7 | r >> 1;
	case 2:
		return (r & 1) << 15 | r >> 1;
	case 4:
		return (r >> 16 & 1) << 31 | r >> 17 << 16 | (r & 0xffff);
	default:
		return restore_double(r);
	}
}

static bool decode_block(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype, const uint8_t *at,
			 const uint8_t *end)
{
	size_t planes = plane_count(dtype), n = raw_size / planes;
	uint8_t plane[BLOCK];

	for (size_t p = 0; p < planes; p++) {
		if (!decode_stages(plane, n, &at, end, 1))
			return false;
		for (size_t i = 0; i < n; i++)
			raw[i * planes + p] = plane[i];
	}
	for (size_t i = 0; i < n; i++) {
		uint64_t element = restore(little_endian(raw + i * planes, planes), dtype);

		for (size_t p = 0; p < planes; p++)
			raw[i * planes + p] = element >> 8 * p;
	}
	return at == end;
}

bool reference_decode(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype,
		      const uint8_t *payload, size_t size)
{
	size_t blocks = (raw_size + BLOCK - 1) / BLOCK, start = blocks ? (blocks - 1) * 8 : 0;

	if (start > size)
		return false;
	for (size_t b = 0; b < blocks; b++) {
		uint64_t end = b + 1 < blocks ? little_endian(payload + b * 8, 8) : size;
		size_t length = b + 1 < blocks ? BLOCK : raw_size - b * BLOCK;

		if (end <= start || end > size || end - start > length)
			return false;
		if (end - start == length)
			memcpy(raw + b * BLOCK, payload + start, length);
		else if (!decode_block(raw + b * BLOCK, length, dtype, payload + start,
				       payload + end))
			return false;
		start = end;
	}
	return start == size;
}

static struct stage random_word(bool last)
{
	struct stage s = { .kind = last ? PLAIN : 1 + random_below(KINDS - 1) };

	if (s.kind == ESCAPE || s.kind == LOW)
		s.width = 1 + random_below(1 + random_below(7));
	if (s.kind == PLAIN) {
		s.width = random_below(9);
		s.shift = random_below(9 - s.width);
		s.value = s.width < 8 ? random_below(256) : 0;
	}
	return s;
}

/* Returns the plane's end, or NULL if it does not fit. */
static uint8_t *random_plane(uint8_t *at, const uint8_t *end, size_t n)
{
	for (size_t left = 1 + random_below(MAX_STAGES); left; left--) {
		struct stage s = random_word(left == 1);
		size_t size = padded_body_size(&s, n);
		bool dense = random_below(3) == 0;

		if ((size_t)(end - at) < 4 + size)
			return NULL;
		for (size_t i = 0; i < size; i++)
			at[4 + i] = random_u64() | (dense && random_below(20) ? 255 : 0);
		s.body = at + 4;
		if (s.kind != PLAIN)
			s.value = bytes_wanted(&s, n);
		if (!word_is_allowed(&s, n))
			return NULL;
		memcpy(at, (uint8_t[]){ s.kind | s.width << 4, s.shift, s.value, s.value >> 8 }, 4);
		at += 4 + size;
		n = s.value;
	}
	return at;
}

size_t random_block(uint8_t *block, size_t raw_size, enum shmbuf_dtype dtype)
{
	size_t planes = plane_count(dtype), room = (raw_size - 1) / planes;
	uint8_t *at = block;

	for (size_t p = 0; p < planes; p++) {
		uint8_t *end;

		while (!(end = random_plane(at, at + room, raw_size / planes)))
			;
		at = end;
	}
	return at - block;
}
