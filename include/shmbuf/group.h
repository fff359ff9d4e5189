#ifndef SHMBUF_GROUP_H
#define SHMBUF_GROUP_H

#include <shmbuf/message.h>

#endif
