/* Every public header. base.h states the conventions that they share. */
#ifndef SHMBUF_H
#define SHMBUF_H

#include <shmbuf/base.h>
#include <shmbuf/channel.h>
#include <shmbuf/dtype.h>
#include <shmbuf/message.h>
#include <shmbuf/pool.h>
#include <shmbuf/tensor.h>

#endif
