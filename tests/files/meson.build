file_samples = declare_dependency(
  link_with: static_library('file_samples', files('samples.c'), dependencies: test_support),
)

foreach name : ['frame', 'formats', 'models', 'nd4j', 'pieces', 'save', 'store', 'stream']
  c_tests += {
    'name': 'files_' + name,
    'sources': files('test_@0@.c'.format(name)),
    'deps': [file_samples],
  }
endforeach
