#ifndef SHMBUF_MEMORY_POOL_CONFIG_H
#define SHMBUF_MEMORY_POOL_CONFIG_H

#include <shmbuf/pool.h>

/* Check `options`, which may be NULL, and fill in the label, the budget and the cache limit. */
int pool_options_resolve(const struct shmbuf_pool_options *options,
			 struct shmbuf_pool_options *out);

#endif
