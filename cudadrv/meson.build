nvcc = find_program('nvcc', dirs: '/usr/local/cuda/bin', required: get_option('cuda'))
have_cuda = nvcc.found()

# Each folder adds its kernels; see kernel.cuh.
cuda_sources = []

lib_sources += files('absent.c', 'queries.c')
