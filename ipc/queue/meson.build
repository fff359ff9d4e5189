lib_sources += files('arena.c', 'item.c', 'lease.c', 'queue.c')
