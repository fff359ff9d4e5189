add_languages('cpp', native: false)

simulated_sources = []
foreach source : cuda_sources + files('faulty_kernels.cu')
  path = fs.relative_to(source, meson.project_source_root())
  simulated_sources += configure_file(
    input: 'kernel.cpp.in',
    output: path.underscorify() + '.cpp',
    configuration: {'SOURCE': path},
  )
endforeach

# grid.c answers the sanitizers' checks itself, to see every access that a kernel makes.
simulated_kernels = static_library('simulated_kernels', simulated_sources,
  cpp_args: ['-fno-sanitize=all', '-fsanitize=thread,alignment', '-fno-sanitize-recover=alignment',
    '-ffp-contract=off', '-fno-math-errno', '-fno-strict-aliasing', '-fno-exceptions',
    '-Wno-unknown-pragmas', '-Wno-sign-compare', '-Wno-missing-field-initializers'],
  override_options: ['cpp_std=gnu++17', 'optimization=1', 'debug=false'],
  include_directories: includes,
  gnu_symbol_visibility: 'hidden',
)

simulated_driver = shared_library('cuda',
  files('capture.c', 'copies.c', 'devices.c', 'grid.c', 'memory.c', 'modules.c', 'regions.c',
    'streams.c'),
  c_args: '-fno-sanitize=all',
  link_whole: simulated_kernels,
  link_language: 'c',
  include_directories: includes,
  dependencies: [cuda_headers, dependency('threads'), dependency('dl'), cc.find_library('m')],
  gnu_symbol_visibility: 'hidden',
  soversion: 1,
  build_by_default: true,
)
simulated_driver_dir = meson.current_build_dir()
