lib_sources += files('directory.c', 'put.c', 'store.c')
