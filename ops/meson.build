lib_sources += files(
  'along.c',
  'batch.c',
  'cpu/flat.c',
  'cpu/fold.c',
  'cpu/map.c',
  'cpu/softmax.c',
  'cpu/tile.c',
  'distances.c',
  'dtypes.c',
  'elementwise.c',
  'gpu/launch.c',
  'job.c',
  'plan.c',
  'profile.c',
  'reductions.c',
  'registry.c',
  'run.c',
  'sparse/add.c',
  'sparse/coo.c',
  'sparse/rows.c',
  'summary.c',
  'table.c',
  'windows.c',
)

isa_sources += files('cpu/fold_kernels.c', 'cpu/map_kernels.c')
cuda_sources += files('gpu/sparse.cu', 'gpu/steps.cu')
