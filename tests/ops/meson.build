c_tests += {'name': 'view', 'sources': files('test_view.c')}
c_tests += {'name': 'ops', 'sources': files('test_ops.c')} + gpu_test
