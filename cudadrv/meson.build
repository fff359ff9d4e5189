fs = import('fs')
nvcc = find_program('nvcc', dirs: '/usr/local/cuda/bin', required: get_option('cuda'))
have_cuda = nvcc.found()

# Each folder adds its kernels; see kernel.cuh.
cuda_sources = files('copy/kernels.cu')

lib_sources += files('queries.c')

if have_cuda
  # nvcc may be a link or a wrapper, so ask it where its toolkit is.
  nvcc_plan = run_command(nvcc, '--dryrun', '-ptx', cuda_sources, check: true).stderr()
  cuda_bin = nvcc_plan.split('#$ _HERE_=')[1].split('\n')[0]
  cuda_headers = declare_dependency(compile_args: '-idirafter' + cuda_bin / '../include')

  lib_deps += [cuda_headers, dependency('dl')]
  lib_sources += files(
    'call.c',
    'completion.c',
    'context_fence.c',
    'device.c',
    'driver.c',
    'hooks.c',
    'launch.c',
    'stream.c',
    'copy/bounce.c',
    'copy/transfer.c',
    'memory/device_memory.c',
    'memory/mirror.c',
    'memory/peer.c',
    'memory/pinning.c',
  )
else
  lib_sources += files('absent.c')
endif

summary('CUDA', have_cuda ? 'yes' : 'no; it needs nvcc on the PATH')
