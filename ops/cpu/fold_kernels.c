#include "ops/cpu/kernels.h"

/* As in NumPy, few values are added in a row, and then few of their sums. */
#define SHORT_SUM 8

/* A row is searched for its extreme in pieces of this many elements. */
#define SEARCH_PIECE 128

#define DEFINE_FOLD(name, fold, rows, columns)                                                     \
	static void TYPED(rows_##name)(const struct fold_block *block)                             \
	{                                                                                          \
		TYPED(rows)(fold, block);                                                          \
	}                                                                                          \
	static void TYPED(columns_##name)(const struct fold_block *block)                          \
	{                                                                                          \
		TYPED(columns)(fold, block);                                                       \
	}

#define LIST_FOLD(name, fold)                                                                      \
	.rows[fold] = TYPED(rows_##name), .columns[fold] = TYPED(columns_##name)

#define TYPED_CODE "ops/cpu/fold_loops.h"
#include "ops/each_type.h"

fold_loop_table ISA(fold_loops) = LOOP_TABLE(fold_loops);
