/*
 * The doorbell handshake: wait_once(), prepare_poll(), give_up(), link_arm(), link_ring_doorbell()
 * and channel_read_link(). A thread and an event loop wait on one channel, either for messages or
 * for room, and `EVENT` counts those posted or taken. The peer starts with no handle, and rings
 * through the progress thread. No sleep has to time out, so a lost wake-up is a deadlock.
 *
 * The channel's lock orders the threads of its process, so they share one store buffer.
 */
#define NO_FENCE_AFTER_ARMING 1
#define NO_FENCE_AFTER_PUBLISHING 2
#define WORD_READ_AFTER_THE_LAST_ATTEMPT 3
#define SILENCE_AFTER_THE_LAST_ATTEMPT 4
#define ANSWER_AFTER_THE_RING 5
#define REQUEST_DROPS_THE_PENDING_KIND 6
#define RELAY_WITHOUT_THE_LOCK 7
#define MOVE_LEAVES_SLEEPERS_BEHIND 8
#define FAILED_RELAY_FORGOTTEN 9

/* Two waiters get 2 events. The long form also gives 4 to each of them alone. */
#ifdef THOROUGH
#define LONG_FORM true
#else
#define LONG_FORM false
#endif

#define WAITER 0
#define PEER 1

#define EVENT 0
#define REQUEST 1
#define ANSWER 2
#define ROOM_FROM 3
#define WORDS 4

#include "memory.pml"

#define FUTEX 1
#define FD 2
#define RELAYED 4
#define KINDS 7

byte last_event = 2;
bool for_room, locked;
byte request; /* the waiting end's copy of what it last stored */

/* The doorbell. Word 0 is private, and word 1 is in the shared page. */
bool changed[2]; /* since the thread read it */
bit current_word;
byte asleep_on; /* one more than the word's index, or 0 */
bool has_sleeper, loop_waits, readable;

/* Sets of kinds: in the socket's records, left over by a failed write, and shared with the peer. */
byte in_socket, owed, handles_sent, handles;

inline lock() {
	d_step { !locked; locked = true }
}

inline ring_word(index) {
	changed[index] = true;
	asleep_on = (asleep_on == index + 1 -> 0 : asleep_on)
}

inline ring(kinds) {
	atomic {
		fence(PEER);
		if
		:: handles = handles_sent /* the peer's progress thread has read them */
		:: skip
		fi;
		if
		:: kinds & handles & FUTEX -> ring_word(1)
		:: else
		fi
	};
	atomic {
		readable = readable || kinds & handles & FD;
		if
		:: in_socket = in_socket | (kinds & KINDS & ~handles)
		:: flaw != FAILED_RELAY_FORGOTTEN -> owed = owed | (kinds & KINDS & ~handles)
		:: flaw == FAILED_RELAY_FORGOTTEN
		fi
	}
}

proctype peer() {
	byte done, seen, answered, threshold;

	do
	:: done == last_event -> break
	:: else ->
		atomic { done++; store(PEER, EVENT, done, 1) };
		fence_unless(PEER, NO_FENCE_AFTER_PUBLISHING);
		load(PEER, REQUEST, seen);
		load(PEER, ROOM_FROM, threshold);
		if
		:: seen == answered || done < threshold
		:: else ->
			if
			:: flaw == ANSWER_AFTER_THE_RING -> ring(seen); store(PEER, ANSWER, seen, 1)
			:: else -> store(PEER, ANSWER, seen, 1); ring(seen)
			fi;
			answered = seen
		fi;
		d_step { seen = 0; threshold = 0 }
	od
}

/* The progress threads of both ends. */
proctype progress_thread() {
end:	do
	:: d_step { owed; in_socket = in_socket | owed; owed = 0 }
	:: d_step {
		in_socket && (!locked || flaw == RELAY_WITHOUT_THE_LOCK);
		if
		:: in_socket & FUTEX && !current_word && !locked ->
			current_word = 1;
			if
			:: flaw != MOVE_LEAVES_SLEEPERS_BEHIND -> ring_word(0)
			:: else
			fi
		:: else
		fi;
		handles_sent = handles_sent | (in_socket & (FD | current_word));
		in_socket = 0;
		if
		:: has_sleeper -> ring_word(current_word)
		:: else
		fi;
		readable = readable || loop_waits;
		loop_waits = false
	   }
	od
}

inline arm(kind, threshold) {
	atomic {
		load(WAITER, ANSWER, pending);
		pending = (pending != request -> request & KINDS : 0)
	};
	if
	:: !for_room && pending & kind
	:: else ->
		if
		:: for_room -> store(WAITER, ROOM_FROM, threshold, 0)
		:: else
		fi;
		atomic {
			assert(request < 248);
			request = ((request | KINDS) + 1) | kind |
				  (flaw == REQUEST_DROPS_THE_PENDING_KIND -> 0 : pending);
			store(WAITER, REQUEST, request, 1)
		}
	fi;
	atomic { fence_unless(WAITER, NO_FENCE_AFTER_ARMING); pending = 0 }
}

proctype thread() {
	byte handled, events, pending, late;
	bit index;

	do
	:: handled == last_event -> break
	:: else ->
		atomic {
			lock();
			has_sleeper = false;
			index = current_word;
			changed[index] = false;
			if
			:: for_room -> late = last_event
			:: skip
			fi
		};
		arm(FUTEX, late);
		load(WAITER, EVENT, events);
		if
		:: d_step { events > handled; handled = events; locked = false }
		:: d_step {
			events == handled;
			changed[index] = changed[index] && flaw != WORD_READ_AFTER_THE_LAST_ATTEMPT;
			has_sleeper = true;
			locked = false
		   };
			d_step { fence(WAITER); asleep_on = (changed[index] -> 0 : index + 1) };
			!asleep_on
		fi;
		d_step { events = 0; late = 0; index = 0 }
	od
}

proctype event_loop() {
	byte handled, events, pending, loop_kind = (for_room -> RELAYED : FD);

	do
	:: handled == last_event -> break
	:: else ->
		atomic { lock(); readable = readable && flaw == SILENCE_AFTER_THE_LAST_ATTEMPT };
		arm(loop_kind, 0);
		load(WAITER, EVENT, events);
		d_step {
			readable = readable && flaw != SILENCE_AFTER_THE_LAST_ATTEMPT;
			loop_waits = true;
			locked = false
		};
		d_step { events > handled || readable; handled = events; events = 0 }
	od
}

init {
	atomic {
		start_memory();
		if
		:: for_room = true
		:: skip
		fi;
		run peer();
		run progress_thread();
		if
		:: run thread(); run event_loop()
		:: LONG_FORM -> last_event = 4; run thread()
		:: LONG_FORM -> last_event = 4; run event_loop()
		fi
	}
}
