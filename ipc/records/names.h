/*
 * Finds a record table by its name. The name is part of the memfd's, so a finished table is found
 * in /proc among the descriptors of any holder, even one that is stopped or was forked. A builder
 * listens on a socket meanwhile, which keeps others from building and tells them when it dies.
 */
#ifndef IPC_RECORDS_NAMES_H
#define IPC_RECORDS_NAMES_H

#include "ipc/common/rendezvous.h"

#define LONGEST_TABLE_NAME 199

struct table_name {
	char key[40];	/* a hash of the name; empty without one */
	char file[250]; /* the memfd's name */
	struct listener listener;
};

/* `name` may be NULL. `kind` is what `shmbuf ls` calls the table. */
int table_name_init(struct table_name *out, const char *kind, const char *name);

/*
 * Set `*fd` to an fd_own()ed descriptor of the sealed table of that name; or to -1, and then the
 * caller has the name, until it releases it.
 */
int table_name_find_or_claim(struct table_name *name, double timeout, int *fd);

/* Give `fd` to those who wait, or with -1 let one of them build. */
void table_name_release(struct table_name *name, int fd);

#endif
