lib_sources += files('scaled.c')

isa_sources += files('read.c', 'write.c')
