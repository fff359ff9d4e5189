"""Runs checks under time limits, and keeps their output and results in a folder as it goes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

# As cmocka prints a case's result, and pytest_lines.py after it; but not cmocka's totals.
CASE = re.compile(r"\[ +(OK|SKIPPED|FAILED|FINDING|RUN) +\] (?!\d+ test\(s\))(.*)")
BENCHMARK_SKIP = re.compile(r"\S+( \(simulated\))? *skipped: (.*)")
SKIP_STATUS = 77


@dataclass
class Check:
    name: str
    command: list[Any]
    seconds: float
    env: dict[str, str] = field(default_factory=dict)
    skip: str = ""  # why it cannot run here
    skip_on: str = ""  # a line of its output that says so


@dataclass
class Result:
    name: str
    status: str = "not run"  # or running, passed, skipped, failed, timed out
    reason: str = ""
    seconds: float = 0
    cases: dict[str, str] = field(default_factory=dict)  # ok, skipped, failed, or still "run"
    findings: list[str] = field(default_factory=list)
    figures: list[dict[str, Any]] = field(default_factory=list)
    last_lines: list[str] = field(default_factory=list)

    @property
    def is_bad(self) -> bool:
        return self.status not in ("passed", "skipped")

    def cases_that(self, *outcomes: str) -> list[str]:
        return [case for case, outcome in self.cases.items() if outcome in outcomes]

    def take(self, line: str, check: Check) -> None:
        self.last_lines = [*self.last_lines[-19:], line]
        if case := CASE.fullmatch(line):
            if case[1] == "FINDING":
                self.findings.append(case[2])
            else:
                name, _, reason = case[2].partition(" -- ")
                self.cases[name] = case[1].lower()
                if reason:
                    self.findings.append(f"skipped: {reason}")
        elif line.startswith('{"case": '):
            with contextlib.suppress(ValueError):  # the line of a killed process may be cut short
                self.figures.append(json.loads(line))
        elif skipped := BENCHMARK_SKIP.fullmatch(line):
            self.reason = skipped[2]
        elif " SUMMARY: " in line:  # compute-sanitizer's, which also counts its warnings
            self.findings.append(f"{self.name}: {line.partition('SUMMARY: ')[2]}")
        elif check.skip_on and check.skip_on in line:
            self.status, self.reason = "skipped", line.strip("= ")

    def finish(self, status: int | None) -> None:
        if self.status == "skipped":
            return
        if status is None:
            self.status, self.reason = "timed out", f"after {self.seconds:.0f} s"
        elif status not in (0, SKIP_STATUS) or self.cases_that("failed"):
            self.status, self.reason = "failed", f"exit status {status}"
        elif self.figures or self.cases_that("ok") or not (status or self.reason or self.cases):
            self.status = "passed"
        else:
            self.status, self.reason = "skipped", self.reason or "each of its cases skipped"


class Runner:
    """`describe` gives the rest of the JSON file, and is asked after each check."""

    def __init__(
        self,
        folder: Path,
        checks: Iterable[Check],
        describe: Callable[[list[Result]], dict[str, Any]],
        started: float,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.describe, self.started = folder, describe, started
        self.results = {check.name: Result(check.name) for check in checks}
        self.log = (folder / "verdict.log").open("w", buffering=1)
        self.lock = threading.RLock()
        self.running: set[int] = set()
        self.is_stopped = False
        self.save()

    def elapsed(self) -> float:
        return time.monotonic() - self.started

    def save(self) -> None:
        with self.lock:
            results = list(self.results.values())
            report = self.describe(results) | {"checks": [asdict(each) for each in results]}
            draft = self.folder / "verdict.json.new"
            draft.write_text(json.dumps(report, indent=1) + "\n")
            draft.replace(self.folder / "verdict.json")

    def write(self, name: str, line: str) -> None:
        with self.lock:
            self.log.write(f"{self.elapsed():5.1f} {name}: {line}\n")

    def read(self, check: Check, lines: Iterable[str]) -> None:
        result = self.results[check.name]
        for line in lines:
            with self.lock:
                self.write(check.name, line.rstrip())
                result.take(line.rstrip(), check)

    def execute(self, check: Check, seconds: float) -> int | None:
        """The exit status, or None at the limit. Whatever the command started ends with it."""
        process = subprocess.Popen(
            check.command,
            env=os.environ | check.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        self.running.add(process.pid)
        reader = threading.Thread(target=self.read, args=(check, process.stdout), daemon=True)
        reader.start()
        status = None
        with contextlib.suppress(subprocess.TimeoutExpired):
            status = process.wait(seconds)
        end_group(process.pid)
        self.running.discard(process.pid)
        # A process that is stuck in the driver may outlast SIGKILL.
        reader.join(2)
        return status

    def run(self, check: Check, deadline: float) -> None:
        result, begun = self.results[check.name], self.elapsed()
        if check.skip:
            result.status, result.reason = "skipped", check.skip
        elif deadline - begun < 1 or self.is_stopped:
            result.reason = "no time was left"
            return
        else:
            result.status = "running"
            self.write(check.name, f"$ {' '.join(map(str, check.command))}")
            self.save()
            try:
                status = self.execute(check, min(check.seconds, deadline - begun))
            except OSError as error:
                self.read(check, [str(error)])
                status = 127
            result.seconds = round(self.elapsed() - begun, 1)
            with self.lock:
                result.finish(status)
        self.write(check.name, f"{result.status} {result.reason}")
        self.save()
        if result.is_bad:
            print(f"{self.elapsed():4.0f} s  {check.name} {result.status}", flush=True)

    def run_all(self, checks: list[Check], deadline: float, workers: int) -> None:
        with ThreadPoolExecutor(workers) as pool:
            try:
                list(pool.map(lambda check: self.run(check, deadline), checks))
            except KeyboardInterrupt:
                self.is_stopped = True
                for leader in list(self.running):
                    end_group(leader)


def end_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)
