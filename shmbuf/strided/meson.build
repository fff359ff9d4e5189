lib_sources += files('copy.c')
