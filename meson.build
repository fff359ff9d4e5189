project('shmbuf', 'c',
  version: '.'.join(run_command('sed', '-nE', 's/^#define SHMBUF_VERSION_(MAJOR|MINOR|PATCH) //p',
    files('include/shmbuf/base.h'), check: true).stdout().split()),
  meson_version: '>=1.3',
  default_options: ['c_std=gnu11', 'warning_level=2', 'buildtype=release', 'b_ndebug=if-release'],
)

cc = meson.get_compiler('c')

add_project_arguments(
  '-D_GNU_SOURCE',
  '-DSHMBUF_VERSION="@0@"'.format(meson.project_version()),
  # Every instruction set and device must give the same bits.
  '-ffp-contract=off',
  '-fno-math-errno',
  '-fno-trapping-math',
  '-fno-semantic-interposition',
  '-Wshadow',
  '-Wno-missing-field-initializers',
  language: 'c',
)

# GCC 12 reorders copies of structs when it splits a loop.
add_project_arguments(cc.get_supported_arguments('-fno-tree-loop-distribution'), language: 'c')

if not cc.has_header_symbol('sys/mman.h', 'MADV_POPULATE_WRITE', prefix: '#define _GNU_SOURCE')
  add_project_arguments('-include', meson.current_source_dir() / 'shmbuf/base/old_glibc.h',
    language: 'c')
endif

includes = include_directories('.', 'include')

# Each folder adds to these. Files in isa_sources are compiled once for each tier.
lib_sources = []
isa_sources = []
message_path_sources = []
lib_deps = [dependency('threads'), cc.find_library('m')]

subdir('shmbuf')
subdir('cudadrv')
subdir('codecs')
subdir('ops')
subdir('ipc')
subdir('cudadrv/embed')

isa_flags = {'portable': []}
if host_machine.cpu_family() == 'x86_64'
  isa_flags += {
    'avx2': ['-march=x86-64-v3'],
    'avx512': ['-march=x86-64-v4', '-mprefer-vector-width=512'],
  }
endif

isa_libs = []
foreach isa, flags : isa_flags
  isa_libs += static_library('kernels_' + isa, isa_sources,
    c_args: flags + ['-DISA_SUFFIX=' + isa, '-DBUILD_' + isa.to_upper()],
    include_directories: includes,
    dependencies: lib_deps,
    gnu_symbol_visibility: 'hidden',
  )
endforeach

# One unit, so that a message's way through the layers is a few functions and not a hundred.
message_path = static_library('message_path', message_path_sources,
  override_options: ['unity=on', 'unity_size=100'],
  include_directories: includes,
  dependencies: lib_deps,
  gnu_symbol_visibility: 'hidden',
)

# Tests and the Python module link this; only the shared library is installed.
static_lib = static_library('shmbuf_internal', lib_sources,
  link_whole: isa_libs + message_path,
  include_directories: includes,
  dependencies: lib_deps,
  gnu_symbol_visibility: 'hidden',
)
static_dep = declare_dependency(
  link_with: static_lib,
  include_directories: includes,
  dependencies: lib_deps,
)

shared_lib = shared_library('shmbuf',
  link_whole: static_lib,
  dependencies: lib_deps,
  link_args: [
    '-Wl,--version-script=' + meson.current_source_dir() / 'libshmbuf.map',
    # Worker threads and fork handlers outlive a dlclose().
    '-Wl,-z,nodelete',
  ],
  link_depends: 'libshmbuf.map',
  # The number of the ABI, which docs/c.md defines.
  soversion: 1,
  install: true,
)
shmbuf_dep = declare_dependency(link_with: shared_lib, include_directories: 'include')

install_subdir('include/shmbuf', install_dir: get_option('includedir'), install_tag: 'devel')
subdir('tools/package')

subdir('tools')
if get_option('python')
  subdir('python')
endif
if get_option('tests')
  subdir('tests')
  subdir('tools/bench')
endif
