/* Picks the route of a copy: the copy engine, a kernel, or the bounce slots. */
#include "cudadrv/copy/transfer.h"
#include "cudadrv/copy/kernels.h"
#include "cudadrv/driver.h"
#include "cudadrv/memory/memory.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/tensor.h"
#include "shmbuf/tensor/walk.h"

#include <stdlib.h>
#include <string.h>

static struct shmbuf_tensor packed_like(const struct shmbuf_tensor *model, void *data, int device)
{
	struct shmbuf_tensor packed;

	tensor_describe(&packed, model->dtype, model->rank, model->shape);
	packed.codec = model->codec;
	packed.encoded_size = model->encoded_size;
	packed.data = data;
	packed.device = device;
	return packed;
}

int scratch_like(struct gpu_call *call, const struct shmbuf_tensor *model,
		 struct shmbuf_tensor *out)
{
	void *data;
	int err = gpu_scratch(call, shmbuf_tensor_nbytes(model), &data);

	if (!err)
		*out = packed_like(model, data, call->device);
	return err;
}

/* The caller may overwrite a writable tensor on return. The release fence guards a read-only one.
 */
void call_uses_host(struct gpu_call *call, const struct shmbuf_tensor *tensor, bool writes)
{
	call->must_wait |= writes || !(tensor->flags & SHMBUF_READ_ONLY);
}

int gpu_write(struct gpu_call *call, void *to, const void *host, uint64_t size)
{
	struct write_args args;

	if (size > sizeof(args.bytes))
		return bounce(call, to, call->device, host, SHMBUF_CPU, size);
	if (!size)
		return 0;
	args = (struct write_args){ .to = to, .size = size };
	memcpy(args.bytes, host, size);
	return launch_write_bytes(call, 1, 0, args);
}

static bool is_pinned_by_others(const char *data, uint64_t size)
{
	CUdeviceptr start = 0;
	size_t length = 0;

	return !cu.PointerGetAttribute(&start, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
				       device_address(data)) &&
	       !cu.PointerGetAttribute(&length, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
				       device_address(data)) &&
	       device_address(data) >= start && device_address(data) - start + size <= length;
}

static int upload(struct gpu_call *call, void *to, const struct shmbuf_tensor *from)
{
	uint64_t size = shmbuf_tensor_nbytes(from);

	if (tensor_try_pin(from, call->device))
		call_uses_host(call, from, false);
	else if (is_pinned_by_others(from->data, size))
		call->must_wait = true;
	else
		return bounce(call, to, call->device, from->data, SHMBUF_CPU, size);
	return CU(MemcpyHtoDAsync, device_address(to), from->data, size, call->stream);
}

static int download(struct gpu_call *call, const struct shmbuf_tensor *to, const void *from)
{
	uint64_t size = shmbuf_tensor_nbytes(to);

	call->must_wait = true;
	if (!tensor_try_pin(to, call->device) && !is_pinned_by_others(to->data, size))
		return bounce(call, to->data, SHMBUF_CPU, from, call->device, size);
	return CU(MemcpyDtoHAsync, to->data, device_address(from), size, call->stream);
}

/* The CPU gathers and scatters far faster than a GPU does across the link. */
static int cross_packed_on_host(struct gpu_call *call, const struct shmbuf_tensor *to,
				const struct shmbuf_tensor *from)
{
	uint64_t size = shmbuf_tensor_nbytes(from);
	struct shmbuf_tensor packed = packed_like(from, malloc(size), SHMBUF_CPU), target = *to;
	int err;

	if (!packed.data)
		return fail_alloc();
	if (from->device == SHMBUF_CPU) {
		err = shmbuf_tensor_copy(&packed, from, NULL);
		if (!err)
			err = bounce(call, to->data, call->device, packed.data, SHMBUF_CPU, size);
	} else {
		err = download(call, &packed, from->data);
		if (!err)
			err = shmbuf_tensor_copy(&target, &packed, NULL);
	}
	free(packed.data);
	return err;
}

/* The axes of the walk, behind one for the bytes that are contiguous in both tensors. */
static void plan_axes(struct copy_args *args, const struct shmbuf_tensor *to,
		      const struct shmbuf_tensor *from)
{
	int64_t size = (int64_t)shmbuf_dtype_size(to->dtype);
	struct walk walk;

	walk_plan(&walk, to, ~0U, (const struct shmbuf_tensor *[]){ to, from }, 2, 0);

	const struct walk_axis *axis = walk.axes;

	if (axis->strides[0] == size && axis->strides[1] == size)
		size *= axis++->size;
	args->axes[args->rank++] = (struct copy_axis){ size, 1, 1 };
	for (; axis < walk.axes + walk.rank; axis++)
		args->axes[args->rank++] =
			(struct copy_axis){ axis->size, axis->strides[0], axis->strides[1] };
}

/* Axis 0 counts bytes. Make it count the widest words that all the addresses allow. */
static void widen_words(struct copy_args *args)
{
	uint64_t bits = 16 | args->axes[0].size | (uintptr_t)args->to | (uintptr_t)args->from;

	for (uint32_t i = 1; i < args->rank; i++)
		bits |= args->axes[i].to_stride | args->axes[i].from_stride;

	uint32_t word = args->word_size = bits & -bits;

	args->axes[0] = (struct copy_axis){ args->axes[0].size / word, word, word };
	if (args->axes[0].size == 1 && args->rank > 1)
		memmove(args->axes, args->axes + 1, --args->rank * sizeof(args->axes[0]));
}

/* If the source runs along another axis than the target, make that axis 1. */
static bool prepare_tiles(struct copy_args *args)
{
	struct copy_axis *axes = args->axes;

	if (args->word_size > 8 || axes[0].size < COPY_TILE / 4 ||
	    llabs(axes[0].from_stride) <= args->word_size)
		return false;
	for (uint32_t i = 1; i < args->rank; i++) {
		struct copy_axis axis = axes[i];

		if (llabs(axis.from_stride) == args->word_size && axis.size >= COPY_TILE / 4) {
			axes[i] = axes[1];
			axes[1] = axis;
			return true;
		}
	}
	return false;
}

/* Whether the target has contiguous rows that are worth storing a piece at a time. */
static bool has_rows_of_small_words(const struct copy_args *args)
{
	return args->word_size <= 4 && args->axes[0].to_stride == args->word_size &&
	       args->axes[0].size * args->word_size >= 2 * COPY_PIECE;
}

int strided_copy(struct gpu_call *call, const struct shmbuf_tensor *to,
		 const struct shmbuf_tensor *from)
{
	struct copy_args args = { .to = to->data, .from = from->data, .count = 1 };

	plan_axes(&args, to, from);
	widen_words(&args);

	bool tiled = prepare_tiles(&args);

	for (uint32_t i = 0; i < args.rank; i++)
		args.count *= div_round_up(args.axes[i].size, tiled && i < 2 ? COPY_TILE : 1);
	if (tiled)
		return launch_copy_tiles(call, gpu_grid(call, args.count, 1), 0, args);
	if (!has_rows_of_small_words(&args))
		return launch_copy_words(
			call, gpu_grid(call, args.count, COPY_AHEAD * COPY_THREADS), 0, args);
	args.count = args.count / args.axes[0].size * copy_pieces_in_row(&args);
	return launch_copy_pieces(call, gpu_grid(call, args.count, COPY_THREADS), 0, args);
}

/* Between tensors that the call's kernels can address. */
static int copy_directly(struct gpu_call *call, const struct shmbuf_tensor *to,
			 const struct shmbuf_tensor *from)
{
	if (shmbuf_tensor_is_contiguous(to) && shmbuf_tensor_is_contiguous(from))
		return gpu_copy(call, to->data, from->data, shmbuf_tensor_nbytes(from));
	return strided_copy(call, to, from);
}

static int cross(struct gpu_call *call, const struct shmbuf_tensor *to,
		 const struct shmbuf_tensor *from);

/* Make the strided side contiguous on its own GPU, which `packer` is a call on. */
static int cross_packed(struct gpu_call *call, struct gpu_call *packer,
			const struct shmbuf_tensor *to, const struct shmbuf_tensor *from)
{
	struct shmbuf_tensor packed;
	int err = scratch_like(packer, from, &packed);

	if (err)
		return err;
	if (from->device == packer->device) {
		err = copy_directly(packer, &packed, from);
		return err ? err : cross(call, to, &packed);
	}
	err = cross(call, &packed, from);
	return err ? err : copy_directly(packer, to, &packed);
}

/* Between the call's GPU and memory that it cannot address. */
static int cross(struct gpu_call *call, const struct shmbuf_tensor *to,
		 const struct shmbuf_tensor *from)
{
	bool inward = to->device == call->device;
	const struct shmbuf_tensor *near = inward ? to : from, *far = inward ? from : to;
	struct gpu_call packer;

	if (!shmbuf_tensor_is_contiguous(near))
		return cross_packed(call, call, to, from);
	if (far->device == SHMBUF_CPU && !shmbuf_tensor_is_contiguous(far))
		return cross_packed_on_host(call, to, from);
	if (far->device == SHMBUF_CPU)
		return inward ? upload(call, to->data, from) : download(call, to, from->data);
	if (shmbuf_tensor_is_contiguous(far))
		return bounce(call, to->data, to->device, from->data, from->device,
			      shmbuf_tensor_nbytes(from));

	int err = gpu_begin(&packer, far->device, NULL);

	return err ? err : gpu_end(&packer, cross_packed(call, &packer, to, from));
}

/* The other GPU's half runs on its default stream, which the caller's stream has to enclose. */
static int cross_gpus(struct gpu_call *call, const struct shmbuf_tensor *to,
		      const struct shmbuf_tensor *from, int other)
{
	int err = other == call->caller_device
			  ? shmbuf_cuda_stream_wait(other, NULL, other, call->caller_stream)
			  : 0;

	if (!err)
		err = cross(call, to, from);
	if (!err && to->device == other)
		err = shmbuf_cuda_stream_wait(call->device, call->stream, other, NULL);
	if (err)
		shmbuf_cuda_stream_synchronize(other, NULL);
	return err;
}

static int route(struct gpu_call *call, const struct shmbuf_tensor *to,
		 const struct shmbuf_tensor *from)
{
	const struct shmbuf_tensor *far = to->device == call->device ? from : to;

	if (far->device == SHMBUF_CPU)
		return cross(call, to, from);

	int reach = peer_can_reach(call, far);

	if (!reach)
		return cross_gpus(call, to, from, far->device);

	int err = reach < 0 ? reach : peer_join(call, far->device);

	return err ? err : copy_directly(call, to, from);
}

int transfer(struct gpu_call *call, const struct shmbuf_tensor *to,
	     const struct shmbuf_tensor *from)
{
	int err = route(call, to, from);

	if (err)
		return err;
	status_count_copy(from->device == SHMBUF_CPU ? COPY_HOST_TO_DEVICE
			  : to->device == SHMBUF_CPU ? COPY_DEVICE_TO_HOST
						     : COPY_DEVICE_TO_DEVICE,
			  shmbuf_tensor_nbytes(from));
	return 0;
}
