#include "shmbuf/memory/lender.h"

#include "shmbuf/base/process.h"

_Atomic uint32_t segments_dropped;

/* Reclaiming can drop a segment, which takes this lock again; glibc lets read locks nest. */
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static LIST_HEAD(, lender) lenders;

ON_FORK_CHILD(forget_lenders)
{
	lock = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
	LIST_INIT(&lenders);
}

void lender_add(struct lender *lender)
{
	pthread_rwlock_wrlock(&lock);
	LIST_INSERT_HEAD(&lenders, lender, all);
	pthread_rwlock_unlock(&lock);
}

void lender_remove(struct lender *lender)
{
	pthread_rwlock_wrlock(&lock);
	LIST_REMOVE(lender, all);
	pthread_rwlock_unlock(&lock);
}

void lenders_reclaim(void)
{
	struct lender *lender;

	pthread_rwlock_rdlock(&lock);
	LIST_FOREACH(lender, &lenders, all)
		lender->reclaim(lender);
	pthread_rwlock_unlock(&lock);
}

void lenders_note_dropped_segments(void)
{
	struct lender *lender;

	segments_dropped++;
	pthread_rwlock_rdlock(&lock);
	LIST_FOREACH(lender, &lenders, all)
		if (lender->segments_dropped)
			lender->segments_dropped(lender);
	pthread_rwlock_unlock(&lock);
}

uint64_t lenders_list_holders(const struct shmbuf_pool *pool, FILE *text)
{
	struct lender *lender;
	uint64_t own_bytes = 0;

	pthread_rwlock_rdlock(&lock);
	LIST_FOREACH(lender, &lenders, all)
		own_bytes += lender->list_holders(lender, pool, text);
	pthread_rwlock_unlock(&lock);
	return own_bytes;
}
