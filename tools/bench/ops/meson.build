bench_sources += files('copy.c', 'gpu.c')
