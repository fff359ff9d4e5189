lib_sources += files(
  'format.c',
  'frame.c',
  'nd4j.c',
  'nd4j_read.c',
  'nd4j_write.c',
  'npy.c',
  'safetensors.c',
)
