# Each folder adds its cases, and the peers that they link.
bench_sources = files('main.c')
bench_deps = [static_dep]

foreach area : ['core', 'gpu', 'codecs', 'lossless', 'files', 'ops', 'group', 'cli', 'sweep']
  subdir(area)
endforeach

bench = executable('shmbuf-bench', bench_sources, dependencies: bench_deps)
