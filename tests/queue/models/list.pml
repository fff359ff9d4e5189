/*
 * The list of items and who owns its blocks: list_append(), take_first() and reclaim_block(). Every
 * process makes any puts and gets, and may die at any step. Blocks are recycled at once, lowest
 * first. The code's atomics are sequentially consistent, so there are no store buffers.
 */
#define LINKS_HAVE_NO_POSITION 1
#define OWNER_CHANGES_AFTER_LINKING 2
#define ITEM_READ_AFTER_THE_HEAD_MOVED 3
#define TAIL_LEFT_ON_THE_DUMMY 4
#define END_NOT_READ_AGAIN 5
#define NO_ONE_MOVES_A_LAGGING_TAIL 6
#define RECLAIM_IGNORES_THE_LEASE 7

#ifdef THOROUGH
#define PROCESSES 3
#define CALLS 4
#else
#define PROCESSES 2
#define CALLS 5
#endif

/* Blocks below NODES are nodes, and the others items. A link is `position * 16 + block`. */
#define NODES 4
#define BLOCKS 7
#define NO_BLOCK 15
#define BLOCK(link) ((link) % 16)
#define POSITION(link) ((link) / 16)
#define AFTER(link, block) \
	((flaw == LINKS_HAVE_NO_POSITION -> 0 : POSITION(link) + 1) * 16 + (block))

#define FREE 0
#define QUEUE 1
#define LEASE(who) (2 + (who))

byte flaw, head, tail, calls;
byte next[NODES], item[NODES], owner[BLOCKS];
bool dead[PROCESSES];

/* The specification: items get their numbers as they are linked, and are taken in that order. */
byte number[BLOCKS], linked, taken;

inline swap(word, expected, desired) {
	if
	:: word == expected -> word = desired; won = true
	:: else -> won = false
	fi
}

inline allocate(block, first, end) {
	block = first;
	do
	:: block < end && owner[block] != FREE -> block++
	:: block < end && owner[block] == FREE -> owner[block] = LEASE(me); break
	:: block == end -> block = NO_BLOCK; break
	od
}

inline release(block, expected) {
	assert(owner[block] == expected);
	owner[block] = FREE;
	number[block] = 0
}

inline read_end(end) {
	do
	:: link = end;
		after = next[BLOCK(link)];
		if
		:: end == link || flaw == END_NOT_READ_AGAIN -> break
		:: else
		fi
	od
}

inline put() {
	atomic { allocate(node, 0, NODES); allocate(mine, NODES, BLOCKS) };
	if
	:: atomic { node == NO_BLOCK || mine == NO_BLOCK; goto finished }
	:: else -> item[node] = mine
	fi;
	do
	:: read_end(tail);
		if
		:: BLOCK(after) != NO_BLOCK && flaw == NO_ONE_MOVES_A_LAGGING_TAIL ->
			/* It must not depend on the producer, which may be dead. */
			assert(tail != link || !dead[0])
		:: BLOCK(after) != NO_BLOCK && flaw != NO_ONE_MOVES_A_LAGGING_TAIL ->
			atomic { swap(tail, link, after); won = false }
		:: else ->
			next[node] = AFTER(link, NO_BLOCK);
			atomic {
				if
				:: flaw != OWNER_CHANGES_AFTER_LINKING ->
					owner[node] = QUEUE; owner[mine] = QUEUE
				:: else
				fi
			};
			atomic {
				swap(next[BLOCK(link)], after, AFTER(link, node));
				if
				:: won ->
					assert(owner[BLOCK(link)] != FREE);
					linked++;
					number[mine] = linked
				:: else
				fi
			};
			if
			:: won -> break
			:: else -> atomic { owner[node] = LEASE(me); owner[mine] = LEASE(me) }
			fi
		fi
	od;
	atomic {
		if
		:: flaw == OWNER_CHANGES_AFTER_LINKING && owner[mine] == LEASE(me) ->
			owner[node] = QUEUE; owner[mine] = QUEUE
		:: else
		fi;
		swap(tail, link, AFTER(link, node))
	}
}

inline get() {
	do
	:: atomic { was_empty = linked == taken; puts_seen = linked };
		read_end(head);
		if
		:: atomic {
			BLOCK(after) == NO_BLOCK;
			assert(was_empty || taken >= puts_seen);
			goto finished
		}
		:: else -> atomic { mine = item[BLOCK(after)]; was_empty = false; puts_seen = 0 }
		fi;
		atomic {
			if
			:: flaw != TAIL_LEFT_ON_THE_DUMMY -> swap(tail, link, after)
			:: else
			fi
		};
		atomic {
			swap(head, link, after);
			if
			:: won -> taken++; expected = taken
			:: else
			fi
		};
		if
		:: won -> break
		:: else
		fi
	od;
	atomic { assert(BLOCK(tail) != BLOCK(link)); owner[BLOCK(link)] = FREE };
	atomic {
		mine = (flaw == ITEM_READ_AFTER_THE_HEAD_MOVED -> item[BLOCK(after)] : mine);
		assert(number[mine] == expected);
		owner[mine] = LEASE(me)
	};
	atomic { assert(number[mine] == expected); release(mine, LEASE(me)) }
}

proctype user(byte me) provided (!dead[me]) {
	byte link, after, node, mine, expected, puts_seen;
	bool won, was_empty;

	do
	:: atomic { calls == CALLS; break }
	:: atomic { calls < CALLS; calls++ };
		if
		:: put()
		:: get()
		fi;
finished:	atomic {
			link = 0; after = 0; node = 0; mine = 0; expected = 0; puts_seen = 0;
			won = false; was_empty = false
		}
	od
}

byte block;

/* The death of process 0, and reclaiming at any moment. */
proctype environment() {
	do
	:: timeout
	:: atomic { !dead[0]; dead[0] = true }
	:: atomic {
		dead[0] || flaw == RECLAIM_IGNORES_THE_LEASE;
		for (block : 0 .. BLOCKS - 1) {
			if
			:: owner[block] == LEASE(0) -> release(block, LEASE(0))
			:: else
			fi
		};
		block = 0
	}
	od
}

init {
	byte who;

	atomic {
		c_code { now.flaw = atoi(getenv("FLAW")); };
		owner[0] = QUEUE;
		next[0] = NO_BLOCK;
		for (who : 0 .. PROCESSES - 1) {
			run user(who)
		};
		run environment()
	}
}
