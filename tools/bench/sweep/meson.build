bench_sources += files('calls.c')
