lib_sources += files('arena.c', 'lease.c', 'queue.c')
