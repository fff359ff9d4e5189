bench_sources += files('convert.c', 'load.c')
