#include "codecs/files/formats/nd4j.h"

#include <shmbuf/codec.h>

const struct nd4j_type nd4j_types[SHMBUF_DTYPE_END] = {
	[SHMBUF_FLOAT64] = { "DOUBLE", 0, 0x4000 },   [SHMBUF_FLOAT32] = { "FLOAT", 1, 0x2000 },
	[SHMBUF_FLOAT16] = { "HALF", 2, 0x1000 },     [SHMBUF_INT64] = { "LONG", 3, 0x40000 },
	[SHMBUF_INT32] = { "INT", 4, 0x20000 },	      [SHMBUF_INT16] = { "SHORT", 5, 0x10000 },
	[SHMBUF_UINT8] = { "UBYTE", 6, 0x808000 },    [SHMBUF_INT8] = { "BYTE", 7, 0x8000 },
	[SHMBUF_BOOL] = { "BOOL", 8, 0x80000 },	      [SHMBUF_BFLOAT16] = { "BFLOAT16", 11, 0x800 },
	[SHMBUF_UINT16] = { "UINT16", 12, 0x810000 }, [SHMBUF_UINT32] = { "UINT32", 13, 0x820000 },
	[SHMBUF_UINT64] = { "UINT64", 14, 0x840000 },
};

const struct format nd4j_format = {
	.name = "nd4j",
	.extension = ".bin",
	.title = "an ND4J file",
	.rewritten_in_place = true,
	.own_codec = SHMBUF_CODEC_GZIP,
	.recognise = nd4j_recognise,
	.read_table = nd4j_read_table,
	.read_head = nd4j_read_head,
	.release_reader = nd4j_release_reader,
	.write_table = nd4j_write_table,
	.write_run = nd4j_write_run,
	.write_end = nd4j_write_end,
	.release_writer = nd4j_release_writer,
};
