/*
 * Waiting for an item: list_sleep(), list_wake(), and the verdict that no producer is left. No
 * sleep times out while the producer lives, so that a lost wake-up shows.
 */
#define LINK_NOT_READ_BEFORE_SLEEPING 1
#define SEQUENCE_READ_BEFORE_THE_MOVE 2
#define A_FLAG_FOR_THE_SEQUENCE 3
#define ONE_SLEEPER_WOKEN 4
#define PRESENCE_READ_LAST 5

#define CONSUMERS 2
#ifdef THOROUGH
#define ITEMS 5
#else
#define ITEMS 2
#endif

byte flaw, tail, head, wake_sequence;
byte asleep[CONSUMERS]; /* 1 + the tail that it saw, or 0 */
bool present = true;

byte who;

inline wake() {
	for (who : 0 .. CONSUMERS - 1) {
		if
		:: asleep[who] && flaw == ONE_SLEEPER_WOKEN -> asleep[who] = 0; break
		:: else -> asleep[who] = 0
		fi
	};
	who = 0
}

proctype producer() {
	byte sequence;

	do
	:: tail < ITEMS ->
		sequence = wake_sequence;
		tail++;
		sequence = (flaw == SEQUENCE_READ_BEFORE_THE_MOVE -> sequence : wake_sequence);
		if
		:: sequence & 1 ->
			wake_sequence = (flaw == A_FLAG_FOR_THE_SEQUENCE -> 0 : sequence + 1);
			atomic { wake() }
		:: else
		fi;

		/* Between puts, no one may be asleep who has not seen the last. */
		atomic {
			for (who : 0 .. CONSUMERS - 1) {
				assert(!asleep[who] || asleep[who] == 1 + tail)
			};
			who = 0;
			sequence = 0
		}
	:: break
	od;
	present = false
}

proctype consumer(byte me) {
	byte seen, sequence;
	bool abandoned, empty_now;

	do
	:: seen = tail;
		abandoned = !present;
		empty_now = head == tail;
		if
		:: atomic { !empty_now && head < tail; head++ }
		:: !empty_now && head == tail
		:: empty_now ->
			abandoned = abandoned && tail == seen;
			abandoned = (flaw == PRESENCE_READ_LAST -> !present : abandoned);
			if
			:: atomic { abandoned; assert(head == tail); break }
			:: else ->
				atomic { wake_sequence = wake_sequence | 1; sequence = wake_sequence };
				if
				:: tail == seen || flaw == LINK_NOT_READ_BEFORE_SLEEPING ->
					asleep[me] = (wake_sequence == sequence -> 1 + seen : 0);
					atomic { !asleep[me] || !present; asleep[me] = 0 }
				:: else
				fi
			fi
		fi;
		atomic { seen = 0; sequence = 0; abandoned = false; empty_now = false }
	od
}

init {
	byte number;

	atomic {
		c_code { now.flaw = atoi(getenv("FLAW")); };
		run producer();
		for (number : 0 .. CONSUMERS - 1) {
			run consumer(number)
		}
	}
}
