if not have_cuda
  subdir_done()
endif

embed = [find_program('python3'), files('embed.py')]
fatbins = []

foreach source : cuda_sources
  stem = fs.relative_to(source, meson.project_source_root()).underscorify()

  # One pass of the slow front end serves every architecture.
  ptx = custom_target(
    input: source,
    output: stem + '.ptx',
    depfile: stem + '.d',
    command: [nvcc, '-ptx', '-arch=compute_75', '-std=c++17', '--fmad=false',
      '-Wno-deprecated-gpu-targets',
      '-I' + meson.project_source_root(), '-I' + meson.project_source_root() / 'include',
      '-MD', '-MF', '@DEPFILE@', '-o', '@OUTPUT@', '@INPUT@'],
  )
  fatbins += custom_target(
    input: ptx,
    output: stem + '.fatbin',
    command: [embed, 'fatbin', '@OUTPUT@', '@INPUT@', cuda_bin, get_option('gpu_archs')],
  )
endforeach

lib_sources += custom_target(
  input: fatbins,
  output: 'embedded.c',
  command: [embed, 'table', '@OUTPUT@', '@INPUT@'],
)
