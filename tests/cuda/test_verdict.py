"""tools/on-gpu and the bundle, rehearsed on the simulated driver, and how GPU tests are selected.

These have no marker `gpu`, or the verdict would run itself.
"""

import importlib
import json
import os
import select
import shutil
import subprocess
import sys
import time

import pytest

# Meson and pytest run each test on the simulated driver anyway, so a few stand for the rest.
SAMPLE = [
    "doctor",
    "main-job",
    "platform/",
    "sanitizer/",
    "bench/",
    "codecs_alignment",
    "test/libraries",
]


@pytest.fixture(autouse=True)
def simulator(build):
    if not (build / "tests/cuda/sim/libcuda.so.1").exists():
        pytest.skip("this build lacks the simulated driver")
    return build / "tests/cuda/sim"


def run(*command, env=None, **options):
    shown = {key: value for key, value in os.environ.items() if key != "CUDA_VISIBLE_DEVICES"}
    env = shown if env is None else env
    return subprocess.run(command, capture_output=True, text=True, env=env, check=False, **options)


def output_of(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def read_report(folder):
    report = json.loads((folder / "verdict.json").read_text())
    return report, {check["name"]: check for check in report["checks"]}


@pytest.mark.timeout(300)
def test_a_rehearsal_passes_and_says_what_needs_hardware(root, tmp_path):
    program = sys.executable, root / "tools/on-gpu"
    printed = output_of(*program, "verdict", tmp_path, *SAMPLE, "--simulated", "--seconds", "2400")
    report, checks = read_report(tmp_path)

    assert report["verdict"] == "passed"
    assert [*checks][:3] == ["doctor", "main-job", "platform/driver"]
    assert {name for name, check in checks.items() if check["status"] != "passed"} == {
        "test/libraries",
        "sanitizer/memcheck",
        "sanitizer/racecheck",
        "platform/ptx",
        "bench/python/loader",
    }
    assert "sanitizer/memcheck: it needs a real GPU" in printed
    assert "registering a memfd takes" in printed and "after its lock was released" in printed
    assert all(case.endswith("(gpu)") for case in checks["test/codecs_alignment"]["cases"])
    unmeasured = [each["work"] for each in report["targets"] if each["status"] != "simulated"]
    assert unmeasured == ["loader to the GPU"]
    assert printed == (tmp_path / "summary.txt").read_text()
    assert "doctor: " in (tmp_path / "verdict.log").read_text()


def test_the_verdict_has_each_c_test_that_is_given_the_simulated_driver(root, build, simulator):
    tests = json.loads((build / "meson-info/intro-tests.json").read_text())
    simulated = [row for row in tests if str(simulator) in row["env"].get("LD_LIBRARY_PATH", "")]
    names = {f"test/{row['name'].removesuffix('/simulated')}" for row in simulated}

    assert names > {"test/ops", "test/group_gpu"}
    listed = output_of(sys.executable, root / "tools/on-gpu", "list", "test/").split()
    assert set(listed) == names | {"test/python", "test/libraries"}


def test_a_c_test_outside_the_suite_cannot_use_a_gpu(build):
    tests = json.loads((build / "meson-info/intro-tests.json").read_text())
    outside = next(row["env"] for row in tests if row["name"] == "pool")
    done = run(build / "tests/test_cuda_every_kernel", env=outside)
    assert done.returncode and "outside the suite 'gpu'" in done.stderr


SOME_TESTS = """
import pytest

USE = "import shmbuf; shmbuf.zeros(1, device=0)"

def test_by_fixture(run_python, gpu_env):
    run_python(USE, env=gpu_env)

@pytest.mark.skipif(True, reason="PyTorch finds no GPU")
def test_by_skipif():
    pass

def test_unmarked_use(run_python, build):
    run_python(USE, env={"LD_LIBRARY_PATH": str(build / "tests/cuda/sim")})

def test_unmarked_skip():
    pytest.skip("there is no GPU")

def test_host():
    pass
"""


def test_a_python_test_that_uses_a_gpu_is_selected_or_fails(root, build, tmp_path):
    shutil.copy(root / "tests/conftest.py", tmp_path)
    (tmp_path / "test_some.py").write_text(SOME_TESTS)
    env = {"SHMBUF_BUILD": str(build), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def outcomes(markers):
        printed = run(sys.executable, "-m", "pytest", "-vm", markers, env=env, cwd=tmp_path).stdout
        lines = [line.split() for line in printed.splitlines() if line.startswith("test_some.py::")]
        return {words[0].partition("::test_")[2]: words[1] for words in lines}

    assert outcomes("gpu") == {"by_fixture": "PASSED", "by_skipif": "SKIPPED"}
    assert outcomes("not gpu") == {
        "unmarked_use": "FAILED",
        "unmarked_skip": "FAILED",
        "host": "PASSED",
    }


@pytest.fixture
def verdict(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "tools")
    monkeypatch.syspath_prepend(root / "tools/bench")
    importlib.import_module("verdict.summary")
    return sys.modules["verdict"]


def test_failures_and_hangs_are_reported_and_the_rest_goes_on(verdict, tmp_path):
    os.mkfifo(tmp_path / "held")
    held = os.open(tmp_path / "held", os.O_RDONLY | os.O_NONBLOCK)
    scripts = {
        "hangs": f"sleep 100 3>{tmp_path}/held & echo '[ RUN      ] stuck'; wait",
        "fails": "echo '[  FAILED  ] wrong'; exit 1",
        "refused": "echo '=== Error: Device not supported'; exit 1",
        "passes": f"grep -q 'timed out' {tmp_path}/verdict.json",
        "late": "true",
    }
    checks = [
        verdict.runner.Check(name, ["sh", "-c", script], 60, skip_on="Device not supported")
        for name, script in scripts.items()
    ]
    checks[0].seconds = 2
    runner = verdict.runner.Runner(tmp_path, checks, lambda _: {}, time.monotonic())
    runner.run_all(checks[:-1], 100, 1)
    runner.run_all(checks[-1:], 0, 1)

    statuses = [check["status"] for check in read_report(tmp_path)[1].values()]
    assert statuses == ["timed out", "failed", "skipped", "passed", "not run"]
    assert select.select([held], [], [], 60)[0] and not os.read(held, 1)
    os.close(held)
    results = list(runner.results.values())
    text = verdict.summary.summarize(results, simulated=False)
    assert " stuck\n" in text and " wrong\n" in text and "Verdict: failed" in text
    assert verdict.summary.verdict(results[2:]) == "incomplete"


def test_a_target_is_met_only_by_its_worst_case(verdict):
    def status(*seconds):
        rows = [
            {"case": f"gpu/python/handoff/{each}", "seconds": each}
            | {"against": "torch.multiprocessing", "against_seconds": 100}
            for each in seconds
        ]
        targets = verdict.summary.judge_targets([verdict.runner.Result("", figures=rows)], False)
        return next(each["status"] for each in targets if "between processes" in each["work"])

    assert [status(), status(5, 10), status(5, 11)] == ["not measured", "met", "missed"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_moved_bundle_needs_nothing_of_the_checkout(root, build, tmp_path):
    output_of(sys.executable, root / "tools/bundle", build, "-o", tmp_path / "made")
    bundle = (tmp_path / "made").rename(tmp_path / "moved here")
    env = {"PATH": os.environ["PATH"], "LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": f"{tmp_path}/ld"}
    patterns = ["doctor", "platform/", "test/example", "cuda_mirrors", "test/python", "3MiB"]
    options = ["--simulated", "--seconds", "2400"]
    output_of(bundle / "run", "verdict", "out", *patterns, *options, env=env, cwd=tmp_path)

    assert read_report(tmp_path / "out")[0]["verdict"] == "passed"
    loaded = "".join(path.read_text() for path in tmp_path.glob("ld.*"))
    assert "/build/lib/libshmbuf.so" in loaded.replace("tests/cuda/../../", "")
    assert not [part for part in ("libshmbuf", "python", "tests") if f"{build}/{part}" in loaded]
