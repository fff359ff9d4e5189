bench_sources += have_cuda ? files('accumulate.c', 'copies.c', 'handoff.c', 'rig.c') : files('absent.c')
