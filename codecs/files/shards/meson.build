lib_sources += files('folder.c', 'index.c', 'read.c', 'write.c')
