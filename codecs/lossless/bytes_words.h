/* bytes.h with one 64-bit word to a lane: for a GPU, and for any CPU. */
#ifndef CODECS_LOSSLESS_BYTES_WORDS_H
#define CODECS_LOSSLESS_BYTES_WORDS_H

typedef uint64_t vec_flags; /* the top bit of each byte */

#define TOP_BITS EACH_BYTE(0x80)
#define EVEN_BYTES 0x00ff00ff00ff00ffull
#define EVEN_PAIRS 0x0000ffff0000ffffull

INLINE vec vec_splat(uint8_t byte)
{
	return EACH_BYTE(byte);
}

INLINE vec vec_load(const uint8_t *from)
{
	return load_u64(from + lane() * 8);
}

INLINE void vec_store(uint8_t *to, vec v)
{
	store_u64(to + lane() * 8, v);
}

INLINE vec vec_add(vec a, vec b)
{
	return ((a & ~TOP_BITS) + (b & ~TOP_BITS)) ^ ((a ^ b) & TOP_BITS);
}

INLINE vec vec_sub(vec a, vec b)
{
	return ((a | TOP_BITS) - (b & ~TOP_BITS)) ^ (~(a ^ b) & TOP_BITS);
}

INLINE vec vec_negative(vec v)
{
#if LANES > 1
	return spread_signs(v) | (vec)spread_signs(v >> 32) << 32;
#else
	return (v >> 7 & EACH_BYTE(1)) * 255;
#endif
}

INLINE vec_flags vec_at_least(vec v, uint8_t limit)
{
	return (((v & ~TOP_BITS) + EACH_BYTE(128 - limit)) | v) & TOP_BITS;
}

INLINE vec vec_min(vec v, uint8_t limit)
{
	vec reached = vec_negative(vec_at_least(v, limit));

	return (v & ~reached) | (EACH_BYTE(limit) & reached);
}

INLINE vec vec_sums(vec v)
{
#if LANES > 1
	return __dp4a((uint32_t)v, 0x01010101U, __dp4a((uint32_t)(v >> 32), 0x01010101U, 0U));
#else
	uint64_t pairs = (v & EVEN_BYTES) + (v >> 8 & EVEN_BYTES);

	return ((uint32_t)pairs + (uint32_t)(pairs >> 32)) * 0x10001u >> 16;
#endif
}

INLINE uint32_t vec_total(vec sums)
{
	return (uint32_t)sums;
}

INLINE uint64_t vec_or_words(vec v)
{
	return v;
}

INLINE uint32_t flags_count(vec_flags flags)
{
	return (((uint32_t)flags >> 7) + (uint32_t)(flags >> 39)) * 0x01010101u >> 24;
}

INLINE vec vec_tally(vec counts, vec_flags flags)
{
	return counts + (flags >> 7);
}

INLINE uint32_t vec_compress(uint8_t *to, vec v, vec_flags flags)
{
	uint32_t total, at = lanes_prefix(flags_count(flags), &total);

	for (uint32_t i = 0; i < 64; i += 8) {
		uint32_t flag = flags >> (i + 7) & 1;

		/* A lone lane may store a byte that the next one replaces, and saves a branch. */
		if (LANES == 1 || flag)
			to[at] = (uint8_t)(v >> i);
		at += flag;
	}
	return total;
}

#if LANES > 1

/* The first `size` bytes of the result, from the aligned words that hold them and no others. */
INLINE vec load_bytes(const uint8_t *from, uint32_t size)
{
	if (size == COMMON_WIDTH) /* such fields lie on even addresses */
		return *(const uint16_t *)from;

	uint32_t skipped = (uintptr_t)from % 4, end = skipped + size;
	const uint8_t *words = from - skipped;
	uint32_t a = load_u32(words), b = end > 4 ? load_u32(words + 4) : 0;
	uint32_t c = end > 8 ? load_u32(words + 8) : 0;

	return __funnelshift_r(a, b, skipped * 8) | (vec)__funnelshift_r(b, c, skipped * 8) << 32;
}

INLINE void store_bytes(uint8_t *to, vec v, uint32_t size)
{
	if (size == COMMON_WIDTH) {
		*(uint16_t *)to = (uint16_t)v;
		return;
	}
	for (uint32_t i = 0; i < 7; i++)
		if (i < size)
			to[i] = (uint8_t)(v >> 8 * i);
}

/* The bytes of `v` whose numbers are the bytes of `order`. */
INLINE uint32_t pick_four(vec v, uint32_t order)
{
	return __byte_perm((uint32_t)v, v >> 32, __byte_perm(order | order >> 4, 0, 0x20));
}

INLINE void vec_unzip(vec a, vec b, vec *even, vec *odd)
{
	*even = __byte_perm(a, a >> 32, 0x6420) | (vec)__byte_perm(b, b >> 32, 0x6420) << 32;
	*odd = __byte_perm(a, a >> 32, 0x7531) | (vec)__byte_perm(b, b >> 32, 0x7531) << 32;
}

INLINE vec zip_four(uint32_t even, uint32_t odd)
{
	return __byte_perm(even, odd, 0x5140) | (vec)__byte_perm(even, odd, 0x7362) << 32;
}

#else

INLINE vec load_bytes(const uint8_t *from, uint32_t size)
{
	(void)size;
	return load_u64(from);
}

INLINE void store_bytes(uint8_t *to, vec v, uint32_t size)
{
	(void)size;
	store_u64(to, v);
}

INLINE uint32_t pick_four(vec v, uint32_t order)
{
	uint32_t picked = 0;

	for (uint32_t i = 0; i < 32; i += 8)
		picked |= (uint32_t)(v >> 8 * (order >> i & 7) & 255) << i;
	return picked;
}

INLINE vec even_four(vec v)
{
	v &= EVEN_BYTES;
	v = (v | v >> 8) & EVEN_PAIRS;
	return (uint32_t)(v | v >> 16);
}

INLINE void vec_unzip(vec a, vec b, vec *even, vec *odd)
{
	*even = even_four(a) | even_four(b) << 32;
	*odd = even_four(a >> 8) | even_four(b >> 8) << 32;
}

INLINE vec space_four(vec v)
{
	v = (v | v << 16) & EVEN_PAIRS;
	return (v | v << 8) & EVEN_BYTES;
}

INLINE vec zip_four(uint32_t even, uint32_t odd)
{
	return space_four(even) | space_four(odd) << 8;
}

#endif

INLINE void vec_zip(vec even, vec odd, vec *a, vec *b)
{
	*a = zip_four((uint32_t)even, (uint32_t)odd);
	*b = zip_four(even >> 32, odd >> 32);
}

INLINE vec vec_expand(const uint8_t *from, vec_flags flags, uint32_t *count)
{
	vec run = load_bytes(from + lanes_prefix(flags_count(flags), count), 8);
	uint64_t before = (flags >> 7) * (EACH_BYTE(1) << 8);

	return (pick_four(run, (uint32_t)before) | (vec)pick_four(run, before >> 32) << 32) &
	       vec_negative(flags);
}

INLINE void vec_pack(uint8_t *to, vec v, uint32_t width, uint32_t left)
{
	v = close_gap(v, EVEN_BYTES, 8, width);
	v = close_gap(v, EVEN_PAIRS, 16, 2 * width);
	if (lane() * 8 < left)
		store_bytes(to + lane() * width, close_gap(v, 0xffffffff, 32, 4 * width), width);
}

INLINE vec vec_unpack(const uint8_t *from, uint32_t width, uint32_t left)
{
	return fields_to_bytes(lane() * 8 < left ? load_bytes(from + lane() * width, width) : 0,
			       width);
}

#endif
