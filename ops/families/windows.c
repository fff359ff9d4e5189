/*
 * The windows of a padded image are a view of it, with two more axes. So im2col is a copy of that
 * view, pooling is a reduction of it, and col2im is one of the columns.
 */
#include "ops/job.h"
#include "shmbuf/base/util.h"

#include <inttypes.h>

/* The axes of columns. Images have the first two, and then their own height and width. */
enum {
	BATCH,
	CHANNELS,
	KERNEL,
	PLACES = KERNEL + 2,
	COLUMNS_RANK = PLACES + 2,
	IMAGE = KERNEL,
	IMAGE_RANK = IMAGE + 2
};

#define KERNEL_AXES (3U << KERNEL)

/* Down the height, or across the width. */
struct extent {
	int64_t kernel, stride, dilation;
	int64_t size, before, after; /* of the image, and of the padding that windows reach */
	int64_t places;
};

static struct shmbuf_tensor permuted(const struct shmbuf_tensor *tensor, const int axes[IMAGE_RANK])
{
	struct shmbuf_tensor view = *tensor;

	for (int axis = 0; axis < IMAGE_RANK; axis++) {
		view.shape[axis] = tensor->shape[axes[axis]];
		view.strides[axis] = tensor->strides[axes[axis]];
	}
	return view;
}

static struct shmbuf_tensor channels_first(const struct job *job,
					   const struct shmbuf_tensor *images)
{
	return job->call->window->channels_last ? permuted(images, (int[]){ 0, 3, 1, 2 }) : *images;
}

static int measure(struct extent *extent, const struct job *job, int side)
{
	const struct shmbuf_window *window = job->call->window;
	const struct shmbuf_tensor *in = job->in[0].tensor;
	bool from_columns = job->call->op == SHMBUF_OP_COL2IM;
	int64_t kernel = from_columns ? in->shape[KERNEL + side] : window->kernel[side];
	int64_t size = from_columns ? window->image[side]
				    : in->shape[IMAGE + side - window->channels_last];
	int64_t stride = window->stride[side] ? window->stride[side] : job->op->reduce ? kernel : 1;
	int64_t dilation = window->dilation[side] ? window->dilation[side] : 1,
		before = window->padding[side];
	const struct {
		const char *name;
		int64_t value, least;
	} settings[] = { { "kernel's size", kernel, 1 },
			 { "stride", stride, 1 },
			 { "dilation", dilation, 1 },
			 { "padding", before, 0 },
			 { "image's size", size, 1 } };

	for (size_t i = 0; i < ARRAY_SIZE(settings); i++)
		if (settings[i].value < settings[i].least || settings[i].value > INT32_MAX)
			return fail(EINVAL, "the %s must be from %" PRId64 " to %d, not %" PRId64,
				    settings[i].name, settings[i].least, INT32_MAX,
				    settings[i].value);

	int64_t reach = (kernel - 1) * dilation + 1,
		places = (size + 2 * before - reach) / stride + 1;

	if (window->same && before)
		return fail(EINVAL, "the padding is either \"same\" or a number");
	if (window->same) {
		places = (int64_t)div_round_up(size, stride);
		before = MAX((places - 1) * stride + reach - size, 0) / 2;
	} else if (size + 2 * before < reach) {
		return fail(EINVAL,
			    "a window of %" PRId64 " does not fit in an image of %" PRId64
			    " with its padding",
			    reach, size);
	}
	if (from_columns && places != in->shape[PLACES + side])
		return fail(EINVAL,
			    "such an image has %" PRId64
			    " windows on its %s, but the columns have %" PRId64,
			    places, side ? "width" : "height", in->shape[PLACES + side]);
	*extent = (struct extent){ kernel,   stride,
				   dilation, size,
				   before,   MAX((places - 1) * stride + reach - size - before, 0),
				   places };
	return 0;
}

static int measure_both(struct extent extents[2], const struct job *job)
{
	int err = measure(&extents[0], job, 0);

	return err ? err : measure(&extents[1], job, 1);
}

static int check_call(struct job *job)
{
	int op = job->call->op, rank = op == SHMBUF_OP_COL2IM ? COLUMNS_RANK : IMAGE_RANK;
	int err = job_expect_tensors(job, 1);

	if (!err)
		err = job_promote(job, 0, 1, job->op->rule);
	if (err)
		return err;
	if (!job->call->window)
		return fail(EINVAL, "the window is missing");
	if (job->in[0].tensor->rank != rank)
		return fail(EINVAL, "the %s must have %d axes, not the shape %s",
			    job->op->inputs[0], rank, format_shape(job->in[0].tensor).text);

	double number = number_value(&job->in[1]);

	if (op == SHMBUF_OP_LP_POOL2D && !(number > 0))
		return fail(EINVAL, "p must be more than 0, not %g", number);
	if (op == SHMBUF_OP_IM2COL && !number_fits(&job->in[1], job->dtype))
		return fail(ERANGE, "the fill %g is not a value of %s", number,
			    shmbuf_dtype_name(job->dtype));
	return 0;
}

static int describe(struct job *job)
{
	struct extent e[2];
	int err = check_call(job);

	if (!err)
		err = measure_both(e, job);
	if (err)
		return err;

	const struct shmbuf_tensor *in = job->in[0].tensor;
	bool from_columns = job->call->op == SHMBUF_OP_COL2IM,
	     last = job->call->window->channels_last;
	int64_t batch = in->shape[BATCH],
		channels = in->shape[last && !from_columns ? 3 : CHANNELS];
	int64_t height = from_columns ? e[0].size : e[0].places,
		width = from_columns ? e[1].size : e[1].places;

	err = tensor_describe(
		&job->domain, job->dtype, COLUMNS_RANK,
		(int64_t[]){ batch, channels, e[0].kernel, e[1].kernel, e[0].places, e[1].places });
	if (err || job->call->op == SHMBUF_OP_IM2COL)
		return err ? err : job_set_result(job, job->dtype, 0, true);
	err = tensor_describe(&job->result, job->dtype, IMAGE_RANK,
			      last ? (int64_t[]){ batch, height, width, channels }
				   : (int64_t[]){ batch, channels, height, width });
	if (err)
		return err;
	if (!from_columns)
		order_like(&job->result, in);
	job->result_size = shmbuf_tensor_nbytes(&job->result);
	return 0;
}

static struct shmbuf_tensor cut(struct shmbuf_tensor view, int axis, int64_t first, int64_t count)
{
	if (count && view.data)
		view.data =
			(char *)view.data + first * view.strides[axis] * element_size(view.dtype);
	view.shape[axis] = count;
	return view;
}

static struct shmbuf_tensor inside(const struct shmbuf_tensor *padded, const struct extent e[2])
{
	return cut(cut(*padded, IMAGE, e[0].before, e[0].size), IMAGE + 1, e[1].before, e[1].size);
}

static bool is_padded(const struct extent e[2])
{
	return e[0].before || e[0].after || e[1].before || e[1].after;
}

static struct shmbuf_tensor pad(struct plan *plan, enum shmbuf_dtype dtype,
				const struct shmbuf_tensor *images, const struct extent e[2],
				struct shmbuf_operand fill)
{
	struct shmbuf_tensor like = *images, padded, part;

	if (!is_padded(e))
		return *images;
	order_like(&like, images);
	for (int side = 0; side < 2; side++)
		like.shape[IMAGE + side] += e[side].before + e[side].after;
	plan_temporary(plan, &padded, dtype, &like, 0);
	if (plan->err)
		return *images;
	plan_fill(plan, &padded, fill);
	part = inside(&padded, e);
	plan_copy(plan, &part, images);
	return padded;
}

static struct shmbuf_tensor windows_of(struct shmbuf_tensor padded, const struct extent e[2])
{
	padded.rank = COLUMNS_RANK;
	for (int side = 0; side < 2; side++) {
		int64_t stride = padded.strides[IMAGE + side];

		padded.shape[KERNEL + side] = e[side].kernel;
		padded.strides[KERNEL + side] = e[side].kernel > 1 ? stride * e[side].dilation : 0;
		padded.shape[PLACES + side] = e[side].places;
		padded.strides[PLACES + side] = e[side].places > 1 ? stride * e[side].stride : 0;
	}
	return padded;
}

/* Pooled images, with the axes of columns. */
static struct shmbuf_tensor as_columns(struct shmbuf_tensor pooled)
{
	pooled.rank = COLUMNS_RANK;
	for (int side = 0; side < 2; side++) {
		pooled.shape[PLACES + side] = pooled.shape[IMAGE + side];
		pooled.strides[PLACES + side] = pooled.strides[IMAGE + side];
		pooled.shape[KERNEL + side] = 1;
	}
	return pooled;
}

/* Neighbouring windows, down or across, that have the same cells of the kernel inside the image. */
struct span {
	int64_t first, count;
	int64_t first_cell, cells;
};

static struct span window_at(const struct extent *e, int64_t place)
{
	int64_t start = place * e->stride - e->before;
	int64_t first = start < 0 ? (int64_t)div_round_up(-start, e->dilation) : 0;
	int64_t end = start < e->size
			      ? MIN((int64_t)div_round_up(e->size - start, e->dilation), e->kernel)
			      : 0;

	return end > first ? (struct span){ place, 1, first, end - first }
			   : (struct span){ place, 1 };
}

static struct span span_from(const struct extent *e, int64_t place)
{
	struct span span = window_at(e, place);

	for (; place + span.count < e->places; span.count++) {
		struct span next = window_at(e, place + span.count);

		if (next.first_cell != span.first_cell || next.cells != span.cells)
			break;
	}
	return span;
}

static void pool_spans(const struct job *job, struct plan *plan, struct shmbuf_tensor out,
		       struct shmbuf_tensor images, const struct extent e[2],
		       const struct span spans[2])
{
	int64_t cells = spans[0].cells * spans[1].cells;
	struct kernel_args args = { F_COPY, job->dtype, job->op->reduce,
				    .divides = job->op->reduce == REDUCE_SUM,
				    .divisor = (double)(job->call->window->exclude_padding
								? cells
								: e[0].kernel * e[1].kernel) };
	struct extent inner[2] = { e[0], e[1] };

	for (int side = 0; side < 2; side++) {
		const struct span *span = &spans[side];

		out = cut(out, PLACES + side, span->first, span->count);
		images = cut(images, IMAGE + side,
			     span->first * e[side].stride - e[side].before +
				     span->first_cell * e[side].dilation,
			     cells);
		inner[side].kernel = span->cells;
		inner[side].places = span->count;
	}
	images = windows_of(images, inner);
	if (cells || args.divides)
		plan_reduce(plan, args, &out, &images, KERNEL_AXES, INPUTS({ &images }));
	else
		plan_fill(plan, &out, dtype_limit(job->dtype, false, false));
}

/* The windows at the edges get smaller kernels, which spares a padded copy. */
static void lower_pooling(const struct job *job, struct plan *plan, const struct shmbuf_tensor *out,
			  const struct shmbuf_tensor *images, const struct extent e[2])
{
	struct span spans[2];

	for (int64_t y = 0; y < e[0].places; y += spans[0].count) {
		spans[0] = span_from(&e[0], y);
		for (int64_t x = 0; x < e[1].places; x += spans[1].count) {
			spans[1] = span_from(&e[1], x);
			pool_spans(job, plan, *out, *images, e, spans);
		}
	}
}

/* Pixels, a stride apart, that the same cells of the kernel reach. Those are `step` cells apart. */
static struct span cells_at(const struct extent *e, int64_t pixel, int64_t step)
{
	int64_t from_start = pixel + e->before,
		past_last = from_start - (e->places - 1) * e->stride;
	int64_t cell = past_last > 0 ? (int64_t)div_round_up(past_last, e->dilation) : 0;
	int64_t end = MIN(from_start / e->dilation + 1, e->kernel);

	while (cell < end && (from_start - cell * e->dilation) % e->stride)
		cell++;
	return cell < end ? (struct span){ pixel, 1, cell, (int64_t)div_round_up(end - cell, step) }
			  : (struct span){ pixel, 1 };
}

static int64_t cell_step(const struct extent *e)
{
	int64_t divisor = e->stride;

	for (int64_t other = e->dilation, rest; other; divisor = other, other = rest)
		rest = divisor % other;
	return e->stride / divisor;
}

/* The first span if `span->count` is 0, and else the next. Returns whether there is one. */
static bool next_pixels(const struct extent *e, struct span *span)
{
	int64_t pixel = span->first + span->count * e->stride, step = cell_step(e);

	if (pixel >= e->size) {
		pixel = pixel % e->stride + 1;
		if (pixel >= MIN(e->stride, e->size))
			return false;
	}
	*span = cells_at(e, pixel, step);
	for (pixel += e->stride; pixel < e->size; pixel += e->stride, span->count++) {
		struct span next = cells_at(e, pixel, step);

		if (next.first_cell != span->first_cell || next.cells != span->cells)
			break;
	}
	return true;
}

static void sum_spans(const struct job *job, struct plan *plan, struct shmbuf_tensor out,
		      const struct extent e[2], const struct span spans[2])
{
	struct shmbuf_tensor columns = *job->in[0].tensor;
	bool is_empty = !spans[0].cells || !spans[1].cells;

	for (int side = 0; side < 2; side++) {
		const struct span *span = &spans[side];
		int64_t reach = span->first + e[side].before - span->first_cell * e[side].dilation;
		int64_t step = cell_step(&e[side]), *strides = &columns.strides[KERNEL + side];

		out = cut(out, PLACES + side, span->first, span->count);
		out.strides[PLACES + side] *= span->count > 1 ? e[side].stride : 1;
		if (is_empty)
			continue;
		columns = cut(columns, KERNEL + side, span->first_cell, span->cells);
		columns = cut(columns, PLACES + side, reach / e[side].stride, span->count);
		/* A later cell reaches the same pixel from an earlier window. */
		if (span->cells > 1)
			*strides = step * *strides - step * e[side].dilation / e[side].stride *
							     strides[PLACES - KERNEL];
	}
	if (is_empty)
		plan_fill(plan, &out, (struct shmbuf_operand)SHMBUF_INTEGER(0));
	else
		plan_reduce(plan, (struct kernel_args){ F_COPY, job->dtype, REDUCE_SUM }, &out,
			    &columns, KERNEL_AXES, INPUTS({ &columns }));
}

/* Each pixel is the sum of the cells that reach it, so it is written once. */
static void lower_col2im(const struct job *job, struct plan *plan,
			 const struct shmbuf_tensor *images, const struct extent e[2])
{
	struct span spans[2] = { 0 };

	while (next_pixels(&e[0], &spans[0]))
		for (spans[1] = (struct span){ 0 }; next_pixels(&e[1], &spans[1]);)
			sum_spans(job, plan, as_columns(*images), e, spans);
}

static void lower(struct job *job, struct plan *plan, const struct shmbuf_tensor *out)
{
	int op = job->call->op;
	struct shmbuf_tensor images = channels_first(
				     job, op == SHMBUF_OP_COL2IM ? out : job->in[0].tensor),
			     view;
	struct extent e[2];

	if (!plan->err)
		plan->err = measure_both(e, job);
	if (plan->err)
		return;
	if (op == SHMBUF_OP_COL2IM) {
		lower_col2im(job, plan, &images, e);
	} else if (op == SHMBUF_OP_IM2COL) {
		view = windows_of(pad(plan, job->dtype, &images, e, job->in[1]), e);
		plan_copy(plan, out, &view);
	} else if (op == SHMBUF_OP_LP_POOL2D) {
		view = as_columns(channels_first(job, out));
		images = windows_of(pad(plan, images.dtype, &images, e,
					(struct shmbuf_operand)SHMBUF_INTEGER(0)),
				    e);
		plan_norm(plan, job->dtype, number_value(&job->in[1]), &view, &images, KERNEL_AXES);
	} else {
		view = as_columns(channels_first(job, out));
		lower_pooling(job, plan, &view, &images, e);
	}
}

const struct family window_family = { describe, lower };
