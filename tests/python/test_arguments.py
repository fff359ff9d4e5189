"""No argument gives a SystemError or a crash."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 4))])
def test_odd_arguments_raise_ordinary_errors(seed, tmp_path, store):
    program = Path(__file__).with_name("odd_arguments.py")
    done = subprocess.run(
        [sys.executable, program, str(seed)],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    calls = done.stdout.splitlines()
    assert done.returncode == 0, f"{calls[-1:]}\n{done.stderr}"
    assert len(calls) > 10_000
