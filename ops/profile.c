/* The profiler: calls, bytes and time, by operation and by cause of slowness. */
#include "ops/run.h"

#include "shmbuf/base/deadline.h"

#define OP_COUNT (SHMBUF_OP_END + SHMBUF_MAX_REGISTERED_OPS)

_Atomic bool profile_is_on;

static struct tally {
	_Atomic uint64_t calls, bytes, nanoseconds;
} tallies[OP_COUNT][SHMBUF_SLOW_END];

void profile_record(const struct shmbuf_op_call *call, unsigned causes, int64_t start)
{
	struct tally *tally = &tallies[call->op][causes];

	tally->nanoseconds += now_ns() - start;
	tally->bytes += shmbuf_tensor_nbytes(call->out);
	for (int i = 0; i < SHMBUF_OP_INPUTS; i++)
		if (call->in[i].tensor)
			tally->bytes += shmbuf_tensor_nbytes(call->in[i].tensor);
	tally->calls++;
}

void shmbuf_profile_enable(bool on)
{
	profile_is_on = on;
}

/* Rows that were never counted in stay untouched, so that their pages take no memory. */
void shmbuf_profile_reset(void)
{
	for (int op = 1; shmbuf_op_name(op); op++)
		for (struct tally *tally = tallies[op]; tally < tallies[op] + SHMBUF_SLOW_END;
		     tally++)
			if (tally->calls)
				tally->calls = tally->bytes = tally->nanoseconds = 0;
}

size_t shmbuf_profile_read(struct shmbuf_profile_row *rows, size_t capacity)
{
	size_t count = 0;

	for (int op = 1; shmbuf_op_name(op); op++) {
		for (unsigned causes = 0; causes < SHMBUF_SLOW_END; causes++) {
			const struct tally *tally = &tallies[op][causes];

			if (tally->calls && count++ < capacity)
				rows[count - 1] = (struct shmbuf_profile_row){
					shmbuf_op_name(op), causes, tally->calls, tally->bytes,
					(double)tally->nanoseconds * 1e-9
				};
		}
	}
	return count;
}

const char *shmbuf_slow_cause_name(enum shmbuf_slow_cause cause)
{
	static const char *const names[] = { "strided", "mixed orders", "scattered",
					     "decode",	"transfer",	"overlap" };
	unsigned bit = cause;

	return bit && bit < SHMBUF_SLOW_END && !(bit & (bit - 1)) ? names[__builtin_ctz(bit)]
								  : "unknown";
}
