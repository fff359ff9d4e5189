group_support = declare_dependency(
  link_with: static_library('group_support', 'ranks.c', 'trials.c', dependencies: test_support),
  dependencies: faults_support,
)

foreach name : ['collectives', 'failures', 'progress', 'storm', 'transfers']
  c_tests += {
    'name': 'group_' + name,
    'sources': files('test_@0@.c'.format(name)),
    'deps': [group_support],
  }
endforeach

# `wrapped` has the linker's options for the calls in tests/faults/failing_calls.h.
c_tests += {
  'name': 'group_faults',
  'sources': files('../faults/injection.c', 'test_faults.c'),
  'deps': [group_support, declare_dependency(link_args: wrapped + '-Wl,--wrap=group_advance')],
}

if have_cuda
  c_tests += {
    'name': 'group_gpu',
    'sources': files('test_gpu.c'),
    'deps': [group_support, gpu_fixtures],
  } + gpu_test
endif
