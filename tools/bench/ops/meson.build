bench_sources += files('copy.c')
