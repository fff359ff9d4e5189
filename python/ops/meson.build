native_sources += files('ops.c')
