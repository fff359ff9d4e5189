lib_sources += files(
  'format.c',
  'frame.c',
  'json.c',
  'metadata.c',
  'nd4j.c',
  'nd4j_write.c',
  'npy.c',
  'printer.c',
  'safetensors.c',
)
