/*
 * The loans of a link that has ended: reclaim() in drain.c. The receiver goes on taking and
 * releasing queued messages, and may close, exit, or die and leave a child that still reads. The
 * sender may guess that it has gone when it has only stopped. No block is reused, or has its pages
 * released, while it can be read or taken; every loan ends, and once; and a receiver that closed
 * and released everything leaves nothing in doubt.
 *
 * Message n has loan n, and a block of its own.
 */
#define UNTAKEN_CANCELLED_BEFORE_THE_CLOSE 1
#define TAKEN_READ_BEFORE_CLOSED 2
#define CLOSED_PASSES_TAKEN 3
#define BLOCK_IN_DOUBT_REUSED 4
#define GONE_READ_AFTER_THE_RETURNS 5

#ifdef THOROUGH
#define MESSAGES 5
#else
#define MESSAGES 3
#endif

#define RECEIVER 1

#define TAKEN 0
#define CLOSED 1
#define RETURNS 2 /* a word for each */
#define WORDS 8

#include "memory.pml"

#define ALL ((2 << MESSAGES) - 2)

/* A bit for each loan. */
byte out = ALL, reused, in_doubt, holding;

bool exited, tidy; /* `tidy`: it had closed, and released all that it took */

proctype receiver() {
	byte taken, returned, loan;
	bool closed;

	do
	:: atomic {
		!closed && taken < MESSAGES;
		taken++;
		holding = holding | 1 << taken;
		assert(!(reused & holding))
	   };
		store(RECEIVER, TAKEN, taken, 1)
	:: atomic {
		holding && BUF(RECEIVER).length < BUFFER;
		do
		:: loan < MESSAGES && holding >> (loan + 1) -> loan++
		:: holding & 1 << loan -> break
		od;
		holding = holding & ~(1 << loan);
		store(RECEIVER, RETURNS + returned, loan, 1);
		returned++;
		loan = 0
	   }
	:: !closed -> closed = true; store(RECEIVER, CLOSED, 1, flaw != CLOSED_PASSES_TAKEN)
	:: atomic { fence(RECEIVER); tidy = closed && !holding; exited = true }; break
	od
}

inline end_loans(doubt) {
	assert((out & loans) == loans);
	if
	:: doubt && flaw != BLOCK_IN_DOUBT_REUSED -> in_doubt = in_doubt | loans
	:: else -> reused = reused | loans
	fi;
	assert(!(reused & holding));
	out = out & ~loans;
	loans = 0
}

inline look_for_peer() {
	if
	:: gone = exited
	:: atomic { !exited; gone = true; guessed = true }
	fi
}

proctype sender() {
	byte reclaimed, taken, loans;
	bool gone, guessed, closed;

	do
	:: !out -> break
	:: else ->
		if
		:: flaw != GONE_READ_AFTER_THE_RETURNS -> look_for_peer()
		:: else
		fi;
		taken = memory[TAKEN];
		closed = memory[CLOSED] || flaw == UNTAKEN_CANCELLED_BEFORE_THE_CLOSE;
		do
		:: d_step {
			memory[RETURNS + reclaimed];
			loans = 1 << memory[RETURNS + reclaimed];
			end_loans(false);
			reclaimed++
		   }
		:: !memory[RETURNS + reclaimed] -> break
		od;
		atomic {
			taken = (flaw == TAKEN_READ_BEFORE_CLOSED -> taken : memory[TAKEN]);
			loans = (closed -> out & ~((2 << taken) - 1) : 0);
			end_loans(false);
			taken = 0;
			closed = false
		};
		if
		:: flaw == GONE_READ_AFTER_THE_RETURNS -> look_for_peer()
		:: else
		fi;
		d_step { loans = (gone -> out : 0); end_loans(true) }
	od;
	assert(!(tidy && !guessed && in_doubt))
}

init {
	atomic { start_memory(); run receiver(); run sender() }
}
