lossless_support = declare_dependency(
  link_with: static_library('lossless_support', files('reference.c', 'samples.c'),
    dependencies: test_support),
)

foreach name : ['lossless', 'format', 'general', 'repeats', 'delta']
  c_tests += {
    'name': name == 'lossless' ? name : 'lossless_' + name,
    'sources': files('test_' + name + '.c'),
    'deps': [lossless_support],
  }
endforeach

c_tests += {'name': 'lossless_gpu', 'sources': files('test_gpu.c')} + gpu_test + {
  'deps': [lossless_support] + gpu_test.get('deps', []),
}
