/* Checking a pool's options and filling in their defaults, and the process-wide default pools. */
#include "shmbuf/memory/pool_config.h"

#include "shmbuf/base/error.h"
#include "shmbuf/base/process.h"
#include "shmbuf/base/util.h"
#include "shmbuf/memory/segment.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* "512M", "1.5GiB" and "4gb" are all in powers of 1024. */
static int size_from_environment(const char *variable, uint64_t *size)
{
	static const char prefixes[] = "KMGT";
	const char *text = getenv(variable);
	char *unit;

	if (!text || !*text)
		return 0;

	double amount = strtod_l(text, &unit, c_locale());
	bool has_number = unit != text;

	unit += strspn(unit, " ");
	const char *prefix =
		*unit ? strchr(prefixes, toupper_l((unsigned char)*unit, c_locale())) : NULL;

	if (prefix) {
		amount = ldexp(amount, 10 * (int)(prefix - prefixes + 1));
		unit += 1 + (unit[1] == 'i' || unit[1] == 'I');
	}
	if (!has_number || !(amount >= 0 && amount < 0x1p63) ||
	    (*unit && strcasecmp(unit, "B") != 0))
		return fail(EINVAL, "%s is '%.64s', which is not a size such as 512M or 4G",
			    variable, text);
	*size = (uint64_t)amount;
	return 0;
}

static int check_options(const struct shmbuf_pool_options *options)
{
	if (options->device < 0)
		return fail(EINVAL, "%d is neither SHMBUF_CPU nor a SHMBUF_CUDA() device",
			    options->device);
	if ((unsigned)options->placement > SHMBUF_PLACE_GPU)
		return fail(EINVAL, "unknown placement %d", options->placement);
	return check_reserved(options);
}

int pool_options_resolve(const struct shmbuf_pool_options *options, struct shmbuf_pool_options *out)
{
	uint64_t available, total;

	*out = options ? *options : (struct shmbuf_pool_options){ 0 };

	int err = check_options(out);

	if (!err)
		err = memory_kind_of(out->device)->headroom(out->device, &available, &total);
	if (err)
		return err;
	if (!out->label)
		out->label = "unnamed";
	if (!out->budget) {
		out->budget = total / 4 * 3;
		err = size_from_environment("SHMBUF_BUDGET", &out->budget);
	}
	if (!err && !out->cache_limit) {
		out->cache_limit = total / 8;
		err = size_from_environment("SHMBUF_CACHE", &out->cache_limit);
	}
	return err;
}

bool pool_options_expire(const struct shmbuf_pool_options *options)
{
	const char *limit = getenv("SHMBUF_CACHE");

	return !(limit && *limit) && !(options && (options->pinned || options->cache_limit));
}

struct default_pool {
	struct shmbuf_pool_options key;
	struct shmbuf_pool *pool;
	struct default_pool *next;
};

/* Only ever pushed to, so readers need no lock. */
static struct default_pool *_Atomic default_pools;
static struct default_pool *first_inherited;
static pthread_mutex_t creation_lock = PTHREAD_MUTEX_INITIALIZER;

ON_FORK_CHILD(forget_default_pools)
{
	first_inherited = default_pools;
	creation_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

static bool find_default(const struct shmbuf_pool_options *key, struct shmbuf_pool **out)
{
	for (struct default_pool *row = default_pools; row != first_inherited; row = row->next) {
		if (row->key.device == key->device && row->key.placement == key->placement &&
		    row->key.near == key->near && row->key.pinned == key->pinned) {
			*out = row->pool;
			return true;
		}
	}
	return false;
}

SLOW_PATH static int create_default(const struct shmbuf_pool_options *key, struct shmbuf_pool **out)
{
	struct default_pool *row = malloc(sizeof(*row));

	if (!row)
		return fail_alloc();
	row->key = (struct shmbuf_pool_options){ .label = "default",
						 .device = key->device,
						 .placement = key->placement,
						 .near = key->near,
						 .pinned = key->pinned };

	int err = shmbuf_pool_create(&row->key, &row->pool);

	if (err) {
		free(row);
		return err;
	}
	*out = row->pool;
	row->next = default_pools;
	default_pools = row;
	return 0;
}

int shmbuf_pool_default(const struct shmbuf_pool_options *options, struct shmbuf_pool **out)
{
	static const struct shmbuf_pool_options host;
	const struct shmbuf_pool_options *key = options ? options : &host;
	int err = options ? check_options(options) : 0;

	if (err || find_default(key, out))
		return err;
	pthread_mutex_lock(&creation_lock);
	if (!find_default(key, out))
		err = create_default(key, out);
	pthread_mutex_unlock(&creation_lock);
	return err;
}
