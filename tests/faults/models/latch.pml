/*
 * The biased lock of shmbuf/base/latch.h. Two threads each add to a counter, and either may be given
 * the bias, at any acquisition. They are never inside together, and no addition is lost.
 *
 * Every sleep in the latch has a time limit, so a wait is modelled as polling.
 */
#define NO_MEMBARRIER 1
#define BIAS_NOT_READ_AGAIN 2
#define REVOKER_DOES_NOT_WAIT 3
#define LEAVING_PASSES_THE_DATA 4
#define BIAS_MOVES_TO_ANOTHER_THREAD 5

#ifdef THOROUGH
#define ROUNDS 5
#else
#define ROUNDS 3
#endif

#define OWNER 0 /* one more than the thread's number, or 0 */
#define OWNER_INSIDE 1
#define BIASED 2
#define STATE 3
#define COUNTER 4
#define WORDS 5

#include "memory.pml"

byte inside, additions;

inline lock_unbiased() {
	d_step { BUF(self).length == 0 && !memory[STATE]; memory[STATE] = 1 };
	if
	:: memory[BIASED] ->
		memory[BIASED] = false;
		/* The other thread passes through a full fence, wherever it is. */
		fence_unless(1 - self, NO_MEMBARRIER);
		!memory[OWNER_INSIDE] || flaw == REVOKER_DOES_NOT_WAIT
	:: else
	fi;
	if
	:: !memory[OWNER] || memory[OWNER] == self + 1 || flaw == BIAS_MOVES_TO_ANOTHER_THREAD ->
		memory[OWNER] = self + 1;
		memory[BIASED] = true
	:: skip
	fi
}

inline leave() {
	store(self, OWNER_INSIDE, false, flaw != LEAVING_PASSES_THE_DATA)
}

inline lock() {
	if
	:: memory[OWNER] == self + 1 && memory[BIASED] ->
		store(self, OWNER_INSIDE, true, 0);
		if
		:: memory[BIASED] || flaw == BIAS_NOT_READ_AGAIN
		:: else -> leave(); lock_unbiased()
		fi
	:: else -> lock_unbiased()
	fi
}

inline unlock() {
	load(self, OWNER_INSIDE, value);
	if
	:: memory[OWNER] == self + 1 && value -> leave()
	:: else -> store(self, STATE, 0, 1)
	fi
}

proctype thread(bit self) {
	byte round, value;

	do
	:: round == ROUNDS -> break
	:: else ->
		lock();
		atomic {
			inside++;
			load(self, COUNTER, value);
			assert(inside == 1 && value == additions)
		};
		store(self, COUNTER, value + 1, 0);
		d_step { additions++; inside-- };
		unlock();
		d_step { round++; value = 0 }
	od
}

init {
	atomic { start_memory(); run thread(0); run thread(1) }
}
