/*
 * The sleep handshake: wait_once(), link_arm() and link_ring(). `PROGRESS` stands for the messages
 * posted, or for those taken. No sleep has to time out, so a lost wake-up is a deadlock.
 */
#define NO_FENCE_AFTER_ARMING 1
#define NO_FENCE_AFTER_PUBLISHING 2
#define CHIMES_READ_AFTER_THE_LAST_LOOK 3
#define BELL_LEAVES_IT_ARMED 4

#ifdef THOROUGH
#define EVENTS 3
#define MAX_WANTS 12
#else
#define EVENTS 2
#define MAX_WANTS 8
#endif

#define SLEEPER 0
#define WAKER 1

#define PROGRESS 0
#define CHIMES 1
#define WANTS 2
#define ROOM_FROM 3
#define WORDS 4

#include "memory.pml"

byte bells; /* in the sleeper's socket */
bool dozing;

proctype waker() {
	byte done, count, rung, threshold, chimes;

	do
	:: done == EVENTS -> break
	:: else ->
		done++;
		store(WAKER, PROGRESS, done, 1);
		fence_unless(WAKER, NO_FENCE_AFTER_PUBLISHING);
		load(WAKER, WANTS, count);
		load(WAKER, ROOM_FROM, threshold);
		if
		:: count == rung || done < threshold
		:: else ->
			if
			:: count & 1 ->
				chimes++;
				store(WAKER, CHIMES, chimes, 1);
				atomic { fence(WAKER); dozing = false }
			:: else -> atomic { fence(WAKER); bells++ }
			fi;
			rung = count
		fi;
		d_step { count = 0; threshold = 0 }
	od
}

inline arm() {
	store(SLEEPER, ROOM_FROM, threshold, 0);
	d_step { armed = !by_futex; wants = (wants | 1) + 1 + by_futex };
	store(SLEEPER, WANTS, wants, 1);
	fence_unless(SLEEPER, NO_FENCE_AFTER_ARMING)
}

/* A sleep may also end early, for as long as there are wants to spare. */
inline doze() {
	if
	:: flaw == CHIMES_READ_AFTER_THE_LAST_LOOK -> load(SLEEPER, CHIMES, heard)
	:: else
	fi;
	atomic { fence(SLEEPER); dozing = memory[CHIMES] == heard };
	if
	:: !dozing
	:: wants < MAX_WANTS -> dozing = false
	fi
}

proctype sleeper() {
	byte seen, progress, wants, heard, threshold;
	bool armed, by_futex;

	do
	:: seen == EVENTS -> break
	:: else ->
		/* channel_look(), which may not hear of a bell yet. */
		if
		:: d_step { bells > 0; bells = 0; armed = armed && flaw == BELL_LEAVES_IT_ARMED }
		:: skip
		fi;
		if
		:: by_futex = false
		:: atomic { wants < MAX_WANTS; by_futex = true };
			load(SLEEPER, CHIMES, heard);
			if
			:: threshold = EVENTS /* BELL_FUTEX_LATE */
			:: skip
			fi
		fi;
		if
		:: armed && !by_futex
		:: else -> arm()
		fi;
		load(SLEEPER, PROGRESS, progress);
		if
		:: progress > seen -> seen = progress
		:: progress == seen && by_futex -> doze()
		:: progress == seen && !by_futex -> bells > 0
		fi;
		d_step { progress = 0; heard = 0; threshold = 0; by_futex = false }
	od
}

init {
	atomic { start_memory(); run waker(); run sleeper() }
}
