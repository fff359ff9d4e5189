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
subdir('hosts')
subdir('guest')
subdir('faults')
subdir('group')
subdir('queue')
subdir('records')

selection = declare_dependency(
  link_whole: static_library('test_selection', 'support/selection.c', dependencies: test_support),
  link_args: '-Wl,--wrap=dlopen',
  dependencies: dependency('dl'),
)

foreach row : c_tests
  program = executable('test_' + row['name'], row['sources'],
    dependencies: [test_support, selection] + row.get('deps', []))
  envs = row.get('envs', {'': {}})
  if 'simulated' in envs and row['name'] in partly_on_gpu
    envs = {
      '': {'SHMBUF_TEST_EXCEPT': '*gpu*'},
      'simulated': envs['simulated'] + {'SHMBUF_TEST_ONLY': '*gpu*'},
    }
  endif
  foreach variant, env : envs
    test(variant == '' ? row['name'] : row['name'] + '/' + variant, program,
      env: {'SHMBUF_TEST_SOURCE': meson.project_source_root(), 'SHMBUF_TEST_GPU': 'none'} + env,
      suite: 'SHMBUF_TEST_GPU' in env ? ['gpu'] : [],
      depends: row.get('depends', []),
      timeout: 180,
    )
  endforeach
endforeach
