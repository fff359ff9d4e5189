bench_sources += files('copy.c')
if have_cuda
  bench_sources += files('gpu.c')
endif
