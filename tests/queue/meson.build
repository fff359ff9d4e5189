queue_support = declare_dependency(
  link_with: static_library('queue_support', 'queue_support.c', dependencies: test_support),
  dependencies: faults_support,
)

foreach name : ['api', 'steps', 'storm']
  c_tests += {
    'name': 'queue_' + name,
    'sources': files('test_' + name + '.c'),
    'deps': [queue_support],
  }
endforeach

c_tests += {
  'name': 'queue_failures',
  'sources': files('../faults/injection.c', 'test_failures.c'),
  'deps': [queue_support, declare_dependency(link_args: wrapped + '-Wl,--wrap=fcntl64')],
}
