"""The Python examples."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("example", "ending"),
    [("feed_gpu.py", "from 4 producers on cuda:0\n"), ("learner.py", "published 12 versions\n")],
)
def test_example_checks_its_own_result(example, ending, root, gpu_env):
    command = [sys.executable, root / "examples" / example]
    assert subprocess.check_output(command, text=True, env=os.environ | gpu_env).endswith(ending)
