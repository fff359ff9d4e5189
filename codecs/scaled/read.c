/* Decoding and adding scaled payloads on a CPU. As in write.c, plain blocks have vector loops. */
#include "codecs/scaled/vec_codes.h"

VEC struct scaled_block get_header(const char *from, enum shmbuf_dtype code, bool wide)
{
	struct scaled_block block = { 0 };
	float narrow[2] = { 0 };

	memcpy(wide ? (void *)&block : narrow, from, scaled_block_header_size(code, wide));
	return wide ? block : (struct scaled_block){ narrow[0], narrow[1] };
}

static void read_any_block(const struct payload *payload, int64_t first, size_t count, void *values,
			   enum put put)
{
	const struct convert_kernels *convert = &ISA(convert_kernels);
	struct scaled_format format = scaled_format_of(payload->codec->id);
	bool wide = payload->dtype == SHMBUF_FLOAT64;
	struct scaled_place place = scaled_place_of(format, wide, first, payload->count);
	struct scaled_block block = get_header(payload->data + place.header, format.code, wide);
	const char *codes = payload->data + place.codes;
	double scale = fabs(block.scale), decoded[CODEC_BLOCK];
	float numbers[CODEC_BLOCK];

	if (format.bits == 4)
		for (size_t i = 0; i < count; i++)
			numbers[i] = (float)scaled_int4((uint8_t)codes[i / 2] >> i % 2 * 4);
	else
		convert->load(SHMBUF_FLOAT32, numbers, format.code, codes, count, PUT_STORE);
	for (size_t i = 0; wide && i < count; i++)
		decoded[i] = SCALED_VALUE(format.code, numbers[i], scale, block.offset);
	for (size_t i = 0; !wide && i < count; i++)
		decoded[i] =
			SCALED_VALUE(format.code, numbers[i], (float)scale, (float)block.offset);
	for (size_t i = 0; block.scale < 0 && i < count; i++)
		if (scaled_value_of_special(format, numbers[i]) != 0)
			decoded[i] = scaled_value_of_special(format, numbers[i]);
	if (!wide)
		convert->store(SHMBUF_FLOAT32, numbers, SHMBUF_FLOAT64, decoded, count, PUT_STORE);
	if (element_size(payload->dtype) == 2)
		convert->round(payload->dtype, numbers, count);
	if (element_size(payload->values) == 2)
		convert->store(payload->values, values, SHMBUF_FLOAT32, numbers, count, put);
	else
		convert->load(payload->values, values, payload->values,
			      wide ? (void *)decoded : numbers, count, put);
}

static void read_any_blocks(const struct payload *payloads, size_t payload_count, int64_t first,
			    size_t count, void *values, enum put put)
{
	for (size_t k = 0; k < payload_count; k++)
		read_any_block(&payloads[k], first, count, values,
			       payload_count > 1 ? put_in_turn(put, k) : put);
}

VEC struct plain_block block_at(struct scaled_format format, const char *data,
				struct scaled_place place)
{
	const loose_f32 *header = (const loose_f32 *)(data + place.header);

	return (struct plain_block){ data + place.codes, header[0],
				     scaled_has_offset(format.code) ? header[1] : 0 };
}

/* A vector of 16 holds the values of all the int4 codes, which are then looked up. */
#if LANES == 16
#define LOOKS_UP(format) ((format).bits == 4)

/* The lookups take the two halves of each 16 elements by turns, and the sums lie likewise. */
VEC vf32 shuffle_for_lookups(vf32 v, bool back)
{
	return back ? __builtin_shufflevector(v, v, 0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11,
					      13, 15)
		    : __builtin_shufflevector(v, v, 0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14,
					      7, 15);
}

VEC vf32 look_up(enum shmbuf_dtype dtype, struct plain_block block, size_t index)
{
	vf32 numbers = { 0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1 };
	vu32 codes = (vu32)(VEC_AT(int64_t, block.codes + index / 2) - (vi64){ 0 }) >>
		     (vu32){ 0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28 };

	return _mm512_permutexvar_ps((__m512i)codes, vf32_round_to(dtype, numbers * block.scale));
}
#else
#define LOOKS_UP(format) false
#define shuffle_for_lookups(v, back) (v)
#define look_up(dtype, block, index) vf32_all(0)
#endif

VEC vf32 add_values(vf32 sum, struct scaled_format format, enum shmbuf_dtype dtype,
		    struct plain_block block, size_t index)
{
	if (LOOKS_UP(format))
		return sum + look_up(dtype, block, index);
	if (!scaled_has_offset(format.code) || dtype != SHMBUF_FLOAT32)
		return sum + vf32_round_to(dtype, values_at(format, block, index));

	/* The doubling in SCALED_VALUE() is exact, so it can be fused with the addition. */
	return vf32_add_exact_product(
		sum, vf32_load_as(format.code, block.codes + index) * block.scale + block.offset,
		2);
}

/*
 * Memory is fastest when it is read a page at a time. So while the steps of a sum go round the
 * payloads, they prefetch the whole next tile of the first, then that of the second, and so on.
 */
VEC void prefetch_next_tiles(struct scaled_format format, const char *const *payloads,
			     uint64_t tile, size_t step)
{
	size_t steps = CODEC_TILE / SUM_STRIDE, size = SUM_STRIDE * format.bits / 8;
	uintptr_t next = (uintptr_t)payloads[step / steps] + tile +
			 scaled_tile_size(format, false, CODEC_TILE);

	for (size_t at = 0; at < size; at += CACHE_LINE)
		__builtin_prefetch((const void *)(next + step % steps * size + at));
}

/* `within` is the block's first element, counted from that of its tile. */
VEC void sum_plain_blocks(struct scaled_format format, enum shmbuf_dtype dtype,
			  const char *const *payloads, size_t payload_count,
			  struct scaled_place place, size_t within, char *values, enum put put)
{
	uint64_t tile = place.codes - within * format.bits / 8;

	for (size_t i = 0; i < scaled_block_length(format); i += SUM_STRIDE) {
		vf32 sums[SUM_VECTORS];

		sums_begin(sums, values + i * 4, put);
		if (LOOKS_UP(format) && put == PUT_ADD)
			EACH_SUM(j)
				sums[j] = shuffle_for_lookups(sums[j], false);
		for (size_t k = 0; k < payload_count; k++) {
			struct plain_block block = block_at(format, payloads[k], place);

			prefetch_next_tiles(format, payloads, tile,
					    (within + i) / SUM_STRIDE * payload_count + k);
			EACH_SUM(j)
				sums[j] = add_values(sums[j], format, dtype, block, j * LANES);
		}
		if (LOOKS_UP(format))
			EACH_SUM(j)
				sums[j] = shuffle_for_lookups(sums[j], true);
		sums_end(sums, values + i * 4, put);
		place.codes += SUM_STRIDE * format.bits / 8;
	}
}

VEC void store_plain_block(struct scaled_format format, enum shmbuf_dtype half,
			   struct plain_block block, char *to, enum put put)
{
	prefetch_ahead(block.codes, scaled_block_length(format) * format.bits / 8);
#pragma GCC unroll 2
	for (size_t i = 0; i < scaled_block_length(format); i += 2 * LANES) {
		vf32 v[] = { values_at(format, block, i), values_at(format, block, i + LANES) };

		vec_store(to + i * 2,
			  half == SHMBUF_FLOAT16 ? vf32_pack_f16(v[0], v[1])
						 : vf32_pack_numbers(half, v),
			  put);
	}
}

/* Whether each of that many blocks has only finite values. */
VEC bool are_plain(struct scaled_format format, const char *const *payloads, size_t payload_count,
		   uint64_t header, size_t blocks)
{
	size_t fields = scaled_has_offset(format.code) ? 2 : 1;
	int others = 0;

	for (size_t k = 0; k < payload_count; k++)
		for (size_t i = 0; i < blocks * fields; i++)
			others |= !(((const loose_f32 *)(payloads[k] + header))[i] > 0) &
				  (i % fields == 0);
	return !others;
}

/* Whole blocks of one tile. */
VEC void read_blocks(struct scaled_format format, const struct payload *payloads,
		     size_t payload_count, int64_t first, size_t count, char *values, enum put put)
{
	struct scaled_place place = scaled_place_of(format, false, first, payloads->count);
	size_t size = element_size(payloads->values), length = scaled_block_length(format);
	size_t tile_size = scaled_tile_size(format, false, CODEC_TILE);
	const char *data[GROUP_SIZE] = { 0 };

	for (size_t k = 0; k < payload_count; k++) {
		data[k] = payloads[k].data;
		for (size_t at = 0; at < tile_size - scaled_codes_size(format, CODEC_TILE);
		     at += CACHE_LINE)
			__builtin_prefetch(
				(const void *)((uintptr_t)data[k] + place.header + tile_size + at));
	}

	bool all_plain = count == CODEC_TILE &&
			 are_plain(format, data, payload_count, place.header, CODEC_TILE / length);

	for (size_t i = 0; i < count; i += length) {
		char *to = values + i * size;
		size_t within = (uint64_t)first % CODEC_TILE + i;

		if (!all_plain &&
		    unlikely(!are_plain(format, data, payload_count, place.header, 1)))
			read_any_blocks(payloads, payload_count, first + (int64_t)i, length, to,
					put);
		else if (payloads->values == SHMBUF_FLOAT16)
			store_plain_block(format, SHMBUF_FLOAT16, block_at(format, data[0], place),
					  to, put);
		else if (payloads->values == SHMBUF_BFLOAT16)
			store_plain_block(format, SHMBUF_BFLOAT16, block_at(format, data[0], place),
					  to, put);
		else if (payloads->dtype == SHMBUF_FLOAT16)
			sum_plain_blocks(format, SHMBUF_FLOAT16, data, payload_count, place, within,
					 to, put);
		else if (payloads->dtype == SHMBUF_BFLOAT16)
			sum_plain_blocks(format, SHMBUF_BFLOAT16, data, payload_count, place,
					 within, to, put);
		else if (payload_count == 1 && put == PUT_STORE)
			sum_plain_blocks(format, SHMBUF_FLOAT32, data, 1, place, within, to,
					 PUT_STORE);
		else
			sum_plain_blocks(format, SHMBUF_FLOAT32, data, payload_count, place, within,
					 to, put);
		place.codes += length * format.bits / 8;
		place.header += scaled_block_header_size(format.code, false);
	}
}

static void scaled_read(const struct payload *payloads, size_t payload_count, int64_t first,
			size_t count, void *values, enum put put)
{
	size_t length = scaled_block_length(scaled_format_of(payloads->codec->id));
	size_t done = payloads->values == SHMBUF_FLOAT64 ? 0 : count & -length;

	switch (payloads->codec->id) {
#define CASE(codec)                                                                                \
	case codec:                                                                                \
		read_blocks(scaled_format_of(codec), payloads, payload_count, first, done, values, \
			    put);                                                                  \
		break;
		SCALED_CODECS(CASE)
#undef CASE
	default:
		break;
	}
	for (; done < count; done += length)
		read_any_blocks(payloads, payload_count, first + (int64_t)done,
				MIN(length, count - done),
				(char *)values + done * element_size(payloads->values), put);
}

const struct scaled_decoder ISA(scaled_decoder) = { .read = scaled_read };
