lib_sources += files('adaptive.c', 'cpu.c', 'gpu.c', 'nd4j_message.c', 'sparse.c')

isa_sources += files('kernels.c')
