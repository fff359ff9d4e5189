lib_sources += files('atomic_file.c', 'input.c', 'output.c', 'transfer.c')
