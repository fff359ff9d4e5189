/* A plain decoder of the `lossless` and `delta` payloads, which shares no code with the library. */
#include "tests/lossless/reference.h"

#include "tests/support/support.h"

#include <string.h>
#include <xxhash.h>
#include <zstd.h>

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

typedef bool chunk_decoder(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype,
			   const uint8_t *at, const uint8_t *end);

static bool decode_chunks(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype,
			  const uint8_t *payload, size_t size, size_t chunk, chunk_decoder *decode)
{
	size_t chunks = (raw_size + chunk - 1) / chunk, start = chunks ? (chunks - 1) * 8 : 0;

	if (start > size)
		return false;
	for (size_t c = 0; c < chunks; c++) {
		uint64_t end = c + 1 < chunks ? little_endian(payload + c * 8, 8) : size;
		size_t length = c + 1 < chunks ? chunk : raw_size - c * chunk;

		if (end <= start || end > size || end - start > length)
			return false;
		if (end - start == length)
			memcpy(raw + c * chunk, payload + start, length);
		else if (!decode(raw + c * chunk, length, dtype, payload + start, payload + end))
			return false;
		start = end;
	}
	return start == size;
}

static bool decode_zstd_planes(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype,
			       const uint8_t *at, const uint8_t *end)
{
	static uint8_t planes[1 << 20];
	size_t count = plane_count(dtype), n = raw_size / count;

	if (ZSTD_decompress(planes, raw_size, at, end - at) != raw_size)
		return false;
	for (size_t i = 0; i < raw_size; i++)
		raw[i] = planes[i % count * n + i / count];
	return true;
}

bool reference_decode(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype,
		      const uint8_t *payload, size_t size)
{
	if (size % 4 != (raw_size % 4 == 1 ? 3 : 1))
		return decode_chunks(raw, raw_size, dtype, payload, size, BLOCK, decode_block);

	size_t kind = payload[0] & 15, padding = payload[0] >> 4, body = size - 1 - padding;

	if (padding > 3 || padding >= size)
		return false;
	if (kind == 2)
		return decode_chunks(raw, raw_size, dtype, payload + 1, body, 1 << 20,
				     decode_zstd_planes);
	if (kind != 1 || body != shmbuf_dtype_size(dtype))
		return false;
	for (size_t i = 0; i < raw_size; i++)
		raw[i] = payload[1 + i % body];
	return true;
}

static bool decode_list(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype, const uint8_t **at,
			const uint8_t *end)
{
	for (size_t done = 0; done < raw_size; done += BLOCK) {
		size_t length = raw_size - done < BLOCK ? raw_size - done : BLOCK;
		size_t size = end - *at < 2 ? 0 : little_endian(*at, 2);

		if (!size || size > length || size + 2 > (size_t)(end - *at))
			return false;
		if (size == length)
			memcpy(raw + done, *at + 2, size);
		else if (!decode_block(raw + done, length, dtype, *at + 2, *at + 2 + size))
			return false;
		*at += 2 + size;
	}
	return true;
}

static void add_to_word(uint8_t *word, size_t size, uint64_t difference)
{
	uint64_t sum = little_endian(word, size) + difference;

	for (size_t i = 0; i < size; i++)
		word[i] = sum >> 8 * i;
}

static bool decode_delta_chunk(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype,
			       const uint8_t *at, const uint8_t *end)
{
	static const enum shmbuf_dtype signed_of[] = {
		[1] = SHMBUF_INT8, [2] = SHMBUF_INT16, [4] = SHMBUF_INT32, [8] = SHMBUF_INT64
	};
	static uint8_t gaps[4 * 2048], words[256 << 10];
	size_t size = plane_count(dtype), next = 0;

	if (end - at < 13 || little_endian(at, 4) != (uint32_t)XXH3_64bits(at + 4, end - at - 4))
		return false;

	uint64_t base_hash = little_endian(at + 4, 8), kind = at[12];

	at += 13;
	if (kind == 2)
		return decode_list(raw, raw_size, dtype, &at, end) && at == end;
	if (kind > 2 || base_hash != XXH3_64bits(raw, raw_size))
		return false;
	if (kind == 1 && !decode_list(words, raw_size, signed_of[size], &at, end))
		return false;
	for (size_t i = 0; kind == 1 && i < raw_size; i += size)
		add_to_word(raw + i, size, little_endian(words + i, size));
	while (kind == 0 && end - at >= 2) {
		size_t count = little_endian(at, 2);

		at += 2;
		if (!count || count > 2048 ||
		    !decode_list(gaps, 4 * count, SHMBUF_UINT32, &at, end) ||
		    !decode_list(words, size * count, signed_of[size], &at, end))
			return false;
		for (size_t i = 0; i < count; i++, next++) {
			bool negative = words[(i + 1) * size - 1] >> 7;

			next += little_endian(gaps + 4 * i, 4);
			if (next >= raw_size / size)
				return false;
			add_to_word(raw + next * size, size,
				    little_endian(words + i * size, size) + !negative);
		}
	}
	return at == end;
}

bool reference_apply_delta(uint8_t *raw, size_t raw_size, enum shmbuf_dtype dtype,
			   const uint8_t *payload, size_t size)
{
	if (size < 8 || memcmp(payload, "\017delta\001\377", 8) != 0 ||
	    (raw_size <= BLOCK && size >= raw_size))
		return reference_decode(raw, raw_size, dtype, payload, size);
	return decode_chunks(raw, raw_size, dtype, payload + 8, size - 8, 256 << 10,
			     decode_delta_chunk);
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
