#ifndef SHMBUF_VIEW_H
#define SHMBUF_VIEW_H

#include <shmbuf/message.h>

#endif
