lib_deps += dependency('numa')

lib_sources += files(
  'fence.c',
  'forks.c',
  'headroom.c',
  'host_memory.c',
  'lender.c',
  'placement.c',
  'pool_shrink.c',
  'segment.c',
)

message_path_sources += files('buffer.c', 'heap.c', 'pool.c', 'pool_config.c')
