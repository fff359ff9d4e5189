native_sources += files('group.c')
