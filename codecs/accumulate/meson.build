lib_sources += files('accumulate.c', 'cpu.c', 'gpu.c', 'integers.c', 'message.c',
  'strided.c', 'sum.c')

isa_sources += files('alike.c')

cuda_sources += files('kernels.cu')
