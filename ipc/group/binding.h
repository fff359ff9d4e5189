/* What a binding needs of groups beyond the public header. */
#ifndef IPC_GROUP_BINDING_H
#define IPC_GROUP_BINDING_H

#include <shmbuf/group.h>

/* Take part in a call whose arguments were bad, so that the peers get the recorded sentence. */
void group_decline(struct shmbuf_group *group, double timeout);

/* shmbuf_work_is_done() that does no work itself, and so is quick. */
bool work_has_ended(const struct shmbuf_work *work);

#endif
