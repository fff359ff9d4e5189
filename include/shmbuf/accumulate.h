#ifndef SHMBUF_ACCUMULATE_H
#define SHMBUF_ACCUMULATE_H

#include <shmbuf/message.h>

#endif
