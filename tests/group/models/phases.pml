/*
 * Two ranks make all-reduces of pool tensors: group_advance(), host_reduce() and publish_failure().
 * Each phase also carries a value in a slot. A rank may die at any phase, or give up instead of
 * sleeping, and its caller overwrites the tensor as soon as the call has returned. A call that
 * succeeds must be right, and one may fail only if a rank did one of those things. No sleep has to
 * time out, so a lost wake-up is a deadlock.
 */
#define NO_FENCE_AFTER_POSTING 1
#define NO_FENCE_BEFORE_SLEEPING 2
#define PHASE_IS_NO_RELEASE 3
#define ONE_SLOT 4
#define NO_CHECK_BEFORE_POSTING 5
#define NO_FENCE_AFTER_FAILING 6
#define NO_PHASE_AFTER_GATHERING 7
#define PHASES_READ_BEFORE_WHO_HAS_LEFT 8

#ifdef THOROUGH
#define CALLS 3
#else
#define CALLS 1
#endif

#define PEER (1 - me)

/* A rank's control block, and its tensor of two parts. */
#define PHASE(rank, n) ((rank) * 8 + (n) % 2)
#define SLOT(rank, n) ((rank) * 8 + 2 + (flaw == ONE_SLOT -> 0 : (n) % 2))
#define SLEEPS(rank) ((rank) * 8 + 4)
#define FAILED(rank) ((rank) * 8 + 5)
#define PART(rank, n) ((rank) * 8 + 6 + (n))
#define WORDS 16

/* What a part holds. */
#define INPUT 0
#define SUM 1
#define JUNK 2

#include "memory.pml"

bool asleep[2], hung_up[2];
bool someone_quit;

inline leave() {
	store(me, FAILED(me), 1, 1);
	fence_unless(me, NO_FENCE_AFTER_FAILING);
	store(me, PART(me, me), JUNK, 0);
	store(me, PART(me, PEER), JUNK, 0);
	goto close
}

inline may_die() {
	if
	:: d_step { !someone_quit; someone_quit = true }; goto close
	:: skip
	fi
}

inline post() {
	phase++;
	store(me, SLOT(me, phase), phase, 0);
	store(me, PHASE(me, phase), phase, flaw != PHASE_IS_NO_RELEASE);
	may_die();
	fence_unless(me, NO_FENCE_AFTER_POSTING);
	load(me, SLEEPS(PEER), word);
	if
	:: word -> atomic { fence(me); asleep[PEER] = false }
	:: else
	fi
}

/* A sleeper polls for a peer that has left, so that wakes it too. */
inline sleep() {
	store(me, SLEEPS(me), 1, 0);
	if
	:: flaw == NO_FENCE_BEFORE_SLEEPING
	:: else -> fence(me)
	fi;
	d_step { asleep[me] = memory[PHASE(PEER, phase)] != phase };
	atomic { !asleep[me] || hung_up[PEER] || memory[FAILED(PEER)]; asleep[me] = false };
	store(me, SLEEPS(me), 0, 0)
}

inline wait() {
	do
	:: load(me, PHASE(PEER, phase), word);
		left = hung_up[PEER] || memory[FAILED(PEER)];
		if
		:: flaw == PHASES_READ_BEFORE_WHO_HAS_LEFT
		:: else -> load(me, PHASE(PEER, phase), word)
		fi;
		if
		:: word == phase -> break
		:: word != phase && left -> assert(someone_quit); leave()
		:: atomic { word != phase && !left; someone_quit = true }; leave()
		:: word != phase && !left -> sleep()
		fi
	od
}

inline advance() {
	may_die();
	load(me, FAILED(PEER), word);
	if
	:: word && flaw != NO_CHECK_BEFORE_POSTING -> leave()
	:: else
	fi;
	post();
	wait();
	load(me, SLOT(PEER, phase), word);
	d_step { assert(word == phase); word = 0; left = false }
}

proctype rank(bit me) {
	byte phase, calls, word, summed, gathered;
	bool left;

	do
	:: calls == CALLS -> break
	:: else ->
		advance();
		load(me, PART(PEER, me), word);
		summed = (word == INPUT -> SUM : JUNK);
		store(me, PART(me, me), summed, 0);
		advance();
		load(me, PART(PEER, PEER), gathered);
		store(me, PART(me, PEER), gathered, 0);
		if
		:: flaw == NO_PHASE_AFTER_GATHERING
		:: else -> advance()
		fi;
		d_step { assert(summed == SUM && gathered == SUM); summed = 0; gathered = 0; calls++ };
		store(me, PART(me, me), INPUT, 0);
		store(me, PART(me, PEER), INPUT, 0)
	od;
close:
	atomic { fence(me); hung_up[me] = true }
}

init {
	atomic { start_memory(); run rank(0); run rank(1) }
}
