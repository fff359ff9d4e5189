lib_sources += files('codec.c', 'decode.c', 'encode.c', 'encode_walk.c', 'encoder.c', 'join.c',
  'match.c', 'residuals.c')

cuda_sources += files('encode.cu')

subdir('cast')
subdir('scaled')
subdir('sparse')
subdir('lossless')
subdir('delta')
subdir('accumulate')
subdir('files')
