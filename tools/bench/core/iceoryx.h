#ifndef TOOLS_BENCH_ICEORYX_H
#define TOOLS_BENCH_ICEORYX_H

#include "tools/bench/core/ping_pong.h"

/* As ping_pong() against iceoryx's loans of 4 KiB, with its daemon running meanwhile. */
void ping_pong_with_iceoryx(const struct player *ours);

#endif
