# A test of GPU code adds gpu_test to its row, and starts with `require_gpus()` from gpu_support.h:
#   c_tests += {'name': 'ops_gpu', 'sources': files('test_gpu.c')} + gpu_test
# That puts it in the suite "gpu", which Meson runs on the simulated driver and tools/on-gpu on the
# machine's own. Outside that suite, a test that loads the driver fails.
gpu_test = {}
gpu_env = {}

# Of these programs, only the cases with "gpu" in their names are in the suite.
partly_on_gpu = ['codecs_accumulate', 'codecs_alignment', 'codecs_casts', 'codecs_encoder',
  'codecs_nd4j', 'codecs_payloads', 'codecs_scaled', 'codecs_sparse', 'ops']

if not have_cuda
  subdir_done()
endif

subdir('sim')
gpu_env = {'LD_LIBRARY_PATH': simulated_driver_dir, 'SHMBUF_TEST_GPU': 'simulated'}
gpu_test = {'envs': {'simulated': gpu_env}, 'depends': simulated_driver}

gpu_fixtures = declare_dependency(
  link_with: static_library('gpu_fixtures', 'fixtures.c', dependencies: test_support))

foreach name : ['simulator', 'devices', 'copies', 'mirrors', 'accumulate', 'channels', 'failures',
    'cleanup']
  c_tests += {
    'name': 'cuda_' + name,
    'sources': files('test_@0@.c'.format(name)),
    'deps': [gpu_fixtures],
  } + gpu_test
endforeach

c_tests += {
  'name': 'cuda_every_kernel',
  'sources': files('test_every_kernel.c'),
  'deps': [declare_dependency(link_args: '-Wl,--wrap=gpu_launch')],
} + gpu_test

# As a user builds them: with the public headers and the shared library.
foreach name : ['feed_gpu', 'learner']
  example = executable(name, meson.project_source_root() / 'examples' / name + '.c',
    dependencies: shmbuf_dep)
  test('example_' + name + '/simulated', example, env: gpu_env, depends: simulated_driver,
    suite: 'gpu', timeout: 180)
endforeach
