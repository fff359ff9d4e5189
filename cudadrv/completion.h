/* Words in shared host memory that a stream writes when the work queued before them is done. */
#ifndef CUDADRV_COMPLETION_H
#define CUDADRV_COMPLETION_H

#include <shmbuf/base.h>

struct completion_area;

/* Make whole pages of a shared mapping writable by every GPU, through a mapping of its own. */
int completion_area_open(int device, void *pages, size_t size, struct completion_area **out);

/*
 * Have `value` written to `word`, which lies in the area, once the work that is now on a stream of
 * `device` is done. One thread at a time.
 */
int completion_signal(struct completion_area *area, int device, shmbuf_stream stream,
		      _Atomic uint32_t *word, uint32_t value);

/* 0, or the error that has ended this process's GPU work, after which no queued write will come. */
int completion_health(struct completion_area *area);

/* Whether the writes are done that had been queued when this was first asked. Never waits. */
bool completion_area_is_flushed(struct completion_area *area);

/* Wait for the queued writes, and so for their streams only. */
void completion_area_wait(struct completion_area *area);

/* Calls no CUDA, and the pages may be unmapped at once. The cleanup thread awaits the writes. */
void completion_area_close(struct completion_area *area);

#endif
