/*
 * Two processors with store buffers. A processor sees its own stores at once, and the other sees
 * them later, in any order but that a release waits for those before it. Loads are not reordered:
 * the code has an acquire wherever that matters. Define WORDS first.
 *
 * The environment's FLAW picks a mistake to make, which the search must then find. 0 makes none.
 */
#define BUFFER 3

byte flaw;
byte memory[WORDS];

typedef store_buffer {
	byte length;
	byte address[BUFFER];
	byte value[BUFFER];
	bit is_release[BUFFER]
}
store_buffer buffers[2];

hidden byte scan;

#define BUF(who) buffers[who]

inline store(who, to, what, release) {
	d_step {
		BUF(who).length < BUFFER;
		BUF(who).address[BUF(who).length] = to;
		BUF(who).value[BUF(who).length] = what;
		BUF(who).is_release[BUF(who).length] = release;
		BUF(who).length++
	}
}

inline load(who, from, into) {
	d_step {
		scan = BUF(who).length;
		do
		:: scan == 0 -> into = memory[from]; break
		:: scan > 0 && BUF(who).address[scan - 1] == from ->
			into = BUF(who).value[scan - 1];
			break
		:: else -> scan--
		od;
		skip
	}
}

inline fence(who) {
	BUF(who).length == 0
}

inline fence_unless(who, mistake) {
	flaw == mistake || BUF(who).length == 0
}

#define MAY_PASS(who, n) (BUF(who).length > n && !BUF(who).is_release[n] && \
	BUF(who).address[n] != BUF(who).address[0] && BUF(who).address[n] != BUF(who).address[n - 1])

inline commit(who, n) {
	memory[BUF(who).address[n]] = BUF(who).value[n];
	BUF(who).length--;
	scan = n;
	do
	:: scan < BUF(who).length ->
		BUF(who).address[scan] = BUF(who).address[scan + 1];
		BUF(who).value[scan] = BUF(who).value[scan + 1];
		BUF(who).is_release[scan] = BUF(who).is_release[scan + 1];
		scan++
	:: else -> break
	od;
	BUF(who).address[scan] = 0;
	BUF(who).value[scan] = 0;
	BUF(who).is_release[scan] = 0
}

proctype drain(bit who) {
end:	do
	:: d_step { BUF(who).length > 0; commit(who, 0) }
	:: d_step { MAY_PASS(who, 1); commit(who, 1) }
	:: d_step { MAY_PASS(who, 2); commit(who, 2) }
	od
}

inline start_memory() {
	c_code { now.flaw = atoi(getenv("FLAW")); };
	run drain(0);
	run drain(1)
}
