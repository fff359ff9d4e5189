ipc_support = declare_dependency(
  link_with: static_library('ipc_support', 'ipc_support.c', dependencies: test_support))
both_back_ends = {'io_uring': {}, 'poll': {'SHMBUF_WAIT': 'poll'}}

foreach name : ['messages', 'modes', 'connections', 'promises']
  c_tests += {
    'name': 'channel_' + name,
    'sources': files('test_' + name + '.c'),
    'deps': [ipc_support],
    'envs': both_back_ends,
  }
endforeach
