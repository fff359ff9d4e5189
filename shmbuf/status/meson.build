lib_sources += files('status.c')
