lib_sources += files(
  'accumulate.c',
  'accumulate_devices.c',
  'decode.c',
  'encode.c',
  'encode_walk.c',
  'encoder.c',
  'half.c',
  'join.c',
  'nd4j_message.c',
  'scaled.c',
  'steering.c',
  'steps.c',
  'steps_cpu.c',
  'steps_gpu.c',
  'sum.c',
  'sum_cpu.c',
  'sum_gpu.c',
  'table.c',
)

isa_sources += files('convert_kernels.c', 'scaled_kernels.c', 'steps_kernels.c')

cuda_sources += files('encode.cu', 'sum.cu')
