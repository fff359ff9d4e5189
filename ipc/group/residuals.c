/* What a lossy codec has not sent yet, by key. It stays when the codec changes. */
#include "codecs/accumulate/sum.h"
#include "codecs/encode.h"
#include "ipc/group/group_private.h"
#include "shmbuf/tensor/tensor.h"

#include <search.h>
#include <stdlib.h>

struct kept {
	const char *key;
	struct shmbuf_tensor residual;
	struct shmbuf_codec_state state;
	char key_bytes[];
};

static int compare_keys(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void free_kept(void *kept)
{
	shmbuf_tensor_release(&((struct kept *)kept)->residual);
	free(kept);
}

void group_free_residuals(struct shmbuf_group *group)
{
	tdestroy(group->residuals, free_kept);
}

/* NULL if there is no memory. */
static struct kept *find_or_add(struct shmbuf_group *group, const char *key)
{
	struct kept **found = tfind(&key, &group->residuals, compare_keys);

	if (found)
		return *found;

	size_t size = strlen(key) + 1;
	struct kept *kept = calloc(1, sizeof(*kept) + size);

	if (!kept)
		return NULL;
	kept->key = memcpy(kept->key_bytes, key, size);
	if (tsearch(kept, &group->residuals, compare_keys))
		return kept;
	free(kept);
	return NULL;
}

static int follow_source(const struct call *call, struct shmbuf_tensor *residual)
{
	if (tensor_is_unset(residual) || residual->device == call->device)
		return 0;

	struct shmbuf_tensor before = *residual;
	int err = tensor_clone_to(residual, &before, call->device, call->stream);

	if (!err)
		shmbuf_tensor_release(&before);
	return err;
}

static int find_kept(struct call *call, const char *key, struct shmbuf_encode_options *out)
{
	struct kept *kept = find_or_add(call->group, key);

	if (!kept)
		return fail_alloc();
	out->residual = &kept->residual;
	out->state = &kept->state;
	return follow_source(call, &kept->residual);
}

int call_find_residual(struct call *call, const struct shmbuf_reduce_options *options,
		       struct shmbuf_encode_options *out)
{
	int err = 0;

	if (options->residual && options->key)
		return fail(EINVAL, "give a key or a residual, and not both");
	if (!options->residual && !options->key) {
		if (!codec_find(call->terms.codec)->takes_clip)
			return 0;
		return fail(EINVAL,
			    "the codec %s leaves most of a tensor for later calls, so it needs a "
			    "`key` or a `residual` to keep that in",
			    shmbuf_codec_name(call->terms.codec));
	}
	out->residual = options->residual;
	if (!out->residual && (err = find_kept(call, options->key, out)))
		return err;
	if (!tensor_is_unset(out->residual))
		err = encode_check_residual(out->residual, call->source);
	return err && options->key ? fail_within(err, "key '%.256s'", options->key) : err;
}
