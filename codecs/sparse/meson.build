lib_sources += files('adaptive.c', 'cpu.c', 'gpu.c', 'nd4j.c', 'sparse.c')

isa_sources += files('kernels.c')
