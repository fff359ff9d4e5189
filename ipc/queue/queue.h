/* The names under which tools/cli calls <shmbuf/queue.h>. */
#include <shmbuf/queue.h>

#define queue_summary shmbuf_queue_info
#define queue_describe shmbuf_queue_describe
