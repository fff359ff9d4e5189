lib_sources += files(
  'blame.c',
  'call.c',
  'collectives.c',
  'group.c',
  'host.c',
  'join.c',
  'phase.c',
  'sockets.c',
  'upkeep.c',
  'whole.c',
)
