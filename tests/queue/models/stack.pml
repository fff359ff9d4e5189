/*
 * A stack of free blocks: push(), pop(), and reclaim_block() by several processes at once. No
 * block may be in use twice. A death is a process that takes no further step, as the search allows.
 */
#define TOP_HAS_NO_TAG 1
#define RECLAIM_STORES_WITHOUT_COMPARING 2
#define OWNER_CLEARED_AFTER_THE_PUSH 3

#ifdef THOROUGH
#define PROCESSES 3
#else
#define PROCESSES 2
#endif
#define CALLS 5

/* The top is `tag * 4 + block`. At first a dead process has block 2. */
#define NO_BLOCK 3
#define BLOCK(top) ((top) % 4)
#define NEXT_TOP(top, block) ((flaw == TOP_HAS_NO_TAG -> 0 : (top) / 4 + 1) * 4 + (block))

#define NONE 0
#define DEAD_LEASE 1
#define LIVE_LEASE 2

byte flaw, top, calls, next_free[3], owner[3];
bool in_use[3];

inline free_block(block) {
	if
	:: flaw != OWNER_CLEARED_AFTER_THE_PUSH -> owner[block] = NONE
	:: else
	fi;
	atomic { assert(in_use[block]); in_use[block] = false; seen = top };
	do
	:: next_free[block] = BLOCK(seen);
		if
		:: atomic { top == seen; top = NEXT_TOP(seen, block); seen = 0; break }
		:: atomic { top != seen; seen = top }
		fi
	od;
	if
	:: flaw == OWNER_CLEARED_AFTER_THE_PUSH -> owner[block] = NONE
	:: else
	fi
}

inline allocate() {
	seen = top;
	do
	:: BLOCK(seen) == NO_BLOCK -> break
	:: else ->
		below = next_free[BLOCK(seen)];
		if
		:: atomic {
			top == seen;
			top = NEXT_TOP(seen, below);
			assert(!in_use[BLOCK(seen)]);
			in_use[BLOCK(seen)] = true
		};
			atomic { owner[BLOCK(seen)] = LIVE_LEASE; held[count] = BLOCK(seen); count++ };
			break
		:: atomic { top != seen; seen = top }
		fi
	od;
	atomic { seen = 0; below = 0 }
}

proctype user() {
	byte seen, below, count, held[2], block;

end:	do
	:: atomic { calls < CALLS && count < 2; calls++ }; allocate()
	:: atomic {
		calls < CALLS && count > 0;
		calls++; count--;
		block = held[0]; held[0] = held[1]; held[1] = 0;
		assert(owner[block] == LIVE_LEASE)
	};
		free_block(block)
	:: atomic { calls < CALLS && owner[2] == DEAD_LEASE; calls++ };
		if
		:: atomic {
			owner[2] == DEAD_LEASE || flaw == RECLAIM_STORES_WITHOUT_COMPARING;
			owner[2] = NONE
		};
			free_block(2)
		:: else
		fi
	od
}

init {
	byte who;

	atomic {
		c_code { now.flaw = atoi(getenv("FLAW")); };
		next_free[0] = 1;
		next_free[1] = NO_BLOCK;
		owner[2] = DEAD_LEASE;
		in_use[2] = true;
		for (who : 1 .. PROCESSES) {
			run user()
		}
	}
}
