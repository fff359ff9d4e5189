/* An io_uring that a forked child has no share in. */
#ifndef SHMBUF_BASE_URING_H
#define SHMBUF_BASE_URING_H

#include <liburing.h>

/* Returns 0, or a negative errno with no error text if it is denied, too old, or SHMBUF_WAIT=poll.
 */
int uring_open(struct io_uring *ring, unsigned entries);
void uring_close(struct io_uring *ring);

#endif
