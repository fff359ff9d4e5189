"""What the Python benchmarks share. They take the same arguments as shmbuf-bench, and print alike.

Run one with this folder on PYTHONPATH, as `tools/dev bench` does.
"""

import argparse
import fnmatch
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

SECONDS_PER_SAMPLE = 0.001
MIN_ROUNDS = 5
MIN_LONG_ROUNDS = 3  # of those that take over LONG_ROUND seconds, and so vary less
LONG_ROUND = 0.3
MAX_ROUNDS = 41

_parser = argparse.ArgumentParser()
_parser.add_argument("pattern", nargs="?", default="", help="run the cases that contain this")
_parser.add_argument("--json", action="store_true")
_arguments, _ = _parser.parse_known_args()


def wanted(case: str) -> bool:
    return fnmatch.fnmatchcase(case, f"*{_arguments.pattern}*")


def skip(case: str, why: str) -> None:
    print(f"{case:<44}skipped: {why}", file=sys.stderr)


def real_data(name: str) -> Path:
    """A file that real_data.py made: gpt2.safetensors, or g0.safetensors to g3.safetensors."""
    return Path(os.environ.get("SHMBUF_BENCH_DATA", "build/data")) / name


def format_time(seconds: float) -> str:
    if seconds < 1e-6:
        return f"{seconds * 1e9:8.1f} ns"
    return f"{seconds * 1e6:8.2f} us" if seconds < 1e-3 else f"{seconds * 1e3:8.2f} ms"


def report(case: str, seconds: float, against: str, against_seconds: float) -> None:
    row = {"case": case, "seconds": seconds, "against": against, "against_seconds": against_seconds}
    line = (
        f"{case:<44}{format_time(seconds)}{format_time(against_seconds)}"
        f"  {against_seconds / seconds:6.2f} times as fast as {against}"
    )
    print(json.dumps(row) if _arguments.json else line, flush=True)


def report_amount(case: str, unit: str, amount: float, against: str, against_amount: float) -> None:
    """For a figure that is not a time."""
    row = {
        "case": case,
        "unit": unit,
        "amount": amount,
        "against": against,
        "against_amount": against_amount,
    }
    line = f"{case:<44}{amount:11.4g}{against_amount:11.4g}  {unit}, against {against}"
    print(json.dumps(row) if _arguments.json else line, flush=True)


def _time_each(run: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def _choose_repeats(run: Callable[[], object]) -> int:
    repeats = 1
    run()
    while _time_each(run, repeats) * repeats < SECONDS_PER_SAMPLE:
        repeats *= 4
    return repeats


def medians(*runs: Callable[[], object], budget: float = 0.3) -> list[float]:
    """Warm the runs up, take them by turns for about `budget` seconds, and give each one's time."""
    repeats = [_choose_repeats(run) for run in runs]
    rounds: list[list[float]] = []
    end = time.perf_counter() + budget
    fewest = MIN_ROUNDS
    while len(rounds) < fewest or (len(rounds) < MAX_ROUNDS and time.perf_counter() < end):
        rounds.append([_time_each(run, count) for run, count in zip(runs, repeats, strict=True)])
        fewest = MIN_LONG_ROUNDS if sum(rounds[-1]) > LONG_ROUND else MIN_ROUNDS
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compare(
    case: str, ours: Callable[[], object], against: str, theirs: Callable[[], object]
) -> None:
    if wanted(case):
        seconds, against_seconds = medians(ours, theirs)
        report(case, seconds, against, against_seconds)


def compare_with_best(
    case: str, ours: Callable[[], object], peers: dict[str, Callable[[], object]]
) -> float:
    """Report one case of a sweep, and give how many times as fast as the best peer it was."""
    seconds, *others = medians(ours, *peers.values(), budget=0)
    best, peer = min(zip(others, peers, strict=True))
    report(case, seconds, peer, best)
    return best / seconds


def report_sweep(case: str, ratios: list[float]) -> None:
    """Sum up many cases, each given as how many times as fast as the best peer it was."""
    if not ratios:
        return
    near = 100 * sum(ratio >= 0.9 for ratio in ratios) / len(ratios)
    report_amount(f"{case}/at-least-0.9", "% of cases", near, "all cases", 100)
    for name, summary in [("geometric-mean", statistics.geometric_mean), ("worst", min)]:
        report_amount(f"{case}/{name}", "times as fast", summary(ratios), "the best peer", 1)
