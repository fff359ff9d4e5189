lib_sources += files('half.c')

isa_sources += files('kernels.c', 'pairs.c')
