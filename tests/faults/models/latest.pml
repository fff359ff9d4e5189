/*
 * Latest mode: sweep_latest() and next_latest() in ipc/channel/ring.c. A slot is never written while
 * it is read, the last message arrives, and no message is both received and taken back.
 */
#define NO_FENCE_AFTER_PUBLISHING 1
#define NO_FENCE_AFTER_CLAIMING 2
#define CLAIM_PASSES_THE_TAKEN_MARK 3

#ifdef THOROUGH
#define VERSIONS 6
#else
#define VERSIONS 4
#endif

#define SENDER 0
#define RECEIVER 1

#define NEWEST 0
#define CLAIMED 1
#define SLOT 2
#define TAKEN 5
#define WORDS 8

#include "memory.pml"

#define slot_of(stamp) (stamp & 3)
#define version_of(stamp) (stamp >> 2)

/* A bit for each version. */
byte received, cancelled;

inline sweep() {
	load(SENDER, CLAIMED, claimed);
	slot = 0;
	do
	:: slot == 3 -> break
	:: slot < 3 && (slot == slot_of(claimed) || slot == slot_of(newest)) -> slot++
	:: else ->
		load(SENDER, TAKEN + slot, taken);
		d_step {
			if
			:: stamps[slot] && taken != stamps[slot] ->
				cancelled = cancelled | 1 << version_of(stamps[slot])
			:: stamps[slot] && taken == stamps[slot] ->
				assert(received & 1 << version_of(stamps[slot]))
			:: else
			fi;
			assert(!(received & cancelled));
			stamps[slot] = 0;
			free_slot = slot;
			taken = 0;
			slot++
		}
	od;
	claimed = 0
}

proctype sender() {
	byte newest, claimed, taken, slot, free_slot, stamps[3];

	do
	:: version_of(newest) == VERSIONS -> break
	:: else ->
		sweep();
		d_step { newest = (version_of(newest) + 1) << 2 | free_slot; stamps[free_slot] = newest };
		store(SENDER, SLOT + free_slot, version_of(newest), 0);
		store(SENDER, NEWEST, newest, 1);
		fence_unless(SENDER, NO_FENCE_AFTER_PUBLISHING);
		sweep()
	od
}

proctype receiver() {
	byte last, stamp, check;

	do
	:: version_of(last) == VERSIONS -> break
	:: else ->
		atomic { memory[NEWEST] != last; stamp = memory[NEWEST] };
		store(RECEIVER, CLAIMED, stamp, flaw != CLAIM_PASSES_THE_TAKEN_MARK);
		fence_unless(RECEIVER, NO_FENCE_AFTER_CLAIMING);
		load(RECEIVER, NEWEST, check);
		if
		:: check == stamp ->
			load(RECEIVER, SLOT + slot_of(stamp), check);
			d_step {
				assert(check == version_of(stamp) && stamp > last);
				received = received | 1 << check;
				assert(!(received & cancelled));
				last = stamp
			};
			store(RECEIVER, TAKEN + slot_of(stamp), stamp, 1)
		:: else
		fi;
		d_step { stamp = 0; check = 0 }
	od
}

init {
	atomic { start_memory(); run sender(); run receiver() }
}
