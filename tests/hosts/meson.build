workload = declare_dependency(
  link_with: static_library('workload', 'workload.c', dependencies: test_support),
  dependencies: ipc_support,
)

foreach name : ['limits', 'users']
  c_tests += {'name': 'hosts_' + name, 'sources': files('test_' + name + '.c'), 'deps': [workload]}
endforeach
