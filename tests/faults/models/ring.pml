/*
 * The queue and its loans: link_post(), link_take(), return_loan() and lending_reclaim(), with a
 * sender that may be killed between any two steps. Messages come whole, once and in order; a block
 * is not written while the receiver or its child holds it; and every loan comes back.
 *
 * Each loan has a block of its own. The smallest ring of returns has 2 words here.
 */
#define NUMBER_PASSES_THE_SLOT 1
#define DEATH_REPORTED_BEFORE_DRAINING 2
#define RETURNS_NEVER_GROW 3
#define RETIRED_BLOCK_REUSED 4

#ifdef THOROUGH
#define MESSAGES 5
#else
#define MESSAGES 4
#endif
#define DEPTH 2
#define LOANS 3

#define SENDER 0
#define RECEIVER 1

#define TAKEN 0
#define NUMBER 1  /* a word for each slot */
#define HEADER 3  /* the same: the loan, and WRAPS */
#define BLOCK 4	  /* from loan 1 */
#define RETURNS 6 /* from index 2 */
#define WORDS 14

#include "memory.pml"

#define WRAPS 4
#define RETIRE 4
#define return_index(count, mask) (RETURNS + (mask | 1) + 1 + (count & (mask | 1)))
#define return_word(count, loan) (128 | count << 3 | loan)
#define grown(mask, loan) (flaw == RETURNS_NEVER_GROW || loan < 2 -> mask : 3)

byte returned_sends, childs_loan;
bool killed, hung_up, receiver_done;

/* The sender's. */
byte sent, index, capacity = 1, out, retired, reclaimed, reclaim_mask;

#define next_return memory[return_index(reclaimed, reclaim_mask)]
#define has_return (next_return >> 3 == (16 | reclaimed))
#define is_unused(loan) (!((out | retired) & 1 << loan))

inline reclaim() {
	d_step {
		has_return;
		loan = next_return & 3;
		assert(out & 1 << loan);
		out = out & ~(1 << loan);
		if
		:: next_return & RETIRE && flaw != RETIRED_BLOCK_REUSED -> retired = 1 << loan
		:: else
		fi;
		reclaim_mask = grown(reclaim_mask, loan);
		reclaimed++;
		loan = 0
	}
}

proctype sender() provided (!killed) {
	byte loan, slot;

end:	do
	:: reclaim()
	:: atomic {
		sent < MESSAGES && sent - memory[TAKEN] < capacity &&
			(is_unused(1) || is_unused(2) || is_unused(3));
		loan = (is_unused(1) -> 1 : (is_unused(2) -> 2 : 3));
		assert(loan != childs_loan);
		out = out | 1 << loan;
		slot = index;
		index++;
		if
		:: index == capacity ->
			if
			:: capacity = DEPTH /* the peer's depth has become known */
			:: skip
			fi;
			index = index % capacity
		:: else
		fi;
		sent++
	   };
end_1:		store(SENDER, BLOCK + loan, sent, 0);
end_2:		store(SENDER, HEADER + slot, loan | (index -> 0 : WRAPS), 0);
end_3:		store(SENDER, NUMBER + slot, sent, flaw != NUMBER_PASSES_THE_SLOT);
end_4:		d_step { returned_sends = sent; loan = 0; slot = 0 }
	:: receiver_done && BUF(RECEIVER).length == 0 && !has_return -> assert(out == 0)
	od
}

/* The kernel drains the dead processor's stores before it closes the socket. */
proctype killer() {
end:	atomic { !receiver_done; killed = true };
	atomic { fence(SENDER); hung_up = true }
}

inline release(id) {
	atomic {
		holding[id] && BUF(RECEIVER).length < BUFFER;
		assert(memory[BLOCK + id] == holding[id]);
		holding[id] = 0;
		if
		:: !childs_loan -> childs_loan = id /* it was held across a fork */
		:: skip
		fi;
		store(RECEIVER, return_index(count, mask),
		      return_word(count, id) | (childs_loan == id -> RETIRE : 0), 1);
		mask = grown(mask, id);
		count++
	}
}

proctype receiver() {
	byte taken, at, header, count, mask, holding[LOANS + 1];

	do
	:: memory[NUMBER + at] == taken + 1 ->
		load(RECEIVER, HEADER + at, header);
		d_step {
			taken++;
			assert(header & 3 && !holding[header & 3]);
			assert(memory[BLOCK + (header & 3)] == taken);
			holding[header & 3] = taken;
			at = (header & WRAPS -> 0 : at + 1);
			header = 0
		};
		store(RECEIVER, TAKEN, taken, 1)
	:: release(1)
	:: release(2)
	:: release(3)
	:: hung_up && (memory[NUMBER + at] != taken + 1 || flaw == DEATH_REPORTED_BEFORE_DRAINING) ->
		assert(taken >= returned_sends);
		break
	:: count == MESSAGES -> receiver_done = true; break
	od
}

init {
	atomic { start_memory(); run sender(); run receiver(); run killer() }
}
