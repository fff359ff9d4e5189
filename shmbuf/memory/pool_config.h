#ifndef SHMBUF_MEMORY_POOL_CONFIG_H
#define SHMBUF_MEMORY_POOL_CONFIG_H

#include <shmbuf/pool.h>

/* Check `options`, which may be NULL, and fill in the label, the budget and the cache limit. */
int pool_options_resolve(const struct shmbuf_pool_options *options,
			 struct shmbuf_pool_options *out);

/* Whether idle memory goes back after IDLE_SECONDS, given options that are not yet resolved. */
bool pool_options_expire(const struct shmbuf_pool_options *options);

#define IDLE_SECONDS 10

#endif
