/*
 * A rank's board: the shared memory through which it speaks to its peers. Only that rank writes it,
 * but for the pouches and slots, whose bytes change hands at steps.
 *
 * Ranks move in steps. A rank fills the note of a step, and a pouch or a slot, posts the step's
 * number, and waits until all have posted it. Steps use two of each by turns: whoever sees all at
 * step n + 1 knows that all have finished with step n. A rank that dies has either posted a step,
 * with all that belongs to it, or not.
 */
#ifndef IPC_GROUP_BOARD_H
#define IPC_GROUP_BOARD_H

#include "shmbuf/base/memfd.h"
#include "shmbuf/base/util.h"

#include <shmbuf/group.h>

#include <sched.h>
#include <stdatomic.h>

#define BOARD_VERSION 1
#define POUCH_BYTES (32 * KIB)
#define SLOT_BYTES (988 * KIB)
#define SENTENCE_BYTES 1024

/* Processors fetch cache lines in pairs. */
#define APART _Alignas(2 * CACHE_LINE)

enum collective {
	COLLECTIVE_BARRIER,
	COLLECTIVE_ALL_REDUCE,
	COLLECTIVE_REDUCE,
	COLLECTIVE_BROADCAST,
	COLLECTIVE_ALL_GATHER,
	COLLECTIVE_END
};

/* What all must agree on. Compared byte for byte, up to the last axis. */
struct terms {
	uint8_t collective, op, codec, root, dtype, rank, unused[2];
	double codec_parameter, scale;
	int64_t shape[SHMBUF_MAX_RANK];
};

/* What may differ from rank to rank. */
enum trait {
	TRAIT_DECLINES = 1 << 0, /* cannot make the call; its pouch says why */
	TRAIT_ON_GPU = 1 << 1,
	TRAIT_PRIVATE = 1 << 2, /* its tensor cannot be used where it lies */
	TRAIT_BLIND = 1 << 3,	/* cannot map a GPU segment that was offered */
};

/* Where a tensor lies, in a segment whose descriptor has been sent. A `size` of 0 is no tensor. */
struct offer {
	uint64_t offset, size;
	uint32_t serial;
	uint32_t codec;
};

struct note {
	APART _Atomic uint32_t step; /* a futex; released after all that belongs to it */
	uint16_t traits;
	uint16_t farewells; /* changes when the rank has told its peers to forget segments */
	union {
		struct terms terms; /* at a call's first step */
		struct offer offer;
	};
};

/* What a rank says of itself, before anyone sees its board. */
struct identity {
	uint32_t version; /* stays first, so that any two versions can part clearly */
	int32_t rank, size, pid;
	cpu_set_t cpus;
};

struct failure {
	struct shmbuf_lost_rank lost;
	char sentence[SENTENCE_BYTES];
};

struct board {
	struct identity identity;
	_Atomic uint64_t present; /* rank 0's: a bit for each rank that has joined */
	_Atomic uint32_t closed;
	struct failure failure;

	APART _Atomic uint32_t sleeps_on; /* one more than the rank whose step it sleeps on, or 0 */
	_Atomic uint32_t failed;	  /* an errno, set once; released after `failure` */
	_Atomic int32_t cpu;		  /* where it last took a step */

	struct note notes[2];
	APART _Atomic uint32_t writes_peers; /* while it writes sums into their tensors */

	_Alignas(4 * KIB) char pouches[2][POUCH_BYTES];
	char slots[2][SLOT_BYTES];
};

_Static_assert(sizeof(struct board) <= HUGE_PAGE, "a board takes one huge page");

#endif
