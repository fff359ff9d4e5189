lib_sources += files('names.c', 'records.c')
