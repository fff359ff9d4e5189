#ifndef SHMBUF_FILE_H
#define SHMBUF_FILE_H

#include <shmbuf/message.h>

#endif
