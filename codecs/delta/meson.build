lib_sources += files('apply.c', 'chunk.c', 'delta.c')
isa_sources += files('kernels.c')
