lib_deps += dependency('sleef', include_type: 'system')

lib_sources += files(
  'batch.c',
  'direct.c',
  'dtypes.c',
  'job.c',
  'plan.c',
  'profile.c',
  'run.c',
  'summary.c',
  'cpu/map.c',
  'cpu/pairs.c',
  'cpu/reduce.c',
  'cpu/run.c',
  'cpu/softmax.c',
  'cpu/tile.c',
  'cpu/window.c',
  'families/along.c',
  'families/builtin.c',
  'families/distances.c',
  'families/elementwise.c',
  'families/reductions.c',
  'families/windows.c',
  'gpu/launch.c',
  'sparse/add.c',
  'sparse/coo.c',
  'sparse/rows.c',
)

isa_sources += files('cpu/map_loops.c', 'cpu/reduce_loops.c')
cuda_sources += files('gpu/kernels.cu', 'gpu/sparse.cu')
