/*
 * Sweeping up stranded blocks: leases_reap(), leases_quiet() and try_sweep(). Each process
 * allocates, frees and sweeps, and any but the last may die at any step. No block may be free
 * twice, or free while in use, and the last process's final sweep must leave none stranded.
 */
#define NOT_CHECKED_AFTER_MARKING 1
#define ENDED_CHANGES_NOT_COUNTED 2
#define CHANGES_UNDER_WAY_IGNORED 3
#define SLOT_FREED_BEFORE_THE_FLAG_IS_SET 4
#define FAILED_SWEEP_NOT_REPEATED 5

#define PROCESSES 3
#ifdef THOROUGH
#define CALLS 4
#else
#define CALLS 3
#endif

#define LAST (PROCESSES - 1)
#define NONE 0
#define LEASE(who) (1 + (who))

/* There is one block. What happens to a second does not bear on it. */
byte flaw, calls, owner, begun[PROCESSES], under_way[PROCESSES];
bool on_stack = true, sweep_wanted, has_slot[PROCESSES], dead[PROCESSES], done[PROCESSES];

inline change_begin() {
	atomic { begun[me]++; under_way[me]++ }
}

inline free_block() {
	owner = NONE;
	atomic { assert(!on_stack && owner == NONE); on_stack = true }
}

inline reap() {
	for (who : 0 .. LAST - 1) {
		if
		:: atomic { has_slot[who] && dead[who];
			has_slot[who] = flaw != SLOT_FREED_BEFORE_THE_FLAG_IS_SET };
			sweep_wanted = sweep_wanted || under_way[who];
			has_slot[who] = false
		:: else
		fi
	}
}

inline check_quiet(sum) {
	for (who : 0 .. LAST) {
		atomic {
			sum = sum + begun[who];
			valid = valid && (flaw == CHANGES_UNDER_WAY_IGNORED || !has_slot[who] ||
				under_way[who] == (who == me))
		}
	}
}

inline repair() {
	reap();
	change_begin();
	if
	:: atomic { owner != NONE && dead[owner - 1]; owner = NONE }; free_block()
	:: else
	fi;
	if
	:: atomic { sweep_wanted; sweep_wanted = false; valid = true };
		check_quiet(before);
		marked = on_stack;
		marked = marked || owner != NONE;
		if
		:: flaw != NOT_CHECKED_AFTER_MARKING -> check_quiet(after)
		:: else -> after = before
		fi;
		if
		:: valid && (after == before || flaw == ENDED_CHANGES_NOT_COUNTED) ->
			if
			:: !marked -> free_block()
			:: else
			fi
		:: else -> sweep_wanted = sweep_wanted || flaw != FAILED_SWEEP_NOT_REPEATED
		fi
	:: else
	fi;
	atomic { under_way[me]--; who = 0; before = 0; after = 0; valid = false; marked = false }
}

proctype user(byte me) provided (!dead[me]) {
	byte who, before, after;
	bool valid, marked, held;

	do
	:: atomic { calls < CALLS && !held; calls++ };
		change_begin();
		if
		:: atomic { on_stack; on_stack = false; held = true }; owner = LEASE(me)
		:: else
		fi;
		under_way[me]--
	:: held;
		change_begin();
		assert(owner == LEASE(me));
		free_block();
		atomic { under_way[me]--; held = false }
	:: atomic { calls < CALLS; calls++ }; repair()
	:: atomic { calls == CALLS && !held; done[me] = true; break }
	od;
	if
	:: me == LAST ->
		done[0] && done[1];
		repair();
		assert(on_stack)
	:: else
	fi
}

proctype death(byte me) {
	if
	:: atomic { !done[me]; dead[me] = true; done[me] = true }
	:: done[me]
	fi
}

/* A dead process stops short of its end. */
proctype end_of_run() {
end:	do
	:: timeout
	od
}

init {
	byte number;

	atomic {
		c_code { now.flaw = atoi(getenv("FLAW")); };
		for (number : 0 .. LAST) {
			has_slot[number] = true;
			run user(number)
		};
		run death(0);
		run death(1);
		run end_of_run()
	}
}
