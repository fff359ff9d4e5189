lib_deps += [dependency('numa'), dependency('liburing')]

lib_sources += files(
  'clone.c',
  'deadline.c',
  'error.c',
  'fence.c',
  'headroom.c',
  'host_memory.c',
  'isa.c',
  'latch.c',
  'lender.c',
  'memfd.c',
  'placement.c',
  'process.c',
  'segment.c',
  'status.c',
  'threads.c',
  'uring.c',
)

message_path_sources += files(
  'buffer.c',
  'dtype.c',
  'heap.c',
  'message.c',
  'pool.c',
  'pool_config.c',
  'tensor.c',
)
