fs = import('fs')

faults_support = declare_dependency(
  link_with: static_library('faults_support', 'faults_support.c', dependencies: test_support),
  dependencies: ipc_support,
)

storms = both_back_ends
if have_cuda
  foreach name, env : both_back_ends
    storms += {name + '/simulated': env + gpu_env + {'SHMBUF_TEST_STORM_GPU': '1'}}
  endforeach
endif

c_tests += {
  'name': 'faults_storm',
  'sources': files('storm_roles.c', 'test_storm.c'),
  'deps': [faults_support],
  'envs': storms,
  'depends': gpu_test.get('depends', []),
}

c_tests += {
  'name': 'faults_steps',
  'sources': files('test_steps.c'),
  'deps': [faults_support, declare_dependency(link_args: '-Wl,--wrap=clock_gettime')],
  'envs': both_back_ends,
}

wrapped = []
foreach line : fs.read('failing_calls.h').split('\n')
  if line.startswith('WRAP(')
    wrapped += '-Wl,--wrap=' + line.substring(5).split(',')[0]
  endif
endforeach

c_tests += {
  'name': 'faults_failures',
  'sources': files('injection.c', 'test_failures.c'),
  'deps': [faults_support, declare_dependency(link_args: wrapped)],
  'envs': both_back_ends,
}

c_tests += {
  'name': 'faults_threads',
  'sources': files('test_threads.c'),
  'deps': [faults_support],
  'envs': both_back_ends,
}

c_tests += {
  'name': 'faults_broken_peer',
  'sources': files('test_broken_peer.c'),
  'deps': [faults_support],
}

c_tests += {
  'name': 'faults_races',
  'sources': files('test_races.c'),
  'deps': [faults_support, declare_dependency(link_args: '-Wl,--wrap=control_peek')],
  'envs': both_back_ends,
}

if have_cuda
  c_tests += {
    'name': 'faults_gpu_progress',
    'sources': files('test_gpu_progress.c'),
    'deps': [gpu_fixtures],
  } + gpu_test
endif

with_library = {}
foreach name, env : both_back_ends
  with_library += {name: env + {'SHMBUF_TEST_LIBRARY': shared_lib.full_path()}}
endforeach

c_tests += {
  'name': 'faults_process',
  'sources': files('test_process.c'),
  'deps': [faults_support],
  'envs': with_library,
  'depends': shared_lib,
}

c_tests += {
  'name': 'faults_soak',
  'sources': files('test_soak.c'),
  'deps': [faults_support, declare_dependency(link_args: '-Wl,--wrap=memfd_create')],
  'envs': both_back_ends,
}
