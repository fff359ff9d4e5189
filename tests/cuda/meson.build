# A test of GPU code adds gpu_test to its row, and starts with `require_gpus()` from gpu_support.h:
#   c_tests += {'name': 'ops_gpu', 'sources': files('test_gpu.c')} + gpu_test
# It then runs on the simulated driver. Run by hand, the same program uses the machine's own.
gpu_test = {}
gpu_env = {}

if not have_cuda
  subdir_done()
endif

subdir('sim')
gpu_env = {'LD_LIBRARY_PATH': simulated_driver_dir}
gpu_test = {'envs': {'simulated': gpu_env}, 'depends': simulated_driver}

gpu_fixtures = declare_dependency(
  link_with: static_library('gpu_fixtures', 'fixtures.c', dependencies: test_support))

foreach name : ['simulator', 'devices', 'copies', 'mirrors', 'accumulate', 'channels', 'failures']
  c_tests += {
    'name': 'cuda_' + name,
    'sources': files('test_@0@.c'.format(name)),
    'deps': [gpu_fixtures],
  } + gpu_test
endforeach

# As a user builds them: with the public headers and the shared library.
foreach name : ['feed_gpu', 'learner']
  example = executable(name, meson.project_source_root() / 'examples' / name + '.c',
    dependencies: shmbuf_dep)
  test('example_' + name + '/simulated', example, env: gpu_env, depends: simulated_driver,
    timeout: 180)
endforeach
