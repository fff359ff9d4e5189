# A test of GPU code adds gpu_test to its row, and starts with `require_gpus()` from gpu_support.h:
#   c_tests += {'name': 'ops_gpu', 'sources': files('test_gpu.c')} + gpu_test
gpu_test = {}
