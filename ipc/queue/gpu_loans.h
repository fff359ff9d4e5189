/*
 * GPU tensors in a queue. Each lies in a block of its producer's pool, whose segment's descriptor
 * waits in a mailbox (mailbox.h). In the arena, a ticket stands for the tensor, and changes owner
 * as a host tensor's block does. The consumer gives it back to the producer, which then ends the
 * loan. A ticket that is freed any other way was a dead process's, so its block is never reused.
 */
#ifndef IPC_QUEUE_GPU_LOANS_H
#define IPC_QUEUE_GPU_LOANS_H

#include "ipc/queue/lease.h"

#include <shmbuf/tensor.h>

/* One handle's part in this. Zero it, but for `chain`. */
struct queue_gpu {
	_Atomic int chain;		 /* the start of the mailboxes, or -1 */
	struct gpu_state *_Atomic state; /* NULL until this process puts or gets a GPU tensor */
};

/* The loans of a put that is under way. */
struct gpu_put {
	struct queue_gpu *gpu;
	struct lease *lease;
	shmbuf_stream stream;
	int stream_device; /* SHMBUF_CPU before the first tensor */
	uint64_t devices;  /* a bit for each ordinal */
	struct gpu_loan *loans;
};

/* Lend a tensor, or a copy of it, and fill in its ticket. Gives -EDQUOT if memory is short. */
int gpu_lend(struct gpu_put *put, const struct shmbuf_tensor *tensor,
	     const struct arena_block *ticket);

/* Wait until the tensors are complete. */
int gpu_put_wait(const struct gpu_put *put);
void gpu_put_end(struct gpu_put *put, bool queued);

/* Map what the ticket in `block` stands for. Until it is claimed, a release leaves it alone. */
int gpu_borrow(struct queue_gpu *gpu, struct lease *lease, const struct arena_block *block,
	       struct shmbuf_tensor *tensor);
void gpu_claim(struct shmbuf_buffer *buffer, struct lease *lease);

/* End loans, and let go of segments that nobody needs. Calls no CUDA. */
void gpu_upkeep(struct queue_gpu *gpu, struct lease *lease, bool urgent);

void gpu_close(struct queue_gpu *gpu);

/* Whether a put lends this GPU tensor itself, and not a copy. */
bool gpu_lends_by_reference(const struct shmbuf_tensor *tensor);

#endif
