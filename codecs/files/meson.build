lib_deps += [dependency('jansson'), dependency('libxxhash'), dependency('zlib')]

isa_sources += files('byte_kernels.c')

lib_sources += files(
  'atomic_file.c',
  'bytes.c',
  'convert.c',
  'describe.c',
  'format.c',
  'frame.c',
  'input.c',
  'load.c',
  'nd4j.c',
  'nd4j_read.c',
  'nd4j_write.c',
  'npy.c',
  'output.c',
  'reader.c',
  'run.c',
  'safetensors.c',
  'save.c',
  'transfer.c',
  'writer.c',
)
