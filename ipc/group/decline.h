/* What a binding needs of groups beyond the public header. */
#ifndef IPC_GROUP_DECLINE_H
#define IPC_GROUP_DECLINE_H

#include <shmbuf/group.h>

/* Take part in a call whose arguments were bad, so that the peers get the recorded sentence. */
void group_decline(struct shmbuf_group *group, double timeout);

#endif
