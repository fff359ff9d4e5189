/*
 * A rank's control block: the shared memory that it writes and its peers read. Peers write only its
 * doorbell, and in a group of two its buffers: see inline_buffer() and slot_of().
 *
 * Ranks move in phases, as at a barrier. A rank fills the next phase's header, and its inline
 * buffer or slot, posts the phase's number, and waits until all have posted it. There are two of
 * each, used by turns: a rank that sees all at phase n + 1 knows that all have finished reading
 * phase n. A rank that dies has either posted a phase, with all that belongs to it, or not.
 *
 * tests/group/models/phases.pml is a model of this protocol.
 */
#ifndef IPC_GROUP_LAYOUT_H
#define IPC_GROUP_LAYOUT_H

#include "shmbuf/base/memfd.h"
#include "shmbuf/base/util.h"

#include <shmbuf/group.h>

#include <sched.h>
#include <stdatomic.h>

#define GROUP_VERSION 4
#define INLINE_BYTES (32 * KIB)
#define SLOT_BYTES (988 * KIB)
#define SENTENCE_BYTES 1024

/* Prevents false sharing, on processors that fetch cache lines in pairs too. */
#define LINE_PAIR _Alignas(2 * CACHE_LINE)

enum collective {
	COLLECTIVE_BARRIER,
	COLLECTIVE_ALL_REDUCE,
	COLLECTIVE_REDUCE,
	COLLECTIVE_BROADCAST,
	COLLECTIVE_ALL_GATHER,
	COLLECTIVE_ALL_GATHER_PARTS,
	COLLECTIVE_GATHER,
	COLLECTIVE_SCATTER,
	COLLECTIVE_ALL_TO_ALL,
	COLLECTIVE_REDUCE_SCATTER,
	COLLECTIVE_END
};

/* The axes of a signature whose call takes a message. */
enum {
	MESSAGE_TENSORS,
	MESSAGE_BYTES,
	MESSAGE_DIGEST, /* of the structure, names, dtypes and shapes */
	MESSAGE_AXES
};

/* What all ranks must agree on. Compared byte for byte, up to the last axis. */
struct signature {
	uint8_t collective, op, codec, root, dtype, rank, wraps, is_message;
	double codec_parameter, scale;
	int64_t shape[SHMBUF_MAX_RANK];
};

/* What may differ from rank to rank. */
enum rank_flag {
	FLAG_DECLINES = 1 << 0, /* it cannot make the call; its inline buffer says why */
	FLAG_ON_GPU = 1 << 1,
	FLAG_PRIVATE = 1 << 2,	  /* peers cannot read its tensor where it lies */
	FLAG_CANNOT_MAP = 1 << 3, /* a peer's GPU segment is out of its reach */
	FLAG_OVERFLOWED = 1 << 4, /* its part of an integer result does not fit the dtype */
};

/* Where a tensor lies, in a segment that has been announced. A `size` of 0 is no tensor. */
struct location {
	uint64_t offset, size;
	uint32_t serial;
	uint32_t codec;
};

struct phase_header {
	LINE_PAIR _Atomic uint32_t phase; /* a futex; released after all that belongs to it */
	uint16_t flags;
	uint16_t generation; /* changes when the rank has told its peers to forget segments */
	union {
		struct signature signature; /* in a call's first phase */
		struct location location;
	};
};

/* Written before any peer has the control block. */
struct identity {
	uint32_t version; /* stays first, so that any two versions can refuse each other */
	int32_t rank, size, pid;
	cpu_set_t cpus;
};

struct failure {
	int32_t rank, pid; /* of the rank that was lost */
	char sentence[SENTENCE_BYTES];
};

/* Starts the pool block of a tensor that has been sent. The elements follow it. */
struct envelope {
	_Alignas(CACHE_LINE) uint64_t number; /* from 1, among those for its receiver */
	uint64_t previous;		      /* where the one before it lies, as in `newest` */
	int64_t tag;
	uint64_t bytes;
	uint32_t dtype;
	_Atomic uint32_t taken; /* the receiver's to set, when it has read the block */
};

/* What a rank has sent to one other. */
struct outbox {
	_Atomic uint64_t sent;	 /* stored after `newest` */
	_Atomic uint64_t newest; /* a segment's serial, above an offset in SHMBUF_ALIGNMENTs */
};

/* Any thread may signal one. Its count only has to change. */
struct eventcount {
	_Atomic uint32_t count, sleepers;
};

struct control_block {
	struct identity identity;
	_Atomic int32_t pids[SHMBUF_MAX_GROUP_SIZE]; /* in rank 0's: of those that have joined */
	_Atomic uint32_t closed;
	struct failure failure;

	/* These only decide whom a timeout blames: see blame.c. */
	_Atomic int64_t waited_ns; /* when it last said that it waits; CLOCK_MONOTONIC */
	_Atomic uint64_t awaited;  /* a bit for each rank whose socket it waits for */
	_Atomic uint32_t lacks_fds;

	LINE_PAIR _Atomic uint32_t sleeps_on; /* 1 + the rank whose phase it sleeps on, or 0 */
	_Atomic uint32_t failed;	      /* an errno, set once; released after `failure` */
	_Atomic int32_t cpu;		      /* where it last posted a phase */

	struct phase_header headers[2];

	LINE_PAIR struct eventcount doorbell; /* signalled by those who send to this rank */
	LINE_PAIR struct outbox outboxes[SHMBUF_MAX_GROUP_SIZE];
	_Atomic uint64_t taken[SHMBUF_MAX_GROUP_SIZE]; /* counts envelopes, by their sender */

	_Alignas(4 * KIB) char inline_buffers[2][INLINE_BYTES];
	char slots[2][SLOT_BYTES];
};

_Static_assert(sizeof(struct control_block) <= HUGE_PAGE, "a control block takes one huge page");

#endif
