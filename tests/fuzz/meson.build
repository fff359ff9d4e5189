fuzz_targets = declare_dependency(
  link_with: static_library('fuzz_targets',
    files('files.c', 'fuzz.c', 'payloads.c', 'rogue_peer.c', 'settings.c', 'structure.c'),
    dependencies: static_dep),
)

c_tests += {'name': 'fuzz', 'sources': files('test_fuzz.c'), 'deps': [fuzz_targets]}

# Only run.sh builds this, with clang.
executable('fuzzer', files('libfuzzer.c'),
  dependencies: [fuzz_targets, static_dep],
  link_args: '-fsanitize=fuzzer',
  build_by_default: false,
)
