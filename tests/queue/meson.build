queue_support = declare_dependency(
  link_with: static_library('queue_support', 'queue_support.c', dependencies: test_support),
  dependencies: faults_support,
)

foreach name : ['api', 'memory', 'steps', 'storm']
  c_tests += {
    'name': 'queue_' + name,
    'sources': files('test_' + name + '.c'),
    'deps': [queue_support],
  }
endforeach

if have_cuda
  c_tests += {
    'name': 'queue_gpu',
    'sources': files('test_gpu.c'),
    'deps': [queue_support, gpu_fixtures],
  } + gpu_test
endif

c_tests += {
  'name': 'queue_failures',
  'sources': files('../faults/injection.c', 'test_failures.c'),
  'deps': [queue_support, declare_dependency(link_args: wrapped + '-Wl,--wrap=fcntl64')],
}
