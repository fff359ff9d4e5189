"""GPU tensors, streams, mirrors and peers, on the simulated driver unless SHMBUF_TEST_GPU=real."""

import gpu_cases
import pytest

CASES = [name.removeprefix("case_") for name in vars(gpu_cases) if name.startswith("case_")]


@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu(run_module_case, gpu_env, case):
    run_module_case("gpu_cases", case, env=gpu_env)
