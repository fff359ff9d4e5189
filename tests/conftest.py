"""Points the tests, and every process that they start, at a build: SHMBUF_BUILD, else build/."""

import itertools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("SHMBUF_BUILD", ROOT / "build")).resolve()

_numbers = itertools.count()


def _prepended(variable, *folders):
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(variable)])])


sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = _prepended("PYTHONPATH", BUILD / "python", ROOT / "tests/python")
os.environ["PATH"] = _prepended("PATH", BUILD / "tools")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and os.environ.get("SHMBUF_TEST_SLOW") != "1":
        pytest.skip("slow; set SHMBUF_TEST_SLOW=1")


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def build():
    return BUILD


@pytest.fixture(scope="session")
def data_path():
    """`data_path("nd4j/x.bin")` is a file of the outside test data; the test skips without it."""

    def find(relative):
        path = Path(os.environ.get("SHMBUF_TEST_DATA", ROOT.parent / "shared/data")) / relative
        if not path.exists():
            pytest.skip(f"{path} is absent; set SHMBUF_TEST_DATA")
        return path

    return find


@pytest.fixture
def name():
    """A channel or group name that nothing else uses."""
    return f"test-{os.getpid()}-{next(_numbers)}"


@pytest.fixture
def store(tmp_path, monkeypatch):
    """A named store of the test's own."""
    monkeypatch.setenv("SHMBUF_DIR", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture
def gpu_env():
    """The environment for a child with GPUs: the simulated ones, unless SHMBUF_TEST_GPU=real."""
    if os.environ.get("SHMBUF_TEST_GPU") == "real":
        return {}
    driver = BUILD / "tests/cuda/sim/libcuda.so.1"
    if not driver.exists():
        pytest.skip("this build has no simulated CUDA driver")
    return {"LD_LIBRARY_PATH": _prepended("LD_LIBRARY_PATH", driver.parent)}


@pytest.fixture
def start_python():
    """Start source text in a new interpreter with piped text streams. It is killed at the end."""
    started = []

    def start(source, *arguments, env=None):
        process = subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
        )
        started.append(process)
        return process

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def run_python(start_python):
    """Run source text in a new interpreter, check that it succeeds, and give what it printed."""

    def run(source, *arguments, env=None):
        process = start_python(source, *arguments, env=env)
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        return output

    return run
