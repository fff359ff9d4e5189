#ifndef CODECS_ACCUMULATE_DEVICES_H
#define CODECS_ACCUMULATE_DEVICES_H

#include "codecs/accumulate/sum.h"

/* As accumulate_on_gpu(), but in slices where staging all the operands would take much memory. */
int accumulate_across_devices(int device, const struct sum *sum);

#endif
