group_support = declare_dependency(
  link_with: static_library('group_support', 'ranks.c', dependencies: test_support))

foreach name : ['collectives', 'failures', 'storm']
  c_tests += {
    'name': 'group_' + name,
    'sources': files('test_@0@.c'.format(name)),
    'deps': [group_support],
  }
endforeach

if have_cuda
  c_tests += {
    'name': 'group_gpu',
    'sources': files('test_gpu.c'),
    'deps': [group_support, gpu_fixtures],
  } + gpu_test
endif
