bench_sources += files('ls.c')
