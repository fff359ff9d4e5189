bench_sources = files(
  'main.c',
)
bench_deps = [static_dep]

bench = executable('shmbuf-bench', bench_sources, dependencies: bench_deps)
