c_tests += {'name': 'records', 'sources': files('test_records.c')}
