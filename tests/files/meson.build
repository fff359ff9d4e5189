file_samples = declare_dependency(
  link_with: static_library('file_samples', files('samples.c'), dependencies: test_support),
)

foreach name : ['frame', 'formats', 'nd4j', 'pieces', 'save', 'store']
  c_tests += {
    'name': 'files_' + name,
    'sources': files('test_@0@.c'.format(name)),
    'deps': [file_samples],
  }
endforeach

c_tests += {
  'name': 'files_stream',
  'sources': files('test_stream.c'),
  'deps': [file_samples],
  'envs': {'io_uring': {'SHMBUF_WAIT': ''}, 'poll': {'SHMBUF_WAIT': 'poll'}},
}
