#ifndef IPC_GROUP_DECLINE_H
#define IPC_GROUP_DECLINE_H

#include <shmbuf/group.h>

/* For bindings: stand in for a call whose arguments were bad, as the recorded sentence says. */
void group_decline(struct shmbuf_group *group, double timeout);

#endif
