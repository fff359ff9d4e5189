c_tests += {'name': 'view', 'sources': files('test_view.c')}
