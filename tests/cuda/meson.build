# A test of GPU code adds gpu_test to its row, and starts with `require_gpus()` from gpu_support.h:
#   c_tests += {'name': 'ops_gpu', 'sources': files('test_gpu.c')} + gpu_test
# It then runs on the simulated driver. Run by hand, the same program uses the machine's own.
gpu_test = {}
gpu_env = {}

if not have_cuda
  subdir_done()
endif

subdir('sim')
gpu_env = {'LD_LIBRARY_PATH': simulated_driver_dir}
gpu_test = {'envs': {'simulated': gpu_env}, 'depends': simulated_driver}
