bench_sources += files('bare_move.c', 'codecs.c')
if have_cuda
  bench_sources += files('codecs_gpu.c')
endif
