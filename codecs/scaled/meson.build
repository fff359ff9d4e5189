lib_sources += files('scaled.c')

isa_sources += files('kernels.c')
