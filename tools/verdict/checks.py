"""What the verdict checks, in order. Tests and benchmarks are found, and never listed here."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verdict.runner import Check

ROOT = Path(__file__).resolve().parents[2]
TARGETS = tomllib.loads((ROOT / "tools/bench/gpu/targets.toml").read_text())["GPUs"]
PLATFORM_TESTS = "tests/python/test_gpu_platform.py"
LIBRARY_TESTS = "tests/python/test_gpu_libraries.py"
CPUS = len(os.sched_getaffinity(0))


@dataclass
class Stage:
    title: str
    deadline: float  # seconds from the start; a stage that hangs leaves the next its time
    checks: list[Check]
    workers: int = 1


def prepended(variable: str, *folders: Path) -> dict[str, str]:
    before = filter(None, [os.environ.get(variable)])
    return {variable: os.pathsep.join([*map(str, folders), *before])}


class Plan:
    def __init__(self, build: Path, simulated: bool) -> None:
        self.build, self.simulated = build, simulated
        self.simulator = build / "tests/cuda/sim"
        self.env = prepended("PYTHONPATH", build / "python", ROOT / "tools/bench", ROOT / "tools")
        self.env |= {
            "SHMBUF_BUILD": str(build),
            "SHMBUF_TEST_GPU": "simulated" if simulated else "real",
            "PYTHONUNBUFFERED": "1",
        }
        if (build / "reference-data").exists():
            self.env["SHMBUF_TEST_DATA"] = str(build / "reference-data")
        self.driver = prepended("LD_LIBRARY_PATH", self.simulator) if simulated else {}
        self.no_module = "" if (build / "python").exists() else "the build has no Python module"

    def check(self, name: str, command: list[Any], seconds: float, **options: Any) -> Check:
        env = options.pop("env", {}) | self.env | self.driver
        return Check(name, command, seconds, env, **options)

    def meson_tests(self) -> list[dict[str, Any]]:
        """The suite "gpu", with the paths of the machine that built it made into this one's."""
        info = self.build / "meson-info"
        built = json.loads((info / "meson-info.json").read_text())["directories"]
        moves = {built["build"]: self.build, built["source"]: ROOT}
        old = "|".join(map(re.escape, moves))
        text = (info / "intro-tests.json").read_text()
        rows = json.loads(re.sub(old, lambda path: json.dumps(str(moves[path[0]]))[1:-1], text))
        return [row for row in rows if "shmbuf:gpu" in row["suite"]]

    def c_tests(self) -> list[Check]:
        checks = []
        for row in self.meson_tests():
            del row["env"]["LD_LIBRARY_PATH"]
            name = f"test/{row['name'].removesuffix('/simulated')}"
            checks.append(self.check(name, row["cmd"], 100, env=row["env"]))
        return checks

    def pytest(self, name: str, seconds: float, *arguments: str, workers: int = 0) -> Check:
        """The tests choose their own driver, through the fixture `gpu_env`."""
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-rN"]
        command += ["-p", "verdict.pytest_lines", "-p", "no:cacheprovider"]
        command += ["--continue-on-collection-errors", *arguments]
        # Loading every installed plugin takes seconds in each worker.
        env = self.env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
        if importlib.util.find_spec("pytest_timeout"):
            command += ["-p", "pytest_timeout"]
        if workers > 1 and importlib.util.find_spec("xdist"):
            command += ["-p", "xdist.plugin", "-n", str(workers), "--dist", "worksteal"]
        if not self.simulated:
            env["PYTEST_TIMEOUT"] = str(min(seconds / 2, 75))
        no_pytest = "" if importlib.util.find_spec("pytest") else "pytest is not installed"
        return Check(name, command, seconds, env, skip=self.no_module or no_pytest)

    def on_every_kernel(self) -> list[Check]:
        program = self.build / "tests/test_cuda_every_kernel"
        folders = prepended("PATH", Path("/usr/local/cuda/bin"))["PATH"]
        sanitizer = shutil.which("compute-sanitizer", path=folders)
        needs_gpu = "it needs a real GPU" if self.simulated else ""
        # shmbuf asks the driver things that it may refuse, and checks each answer itself.
        options = ["--error-exitcode", "1", "--report-api-errors", "no", "--print-limit", "20"]
        checks = [
            self.check(
                f"sanitizer/{tool}",
                [sanitizer, "--tool", tool, *options, *own, program],
                150,
                skip=needs_gpu or ("" if sanitizer else "compute-sanitizer is not installed"),
                skip_on="Device not supported",  # under gVisor
            )
            for tool, own in {"racecheck": [], "memcheck": ["--padding", "256"]}.items()
        ]
        from_ptx = {"CUDA_FORCE_PTX_JIT": "1", "CUDA_CACHE_DISABLE": "1"}
        return [*checks, self.check("platform/ptx", [program], 150, env=from_ptx, skip=needs_gpu)]

    def benchmarks(self) -> tuple[list[Check], list[Check]]:
        """Those that have a target, and the others."""
        program = self.build / "tools/bench/shmbuf-bench"
        listing = os.environ | {"SHMBUF_BENCH_LIST": "1"}
        targeted, others = [], []
        for case in subprocess.check_output([program, "gpu/"], env=listing, text=True).split():
            has_target = any(re.fullmatch(target["cases"], case) for target in TARGETS)
            check = self.check(f"bench/{case.removeprefix('gpu/')}", [program, case, "--json"], 20)
            (targeted if has_target else others).append(check)
        for script in sorted(ROOT.glob("tools/bench/*/bench_*.py")):
            if "gpu" in script.read_text():
                name = f"bench/python/{script.stem.removeprefix('bench_')}"
                command = [sys.executable, script, "gpu", "--json"]
                targeted.append(self.check(name, command, 60, skip=self.no_module))
        return targeted, others

    def stages(self) -> list[Stage]:
        command = self.build / "tools/shmbuf"
        job = [command, "demo", "--device", "0", *(["--count", "1"] if self.simulated else [])]
        first = [
            self.check("doctor", [command, "doctor"], 20),
            self.check("main-job", job, 30),
            self.pytest("platform/driver", 60, PLATFORM_TESTS),
        ]
        ignored = [f"--ignore={path}" for path in (PLATFORM_TESTS, LIBRARY_TESTS)]
        tests = [
            self.pytest("test/libraries", 170, LIBRARY_TESTS, workers=CPUS // 3),
            self.pytest("test/python", 170, "tests", *ignored, workers=CPUS // 4),
            *self.on_every_kernel(),
            *self.c_tests(),
        ]
        targeted, others = self.benchmarks()
        return [
            Stage("the machine", 90, first),
            Stage("tests", 260, tests, workers=max(CPUS * 3 // 4, 2)),
            Stage("benchmarks with a target", 400, targeted),
            Stage("other benchmarks", 470, others),
        ]
