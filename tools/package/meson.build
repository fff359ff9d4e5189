# The files through which pkg-config and CMake find an installed library.
prefix = get_option('prefix')
libdir = prefix / get_option('libdir')

# The dynamic loader searches /usr on every system. Elsewhere, a program records the folder.
needs_rpath = prefix != '/usr'

import('pkgconfig').generate(
  name: 'shmbuf',
  description: 'Tensors in shared memory, between processes and GPUs',
  libraries: ['-L${libdir}', '-lshmbuf'] + (needs_rpath ? ['-Wl,-rpath,${libdir}'] : []),
)

cmake_dir = libdir / 'cmake/shmbuf'
foreach name : ['shmbuf-config.cmake', 'shmbuf-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    format: 'cmake@',
    configuration: {
      'version': meson.project_version(),
      'includedir': fs.relative_to(prefix / get_option('includedir'), cmake_dir),
      'needs_rpath': needs_rpath.to_string(),
    },
    install_dir: cmake_dir,
    install_tag: 'devel',
  )
endforeach
