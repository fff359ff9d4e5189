command_sources = files(
  'cli/common.c',
  'cli/convert.c',
  'cli/demo.c',
  'cli/doctor.c',
  'cli/files.c',
  'cli/help.c',
  'cli/inbox.c',
  'cli/main.c',
  'cli/options.c',
  'cli/paths.c',
  'cli/progress.c',
  'cli/recv.c',
  'cli/reduction.c',
  'cli/send.c',
  'cli/store.c',
  'cli/table.c',
  'cli/tensors.c',
  'cli/text.c',
)

# Linked statically, since a wheel has no library, and the admin commands use private headers.
command = executable('shmbuf', command_sources,
  dependencies: [static_dep, dependency('jansson')],
  install: true,
)
