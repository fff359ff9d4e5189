lib_deps += [dependency('libzstd'), dependency('zlib')]

lib_sources += files('chunks.c', 'general.c', 'lossless.c', 'repeats.c')
isa_sources += files('kernels.c', 'probe.c')
cuda_sources += files('kernels.cu')
