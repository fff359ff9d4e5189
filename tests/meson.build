cmocka = dependency('cmocka')
test_support = declare_dependency(
  link_with: static_library('test_support', files('support/sandbox.c', 'support/support.c'),
    dependencies: [static_dep, cmocka]),
  dependencies: [static_dep, cmocka],
)

# A folder adds a row for each test program:
#   c_tests += {'name': 'pool', 'sources': files('test_pool.c')}
# Optional keys: 'deps', 'depends', and 'envs', which maps a variant's name to its environment and
# runs the program once for each.
c_tests = []

subdir('cuda')
subdir('core')
subdir('codecs')
subdir('lossless')
subdir('files')
subdir('fuzz')
subdir('ops')
subdir('ipc')
subdir('cli')
subdir('guest')
subdir('faults')
subdir('group')
subdir('queue')

foreach row : c_tests
  program = executable('test_' + row['name'], row['sources'],
    dependencies: [test_support] + row.get('deps', []))
  foreach variant, env : row.get('envs', {'': {}})
    test(variant == '' ? row['name'] : row['name'] + '/' + variant, program,
      env: {'SHMBUF_TEST_SOURCE': meson.project_source_root()} + env,
      depends: row.get('depends', []),
      timeout: 180,
    )
  endforeach
endforeach
