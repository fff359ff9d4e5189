#ifndef SHMBUF_STORE_H
#define SHMBUF_STORE_H

#include <shmbuf/message.h>

#endif
