bench_sources += files('cpu.c', 'weights.c')
if have_cuda
  bench_sources += files('gpu.c')
endif
