"""The Python examples, the GPU benchmarks and the bundle."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.usefixtures("gpu_env")


def output_of(*command, env=None):
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("example", "ending"),
    [("feed_gpu.py", "from 4 producers on cuda:0\n"), ("learner.py", "published 12 versions\n")],
)
def test_example_checks_its_own_result(example, ending, root, gpu_env):
    output = output_of(sys.executable, root / "examples" / example, env=os.environ | gpu_env)
    assert output.endswith(ending)


def test_the_c_benchmarks_run_on_the_simulated_driver(build, gpu_env):
    if not gpu_env:
        pytest.skip("tools/on-gpu bench runs them on real GPUs")
    output = output_of(build / "tools/bench/shmbuf-bench", "gpu/", env=os.environ | gpu_env)
    assert "gpu/accumulate/peer (simulated)" in output


@pytest.mark.slow
def test_every_gpu_benchmark_runs_on_the_simulated_driver(root):
    lines = output_of(sys.executable, root / "tools/on-gpu", "bench", "--simulated", "--json")
    cases = [json.loads(line)["case"] for line in lines.splitlines()]

    assert all(case.endswith(" (simulated)") for case in cases)
    assert {case.removesuffix(" (simulated)") for case in cases} >= {
        "gpu/handoff/1GiB",
        "gpu/accumulate/8x256MiB/bfloat16",
        "gpu/accumulate/staged/other-gpu",
        "gpu/upload/256MiB",
        "gpu/python/handoff/1GiB",
        "gpu/python/accumulate/8x256MiB/float32",
    }


@pytest.mark.slow
def test_a_moved_bundle_uses_nothing_of_the_checkout(root, build, tmp_path):
    output_of(sys.executable, root / "tools/bundle", build, "-o", tmp_path / "made")
    bundle = (tmp_path / "made").rename(tmp_path / "moved here")
    env = {"PATH": os.environ["PATH"]}

    assert not [path for path in bundle.rglob("*") if not path.resolve().is_relative_to(bundle)]
    for pattern in ("cuda_mirrors", "example_learner"):
        report = output_of(bundle / "run", "test", pattern, "--simulated", env=env)
        assert "1 of 1 programs passed, simulated" in report
    assert "gpu/upload/3MiB" in output_of(bundle / "run", "bench", "3MiB", "--simulated", env=env)
    for program in ("tests/cuda/learner", "tests/test_cuda_mirrors", "tools/shmbuf"):
        assert f"{bundle}/build/" in output_of("ldd", bundle / "build" / program, env=env)
        assert str(build) not in output_of("ldd", bundle / "build" / program, env=env)

    source = "import shmbuf; print(shmbuf.__file__, shmbuf.zeros(2).tolist())"
    imported = output_of(sys.executable, "-c", source, env={"PYTHONPATH": bundle / "build/python"})
    assert imported == f"{bundle}/build/python/shmbuf/__init__.py [0.0, 0.0]\n"
