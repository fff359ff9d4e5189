#ifndef SHMBUF_CODEC_H
#define SHMBUF_CODEC_H

#include <shmbuf/message.h>

#endif
