/* Copying a rectangle of elements, compiled for each instruction set. */
#include "shmbuf/tensor/block.h"

#include <stdbool.h>
#include <string.h>

#ifdef BUILD_AVX2
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#define INLINE static inline __attribute__((always_inline))

/* The side of the square that is transposed in registers, by element size. */
#if defined(BUILD_AVX512)
#define SIDE_2 16
#define SIDE_4 16
#define SIDE_8 8
#define EVERY_OTHER_8 0, 2, 4, 6, 9, 11, 13, 15
#elif defined(BUILD_AVX2)
#define SIDE_2 8
#define SIDE_4 8
#define SIDE_8 4
#define EVERY_OTHER_8 0, 2, 5, 7
#else
#define SIDE_2 8
#define SIDE_4 4
#define SIDE_8 2
#define EVERY_OTHER_8 0, 3
#endif
#define SIDE_1 16

/* Shuffle indices that take lanes from two vectors of `n` alternately, starting at lane `i`. */
#define ZIP_2(i, n) (i), (i) + (n)
#define ZIP_4(i, n) ZIP_2(i, n), ZIP_2((i) + 1, n)
#define ZIP_8(i, n) ZIP_4(i, n), ZIP_4((i) + 2, n)
#define ZIP_16(i, n) ZIP_8(i, n), ZIP_8((i) + 4, n)
#define ZIP(a, b, i, n) __builtin_shufflevector(a, b, ZIP_##n(i, n))

/* Zipping row i with row i + side / 2, as often as `side` can be halved, transposes a square. */
#define DEFINE_SQUARE(name, type, side)                                                            \
	static void name(char *to, int64_t to_stride, const char *from, int64_t from_stride)       \
	{                                                                                          \
		typedef type row __attribute__((vector_size((side) * sizeof(type))));              \
		row rows[side], zipped[side];                                                      \
                                                                                                   \
		for (int i = 0; i < (side); i++)                                                   \
			memcpy(&rows[i], from + i * from_stride, sizeof(row));                     \
		for (int round = 0; round < __builtin_ctz(side); round++) {                        \
			for (int i = 0; i < (side) / 2; i++) {                                     \
				row a = rows[i], b = rows[i + (side) / 2];                         \
                                                                                                   \
				zipped[2 * i] = ZIP(a, b, 0, side);                                \
				zipped[2 * i + 1] = ZIP(a, b, (side) / 2, side);                   \
			}                                                                          \
			_Pragma("GCC unroll 16") for (int i = 0; i < (side); i++) rows[i] =        \
				zipped[i];                                                         \
		}                                                                                  \
		for (int i = 0; i < (side); i++)                                                   \
			memcpy(to + i * to_stride, &rows[i], sizeof(row));                         \
	}

DEFINE_SQUARE(square_1, uint8_t, SIDE_1)
DEFINE_SQUARE(square_2, uint16_t, SIDE_2)
#ifdef BUILD_AVX2
/* Shuffles between the halves of a register are slow, so the loads do that part. */
static void square_4(char *to, int64_t to_stride, const char *from, int64_t from_stride)
{
	for (int half = 0; half < 2; half++, from += sizeof(__m128), to += 4 * to_stride) {
		__m256 rows[4];

		for (int i = 0; i < 4; i++)
			rows[i] = _mm256_loadu2_m128((const void *)(from + (i + 4) * from_stride),
						     (const void *)(from + i * from_stride));
		for (int round = 0; round < 2; round++) {
			__m256 a = rows[0], b = rows[1], c = rows[2], d = rows[3];

			rows[0] = _mm256_unpacklo_ps(a, c);
			rows[1] = _mm256_unpackhi_ps(a, c);
			rows[2] = _mm256_unpacklo_ps(b, d);
			rows[3] = _mm256_unpackhi_ps(b, d);
		}
		for (int i = 0; i < 4; i++)
			_mm256_storeu_ps((void *)(to + i * to_stride), rows[i]);
	}
}
#else
DEFINE_SQUARE(square_4, uint32_t, SIDE_4)
#endif
DEFINE_SQUARE(square_8, uint64_t, SIDE_8)

/* Where a side does not divide the block, the last square overlaps the one before it. */
static bool transpose(struct grid to, struct grid from, int64_t width, int64_t height, int64_t size)
{
	static const struct {
		void (*run)(char *to, int64_t to_stride, const char *from, int64_t from_stride);
		int64_t side;
	} squares[] = { { square_1, SIDE_1 },
			{ square_2, SIDE_2 },
			{ square_4, SIDE_4 },
			{ square_8, SIDE_8 },
			{ NULL, INT64_MAX } };
	int kind = __builtin_ctzll(size);
	int64_t side = squares[kind].side;

	if (width < side || height < side)
		return false;
	for (int64_t left = 0; left < width; left += side) {
		for (int64_t top = 0; top < height; top += side) {
			int64_t x = MIN(left, width - side), y = MIN(top, height - side);

			squares[kind].run(to.data + y * to.row_stride + x * size, to.row_stride,
					  from.data + y * size + x * from.stride, from.stride);
		}
	}
	return true;
}

/*
 * The compiler vectorises loops over pieces of this fixed size, with no scalar remainder loop. The
 * last piece of a row overlaps the one before it.
 */
#define PIECE_BYTES 64

INLINE void gather_pieces(struct grid to, struct grid from, int64_t width, int64_t height,
			  int64_t size, int64_t stride)
{
	int64_t piece = PIECE_BYTES / size;

	for (int64_t y = 0; y < height; y++) {
		for (int64_t left = 0; left < width; left += piece) {
			int64_t x = MIN(left, width - piece);
			char *target = to.data + y * to.row_stride + x * size;
			const char *source = from.data + y * from.row_stride + x * stride * size;

#ifndef __clang__
#pragma GCC ivdep
#endif
#pragma GCC unroll 1
			for (int64_t i = 0; i < piece; i++)
				memcpy(target + i * size, source + i * stride * size, size);
		}
	}
}

/* Pairs are narrowed to one element. The last vector takes the pairs that end with a wanted one. */
#define DEFINE_EVERY_OTHER(name, type, pair_type)                                                  \
	static void name(struct grid to, struct grid from, int64_t width, int64_t height)          \
	{                                                                                          \
		typedef pair_type pairs __attribute__((vector_size(SIDE_4 * 4)));                  \
		typedef type row __attribute__((vector_size(SIDE_4 * 2)));                         \
		const int64_t side = sizeof(row) / sizeof(type);                                   \
                                                                                                   \
		for (int64_t y = 0; y < height;                                                    \
		     y++, to.data += to.row_stride, from.data += from.row_stride) {                \
			pairs both;                                                                \
			row wanted;                                                                \
                                                                                                   \
			for (int64_t x = 0; x + side < width; x += side) {                         \
				memcpy(&both, from.data + x * sizeof(pair_type), sizeof(both));    \
				wanted = __builtin_convertvector(both, row);                       \
				memcpy(to.data + x * sizeof(type), &wanted, sizeof(row));          \
			}                                                                          \
			memcpy(&both, from.data + (2 * (width - side) - 1) * sizeof(type),         \
			       sizeof(both));                                                      \
			wanted = __builtin_convertvector(both >> 8 * sizeof(type), row);           \
			memcpy(to.data + (width - side) * sizeof(type), &wanted, sizeof(row));     \
		}                                                                                  \
	}

DEFINE_EVERY_OTHER(every_other_1, uint8_t, uint16_t)
DEFINE_EVERY_OTHER(every_other_2, uint16_t, uint32_t)
DEFINE_EVERY_OTHER(every_other_4, uint32_t, uint64_t)

/* The second vector ends with the last element that is wanted. */
static void every_other_8(struct grid to, struct grid from, int64_t width, int64_t height)
{
	typedef uint64_t row __attribute__((vector_size(SIDE_8 * 8)));
	row low, high;

	for (int64_t y = 0; y < height;
	     y++, to.data += to.row_stride, from.data += from.row_stride) {
		for (int64_t left = 0; left < width; left += SIDE_8) {
			int64_t x = MIN(left, width - SIDE_8);

			memcpy(&low, from.data + 16 * x, sizeof(row));
			memcpy(&high, from.data + 16 * x + sizeof(row) - 8, sizeof(row));
			low = __builtin_shufflevector(low, high, EVERY_OTHER_8);
			memcpy(to.data + 8 * x, &low, sizeof(row));
		}
	}
}

static void (*const every_other[])(struct grid, struct grid, int64_t,
				   int64_t) = { every_other_1, every_other_2, every_other_4,
						every_other_8 };

/* Between `channels` planes and pixels that hold one element of each. */
INLINE void shuffle_pieces(char *pixels, char *planes, int64_t plane_stride, int64_t count,
			   int64_t size, int64_t channels, bool to_planes)
{
	int64_t piece = PIECE_BYTES / size;

	for (int64_t left = 0; left < count; left += piece) {
		int64_t x = MIN(left, count - piece);
		char *pixel = pixels + x * channels * size, *plane = planes + x * size;

#ifndef __clang__
#pragma GCC ivdep
#endif
#pragma GCC unroll 1
		for (int64_t i = 0; i < piece; i++) {
			for (int64_t c = 0; c < channels; c++) {
				char *a = pixel + (i * channels + c) * size;
				char *b = plane + c * plane_stride + i * size;

				memcpy(to_planes ? b : a, to_planes ? a : b, size);
			}
		}
	}
}

INLINE void copy_elements(struct grid to, struct grid from, int64_t width, int64_t height,
			  int64_t size)
{
	for (int64_t y = 0; y < height; y++) {
		char *target = to.data + y * to.row_stride;
		const char *source = from.data + y * from.row_stride;

#pragma GCC unroll 4
		for (int64_t x = 0; x < width; x++)
			memcpy(target + x * to.stride, source + x * from.stride, size);
	}
}

static void swap_axes(struct grid *to, struct grid *from, int64_t *width, int64_t *height)
{
	int64_t old_width = *width;

	*to = (struct grid){ to->data, to->row_stride, to->stride };
	*from = (struct grid){ from->data, from->row_stride, from->stride };
	*width = *height;
	*height = old_width;
}

#define RGB 3
#define SHORT_ROW 8

INLINE void copy_sized(struct grid to, struct grid from, int64_t width, int64_t height,
		       int64_t size)
{
	bool dense = to.stride == size, transposed = dense && from.row_stride == size;
	bool wide = dense && width * size >= PIECE_BYTES, tall = height * size >= PIECE_BYTES;

	if (wide && !from.stride) {
		gather_pieces(to, from, width, height, size, 0);
	} else if (wide && from.stride == -size) {
		gather_pieces(to, from, width, height, size, -1);
	} else if (wide && from.stride == 2 * size && !transposed) {
		every_other[__builtin_ctzll(size)](to, from, width, height);
	} else if (transposed && wide && height == RGB && from.stride == RGB * size) {
		shuffle_pieces(from.data, to.data, to.row_stride, width, size, RGB, true);
	} else if (transposed && tall && width == RGB && to.row_stride == RGB * size) {
		shuffle_pieces(to.data, from.data, from.stride, height, size, RGB, false);
	} else if (!transposed || !transpose(to, from, width, height, size)) {
		if (width < SHORT_ROW && height > width)
			swap_axes(&to, &from, &width, &height);
		copy_elements(to, from, width, height, size);
	}
}

/* Rows of `unit` to twice as many bytes, as two moves that overlap. */
INLINE void copy_short_rows(struct grid to, struct grid from, int64_t bytes, int64_t height,
			    int64_t unit)
{
	for (int64_t y = 0; y < height; y++) {
		char *target = to.data + y * to.row_stride;
		const char *source = from.data + y * from.row_stride;

		memcpy(target, source, unit);
		memcpy(target + bytes - unit, source + bytes - unit, unit);
	}
}

static void copy_rows(struct grid to, struct grid from, int64_t bytes, int64_t height)
{
	if (bytes > 128)
		for (int64_t y = 0; y < height; y++)
			memcpy(to.data + y * to.row_stride, from.data + y * from.row_stride, bytes);
	else if (bytes >= 64)
		copy_short_rows(to, from, bytes, height, 64);
	else if (bytes >= 32)
		copy_short_rows(to, from, bytes, height, 32);
	else if (bytes >= 16)
		copy_short_rows(to, from, bytes, height, 16);
	else if (bytes >= 8)
		copy_short_rows(to, from, bytes, height, 8);
	else if (bytes >= 4)
		copy_short_rows(to, from, bytes, height, 4);
	else
		copy_short_rows(to, from, bytes, height, 2);
}

static void copy_block(struct grid to, struct grid from, int64_t width, int64_t height,
		       int64_t size)
{
	if (width == 1 || (to.stride != size && to.row_stride == size))
		swap_axes(&to, &from, &width, &height);
	if (to.stride == size && from.stride == size && width > 1)
		copy_rows(to, from, width * size, height);
	else if (size == 1)
		copy_sized(to, from, width, height, 1);
	else if (size == 2)
		copy_sized(to, from, width, height, 2);
	else if (size == 4)
		copy_sized(to, from, width, height, 4);
	else if (size == 8)
		copy_sized(to, from, width, height, 8);
	else if (size == 16)
		copy_elements(to, from, width, height, 16);
	else
		copy_elements(to, from, width, height, 32);
}

static void stream_line(char *to, const char *from)
{
#if defined(BUILD_AVX512) || defined(BUILD_AVX2)
	typedef long long part __attribute__((vector_size(SIDE_4 * 4)));

	for (size_t i = 0; i < CACHE_LINE; i += sizeof(part)) {
		part value;

		memcpy(&value, from + i, sizeof(value));
		__asm__("vmovntdq %1, %0" : "=m"(*(part *)(to + i)) : "v"(value));
	}
#elif defined(__SSE2__)
	for (size_t i = 0; i < CACHE_LINE; i += sizeof(__m128i))
		_mm_stream_si128((__m128i *)(to + i), _mm_loadu_si128((const __m128i *)(from + i)));
#else
	memcpy(to, from, CACHE_LINE);
#endif
}

static void stream(char *to, const char *from, size_t size)
{
	size_t done = MIN(size, -(uintptr_t)to % CACHE_LINE);

	if (done)
		memcpy(to, from, done);
	for (; size - done >= CACHE_LINE; done += CACHE_LINE)
		stream_line(to + done, from + done);
	if (done < size)
		memcpy(to + done, from + done, size - done);
}

static void stream_end(void)
{
#ifdef __SSE2__
	_mm_sfence();
#endif
}

const struct block_kernels ISA(block_kernels) = { copy_block, stream, stream_end };
