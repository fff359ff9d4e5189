lib_sources += files('probe.c', 'records.c', 'snapshot.c', 'status.c')
