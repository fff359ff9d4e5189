"""What shmbuf assumes of the driver. Some cases watch the GPU's free memory, so run them alone."""

import platform_cases
import pytest

CASES = [name.removeprefix("case_") for name in vars(platform_cases) if name.startswith("case_")]


@pytest.mark.parametrize("case", CASES)
def test_the_driver(run_module_case, gpu_env, case):
    run_module_case("platform_cases", case, env=gpu_env)
