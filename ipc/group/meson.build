lib_sources += files(
  'call.c',
  'collectives.c',
  'group.c',
  'host.c',
  'join.c',
  'phase.c',
  'sockets.c',
  'whole.c',
)
