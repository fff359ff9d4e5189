#ifndef SHMBUF_CUDA_H
#define SHMBUF_CUDA_H

#include <shmbuf/message.h>

#endif
