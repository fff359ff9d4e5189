/*
 * The sleep handshake: wait_once(), link_arm() and link_notify(). `PROGRESS` stands for the messages
 * posted, or for those taken. No sleep has to time out, so a lost wake-up is a deadlock.
 */
#define NO_FENCE_AFTER_ARMING 1
#define NO_FENCE_AFTER_PUBLISHING 2
#define SEQUENCE_READ_AFTER_THE_LAST_ATTEMPT 3
#define DOORBELL_LEAVES_IT_ARMED 4

#ifdef THOROUGH
#define EVENTS 3
#define MAX_REQUESTS 12
#else
#define EVENTS 2
#define MAX_REQUESTS 8
#endif

#define SLEEPER 0
#define WAKER 1

#define PROGRESS 0
#define WAKE_SEQUENCE 1
#define WAKE_REQUESTS 2
#define ROOM_FROM 3
#define WORDS 4

#include "memory.pml"

byte doorbells; /* in the sleeper's socket */
bool in_futex_wait;

proctype waker() {
	byte done, count, answered, threshold, sequence;

	do
	:: done == EVENTS -> break
	:: else ->
		done++;
		store(WAKER, PROGRESS, done, 1);
		fence_unless(WAKER, NO_FENCE_AFTER_PUBLISHING);
		load(WAKER, WAKE_REQUESTS, count);
		load(WAKER, ROOM_FROM, threshold);
		if
		:: count == answered || done < threshold
		:: else ->
			if
			:: count & 1 ->
				sequence++;
				store(WAKER, WAKE_SEQUENCE, sequence, 1);
				atomic { fence(WAKER); in_futex_wait = false }
			:: else -> atomic { fence(WAKER); doorbells++ }
			fi;
			answered = count
		fi;
		d_step { count = 0; threshold = 0 }
	od
}

inline arm() {
	store(SLEEPER, ROOM_FROM, threshold, 0);
	d_step { armed = !by_futex; requests = (requests | 1) + 1 + by_futex };
	store(SLEEPER, WAKE_REQUESTS, requests, 1);
	fence_unless(SLEEPER, NO_FENCE_AFTER_ARMING)
}

/* A sleep may also end early, for as long as there are requests to spare. */
inline futex_wait() {
	if
	:: flaw == SEQUENCE_READ_AFTER_THE_LAST_ATTEMPT -> load(SLEEPER, WAKE_SEQUENCE, sequence_seen)
	:: else
	fi;
	atomic { fence(SLEEPER); in_futex_wait = memory[WAKE_SEQUENCE] == sequence_seen };
	if
	:: !in_futex_wait
	:: requests < MAX_REQUESTS -> in_futex_wait = false
	fi
}

proctype sleeper() {
	byte seen, progress, requests, sequence_seen, threshold;
	bool armed, by_futex;

	do
	:: seen == EVENTS -> break
	:: else ->
		/* channel_poll(), which may not find a doorbell yet. */
		if
		:: d_step { doorbells > 0; doorbells = 0; armed = armed && flaw == DOORBELL_LEAVES_IT_ARMED }
		:: skip
		fi;
		if
		:: by_futex = false
		:: atomic { requests < MAX_REQUESTS; by_futex = true };
			load(SLEEPER, WAKE_SEQUENCE, sequence_seen);
			if
			:: threshold = EVENTS /* DOORBELL_FUTEX_LATE */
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
		:: progress == seen && by_futex -> futex_wait()
		:: progress == seen && !by_futex -> doorbells > 0
		fi;
		d_step { progress = 0; sequence_seen = 0; threshold = 0; by_futex = false }
	od
}

init {
	atomic { start_memory(); run waker(); run sleeper() }
}
