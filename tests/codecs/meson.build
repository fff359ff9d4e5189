codec_fixtures = declare_dependency(
  link_with: static_library('codec_fixtures', 'fixtures.c', 'reference.c',
    dependencies: test_support))

foreach name : ['casts', 'scaled', 'sparse', 'nd4j', 'encoder', 'payloads', 'accumulate',
    'alignment', 'layouts', 'message_sums']
  c_tests += {
    'name': 'codecs_' + name,
    'sources': files('test_@0@.c'.format(name)),
    'deps': [codec_fixtures],
  } + gpu_test
endforeach
