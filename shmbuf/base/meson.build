lib_deps += dependency('liburing')

lib_sources += files(
  'deadline.c',
  'error.c',
  'host.c',
  'latch.c',
  'memfd.c',
  'process.c',
  'progress.c',
  'threads.c',
  'uring.c',
  'user.c',
)
