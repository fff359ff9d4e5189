lib_sources += files('isa.c')
