/* Bringing a rectangle of a kernel's operands to the vector loops, and its results back. */
#include "ops/cpu/cpu.h"

#include "codecs/cast/cast.h"

/*
 * Pads a short strip. In any dtype these bytes make a normal number, which no function is slow on.
 */
#define HARMLESS_BYTE 0x3f

static map_loop *half_loop(const struct kernel *kernel)
{
	bool is_bfloat16 = kernel->dtypes[KERNEL_OUT] == SHMBUF_BFLOAT16;

	return (*ISA_SELECT(half_loops))[is_bfloat16][kernel->args.formula];
}

enum shmbuf_dtype loop_dtype(const struct kernel *kernel)
{
	enum shmbuf_dtype dtype = kernel->dtypes[KERNEL_OUT], work = kernel->args.work;

	if (!is_half(dtype) || work != SHMBUF_FLOAT32 || kernel->args.reduce)
		return work;
	for (int i = 0; i < kernel->inputs; i++)
		if (kernel->data[i] && kernel->dtypes[i] != dtype)
			return work;
	return half_loop(kernel) ? dtype : work;
}

void stage_begin(struct stage *stage, const struct kernel *kernel)
{
	stage->kernel = kernel;
	stage->loops = (*ISA_SELECT(map_loops))[kernel->args.work];
	stage->dtype = loop_dtype(kernel);
	stage->terms = is_half(stage->dtype) ? stage->dtype : term_dtype(&kernel->args);
	stage->loop = is_half(stage->dtype) ? half_loop(kernel)
					    : stage->loops->formulas[kernel->args.formula];
	for (int i = 0; i < KERNEL_INPUTS; i++)
		stage->staged[i].source = NULL;
}

static void convert(enum shmbuf_dtype to_dtype, void *to, enum shmbuf_dtype from_dtype,
		    const void *from, size_t count)
{
	const struct convert_kernels *kernels = ISA_SELECT(convert_kernels);
	struct tile_buffer wide;

	if (!is_integer(to_dtype) || !is_integer(from_dtype)) {
		kernels->cast(to_dtype, to, from_dtype, from, count, PUT_STORE);
	} else if (element_size(to_dtype) == sizeof(int64_t)) {
		kernels->load(SHMBUF_INT64, to, from_dtype, from, count, PUT_STORE);
	} else {
		kernels->load(SHMBUF_INT64, wide.bytes, from_dtype, from, count, PUT_STORE);
		kernels->store(to_dtype, to, SHMBUF_INT64, wide.bytes, count, PUT_STORE);
	}
}

const char *stage_input(struct stage *stage, int input, enum shmbuf_dtype work, struct grid from,
			int64_t width, int64_t height)
{
	enum shmbuf_dtype dtype = stage->kernel->dtypes[input];
	struct staged *staged = &stage->staged[input];
	char *values = stage->inputs[input].bytes;
	int64_t size = element_size(dtype);
	bool is_run = grid_is_run(from, width, height, size), is_work = is_stored_as(dtype, work);
	struct tile_buffer packed;

	if (is_run && is_work)
		return from.data;
	if (staged->source == from.data && staged->width == width && staged->height == height &&
	    staged->dtype == work)
		return values;
	*staged = (struct staged){ from.data, width, height, work };
	if (!is_run) {
		struct grid to = { is_work ? values : packed.bytes, size, width * size };

		ISA_SELECT(block_kernels)->copy(to, from, width, height, size);
	}
	if (!is_work)
		convert(work, values, dtype, is_run ? from.data : packed.bytes, width * height);
	return values;
}

/* The last strip overlaps the one before it, so it is computed first if `out` is an input. */
void map_with_tail(map_loop *loop, char *out, size_t out_size, const struct loop_input *in,
		   int inputs, size_t size, size_t count)
{
	union scalar padded[KERNEL_INPUTS][STRIP], last[STRIP];
	struct loop_input tail[KERNEL_INPUTS] = { 0 };
	size_t whole = count - count % STRIP, some = MIN(count, STRIP);
	bool in_place = false;

	if (whole == count) {
		loop(out, in, count);
		return;
	}
	for (int i = 0; i < inputs; i++) {
		tail[i] = (struct loop_input){ in[i].data + ((count - some) & in[i].mask) * size,
					       in[i].mask };
		in_place |= in[i].data == out;
		if (!whole && in[i].mask) {
			memset(padded[i], HARMLESS_BYTE, STRIP * size);
			tail[i].data = memcpy(padded[i], in[i].data, count * size);
		}
	}
	if (whole && !in_place) {
		loop(out, in, whole);
		loop(out + (count - STRIP) * out_size, tail, STRIP);
		return;
	}
	loop(last, tail, STRIP);
	if (whole)
		loop(out, in, whole);
	memcpy(out + (count - some) * out_size, last, some * out_size);
}

void stage_evaluate(struct stage *stage, void *out, const struct grid *inputs, int64_t width,
		    int64_t height)
{
	const struct kernel *kernel = stage->kernel;
	union scalar strips[KERNEL_INPUTS][STRIP];
	struct loop_input loop_inputs[KERNEL_INPUTS];

	for (int i = 0; i < kernel->inputs; i++) {
		struct grid from = inputs[i];

		if (kernel->data[i] &&
		    ((from.stride && width > 1) || (from.row_stride && height > 1))) {
			loop_inputs[i].data =
				stage_input(stage, i, stage->dtype, from, width, height);
			loop_inputs[i].mask = INPUT_IS_RUN;
			continue;
		}
		stage->loops->splat(strips[i],
				    kernel->data[i]
					    ? stage_input(stage, i, kernel->args.work, from, 1, 1)
					    : (const char *)&kernel->constants[i]);
		loop_inputs[i] = (struct loop_input){ (const char *)strips[i], 0 };
	}
	map_with_tail(stage->loop, out, element_size(stage->terms), loop_inputs, kernel->inputs,
		      element_size(stage->dtype), width * height);
}

void stage_evaluate_rows(struct stage *stage, struct grid out, const struct grid *inputs,
			 int64_t width, int64_t height)
{
	const struct kernel *kernel = stage->kernel;
	int count = kernel->inputs;
	int64_t size = element_size(stage->dtype);
	union scalar strips[KERNEL_INPUTS][STRIP];
	struct grid rows[KERNEL_INPUTS];
	struct loop_input loop_inputs[KERNEL_INPUTS];

	for (int i = 0; i < count; i++) {
		int64_t across = inputs[i].stride ? width : 1,
			down = inputs[i].row_stride ? height : 1;
		enum shmbuf_dtype dtype = inputs[i].stride ? stage->dtype : kernel->args.work;

		rows[i] = inputs[i];
		if (!kernel->data[i])
			rows[i].data = (char *)&kernel->constants[i];
		else if (!has_plain_rows(kernel, i, inputs[i].stride, dtype))
			rows[i] = (struct grid){
				(char *)stage_input(stage, i, dtype, inputs[i], across, down),
				inputs[i].stride, down > 1 ? across * element_size(dtype) : 0
			};
		loop_inputs[i] = (struct loop_input){ (const char *)strips[i],
						      inputs[i].stride ? INPUT_IS_RUN : 0 };
	}
	for (int64_t y = 0; y < height; y++) {
		for (int i = 0; i < count; i++) {
			if (loop_inputs[i].mask)
				loop_inputs[i].data = rows[i].data + y * rows[i].row_stride;
			else if (!y || rows[i].row_stride)
				stage->loops->splat(strips[i],
						    rows[i].data + y * rows[i].row_stride);
		}
		map_with_tail(stage->loop, out.data + y * out.row_stride, out.stride, loop_inputs,
			      count, size, width);
	}
}

void tile_store(enum shmbuf_dtype dtype, struct grid to, enum shmbuf_dtype values_dtype,
		const void *values, int64_t width, int64_t height, bool streamed)
{
	const struct block_kernels *kernels = ISA_SELECT(block_kernels);
	int64_t size = element_size(dtype);
	bool is_run = grid_is_run(to, width, height, size);
	struct grid from = { (char *)values, size, width * size };
	struct tile_buffer converted;

	if (!is_stored_as(dtype, values_dtype)) {
		from.data = is_run && !streamed ? to.data : converted.bytes;
		convert(dtype, from.data, values_dtype, values, width * height);
	}
	if (streamed && is_run)
		kernels->stream(to.data, from.data, width * height * size);
	else if (streamed)
		for (int64_t y = 0; y < height; y++)
			kernels->stream(to.data + y * to.row_stride,
					from.data + y * from.row_stride, from.row_stride);
	else if (from.data != to.data)
		kernels->copy(to, from, width, height, size);
}
