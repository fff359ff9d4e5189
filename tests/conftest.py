"""Points the tests, and every process that they start, at a build: SHMBUF_BUILD, else build/.

Tests that use a GPU have the marker `gpu`, by which tools/on-gpu selects them. The `gpu_env`
fixture gives it, and so does a `skipif` whose reason names a GPU. All other tests see no GPU.
"""

import itertools
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("SHMBUF_BUILD", ROOT / "build")).resolve()

_numbers = itertools.count()
_LACKS_GPU = re.compile(r"\b(no|needs?|without|requires?)\b.*\b(GPUs?|CUDA|CuPy)\b", re.IGNORECASE)


def _prepended(variable, *folders):
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(variable)])])


sys.path.insert(0, str(BUILD / "python"))
os.environ["PYTHONPATH"] = _prepended("PYTHONPATH", BUILD / "python", ROOT / "tests/python")
os.environ["PATH"] = _prepended("PATH", BUILD / "tools")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: uses a GPU, real or simulated")


def pytest_itemcollected(item):
    reasons = [mark.kwargs.get("reason", "") for mark in item.iter_markers("skipif")]
    is_gpu_example = "[gpu.md:" in item.name
    if "gpu_env" in item.fixturenames or is_gpu_example or any(map(_LACKS_GPU.search, reasons)):
        item.add_marker("gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    reason = report.longrepr[2] if report.skipped and isinstance(report.longrepr, tuple) else ""
    if _LACKS_GPU.search(reason) and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"{reason}; a test that uses a GPU needs the marker `gpu`"
    return report


@pytest.fixture(autouse=True)
def _hide_gpus_from_unmarked_tests(request):
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("gpu"):
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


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
def run_module_case(run_python, record_property):
    """Call a module's `case_NAME` in a new interpreter.

    A case prints "skip: REASON" to skip, and "finding: TEXT" for the summary of tools/on-gpu.
    One that hangs prints its threads' stacks.
    """

    def run(module, case, *arguments, env=None):
        seconds = float(os.environ.get("PYTEST_TIMEOUT", 120)) - 5
        source = f"""
            import faulthandler
            faulthandler.enable()
            faulthandler.dump_traceback_later({seconds}, exit=True)
            import {module}
            {module}.case_{case}(*{arguments!r})
        """
        output = run_python(source, env=env)
        for finding in re.findall(r"^finding: (.*)", output, re.MULTILINE):
            record_property("finding", finding)
        if reason := re.search(r"^skip: (.*)", output, re.MULTILINE):
            pytest.skip(reason[1])

    return run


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
