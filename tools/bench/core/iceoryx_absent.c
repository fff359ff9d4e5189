#include "tools/bench/core/iceoryx.h"

void ping_pong_with_iceoryx(const struct player *ours)
{
	(void)ours;
	bench_skip("built without iceoryx");
}
