lib_deps += [dependency('jansson'), dependency('libxxhash'), dependency('zlib')]

isa_sources += files('byte_kernels.c')

lib_sources += files(
  'base.c',
  'bytes.c',
  'convert.c',
  'load.c',
  'reader.c',
  'run.c',
  'save.c',
  'selection.c',
  'writer.c',
)

subdir('io')
subdir('formats')
subdir('shards')
