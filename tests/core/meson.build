foreach name : ['pool', 'tensor', 'threads']
  c_tests += {'name': name, 'sources': files('test_' + name + '.c')}
endforeach
