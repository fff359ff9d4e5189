#ifndef SHMBUF_OPS_H
#define SHMBUF_OPS_H

#include <shmbuf/message.h>

#endif
