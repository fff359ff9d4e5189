native_sources += files('calls.c', 'group.c', 'work.c')
