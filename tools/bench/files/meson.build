bench_sources += files('convert.c')
