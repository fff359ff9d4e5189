/* Every public header. base.h states the conventions that they share. */
#ifndef SHMBUF_H
#define SHMBUF_H

#include <shmbuf/accumulate.h>
#include <shmbuf/base.h>
#include <shmbuf/channel.h>
#include <shmbuf/codec.h>
#include <shmbuf/cuda.h>
#include <shmbuf/dtype.h>
#include <shmbuf/file.h>
#include <shmbuf/group.h>
#include <shmbuf/message.h>
#include <shmbuf/ops.h>
#include <shmbuf/pool.h>
#include <shmbuf/queue.h>
#include <shmbuf/status.h>
#include <shmbuf/store.h>
#include <shmbuf/tensor.h>
#include <shmbuf/view.h>

#endif
