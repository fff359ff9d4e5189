ipc_support = declare_dependency(
  link_with: static_library('ipc_support', 'ipc_support.c', dependencies: test_support))
both_back_ends = {'io_uring': {}, 'poll': {'SHMBUF_WAIT': 'poll'}}

foreach name : ['messages', 'modes', 'connections', 'promises', 'progress', 'limits', 'trees']
  c_tests += {
    'name': 'channel_' + name,
    'sources': files('test_' + name + '.c'),
    'deps': [ipc_support],
    'envs': both_back_ends,
  }
endforeach

c_tests += {
  'name': 'isolation',
  'sources': files('test_isolation.c'),
  'deps': [ipc_support],
  'envs': {'': {'SHMBUF_COMMAND': command.full_path()}},
  'depends': command,
}
