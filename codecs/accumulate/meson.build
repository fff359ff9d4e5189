lib_sources += files('accumulate.c', 'cpu.c', 'gpu.c', 'sum.c')

cuda_sources += files('kernels.cu')
