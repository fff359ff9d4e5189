/* The reading side of status pages: snapshot.c finds them in /proc, and records.c decodes them. */
#ifndef SHMBUF_STATUS_SNAPSHOT_H
#define SHMBUF_STATUS_SNAPSHOT_H

#include "shmbuf/status/layout.h"

/* One status page. A process has one for each copy of the library in it. */
struct page {
	struct page *next;
	int fd; /* in that process */
	uint64_t inode;
	uint32_t first, count; /* its records are numbered on from those of the page before */
	bool unrecorded;
	struct status_record *records; /* a copy, until it has been decoded */
};

/* Copies the page at our own `fd`. Returns 0, -ENODATA if it is unfinished, -EPROTO or -ENOMEM. */
int page_copy(struct page *page, int fd, struct shmbuf_status *status);

/* Fills the lists of `status` from the copies of its pages. Returns 0 or -ENOMEM. */
int pages_decode(struct shmbuf_status *status, unsigned flags);

#endif
