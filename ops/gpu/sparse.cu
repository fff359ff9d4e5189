/* The CUDA kernel that adds the rows of a COO tensor to a dense one. */
#include "ops/gpu/operands.cuh"

template <typename T> DEVICE void add_element(const kernel &row, char *dense, const char *value)
{
	shmbuf_dtype dtype = (shmbuf_dtype)row.dtypes[ROW_DENSE];
	T scale;

	memcpy(&scale, &row.constants[ROW_SCALE], sizeof(T));
	store(dtype, dense, wide_dtype<T>,
	      scalar_of(scale * load<T>((shmbuf_dtype)row.dtypes[ROW_VALUE], value) +
			load<T>(dtype, dense)));
}

/* The thread that has the first of some duplicates adds them all, so the order is the CPU's. */
DEFINE_KERNEL(add_sparse_rows)
{
	const kernel &row = args.row;

	for (uint64_t i = grid_thread(); i < (uint64_t)args.count * row.kept.count;
	     i += grid_threads()) {
		int64_t first = i / row.kept.count, element = i % row.kept.count;
		int64_t place = args.offsets[first].dense;

		if (first && args.offsets[first - 1].dense == place)
			continue;

		char *dense =
			row.data[ROW_DENSE] + place + walk_offset(&row.kept, ROW_DENSE, element);
		const char *values =
			row.data[ROW_VALUE] + walk_offset(&row.kept, ROW_VALUE, element);

		for (int64_t next = first; next < args.count && args.offsets[next].dense == place;
		     next++) {
			const char *value = values + args.offsets[next].value;

			if (row.args.work == SHMBUF_FLOAT32)
				add_element<float>(row, dense, value);
			else if (row.args.work == SHMBUF_FLOAT64)
				add_element<double>(row, dense, value);
			else
				add_element<uint64_t>(row, dense, value);
		}
	}
}
