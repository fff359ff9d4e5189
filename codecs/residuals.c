/* The table of residuals by name, and what makes a tensor fit to be a residual. */
#include "codecs/residuals.h"

#include "codecs/accumulate/sum.h"
#include "shmbuf/base/error.h"
#include "shmbuf/base/util.h"
#include "shmbuf/tensor/tensor.h"

#include <search.h>
#include <stdlib.h>

/* An entry starts with its name, so a pointer to a name serves as a key. */
struct residual *residuals_find(const struct residuals *table, const char *name)
{
	struct residual **found = tfind(&name, &table->by_name, compare_strings);

	return found ? *found : NULL;
}

int residuals_add(struct residuals *table, const char *name, struct residual **out)
{
	*out = residuals_find(table, name);
	if (*out)
		return 0;

	size_t size = strlen(name) + 1;
	struct residual *entry = calloc(1, sizeof(*entry) + size);

	if (!entry)
		return fail_alloc();
	entry->name = memcpy(entry + 1, name, size);
	if (!tsearch(entry, &table->by_name, compare_strings)) {
		free(entry);
		return fail_alloc();
	}
	*(table->last ? &table->last->next : &table->first) = entry;
	*out = table->last = entry;
	return 0;
}

int residuals_get(struct residuals *table, const char *name, const struct shmbuf_tensor *input,
		  shmbuf_stream stream, struct residual **out)
{
	int err = residuals_add(table, name, out);

	if (err)
		return err;

	struct shmbuf_tensor *residual = &(*out)->tensor;

	if (tensor_is_unset(residual))
		return 0;
	/* It lies in shared memory, where a child's writes would reach its parent. */
	if (!shmbuf_buffer_pool(residual->buffer))
		return fail(EBADF, "the residuals belong to the parent process; reset them");
	if (residual->device != input->device) {
		struct shmbuf_tensor before = *residual;

		err = tensor_clone_to(residual, &before, input->device, stream);
		if (err)
			return err;
		shmbuf_tensor_release(&before);
	}
	return residual_check(residual, input);
}

static void free_entry(void *entry)
{
	shmbuf_tensor_release(&((struct residual *)entry)->tensor);
	shmbuf_tensor_release(&((struct residual *)entry)->backup);
	free(entry);
}

void residuals_clear(struct residuals *table)
{
	tdestroy(table->by_name, free_entry);
	*table = (struct residuals){ 0 };
}

int residual_check(const struct shmbuf_tensor *residual, const struct shmbuf_tensor *input)
{
	if (tensor_is_unset(residual))
		return 0;

	int err = tensor_check_writable(residual);

	if (err)
		return fail_within(err, "the residual");
	if (residual->codec != SHMBUF_RAW)
		return fail(EINVAL, "the residual is encoded");
	if (residual->dtype != input->dtype &&
	    residual->dtype != shmbuf_accumulator_dtype(input->dtype))
		return fail(EINVAL, "the residual's dtype is %s, but the input's is %s",
			    shmbuf_dtype_name(residual->dtype), shmbuf_dtype_name(input->dtype));
	if (!tensor_same_shape(residual, input))
		return fail(EINVAL, "the residual's shape is %s, but the input's is %s",
			    format_shape(residual).text, format_shape(input).text);
	if (residual->device != input->device)
		return fail(EINVAL, "the residual is not on the input's device");
	if (tensors_may_overlap(residual, input))
		return fail(EINVAL,
			    "the residual overlaps the input, which encoding never changes");
	return 0;
}
