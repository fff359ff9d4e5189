/* Words in shared host memory that a stream writes when the work queued before them is done. */
#ifndef CUDADRV_COMPLETION_H
#define CUDADRV_COMPLETION_H

#include <shmbuf/base.h>

struct completion_area;

/* Make whole pages of a shared mapping writable by every GPU. */
int completion_area_open(int device, void *pages, size_t size, struct completion_area **out);

/*
 * Have `value` written to `word`, which lies in the area, once the work that is now on a stream of
 * `device` is done. One thread at a time.
 */
int completion_signal(struct completion_area *area, int device, shmbuf_stream stream,
		      _Atomic uint32_t *word, uint32_t value);

/* 0, or the error that has ended this process's GPU work, after which no queued write will come. */
int completion_health(struct completion_area *area);

/* Wait for the queued writes, and unregister the pages. */
void completion_area_close(struct completion_area *area);

#endif
