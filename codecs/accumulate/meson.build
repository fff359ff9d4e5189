lib_sources += files('accumulate.c', 'devices.c', 'sum.c', 'sum_cpu.c', 'sum_gpu.c')

cuda_sources += files('sum.cu')
