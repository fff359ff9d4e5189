bench_sources += files('collectives.c')

# shmbuf-bench starts this under mpirun, so that only it links MPI.
mpi = dependency('ompi-c', required: false, include_type: 'system')
if mpi.found()
  executable('beside-mpi', 'beside_mpi.c', dependencies: [static_dep, mpi])
endif
